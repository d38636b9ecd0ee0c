"""Mended answers and retried tool calls: stored whole, shown, replayed, hidden and erased."""

import pytest

from guardrail import Answer, Guard, ToolCall
from guardrail.audit import Filter
from guardrail.testing import ScriptedModel
from tests.audit.traffic import everything_stored
from tests.console.site import ANSWER, MADE_UP, MENDED, Console, desk, kettle, words

REFUND = {"type": "function", "function": {"name": "refund", "parameters": {"type": "object"}}}


class Clumsy(ScriptedModel):
    """It gets the amount right at its second try."""

    async def generate(self, request):
        if "[answer]" in str(request.messages):
            return await super().generate(request)
        amount = "84.25" if len(request.messages) > 1 else "849317"
        return Answer("", tool_calls=(ToolCall("refund", f'{{"amount": {amount}}}', "c1"),))


def redact(text):
    return text.replace("costs 4 euros", "costs [price]").replace("849317", "[amount]")


def refund(**keys):
    guard = Guard(desk("revise", on_tool_call="check", **keys).policy, model=Clumsy(""))
    return guard, guard.ask("Refund my 84.25 euros.", params={"tools": [REFUND]})


@pytest.mark.parametrize("mode", ["enforce", "shadow"])
def test_a_mended_answer_is_stored_beside_its_draft(log, guardrail, mode):
    guard = desk("revise", mode=mode, review={"spot_check": 1})
    entry = log.get(one := kettle(guard))

    assert (entry.draft, entry.edited) == (ANSWER, ANSWER.replace(MADE_UP, MENDED))
    assert (entry.mended.draft, entry.parts[3].replacement) == (entry.edited, MENDED)
    assert entry.decision.replaced == ((entry.parts[3].start, entry.parts[3].end),)
    assert f"(replaced): {MADE_UP}" in guardrail("audit", "show", one)[1]
    assert [summary.id for summary in log.list(Filter(search="4", action="revise"))] == [one]
    (stats,) = log.stats()
    assert (stats.effects if mode == "enforce" else stats.if_enforced.shares)["revised"] == 1
    log.resolve(one, "trim", spans=entry.decision.replaced)
    assert (log.get(one).answer_correct, log.verify().ok) == (False, True)  # nobody said so


def test_replay_mends_only_with_a_text_that_was_checked():
    revising, trimming = desk("revise"), desk("trim", name="other")
    kettle(revising), kettle(trimming)

    def replayed(policy, of):
        result = revising.audit.replay(policy.policy, Filter(policy=of.policy.name))
        return result.after or result.unknown[0].reason

    assert (replayed(revising, revising), replayed(trimming, revising)) == (
        {"revise": 1},
        {"trim": 1},
    )
    assert "nothing has checked" in replayed(revising, trimming)


def test_a_call_that_was_sent_back_is_for_operators_only(log, guardrail):
    guard, decision = refund()
    entry = log.get(decision.id)

    assert (decision.retried, entry.decision, log.stats()[0].retried) == (True, decision, 1)
    assert "849317" not in log.outcome(decision.id).model_dump_json()
    assert "849317" in guardrail("audit", "show", decision.id)[1]
    page = words(Console(guard, key=None).get(f"/decisions/{decision.id}"))
    assert 'doubted and sent back refund({"amount": 849317})' in page
    assert [summary.id for summary in log.list(Filter(search="849317"))] == [decision.id]
    assert log.replay(guard.policy).unchanged == 1


@pytest.mark.parametrize("audit", [{}, {"store": "digests"}, {"redactor": f"{__name__}:redact"}])
def test_neither_outlasts_a_filter_or_an_erasure(log, audit):
    ids = kettle(desk("revise", audit=audit), reason="No."), refund(audit=audit)[1].id
    for one in () if audit else ids:
        log.erase(one)

    stored = everything_stored()

    assert (b"costs 4 euros" in stored, b"849317" in stored) == (False, False)
    assert [log.get(one).decision.action for one in ids] == ["revise", "allow"]
