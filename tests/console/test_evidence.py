import re
from pathlib import Path

import pytest
from markupsafe import escape

from guardrail import Guard
from guardrail.console.evidence import assessed, shaded
from guardrail.testing import ScriptedModel, guessing
from guardrail.values.scores import PartScore, TokenScore
from tests import policies, scoring
from tests.console.site import ANSWER, MADE_UP, PASSAGES, Console, ask, desk, guard, kettle, words

TOKENS = (
    TokenScore(" It", {"conflict": 0.0, "token_entropy": 4.0}),
    TokenScore(" was", {"token_entropy": 0.1}),
    TokenScore(" is", {"token_entropy": 0.8}),
    TokenScore(" red", {"conflict": 1.0, "token_entropy": 0.0}),
)


def states(entry):
    return [(each.part.text, each.state) for each in assessed(entry, entry).parts]


def boxes(page):
    return re.findall(r'name="wrong" value="([^"]*)"', page.text)


def span_of(text, draft=ANSWER):
    return draft.index(text), draft.index(text) + len(text)


def ticked(*texts):
    return ["{}-{}".format(*span_of(text)) for text in texts]


def test_tokens_are_shaded_by_the_signal_that_decided_unless_another_is_wanted(console):
    entry = console.log.get(console.allowed(answer="It is red"))
    decision = entry.decision.model_copy(update={"reason": "token_entropy 1.6 is above 1."})
    entry = entry.model_copy(update={"tokens": TOKENS, "decision": decision})

    def levels(wanted):
        return [(token.text, token.level) for token in shaded(entry, wanted).tokens]

    assert levels(None) == levels("unheard of") == [("It", 5), ("is", 1), ("red", 0)]
    assert (levels("conflict"), levels("parts")) == ([("It", 0), ("red", 5)], [])


def test_an_unstable_sentence_is_marked_and_has_the_probes_words(console):
    dated, other = (f"The novel was first printed in {year}." for year in (1874, 1902))
    model = ScriptedModel(f"Eliot wrote it. {dated}", [f"Eliot wrote it. {other}"])
    page = console.get(f"/decisions/{ask(console.guard, model)}")
    assert re.findall("<mark>(.*?)</mark>", page.text) == [dated]
    assert f"Contradicted by probe 1 {other}" in words(page)
    assert "Supported by probe 1 Eliot wrote it." in words(page)


def test_a_doubted_part_has_the_judges_reason_and_evidence():
    reason, console = 'It is 4, not <img src=x onerror="alert(12)">.', Console(desk(), key=None)
    id = kettle(console.guard, reason=reason)
    for page in (console.get(f"/decisions/{id}"), console.get("/review")):
        (finding,) = re.findall(r'<article class="finding doubtful.*?</article>', page.text, re.S)
        assert str(escape(reason)) in finding and "<img src=x" not in page.text
        assert "Contradicted by passage 3 Return postage costs 4 euros." in words(page)
        assert page.text.count("The checker's reason") == 1
        assert "1 call to the judge" in words(page) and "asked again" not in words(page)


def test_calls_to_the_judge_are_listed_apart_from_the_probes():
    console = Console(guard(detectors=policies.policy({"checker": "model"})["detectors"]), key=None)
    model = ScriptedModel("Eliot wrote it in 1874.", ["Eliot wrote it in 1902."])
    page = words(console.get(f"/decisions/{ask(console.guard, model)}"))
    probes, judging = page.split("4 probes in full")[1].split("1 call to the judge")
    assert "4 reframe" in probes and "judge of" not in probes and "reframe" not in judging
    assert "judge of probes [answer] 1 Eliot wrote it in 1874." in judging


def test_a_judges_unusable_replies_are_shown_unfolded():
    console = Console(desk(), key=None)
    id = ask(console.guard, ScriptedModel(ANSWER, judge=["<b>Fine!</b>"]), context=PASSAGES)
    page = console.get(f"/decisions/{id}")
    assert re.search(r" open>\s*<summary>2 calls to the judge", page.text)
    assert page.text.count("&lt;b&gt;Fine!") == 2


def test_under_a_low_threshold_the_weakest_part_is_marked():
    served = scoring.guard(scoring.rule("warn", above=0.3), draft="Cats purr. Perhaps cows fly.")
    entry = served.audit.get(served.ask("Pets?").id)
    assert states(entry) == [("Cats purr.", ""), ("Perhaps cows fly.", "doubtful")]


def test_shadow_mode_says_that_nothing_was_cut():
    console = Console(scoring.guard(mode="shadow"), key=None)
    page = words(console.get(f"/decisions/{console.guard.ask('Pets?').id}"))
    assert "would be cut Cows come" in page and f"from Zanzibar. {scoring.DRAFT}" in page
    assert "The answer that enforcing would serve Cats purr. Dogs bark." in page


def test_json_is_marked_field_by_field(console):
    model = ScriptedModel('{"by": "Eliot", "year": 1874}', ['{"by": "Eliot", "year": 1902}'])
    entry = console.log.get(ask(console.guard, model))
    assert states(entry) == [("Eliot", ""), ("1874", "doubtful")]


@pytest.mark.parametrize("audit", [{}, {"redactor": "tests.audit.test_parts:redact"}])
def test_a_cut_is_struck_out_and_named_with_its_rival(audit):
    console = Console(scoring.guard(audit=audit), key=None)
    draft = "# Pets\n\nCats purr.\n\n| Pet | Home |\n|---|---|\n| cow | Zanzibar |\n| dog | here |"
    id = console.guard.check("Pets?", draft, context="Cows come from Devon.").id
    page = console.get(f"/decisions/{id}")
    assert re.findall("<del>(.*?)</del>", page.text)[1:] == ["cow", "Zanzibar"]
    assert "Contradicted by passage 1 Cows come from Devon." in words(page)
    changes, served = words(page).split("Question")[0].split(" Pets ")
    assert "the draft, with 1 part cut" in changes and "Zanzibar" in changes
    assert "dog here" in served and "Zanzibar" not in served


def test_a_released_entry_without_offsets_is_marked(console):
    entry = console.log.get(console.allowed(answer="Eliot wrote it. It is from 1874."))
    parts = (PartScore("sentence 1", "It is from 1874.", 1),)
    assert states(entry.model_copy(update={"parts": parts})) == [
        ("Eliot wrote it.", ""),
        ("It is from 1874.", "doubtful"),
    ]


def test_a_stronger_models_cut_is_not_drawn_in_the_first_draft():
    rules = policies.on_disagreement("escalate", to={"provider": "openai", "name": "large"})
    served = guard(rules=rules, escalate_to=guessing("Nowhere"))
    entry = served.audit.get(ask(served, guessing("Zanzibar")))
    decision = entry.decision.model_copy(update={"removed": ((0, 7),)})
    assert states(entry.model_copy(update={"decision": decision})) == [("Zanzibar", "doubtful")]


@pytest.mark.parametrize("is_named", [True, False])
def test_the_question_comes_before_its_passages(is_named):
    console, question = Console(desk("trim"), key=None), "How do I return a kettle?"
    inline = "Context:\n{}\n\nQuestion: {}".format("\n\n".join(PASSAGES), question)
    asked = {"question": question, "context": PASSAGES} if is_named else {"question": inline}
    page = console.get(f"/decisions/{console.guard.check(answer=ANSWER, **asked).id}")
    assert re.search(r'question"[^>]*>(.*?)</p>', page.text, re.DOTALL)[1] == question
    assert "<details open" not in page.text and 'id="passage-1"' in page.text


def test_marked_parts_are_stored_and_the_rest_is_released():
    console = Console(desk(), key=None)
    id = console.guard.check("How do I return a kettle?", ANSWER, context=PASSAGES).id
    wrong = ticked(MADE_UP)
    assert set(wrong) < set(boxes(console.get("/review")))
    preview = console.get(f"/review/{id}/rest", wrong=wrong)
    for _ in range(2):
        assert console.post(f"/review?id={id}", verdict="trim", wrong=wrong).status_code == 200
    outcome = console.log.outcome(id)
    assert outcome.status == "trimmed"
    assert outcome.text == f"{ANSWER.replace(f'{MADE_UP} ', '')}\n\n{scoring.NOTE}"
    assert words(preview) in words(console.get(f"/decisions/{id}")).split("the caller got")[1]
    assert console.log.get(id).spans == (span_of(MADE_UP),)
    assert "labelled wrong" in console.get(f"/decisions/{id}").text


@pytest.mark.parametrize(
    ("verdict", "wrong", "message"),
    [
        ("trim", [], "mark the parts that are wrong"),
        ("trim", [f"0-{len(ANSWER)}"], "nothing of substance"),
        ("trim", ["0-99999"], "no stretch of the draft"),
        ("trim", ["the first"], "cannot be used"),
        ("approve", ticked(MADE_UP), "Unmark it"),
    ],
)
def test_marks_that_do_not_fit_the_verdict_save_nothing(verdict, wrong, message):
    console = Console(desk(), key=None)
    id = console.guard.check("How do I return a kettle?", ANSWER, context=PASSAGES).id
    page = console.post(f"/review?id={id}", verdict=verdict, wrong=wrong, note="Mine")
    assert page.status_code == 400 and message in page.text and "Mine" in page.text
    assert console.log.outcome(id).status == "pending"


def test_a_spot_check_of_a_trimmed_answer_is_labelled_by_part():
    console = Console(scoring.guard(review={"spot_check": 1}), key=None)
    id = console.guard.ask("Pets?").id
    page = console.get("/review")
    assert "Answer Cats purr. Dogs bark. Draft" in words(page) and "Devon" not in page.text
    console.post(f"/review/label?id={id}", correct="true", wrong=boxes(page)[0])
    assert console.log.get(id).spans == (span_of("Cows come from Zanzibar.", scoring.DRAFT),)
    assert console.log.stats()[0].error.wrong == 0


def test_overview_and_policy_check_name_an_outdated_calibration(guardrail):
    path = Path(__file__).parents[1] / "released" / "bb7c217" / "policy.yaml"
    console = Console(Guard(path), key=None)
    assert "guardrail calibrate DATA" in words(console.get("/"))
    assert "guardrail calibrate DATA" in console.log.get(console.allowed()).decision.notes[-1]
    assert "guardrail calibrate DATA" in words(console.get("/"))
    status, out, _ = guardrail("policy", "check", path)
    assert status == 0 and f"guardrail calibrate DATA --policy {path}" in out
