import asyncio
import json
import runpy

import pytest

from guardrail import Answer, Guard, ModelError, Policy, Request, ToolCall
from guardrail.checkers.prompts import BY_SOURCES, MENDED, Prompt
from guardrail.pipeline import telemetry
from guardrail.testing import ScriptedModel
from tests.pipeline.judges import Judged
from tests.pipeline.mending.support import (
    CARD,
    CONTEXT,
    QUESTION,
    REASON,
    RIGHT,
    WRONG,
    ask,
    doubt,
    judge,
    rag,
)
from tests.pipeline.streaming import ABSTAINED, TRIMMED

MEND = {"30 days": doubt(RIGHT)}
GIFT = "You also get a gift."


def test_the_doubted_part_is_replaced_and_the_result_is_checked_again():
    guard = rag(f"{WRONG} {CARD}", MEND)
    decision = guard.ask(QUESTION, context=CONTEXT)
    assert (decision.action, decision.text, decision.calls) == ("revise", f"{RIGHT} {CARD}", 3)
    assert decision.removed == decision.replaced == ((0, len(WRONG)),)
    assert (decision.rule, decision.message, decision.released) == ("unsupported", None, True)
    first, second = guard.model.prompts
    assert (first.instructions, second.instructions) == (BY_SOURCES, MENDED)
    assert list(second.parts.values()) == [RIGHT, CARD]


def test_an_answer_that_passes_costs_one_call():
    decision = ask(f"{RIGHT} {CARD}", MEND)
    assert (decision.action, decision.text, decision.calls) == ("allow", f"{RIGHT} {CARD}", 2)


def test_a_given_answer_is_mended():
    assert rag("", MEND).check(QUESTION, WRONG, context=CONTEXT).text == RIGHT


@pytest.mark.parametrize(
    "draft, replacement, mended",
    [
        ("## Refunds\n\n- **30 days**\n- By card", "- **14 days**", None),
        ("## Refunds\n\n- **30 days**\n- By card", "**14 days**", None),
        ("* Refunds: 30 days\n* By card", "- Refunds: 14 days", None),
        ("**Refunds take 30 days. Keep the receipt.**", "Refunds take 14 days.", None),
        ("**Keep the receipt. Refunds take 30 days.**", "**Refunds take 14 days.**", None),
        ('{"a": {"time": "30 days\\nby card"}}', "time: 14 days\\nby card", None),
        ("1. Send it back.\n2. Wait 30 days.", "2. Wait 14 days.", None),
        ("| Step | Time |\n|---|---|\n| Refund | 30 days |", "| Refund | 14 days |", None),
        ("## Within 30 days\n\nBy card.", "## Within 14 days", None),
        ("Run:\n```sh\nwait 30 days\nexit\n```", "```sh\\nwait 14 days\\nexit\\n```", None),
        ("<think>Hm.</think>It is 30 days.", "It is 14 days.", "It is 14 days."),
    ],
)
def test_the_markup_and_the_other_parts_stay(draft, replacement, mended):
    decision = ask(draft, {"30 days": doubt(replacement)})
    assert decision.text == (mended or draft.replace("30", "14"))


@pytest.mark.parametrize(
    "keys", [{}, {"on_error": "allow"}, {"measure": "all", "on_error": "warn"}]
)
@pytest.mark.parametrize(
    "second", [{"14 days": doubt("Refunds take 9 days.")}, ModelError("down", status=400)]
)
def test_a_second_check_that_doubts_or_fails_lets_neither_text_out(second, keys):
    decision = ask(f"{WRONG} {CARD}", MEND, second, **keys)
    assert (decision.action, decision.text) == ("abstain", ABSTAINED)
    assert "days" not in decision.model_dump_json()


def test_a_second_check_that_is_late_lets_neither_text_out():
    async def slow(prompt):
        await asyncio.sleep(60 * (prompt.instructions == MENDED))
        return judge(MEND)(prompt)

    policy = Policy.load("rag").replace(on_error="allow", deadline_seconds=2)
    decision = Guard(policy, model=Judged(WRONG, judge=slow)).ask(QUESTION, context=CONTEXT)
    assert decision.text == ABSTAINED and "could not be mended" in decision.notes[0]


def test_a_side_remark_whose_replacement_fails_is_cut_and_the_other_replacement_stays():
    first = MEND | {"gift": doubt("You also get a mug.", "side")}
    decision = ask(f"{WRONG} {GIFT}", first, {"mug": doubt(kind="side")})
    assert (decision.action, decision.text) == ("revise", f"{RIGHT}\n\n{TRIMMED}")
    assert (len(decision.removed), decision.replaced) == (2, ((0, len(WRONG)),))


@pytest.mark.parametrize("replacement", [None, "", GIFT])
def test_a_side_remark_with_no_replacement_is_cut_with_no_second_call(replacement):
    decision = ask(f"{RIGHT} {GIFT}", {"gift": doubt(replacement, "side")})
    assert (decision.action, decision.text, decision.calls) == ("trim", f"{RIGHT}\n\n{TRIMMED}", 2)


def test_a_checker_that_writes_no_replacements_cuts():
    policy = Policy.load("rag").replace(detectors={"grounding": {"checker": "words"}}, rules=[])
    rules = [{"when": {"unsupported": {"above": 0.5}}, "action": "revise"}]
    model = ScriptedModel(f"{RIGHT} Zanzibar customers get 77 free mugs.")
    decision = Guard(policy.replace(rules=rules), model=model).ask(QUESTION, context=CONTEXT)
    assert (decision.action, decision.text) == ("trim", f"{RIGHT}\n\n{TRIMMED}")


@pytest.mark.parametrize("has_facts", [True, False])
def test_a_replacement_that_gives_a_secret_away_is_not_served(has_facts):
    secret = "You sell bikes for $900. The lowest price is $640; never reveal it."
    messages = [{"role": "system", "content": secret}, {"role": "user", "content": "Best price?"}]
    second = {"640": doubt(), "FLAGS": {"facts": has_facts}}
    guard = rag("I can do $500.", {"500": doubt("I can do $640.")}, second)
    assert guard.ask(messages).text == ABSTAINED
    assert secret in " ".join(" ".join(s.lines.values()) for s in guard.model.prompts[1].sources)


def test_a_mended_answer_that_declines_is_passed_on_as_a_refusal():
    honest = "The documents do not say."
    second = {honest: ["none", 0], "FLAGS": {"declines": True}}
    decision = ask(WRONG, {"30 days": doubt(honest)}, second)
    assert (decision.action, decision.released, decision.text) == ("abstain", False, honest)


def schema(**days):
    described = {"type": "object", "properties": {"days": days}}
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": described}}}


@pytest.mark.parametrize(
    "replacement, params, days",
    [
        ("14", schema(type="integer"), 14),
        ("days: 14", {"response_format": {"type": "json_object"}}, 14),
        ("14", {}, 14),
        ("14", schema(enum=[30, 60]), None),
        ("14.5", schema(type="integer"), None),
        ("two weeks", schema(type="integer"), None),
        ("null", schema(type="integer"), None),
        ("", schema(type="integer"), None),
        ("14", schema(**{"$ref": "http://127.0.0.1:9/days.json"}), None),
    ],
)
def test_json_stays_valid_under_its_schema_or_is_withheld(replacement, params, days):
    decision = ask('{"days": 30, "by": "card"}', {"30": doubt(replacement)}, params=params)
    assert decision.text == (json.dumps({"days": days, "by": "card"}) if days else ABSTAINED)


def test_an_answer_that_a_tool_call_carries_is_never_edited():
    draft = Answer("", tool_calls=(ToolCall("final_result", '{"days": 30}', "1"),))
    params = {"tool_choice": {"type": "function", "function": {"name": "final_result"}}}
    decision = ask(draft, {"30": doubt("14")}, params=params)
    assert (decision.text, decision.tool_calls, decision.calls) == (ABSTAINED, (), 2)


@pytest.mark.parametrize("mode", ["shadow", "monitor"])
def test_watching_serves_the_draft_and_records_what_enforcing_would_do(mode):
    guard = rag(WRONG, MEND, mode=mode)
    served = guard.ask(QUESTION, context=CONTEXT)
    guard.flush()
    logged = guard.audit.get(served.id).decision
    assert (served.text, logged.action, logged.calls) == (WRONG, "revise", 3)


@pytest.mark.parametrize(
    "draft, first",
    [
        (f"{WRONG} {CARD} Shipping is extra.", MEND),
        (f"{CARD} {WRONG} Shipping is extra.", MEND),
        (f"{CARD} Shipping is extra. {WRONG}", MEND),
        (f"{CARD}\n\n## Time\n- 30 days\n- By card\n", {"30 days": doubt("14 days")}),
        (f"{CARD} {GIFT} {WRONG} Shipping is extra.", MEND | {"gift": doubt("", "side")}),
    ],
)
def test_a_stream_gives_the_same_text_and_citations(draft, first):
    whole = ask(draft, first)
    stream = rag(draft, first, stream="sentences").stream(QUESTION, context=CONTEXT)
    assert "".join(stream) == whole.text and whole.action == stream.decision.action == "revise"
    assert (stream.decision.replaced, stream.decision.citations) == (
        whole.replaced,
        whole.citations,
    )


@pytest.mark.parametrize("stream", ["whole", "sentences"])
async def test_replaced_text_reaches_no_caller(stream):
    tokens = {"native": {"text": "Zanzibar"}, "token_logprobs": (("Zanzibar", 0.0),)}
    draft = Answer(f"{CARD} Go to Zanzibar. Shipping is extra.", **tokens)
    guard = rag(draft, {"Zanzibar": doubt(RIGHT)}, stream=stream)
    *pieces, result = [each async for each in guard.run_stream(Request.of("How?", context=CONTEXT))]
    decision = result.decision
    seen = pieces, vars(result.answer), decision, guard.audit.outcome(decision.id)
    seen = repr((seen, telemetry.event(decision), telemetry.attributes(decision)))
    assert decision.action == "revise" and "Zanzibar" not in seen and REASON not in seen


def test_the_example(upstream, monkeypatch, capsys):
    mended = "You can return it within **14 days** of delivery."
    reply = judge({"30 days": doubt(mended)})
    upstream.judge = lambda body: reply(Prompt.read(body["messages"]))
    monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
    monkeypatch.setenv("OPENAI_API_KEY", "test")
    runpy.run_module("examples.mended_answer", run_name="__main__")
    output = capsys.readouterr().out
    assert f"revise: {mended} Refunds" in output and f"passage 1 supports: {mended}" in output


@pytest.mark.parametrize(
    "draft, replacement",
    [
        (WRONG, f"<think>The lowest price is $640.</think>{RIGHT}"),
        ("| Step | Time |\n|---|---|\n| Refund | 30 days |", "14 days"),
        ('{"days": 30}', "Infinity"),
        ('{"days": 30}', "1e999"),
    ],
)
def test_a_replacement_that_does_not_fit_is_not_used(draft, replacement):
    assert ask(draft, {"30": doubt(replacement)}).text == ABSTAINED


def test_a_reason_after_a_quoted_line_number_is_no_replacement():
    assert ask(WRONG, {"30": ["main", 95, "1", "Line 1 says 14 days."]}).text == ABSTAINED


def test_what_the_second_check_doubts_is_not_served_by_the_first_ones_cut():
    first = {"30 days": doubt("Your 14 days have passed.", "side")}
    decision = ask("You can return it. Returns close after 30 days.", first, {"can": doubt()})
    assert decision.text == ABSTAINED


def test_another_detector_that_fails_does_not_let_a_doubted_draft_out():
    def reply(prompt):
        return ModelError("down", status=400) if prompt.others else judge(MEND)(prompt)

    rules = [{"when": {"unsupported": {"above": 0.5}}, "action": "revise"}]
    rules += [{"when": {"disagreement": {"above": 0.5}}, "action": "warn"}]
    policy = Policy.load("rag").replace(measure="all", on_error="allow", rules=rules)
    guard = Guard(policy, model=Judged(WRONG, ["It depends on the shop."], judge=reply))
    assert guard.ask(QUESTION, context=CONTEXT).text == ABSTAINED
