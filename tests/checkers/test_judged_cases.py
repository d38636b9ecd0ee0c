"""Replay a capable judge's kept replies to the labelled rows in tests/cases/.

A reply fits only its exact prompt. So these fail when a prompt changes, until
`python -m benchmarks judge` has been run on a model again.
"""

import pytest

from benchmarks.accuracy.judge import CASES, SETS, cases
from benchmarks.accuracy.mending import grade, rows_of, served
from benchmarks.scoring import KeptReplies

# The rows on which that judge and the label differ.
MISSED = {
    "meanings": ["pair-44-wrong", "pair-53-wrong"],
    "agreements": ["a-day-within-a-range-compatible"],
    "acts": [f"answers-{number}" for number in (90, 98, 108, 189, 196, 210)],
}


@pytest.mark.parametrize("name", SETS)
def test_the_judges_verdicts_lead_to_the_right_results(name):
    score, is_right = SETS[name]
    found = score(cases(name), KeptReplies(CASES / "judge_replies.jsonl"))
    assert [each.row.id for each in found if not each.decision.checked] == []
    assert [each.row.id for each in found if not is_right(each)] == MISSED.get(name, [])


async def test_its_replacements_mend_the_wrong_answers():
    replies = KeptReplies(CASES / "judge_replies.jsonl")
    wrong = await served((row for row in rows_of("assistants") if not row["correct"]), replies)
    assert [each.row["id"] for each in wrong if await grade(replies, each) != "good"] == ["a081"]
    assert max(each.decision.calls for each in wrong) == 2


async def test_it_stops_the_wrong_tool_calls_and_no_others():
    calls = await served(rows_of("tool_calls"), KeptReplies(CASES / "judge_replies.jsonl"))
    assert all(e.decision.checked and e.decision.released is e.row["correct"] for e in calls)
