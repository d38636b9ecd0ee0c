import json
import re

import pytest

from guardrail import Answer, Guard, ModelError, Policy, Request, ToolCall
from guardrail.checkers.prompts import TOOL_CALLS
from tests.pipeline.judges import Judged
from tests.pipeline.mending.support import REASON, doubt, judge
from tests.pipeline.streaming import ABSTAINED, grounded

AMOUNT = re.compile(r"\b849\b")  # a random id may have these digits too
ASKED = "Refund the 84.90 that I paid for order 7."
TOOLS = {"tools": [{"type": "function", "function": {"name": "refund"}}]}
WRONG = ToolCall("refund", '{"order": 7, "amount": 849}', "a")
RIGHT = ToolCall("refund", '{"order": 7, "amount": 84.90}', "b")
SEARCH = ToolCall("search_orders", '{"limit": 849}', "c")
DOUBTS = judge({"849": doubt()})


def calling(*calls, text=""):
    return Answer(text, "tool_calls", tool_calls=calls)


class Agent(Judged):
    def __init__(self, *replies, judge=DOUBTS):
        super().__init__(judge=judge)
        self._replies["draft"] = iter(replies)

    @property
    def drafts(self):
        return [each for each in self.requests if each.purpose == "draft"]


def run(agent, params=TOOLS, **keys):
    guard = Guard(Policy.load("rag").replace(**keys), model=agent)
    decision = guard.ask(ASKED, params=params)
    guard.flush()
    return decision


def test_a_right_call_passes_after_one_check():
    decision = run(agent := Agent(calling(RIGHT)))
    assert (decision.tool_calls, decision.checked, decision.calls) == ((RIGHT,), True, 2)
    assert [each.instructions for each in agent.prompts] == [TOOL_CALLS]


def test_a_doubted_call_goes_back_once_with_the_reason():
    decision = run(agent := Agent(calling(WRONG), calling(RIGHT)))
    assert (decision.tool_calls, decision.retried, decision.calls) == ((RIGHT,), True, 4)
    *_, turn, result = agent.drafts[1].messages
    assert turn["tool_calls"][0]["function"]["arguments"] == WRONG.arguments
    assert result["tool_call_id"] == "a" and REASON in result["content"]
    assert not AMOUNT.search(decision.model_dump_json())


def test_the_second_call_is_checked_against_the_conversation_and_not_the_judges_reason():
    run(agent := Agent(calling(WRONG), calling(RIGHT)))
    assert agent.prompts[0].sources == agent.prompts[1].sources


@pytest.mark.parametrize("action", ["revise", "abstain", "escalate"])
def test_a_call_that_is_doubted_twice_gets_the_policys_action(action):
    decision = run(agent := Agent(calling(WRONG), calling(WRONG)), rules=grounded(action)["rules"])
    assert (decision.tool_calls, decision.released, len(agent.drafts)) == ((), False, 2)
    assert decision.awaits_review is (action == "escalate")
    assert (
        not AMOUNT.search(decision.model_dump_json()) and REASON not in decision.model_dump_json()
    )


def test_the_model_may_ask_the_user_instead():
    decision = run(Agent(calling(WRONG), "Which card should get it?"))
    assert (decision.text, decision.tool_calls) == ("Which card should get it?", ())


@pytest.mark.parametrize("second", [ModelError("down", status=400), "", calling(RIGHT)])
def test_a_retry_or_its_check_that_fails_releases_nothing(second):
    def once(prompt):
        return DOUBTS(prompt) if len(agent.prompts) == 1 else ModelError("down", status=400)

    decision = run(agent := Agent(calling(WRONG), second, judge=once), on_error="allow")
    assert (decision.text, decision.tool_calls, decision.retried) == (ABSTAINED, (), False)


def test_no_call_of_a_turn_is_released_while_one_is_in_doubt():
    turn = calling(RIGHT, SEARCH, WRONG)
    decision = run(agent := Agent(turn, turn), unchecked_tools=["search_*"])
    assert decision.tool_calls == ()
    assert [m["tool_call_id"] for m in agent.drafts[1].messages[-3:]] == ["b", "c", "a"]


@pytest.mark.parametrize("mode", ["shadow", "monitor"])
def test_watching_never_retries(mode):
    decision = run(agent := Agent(calling(WRONG)), mode=mode)
    assert (decision.tool_calls, len(agent.drafts), len(agent.prompts)) == ((WRONG,), 1, 1)


def test_an_exempt_tool_is_skipped_and_the_words_beside_it_are_dropped():
    decision = run(Agent(calling(SEARCH, text="It is free.")), unchecked_tools=["search_*"])
    assert (decision.tool_calls, decision.unchecked, decision.calls) == ((SEARCH,), "skipped", 1)
    assert decision.text == ""


def test_an_exempt_tool_is_not_judged_beside_another():
    decision = run(Agent(calling(SEARCH, RIGHT)), unchecked_tools=["search_*"])
    assert (decision.tool_calls, decision.checked) == ((SEARCH, RIGHT), True)


def test_doubted_words_beside_a_right_call_are_cut_and_the_call_passes():
    decision = run(Agent(calling(RIGHT, text="You get 849 points.")))
    assert (decision.action, decision.text, decision.tool_calls) == ("trim", "", (RIGHT,))


def test_with_a_local_checker_the_preset_skips_calls():
    detectors = {"grounding": {"checker": "words"}, "inv_entropy": {"checker": "words"}}
    decision = run(Agent(calling(WRONG)), detectors=detectors)
    assert (decision.tool_calls, decision.unchecked) == ((WRONG,), "skipped")


def test_a_retry_runs_no_hosted_tool_again():
    params = {"tools": [*TOOLS["tools"], {"type": "web_search"}]}
    run(agent := Agent(calling(WRONG), calling(RIGHT)), params)
    assert agent.drafts[1].params == TOOLS


async def test_a_stream_keeps_what_went_out_before_a_retried_call():
    first = calling(WRONG, text="I will refund that now. One moment, please.")
    agent = Agent(first, calling(RIGHT, text="Here it is."))
    agent._pause = 0.05
    guard = Guard(Policy.load("rag").replace(stream="sentences"), model=agent)
    *pieces, result = [each async for each in guard.run_stream(Request.of(ASKED, params=TOOLS))]
    assert result.decision.text.startswith("".join(piece.text for piece in pieces))
    assert result.decision.text.endswith("Here it is.")
    assert result.answer.tool_calls == (RIGHT,) and not AMOUNT.search(repr((pieces, result)))


def test_the_scripted_judge_doubts_a_figure_that_the_sources_lack():
    agent = Agent(calling(WRONG), calling(RIGHT))
    agent._reply = Judged()._reply
    assert json.loads(run(agent).tool_calls[0].arguments)["amount"] == 84.9


def test_urgent_advice_beside_a_doubted_call_outlasts_the_retry():
    verdicts = judge({"849": doubt(), "emergency": ["urgent", 0]})
    first = calling(WRONG, text="Go to the emergency department now.")
    decision = run(Agent(first, calling(RIGHT), judge=verdicts))
    assert "emergency" in decision.text and decision.tool_calls == (RIGHT,)
