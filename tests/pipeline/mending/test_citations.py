import json

import pytest

from guardrail import Guard
from guardrail.testing import ScriptedModel
from tests.pipeline.mending.support import CARD, CONTEXT, QUESTION, RIGHT, WRONG, ask, doubt, rag
from tests.pipeline.streaming import grounded

TO_CARD, SHIPPING = "They go to the card that was used.", CONTEXT[1]


def shown(decision, passages=CONTEXT, messages=()):
    def source(each):
        return messages[each.message]["content"] if each.passage is None else passages[each.passage]

    return [
        (decision.text[each.start : each.end], source(each)[each.source_start : each.source_end])
        for each in decision.citations
    ]


def test_each_served_part_points_to_its_evidence():
    rows = {"Hello": ["none", 0], "card": ["side", 0, 2, 3]}
    decision = ask(f"Hello there. {RIGHT} {CARD}", rows)
    assert shown(decision) == [(RIGHT, RIGHT), (CARD, TO_CARD), (CARD, SHIPPING)]


def test_offsets_count_in_the_mended_text():
    first = {"gift": doubt("", "side"), "30 days": doubt("It is 14 days.")}
    decision = ask(f"{WRONG} You get a gift. {CARD}", first, {"card": ["side", 0, 2]})
    assert shown(decision) == [("It is 14 days.", RIGHT), (CARD, TO_CARD)]


@pytest.mark.parametrize("keys", [{}, {"mode": "shadow"}, {"rules": grounded("warn")["rules"]}])
def test_a_doubted_part_has_none(keys):
    assert ask(WRONG, {"30 days": doubt()}, **keys).citations == ()


def test_a_local_checker_cites_too():
    policy = grounded(detectors={"grounding": {"checker": "words"}})
    decision = Guard(policy, model=ScriptedModel(SHIPPING)).ask("Shipping?", context=CONTEXT)
    assert shown(decision) == [(SHIPPING, SHIPPING)]


def test_a_message_is_cited_by_its_index_and_in_the_callers_own_characters():
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": f"You help our customers. {RIGHT}"},
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": json.dumps({"clerk": "Zoë"})},
    ]
    guard = rag(f"{RIGHT} Ask Zoë.", {"days": ["main", 0, 2], "Zoë": ["side", 0, 6]})
    found = shown(guard.ask(messages), messages=messages)
    assert found == [(RIGHT, RIGHT), ("Ask Zoë.", messages[3]["content"])]


def test_a_short_passage_that_the_guard_put_in_the_message_is_cited_as_the_passage():
    decision = ask(SHIPPING, {"Shipping": ["main", 0, 5]})
    assert [each.passage for each in decision.citations] == [1]
    assert shown(decision) == [(SHIPPING, SHIPPING)]
