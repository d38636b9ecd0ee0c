"""`eval --from-audit`: the log's decisions are rows, with their messages, probes and labels."""

import json
from pathlib import Path

import pytest

from guardrail import Answer, Guard, InputError, ModelError, Policy, ToolCall
from guardrail.evaluation import evaluate
from guardrail.testing import ScriptedModel, confident, guessing
from guardrail.values.answer import Usage
from tests.calibration.test_grounded import CONTEXT, INVENTED, RAG, RIGHT
from tests.pipeline.streaming import Directed, grounded
from tests.policies import on_disagreement, policy

RELEASED = Path(__file__).parents[1] / "released/bb7c217"


@pytest.fixture
def log():
    for model, app in ((confident("Eliot"), "shop"), (guessing("Eliot"), "quiz")):
        guard = Guard(policy(), model=model)
        for number in range(3):
            decision = guard.ask(f"Who wrote book {number}?", tags={"app": app})
            guard.audit.label(decision.id, app == "shop")
    return guard.audit


@pytest.fixture
def run(guardrail, log):
    Path("new.yaml").write_text(json.dumps(policy(name="new", rules=on_disagreement("warn"))))
    return lambda *args: guardrail("eval", "--policy", "new.yaml", "--json", *args)


def test_another_policy_is_tried_on_the_log_with_no_model(run, log):
    found = json.loads(run("--from-audit")[1])
    assert found["overall"]["actions"] == {"allow": 3, "warn": 3}
    assert found["overall"]["signals"]["disagreement"]["auroc"]["value"] == 1
    assert "not from spot checks" in " ".join(found["notes"])
    assert len(log.list()) == 6


@pytest.mark.parametrize(
    "filters", [["--tag", "app=quiz"], ["--action", "abstain", "--since", "1h"], ["--limit", "3"]]
)
def test_it_takes_the_logs_filters(run, filters):
    assert json.loads(run("--from-audit", *filters)[1])["overall"]["rows"] == 3


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["rows.jsonl", "--from-audit"], "either"),
        (["rows.jsonl", "--since", "1h"], "add --from-audit"),
        (["--from-audit", "--drafted-by", "other"], "no such decision"),
    ],
)
def test_wrong_input_exits_with_2(run, args, message):
    status, _, err = run(*args)
    assert (status, message in err) == (2, True)


def test_stored_drafts_get_the_probes_that_the_log_lacks(log):
    model = confident("Eliot")
    found = evaluate((e.document() for e in log.entries()), policy({"probes": 6}), model=model)
    assert found.overall.actions == {"allow": 6}
    assert [request.purpose for request in model.requests] == ["probe"] * 36


def test_a_draft_is_checked_against_the_messages_that_it_had(tmp_path):
    guard = Guard("rag", model=confident(f"{RIGHT} {INVENTED}"))
    served = guard.ask(
        [{"role": "system", "content": CONTEXT}, {"role": "user", "content": "And?"}]
    )
    evaluate([guard.audit.get(served.id).document()], "rag", out=tmp_path / "out.jsonl")
    again = json.loads((tmp_path / "out.jsonl").read_text())
    assert (again["text"], again["signals"]) == (served.text, served.signals)


def test_a_released_export_is_data():
    assert evaluate(RELEASED / "export.jsonl", RELEASED / "policy.yaml").overall.labelled > 0


def test_a_damaged_decision_is_named(log):
    first, second, *_ = (entry.document() for entry in log.entries())
    del second["probes"]
    with pytest.raises(InputError, match=r"row 2: .* it lacks 'probes'"):
        evaluate([first, second], policy())


def test_a_monitors_verdicts_on_facts_in_the_prompt_need_no_model(guardrail):
    guard = Guard(Policy.load("rag").replace(mode="monitor"), model=confident(RIGHT))
    facts = {"role": "system", "content": f"Answer from this:\n\n{CONTEXT} Rooms cost 90 euros."}
    guard.ask([facts, {"role": "user", "content": "When is breakfast?"}])
    assert guard.flush()

    status, said, error = guardrail("eval", "--from-audit", "--json")

    assert (status, error.count("error")) == (0, 0)
    assert json.loads(said)["overall"]["actions"] == {"allow": 1}


def test_a_csv_export_keeps_the_context_and_the_spans(tmp_path):
    guard, draft = Guard("rag", model=confident(RIGHT)), f"{RIGHT} {INVENTED}"
    served = guard.check("What about my stay?", draft, context=CONTEXT)
    guard.audit.label(served.id, False, spans=served.removed)
    with (tmp_path / "export.csv").open("w", newline="") as file:
        guard.audit.export(file, format="csv")
    found = evaluate(tmp_path / "export.csv", RAG).overall
    assert found.actions == {"trim": 1}
    assert (found.error_unguarded.value, found.error_allowed.value) == (1, 0)


def evaluated(guard):
    return evaluate([entry.document() for entry in guard.audit.entries()], guard.policy).overall


@pytest.mark.parametrize(
    ("draft", "span"),
    [("It is free.", [2, 3]), (Answer("", tool_calls=(ToolCall("pay", '{"sum": 9}'),)), [8, 16])],
    ids=["white space", "tool call"],
)
def test_any_span_that_the_log_took_gives_a_wrong_row(draft, span):
    guard = Guard(grounded(on_tool_call="check"), model=ScriptedModel(draft))
    guard.audit.label(guard.ask("What is the price?", context=CONTEXT).id, False, spans=[span])
    assert evaluated(guard).error_unguarded.value == 1


def test_a_draft_that_was_the_only_call_keeps_its_cost():
    model = ScriptedModel(Answer(RIGHT, usage=Usage(1_000_000, 0)))
    prices, by_words = {"scripted": {"input": 2, "output": 8}}, {"grounding": {"checker": "words"}}
    guard = Guard(grounded(prices=prices, detectors=by_words), model=model)
    guard.ask("What about breakfast?", context=CONTEXT)
    assert evaluated(guard).cost_draft.value == 2


def test_a_draft_that_broke_off_is_no_answer_to_evaluate_replay_or_spot_check():
    watching = grounded(mode="monitor", on_error="allow", review={"spot_check": 1})
    guard = Guard(watching, model=Directed(RIGHT, ModelError("down")))
    with pytest.raises(ModelError):
        list(guard.stream("What is the price?", context=CONTEXT))
    assert (guard.audit.queue(), guard.audit.replay(watching).unchanged) == ([], 1)
    with pytest.raises(InputError, match="has no rows"):
        evaluated(guard)


def test_the_summary_says_that_it_leaves_out_edits_whose_draft_has_no_label():
    facts = "The Pro plan costs $12 per month. It keeps 30 days of history."
    rules = [{"when": {"unsupported": {"above": 0.5}}, "action": "trim"}]
    settings = {"detectors": {"grounding": {"checker": "words"}}, "rules": rules}
    guard = Guard(settings)
    for draft in (facts, f"{facts} Zebras get 75 free llamas."):
        guard.audit.label(guard.check("What does Pro cost?", draft, context=facts).id, True)

    summary = evaluate([entry.document() for entry in guard.audit.entries()], settings).summary

    assert "Right answers altered: 0%, or 0 of 1." in summary
    assert "Left out: 1 row edited, where no label says if the draft was right." in summary
