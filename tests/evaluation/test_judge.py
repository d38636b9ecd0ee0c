"""Who judges in an evaluation, and when a recorded verdict takes the place of a call."""

import json
from pathlib import Path

import pytest

from guardrail import Guard, InputError, ModelError, PolicyError
from guardrail.evaluation import evaluate
from guardrail.testing import ScriptedModel
from tests.calibration.rows import recorded
from tests.pipeline.streaming import (
    CONTEXT,
    HISTORY,
    INVENTED,
    PRICE,
    QUESTION,
    SUPPORT,
    grounded,
)
from tests.policies import policy
from tests.upstream import is_judging

WAYS_OUT = r"Give a model.*--model.*or choose a local checker"
ASKED = {"question": QUESTION, "context": CONTEXT}
ROWS = [
    {**ASKED, "id": 1, "response": f"{PRICE} {HISTORY}", "correct": True},
    {**ASKED, "id": 2, "response": f"{PRICE} {INVENTED}", "correct": False},
]
WITHOUT_CONTEXT = {"question": "Who wrote Middlemarch?", "response": "George Eliot wrote it."}


def judge(name="judge", **keys):
    return ScriptedModel(AssertionError("no draft or probe is needed"), name=name, **keys)


def written(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def decided(path):
    return [(row["action"], row["signals"], row["probes_used"]) for row in written(path)]


def as_file(rows):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "rows.jsonl"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def provider(upstream, monkeypatch):
    """The preset's model, which could be reached."""
    monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
    monkeypatch.setenv("OPENAI_API_KEY", "a key that would be accepted")
    return upstream


def test_the_model_that_is_passed_judges(provider):
    model = judge()
    overall = evaluate(ROWS, "rag", model=model).overall
    assert (overall.actions, overall.calls.value) == ({"allow": 1, "trim": 1}, 1)
    assert [request.purpose for request in model.requests] == ["aside", "aside"]
    assert provider.requests == []


def test_the_model_on_the_command_line_judges(guardrail, upstream):
    named = ("--model", "mine", "--base-url", upstream.url)
    status, said, _ = guardrail("eval", as_file(ROWS), "--policy", "rag", "--json", *named)
    assert (status, json.loads(said)["overall"]["actions"]) == (0, {"allow": 1, "trim": 1})
    assert [(body["model"], is_judging(body)) for body in upstream.requests] == [("mine", True)] * 2


@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize(
    "rows",
    [ROWS, [WITHOUT_CONTEXT], [*[ASKED] * 3, *ROWS], [ROWS[0] | {"recording": {}}]],
    ids=["given", "no context", "after rows to draft", "recorded"],
)
def test_with_no_model_nothing_is_sent_to_the_presets(rows, is_kept, out, provider):
    with pytest.raises(PolicyError, match=WAYS_OUT):
        evaluate(rows, "rag", concurrency=1, out=out if is_kept else None)
    assert provider.requests == []


def test_a_lone_question_is_shown_to_the_judge_and_then_plays_back(out):
    model = ScriptedModel(WITHOUT_CONTEXT["response"], name="judge")
    live = evaluate([WITHOUT_CONTEXT], "rag", model=model, out=out).overall
    assert model.requests[0].purpose == "aside"
    assert written(out)[0]["signals"]["has_context"] == 0
    played = evaluate(out, "rag").overall
    assert (played.actions, played.calls, played.failed) == (live.actions, live.calls, 0)


def test_the_command_names_the_two_ways_out(guardrail, provider):
    status, _, error = guardrail("eval", as_file(ROWS), "--policy", "rag")
    error = " ".join(error.split())
    assert status and "Give a model" in error and "choose a local checker" in error
    assert provider.requests == []


def test_a_presets_model_judges_what_it_drafts(provider):
    provider.reply = lambda body: f"{PRICE} {INVENTED}"
    assert evaluate([ASKED], "rag").overall.actions == {"trim": 1}
    assert list(map(is_judging, provider.requests)) == [False, True]


def probed():
    """Rows with probes and no verdicts, in sentences that only a judge can compare."""
    rows = recorded(8)
    for row in rows:
        row["response"] = "It was written by Eliot."
        for number, variant in enumerate(row["variants"]):
            opening = ("Surely", "Clearly", "Plainly", "Really", "Truly")[number]
            variant["responses"] = [f"{opening} it was written by {variant['responses'][0]}."]
    return rows


@pytest.mark.parametrize("measure", ["all", "as_needed"])
def test_recorded_probes_get_verdicts_once(measure, out, tmp_path):
    judged, model = policy({"probes": 5, "checker": "model"}, measure=measure), judge()
    with pytest.raises(PolicyError, match=WAYS_OUT):
        evaluate(probed(), judged)
    first = evaluate(probed(), judged, model=model, out=out).overall
    then = decided(out)
    assert first.actions.keys() == {"allow", "abstain"}
    assert {request.purpose for request in model.requests} == {"aside"}
    kept = [v for row in written(out) for v in row["variants"] if v.get("kind")]
    assert len(kept) == len(model.requests) >= 8
    assert (first.probes.value < 5) is (measure == "as_needed")

    assert evaluate(out, judged, out=tmp_path / "again.jsonl").overall == first
    assert decided(tmp_path / "again.jsonl") == then
    idle = judge()
    assert evaluate(probed(), judged, model=idle, out=out).overall == first
    assert (decided(out), idle.requests) == (then, [])


def test_given_rows_are_judged_once(out):
    first, idle = evaluate(ROWS, "rag", model=judge(), out=out).overall, judge()
    assert evaluate(out, "rag").overall == first
    assert evaluate(ROWS, "rag", model=idle, out=out).overall == first
    assert idle.requests == []


def test_a_run_that_paid_for_nothing_can_be_written_over(out, tmp_path):
    evaluate(ROWS, "rag", model=judge(), out=out)
    for settings in ("rag", grounded("warn")):
        evaluate(out, settings, out=tmp_path / "again.jsonl")
    assert [row["action"] for row in written(tmp_path / "again.jsonl")] == ["allow", "warn"]


@pytest.mark.parametrize("reply", ["Looks fine.", '{"id": 1, "parts": []}', ModelError("down")])
def test_a_judge_that_failed_fails_again_from_the_recording(reply, out):
    first = evaluate(ROWS, grounded(), model=judge(judge=[reply]), out=out).overall
    assert first.actions == {"abstain": 2}
    assert evaluate(out, grounded()).overall == first


def test_a_second_try_is_played_back_as_two_calls(out):
    class Stumbling(ScriptedModel):
        def _reply_to(self, request):
            return "Looks fine." if len(self.requests) == 1 else super()._reply_to(request)

    first = evaluate(ROWS[1:], grounded(), model=Stumbling(""), out=out).overall
    assert (first.actions, first.calls.value) == ({"trim": 1}, 2)
    assert evaluate(out, grounded()).overall == first


@pytest.mark.parametrize(
    "edit, action",
    [
        ({"context": [f"{PRICE} {SUPPORT}"]}, "trim"),
        ({"system": "The Pro plan is sold in Oslo only."}, "allow"),
        ({"response": f"{PRICE} {INVENTED}"}, "trim"),
        ({"response": PRICE}, "allow"),
    ],
    ids=["context", "instructions", "response", "shortened response"],
)
def test_a_verdict_does_not_outlast_an_edit(edit, action, out, tmp_path):
    evaluate(ROWS[:1], "rag", model=judge(), out=out)
    edited, model, again = [written(out)[0] | edit], judge(), tmp_path / "again.jsonl"
    with pytest.raises(PolicyError, match="row 1 has no recorded verdicts"):
        evaluate(edited, "rag")
    overall = evaluate(edited, "rag", model=model, out=again).overall
    assert (overall.actions, overall.calls.value) == ({action: 1}, 1)
    (request,) = model.requests
    assert "could not be used" not in request.prompt
    assert evaluate(again, "rag").overall == overall


@pytest.mark.parametrize("rows", [ROWS, [row | {"recording": {}} for row in ROWS]])
def test_a_run_does_not_resume_under_another_judge(rows, out):
    evaluate(rows, "rag", model=judge(), out=out)
    then = out.read_text()
    with pytest.raises(InputError, match="another model"):
        evaluate(rows, "rag", model=judge("other"), out=out)
    assert out.read_text() == then


@pytest.mark.parametrize("is_logged", [False, True])
def test_a_judge_that_the_checker_names_gives_its_own_verdicts(is_logged, upstream, out, tmp_path):
    if is_logged:
        guard = Guard(grounded(), model=ScriptedModel(ROWS[1]["response"]))
        rows = [guard.audit.get(guard.ask(QUESTION, context=CONTEXT).id).document()]
    else:
        evaluate(ROWS[1:], grounded(), model=judge(), out=out)
        rows = written(out)
    named = grounded(
        detectors={"grounding": {"checker": {"name": "model", "model": upstream.model}}}
    )
    assert evaluate(rows, named, out=tmp_path / "again.jsonl").overall.actions == {"trim": 1}
    assert evaluate(tmp_path / "again.jsonl", named).overall.actions == {"trim": 1}
    assert list(map(is_judging, upstream.requests)) == [True]


@pytest.mark.parametrize("action", ["trim", "abstain"])
def test_a_streams_verdicts_serve_its_row_of_the_log(action, guardrail):
    sentences = f"{PRICE} {HISTORY} {INVENTED} {SUPPORT} {PRICE}"
    streamed = grounded(action, stream="sentences")
    guard = Guard(streamed, model=ScriptedModel(sentences, pause=0.01))
    list(guard.stream(QUESTION, context=CONTEXT))
    (entry,) = guard.audit.entries()
    assert len(entry.probes) > 1
    Path("desk.yaml").write_text(json.dumps(grounded(action)))
    status, said, error = guardrail("eval", "--from-audit", "--policy", "desk.yaml", "--json")
    assert status == 0, error
    assert json.loads(said)["overall"]["actions"] == {action: 1}
