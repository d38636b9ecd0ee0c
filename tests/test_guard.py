import asyncio
import copy
import json
import logging
import math
import multiprocessing
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import structlog
from structlog.testing import LogCapture

from guardrail import (
    Answer,
    AuditError,
    Guard,
    InputError,
    Measurement,
    ModelError,
    PolicyError,
    ToolCall,
)
from guardrail.testing import ScriptedModel, confident, guessing
from tests.policies import on_disagreement, policy

QUESTION = "Who wrote Middlemarch?"
SECRET = "Zanzibar"


def test_stable_answer_is_released_and_recorded():
    guard = Guard(policy(), model=confident("George Eliot"))
    decision = guard.ask(QUESTION, user="u17", tags={"app": "helpdesk"})
    assert (decision.action, decision.text, decision.checked) == ("allow", "George Eliot", True)
    assert (decision.calls, decision.probes_used) == (5, 4)
    assert decision.signals["instability"] == pytest.approx(0, abs=1e-9)
    assert guard.audit.get(decision.id).draft == "George Eliot"


@pytest.mark.parametrize("action", ["abstain", "refuse", "escalate"])
def test_withheld_draft_is_in_the_audit_log_and_nowhere_else(action, caplog, capsys):
    caplog.set_level(logging.INFO)
    events = LogCapture()
    guard = Guard(
        policy(rules=on_disagreement(action, message="Ask a librarian.")),
        model=guessing(SECRET),
        logger=structlog.wrap_logger(None, processors=[events]),
    )
    decision = guard.ask(QUESTION)
    assert (decision.action, decision.text, decision.released) == (
        action,
        "Ask a librarian.",
        False,
    )
    assert decision.reason == 'Rule "unstable" matched: disagreement 1 is above 0.5.'
    assert decision.awaits_review == (action == "escalate")
    assert [(e["event"], e["action"]) for e in events.entries] == [("guardrail.decision", action)]
    seen = decision.model_dump_json() + caplog.text + str(events.entries) + str(capsys.readouterr())
    assert SECRET not in seen and "Quartz" not in seen
    assert guard.audit.get(decision.id).draft == SECRET


def test_warning_adds_its_caveat_but_leaves_json_parsable():
    guard = Guard(
        policy(rules=on_disagreement("warn", message="Check.")), model=guessing('{"a": 1}')
    )
    assert guard.ask(QUESTION).text == '{"a": 1}\n\nCheck.'
    structured = guard.ask(QUESTION, params={"response_format": {"type": "json_object"}})
    assert (json.loads(structured.text), structured.message) == ({"a": 1}, "Check.")


def test_shadow_mode_records_the_action_and_serves_the_draft():
    guard = Guard(policy(mode="shadow", rules=on_disagreement("escalate")), model=guessing(SECRET))
    decision = guard.ask(QUESTION)
    assert (decision.action, decision.text, decision.awaits_review) == ("escalate", SECRET, False)


def test_draft_is_never_swapped_for_what_the_probes_agree_on():
    model = ScriptedModel("Dickens", ["George Eliot"])
    assert Guard(policy(), model=model).ask(QUESTION).action == "abstain"
    assert Guard(policy(rules=[]), model=model).ask(QUESTION).text == "Dickens"


def test_check_judges_the_given_answer_without_drafting():
    guard = Guard(policy(), model=confident("George Eliot"))
    right, wrong = guard.check(QUESTION, "It was George Eliot."), guard.check(QUESTION, "Dickens")
    assert (right.text, right.calls, wrong.action) == ("It was George Eliot.", 4, "abstain")


def test_replications_ask_each_wording_several_times():
    model = ScriptedModel("Eliot", ["Eliot", "Dickens", "Eliot"])
    decision = Guard(policy({"probes": 3, "replications": 3}), model=model).ask(QUESTION)
    prompts = [request.prompt for request in model.requests]
    assert [prompts.count(prompt) for prompt in set(prompts)] == [3] * 4
    assert 0 < decision.signals["instability"] < 1


@pytest.mark.parametrize("draft, probes", [("", [""]), ("Eliot", [" "]), ("", ["Eliot"])])
def test_empty_answers_are_a_failed_check(draft, probes):
    decision = Guard(policy(on_error="refuse"), model=ScriptedModel(draft, probes)).ask(QUESTION)
    assert (decision.action, decision.checked) == ("refuse", False)
    assert "empty" in decision.error


def test_cut_off_draft_is_said_in_the_decision():
    model = ScriptedModel(Answer("George", finish_reason="length"))
    assert Guard(policy(), model=model).ask(QUESTION).truncated


class Fixed:
    signals = ("odd",)

    def __init__(self, value=0.0):
        self.value = value

    async def measure(self, inquiry):
        if self.value is None:
            raise ValueError(inquiry.draft.text)
        return Measurement({"odd": self.value})


@pytest.mark.parametrize("value", [math.nan, math.inf, None])
def test_broken_detector_is_an_error_and_never_a_pass(value):
    guard = Guard({"detectors": {"mine": Fixed(value)}}, model=confident(SECRET))
    decision = guard.ask(QUESTION)
    assert (decision.action, decision.checked) == ("abstain", False)
    assert SECRET not in decision.model_dump_json()
    assert guard.audit.get(decision.id).decision.error == decision.error


def test_own_perturber_and_similarity_are_used():
    async def numbered(question, count):
        return [f"{question} (take {n})" for n in range(count)]

    def all_agree(texts, question):
        return [[1] * len(texts)] * len(texts)

    model = guessing("Eliot")
    guard = Guard(policy({"perturber": numbered, "similarity": all_agree}), model=model)
    assert guard.ask(QUESTION).signals["disagreement"] == 0
    assert f"{QUESTION} (take 3)" in [request.prompt for request in model.requests]


@pytest.mark.parametrize(
    "options",
    [
        {"perturber": lambda question, count: [question.upper()] * count},
        {"similarity": lambda texts, question: [[math.nan] * len(texts)] * len(texts)},
        {"similarity": lambda texts, question: [1]},
    ],
)
def test_plug_in_that_observes_nothing_fails_the_check(options):
    decision = Guard(policy(options), model=confident("Eliot")).ask(QUESTION)
    assert (decision.action, decision.checked) == ("abstain", False)


def test_error_of_a_model_function_is_recorded_and_quotes_nothing():
    def parser(messages):
        raise ValueError(f"could not parse {SECRET}")

    guard = Guard(policy(on_error="allow"), model=parser)
    with pytest.raises(ModelError, match="parser raised ValueError") as caught:
        guard.ask(QUESTION)
    assert SECRET not in "".join(traceback.format_exception(caught.value)) + str(vars(caught.value))
    assert caught.value.__context__ is None
    assert not guard.audit.get(caught.value.decision_id).decision.released


def test_nothing_is_released_without_its_audit_row(tmp_path):
    (tmp_path / "file").touch()
    guard = Guard(policy(), model=confident(SECRET), audit=f"sqlite:///{tmp_path}/file/audit.db")
    with pytest.raises(AuditError) as caught:
        guard.ask(QUESTION)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "question, details, cause",
    [
        (" \n", {}, "empty"),
        ([], {}, "no question"),
        (7, {}, "not int"),
        (["hello"], {}, "message 1"),
        ([{"role": "usr", "content": "Hi"}], {}, 'Did you mean "user"'),
        ([{"role": "user", "content": [{"type": "text"}]}], {}, "a part must"),
        ("word " * 100_000, {}, "limits.prompt_chars"),
        (QUESTION, {"params": {"n": 2}}, "one whole answer"),
        (QUESTION, {"reword": "elsewhere"}, "not in the last user message"),
        (QUESTION, {"images": "cat.png"}, "a list"),
        (QUESTION, {"params": 3}, "mapping"),
        (QUESTION, {"tags": ["a"]}, "mapping"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_refused_before_any_call(question, details, cause):
    model = confident("Eliot")
    with pytest.raises(InputError, match=cause):
        Guard(policy(), model=model).ask(question, **details)
    assert model.requests == []


def test_nul_and_lone_surrogates_do_not_lose_the_decision():
    guard = Guard(policy(), model=confident("El\0iot \ud800"))
    decision = guard.ask("Who\0 wrote \udfff it?", user="\ud800", tags={"\0": "\ud800"})
    assert json.loads(decision.model_dump_json())["text"] == "El\0iot \ufffd"
    assert guard.audit.get(decision.id).draft == "El\0iot \ufffd"


def test_policy_without_a_model_says_what_to_add():
    with pytest.raises(PolicyError, match="names no model"):
        Guard(policy()).ask(QUESTION)


CALL = ToolCall("search", '{"q": "Middlemarch"}', "call-1")
TOOLS = {"tools": [{"type": "function", "function": {"name": "search"}}]}


def test_tool_call_is_passed_on_without_probes_or_the_text_beside_it():
    model = ScriptedModel(Answer(SECRET, tool_calls=(CALL,)))
    decision = Guard(policy(), model=model).ask(QUESTION, params=TOOLS)
    assert (decision.action, decision.checked, decision.calls) == ("allow", False, 1)
    assert (decision.text, decision.tool_calls) == ("", (CALL,))


@pytest.mark.parametrize(
    "keys, params",
    [
        ({"on_tool_call": "check"}, TOOLS),
        ({}, TOOLS | {"tool_choice": {"type": "function", "function": {"name": "search"}}}),
    ],
)
def test_checked_tool_call_is_withheld_when_its_arguments_move(keys, params):
    draft, other = (
        Answer("", tool_calls=(c,)) for c in (CALL, ToolCall("search", '{"q": "Emma"}'))
    )
    stable = Guard(policy(**keys), model=ScriptedModel(draft)).ask(QUESTION, params=params)
    moving = Guard(policy(**keys), model=ScriptedModel(draft, [other])).ask(QUESTION, params=params)
    assert (stable.checked, stable.tool_calls) == (True, (CALL,))
    assert (moving.action, moving.tool_calls) == ("abstain", ())


ESCALATING = policy(rules=on_disagreement("escalate", to={"provider": "openai", "name": "big"}))


def test_escalation_releases_the_stronger_models_guarded_answer():
    guard = Guard(ESCALATING, model=guessing(SECRET), escalate_to=confident("George Eliot"))
    decision = guard.ask(QUESTION)
    assert (decision.action, decision.text, decision.calls) == ("escalate", "George Eliot", 10)
    assert (decision.released, decision.escalation.action) == (True, "allow")
    assert SECRET not in decision.model_dump_json()


@pytest.mark.parametrize("stronger", [guessing(SECRET), ScriptedModel(ModelError("down"))])
def test_escalation_that_does_not_help_releases_nothing(stronger):
    decision = Guard(ESCALATING, model=guessing(SECRET), escalate_to=stronger).ask(QUESTION)
    assert (decision.released, decision.text) == (False, "I am not sure enough to answer that.")
    assert SECRET not in decision.model_dump_json()


def test_escalation_does_not_run_a_hosted_tool_again():
    first, stronger = guessing(SECRET), confident("George Eliot")
    own = {"type": "function", "function": {"name": "lookup"}}
    guard = Guard(ESCALATING, model=first, escalate_to=stronger)
    decision = guard.ask(QUESTION, params={"tools": [{"type": "mcp"}, own]})
    assert first.requests[0].params["tools"] == [{"type": "mcp"}, own]
    assert [request.params["tools"] for request in stronger.requests] == [[own]] * 5
    assert "without the provider's own tools" in decision.notes[-1]


def test_escalation_target_can_have_a_policy_of_its_own(tmp_path, upstream):
    (tmp_path / "big.yaml").write_text(json.dumps(policy({"probes": 1}, name="big")))
    rules = on_disagreement("escalate", to=upstream.model, policy="big.yaml")
    (tmp_path / "small.yaml").write_text(json.dumps(policy(rules=rules)))
    decision = Guard(tmp_path / "small.yaml", model=guessing(SECRET)).ask(QUESTION)
    assert (decision.text, decision.escalation.policy, decision.calls) == ("Paris", "big", 7)


def echo(messages):
    return messages[0]["content"]


async def async_echo(messages):
    return echo(messages)


def about(topic):
    return [{"role": "system", "content": topic}, {"role": "user", "content": QUESTION}]


@pytest.mark.parametrize("model", [echo, async_echo])
async def test_blocking_and_async_calls_work_side_by_side_inside_a_running_loop(model):
    guard = Guard(policy(), model=model)
    topics = [f"topic{n}" for n in range(12)]
    assert guard.ask(about("alone")).text == "alone"
    with ThreadPoolExecutor(6) as pool:
        assert [d.text for d in pool.map(guard.ask, map(about, topics))] == topics
    assert [d.text for d in await asyncio.gather(*map(guard.aask, map(about, topics)))] == topics


def test_blocking_call_works_under_uvloop_and_inside_another_guard():
    uvloop = pytest.importorskip("uvloop")
    inner = Guard(policy(), model=echo)

    async def outer(messages):
        return inner.ask(messages).text

    async def main():
        return Guard(policy(), model=outer).ask(about("nested")).text

    assert uvloop.run(main()) == "nested"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_guard_that_was_used_before_a_fork_works_in_the_child(upstream):
    guard = Guard(policy(model=upstream.model))
    guard.ask(QUESTION)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(guard.ask(QUESTION).id), daemon=True)
    child.start()
    assert guard.audit.get(results.get(timeout=60)).draft == "Paris"
    child.join()


def test_callers_messages_stay_as_they_were():
    def vandal(messages):
        messages[0]["content"] = "changed"
        return "Eliot"

    messages = about("original")
    before = copy.deepcopy(messages)
    Guard(policy(), model=vandal).ask(messages)
    assert messages == before


def test_core_is_silent_and_leaves_heavy_libraries_and_global_state_alone():
    program = f"""
import logging, sys
from guardrail import Guard
Guard({policy()}, model=lambda messages: "Eliot").ask("Who wrote it?")
assert not {{"torch", "langchain_core", "openai", "sklearn"}} & set(sys.modules)
assert not logging.root.handlers
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")
