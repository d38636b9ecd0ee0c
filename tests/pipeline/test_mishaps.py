"""Set-up that fails, scoring that runs late, and answers that come as tool calls."""

import asyncio
import gc
import threading

import pytest

from guardrail import Guard
from guardrail.base.concurrency import in_thread
from guardrail.base.errors import ModelError
from guardrail.detectors.contract import Measurement
from guardrail.testing import ScriptedModel, confident
from guardrail.text.reading import read
from guardrail.text.similarity import AddedWords
from guardrail.values.answer import Answer, ToolCall
from tests.policies import policy

ASKED = "Who wrote Middlemarch?"


class Unready(ScriptedModel):
    failures = 1

    async def prepare(self):
        if self.failures:
            self.failures -= 1
            raise OSError("no weights at /secret")


def test_a_model_that_cannot_be_prepared_gives_a_typed_error_and_a_row():
    model = Unready("George Eliot")
    guard = Guard(policy(), model=model)
    with pytest.raises(ModelError, match=r"prepare\(\) raised OSError") as raised:
        guard.ask(ASKED)
    assert (raised.value.status, model.requests) == (503, [])
    assert "/secret" not in str(raised.value)
    assert "/secret" in guard.audit.get(raised.value.decision_id).failure
    assert guard.ask(ASKED).action == "allow"


class UnreadyDetector:
    signals = ("doubt",)

    async def prepare(self):
        raise OSError

    async def measure(self, inquiry):
        return Measurement({"doubt": 0})


def test_shadow_mode_serves_the_draft_though_a_detector_cannot_be_prepared():
    settings = {"detectors": {"mine": UnreadyDetector()}, "mode": "shadow"}
    decision = Guard(settings, model=confident("George Eliot")).ask(ASKED)
    assert (decision.text, decision.checked) == ("George Eliot", False)
    assert decision.error == "prepare() raised OSError"


@pytest.mark.parametrize(
    "draft, keys",
    [
        ("", {}),
        ("<think>Hm", {}),
        ("George Eliot", {"budget": {"request": {"calls": 0}}}),
        (Answer("Wait.", tool_calls=(ToolCall("search", "{broken"),)), {"on_tool_call": "check"}),
    ],
)
def test_shadow_mode_serves_what_could_not_be_checked(draft, keys):
    model = ScriptedModel(draft, [ModelError("no", status=400)])
    decision = Guard(policy(mode="shadow", **keys), model=model).ask(ASKED)
    assert decision.error and decision.released
    assert decision.text == getattr(draft, "text", draft)


@pytest.mark.parametrize(
    "score",
    [lambda: read("Nobody has read this yet."), lambda: AddedWords()(["Eliot", "Evans"], ASKED)],
    ids=["reading", "comparing"],
)
def test_scoring_stops_at_the_deadline(score):
    decided, ended, steps = threading.Event(), threading.Event(), []

    def slow():
        try:
            decided.wait(30)
            steps.append(score())
        finally:
            ended.set()

    class Slow:
        signals = ("doubt",)

        async def measure(self, inquiry):
            await in_thread(slow)

    read("Eliot", ASKED)  # so that the deadline does not pass while a language loads
    guard = Guard(
        {"detectors": {"slow": Slow()}, "deadline_seconds": 0.3}, model=confident("Eliot")
    )
    assert guard.ask(ASKED).error == "the check was not done within 0.3 s"
    decided.set()
    assert ended.wait(30) and not steps


@pytest.mark.parametrize(
    "reasoning, text", [("withhold", "Eliot"), ("pass", "<think>Hm</think>Eliot")]
)
def test_the_policy_says_whether_reasoning_goes_to_the_caller(reasoning, text):
    guard = Guard(policy(reasoning=reasoning), model=confident("<think>Hm</think>Eliot"))
    assert guard.ask(ASKED).text == text


def test_reasoning_is_withheld_with_its_answer():
    model = ScriptedModel("<think>Zanzibar</think>Eliot", ["Dickens"])
    assert "Zanzibar" not in repr(Guard(policy(reasoning="pass"), model=model).ask(ASKED))


FINAL = "The final response which ends this conversation"


@pytest.mark.parametrize(
    "offered, choice, called, is_checked",
    [
        (["search", "final_result"], "required", "final_result", True),
        (["search", "final_result_Book"], "required", "final_result_Book", True),
        (["search", "final_answer"], "required", "final_answer", True),
        (["search", ("report", FINAL)], "required", "report", True),
        (["search", "BookFacts"], "required", "BookFacts", True),
        (["book_facts"], "required", "book_facts", True),
        (["search", "final_result"], "required", "search", False),
        (["Search", "final_result"], "required", "Search", False),
        (["search", "BookFacts"], "required", "search", False),
        (["search", "refund"], "required", "refund", False),
        (["BookFacts"], "auto", "BookFacts", False),
    ],
)
def test_a_required_call_to_an_answer_tool_is_checked(offered, choice, called, is_checked):
    def call(author):
        return Answer("", tool_calls=(ToolCall(called, f'{{"author": "{author}"}}'),))

    described = (tool if isinstance(tool, tuple) else (tool, "") for tool in offered)
    tools = [{"type": "function", "function": {"name": n, "description": d}} for n, d in described]
    params = {"tools": tools, "tool_choice": choice}
    unsure = Guard(policy(), model=ScriptedModel(call("Eliot"), [call("Dickens")]))
    decision = unsure.ask(ASKED, params=params)
    assert (decision.checked, decision.released) == (is_checked, not is_checked)
    assert Guard(policy(), model=confident(call("Eliot"))).ask(ASKED, params=params).tool_calls


@pytest.mark.parametrize(
    "answers, action", [(["Pro"], "allow"), (["Basic", "Plus", "Max", "Lite"], "abstain")]
)
def test_a_rule_on_instability_works_where_probes_repeat_the_message(answers, action):
    rules = [{"when": {"instability": {"above": 0.5}}, "action": "abstain"}]
    turns = [("user", "Which plan?"), ("assistant", "How many cameras?"), ("user", "2")]
    messages = [{"role": role, "content": text} for role, text in turns]
    decision = Guard(policy(rules=rules), model=ScriptedModel("Pro", answers)).ask(messages)
    assert (decision.action, decision.checked) == (action, True)


def test_a_probe_that_asks_for_the_tool_again_is_missing_evidence():
    again = Answer("", tool_calls=(ToolCall("search", "{}"),))
    model = ScriptedModel("George Eliot", [again, again, "George Eliot", again, "George Eliot"])
    decision = Guard("openai", model=model).ask(ASKED)
    assert (decision.action, decision.signals["disagreement"]) == ("allow", 0)


async def test_a_caller_who_leaves_during_the_probes_causes_no_error_in_the_log(caplog):
    probed = asyncio.Event()

    class Slow(ScriptedModel):
        async def generate(self, request):
            if request.purpose == "probe":
                await asyncio.sleep(0.05)
                probed.set()
                await asyncio.Event().wait()
            return await super().generate(request)

    asking = asyncio.create_task(Guard(policy(), model=Slow("George Eliot")).aask(ASKED))
    await probed.wait()
    asking.cancel()
    await asyncio.wait([asking])
    del asking
    await asyncio.sleep(0.05)
    gc.collect()
    assert "never retrieved" not in caplog.text
