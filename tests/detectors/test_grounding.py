"""What counts as a source, and what the log keeps of a check against the sources."""

import base64

import pytest
from langchain_core.documents import Document

from guardrail import Guard, InputError, Request
from guardrail.testing import confident

PLANS = "Basic costs $4 per month and covers 1 camera. Pro costs $12 per month."
WARRANTY = "The warranty lasts 2 years. Water damage and drops are not covered."
LEAVE = "Staff get 23 days of leave."
ENCODED = base64.b64encode(LEAVE.encode()).decode()
CALL = {"id": "c1", "type": "function", "function": {"name": "track", "arguments": '{"id": 512}'}}
each_checker = pytest.mark.parametrize("checker", ["model", "words"])


def doubt(messages, answer, checker, **keywords):
    guard = Guard({"detectors": {"grounding": {"checker": checker}}}, model=confident(answer))
    return guard.ask(messages, **keywords).signals["unsupported"]


@each_checker
@pytest.mark.parametrize("context", [None, [WARRANTY]])
def test_all_that_the_model_was_shown_is_a_source_but_its_own_words(checker, context):
    messages = [
        {"role": "system", "content": "Returns take 30 days."},
        {"role": "user", "content": "I paid $198."},
        {"role": "assistant", "content": "Shipping is $6.", "tool_calls": [CALL]},
        {"role": "tool", "content": '{"carrier": "UPS"}', "tool_call_id": "c1"},
        {"role": "user", "content": "Is there a free trial?"},
    ]
    supported = ["Returns take 30 days.", "You paid $198.", "It is UPS.", "It is 512."]
    for answer in [*supported, "Shipping is $6.", "Yes, there is a free trial."]:
        assert (doubt(messages, answer, checker, context=context) < 0.5) == (answer in supported)


@each_checker
@pytest.mark.parametrize(
    "block",
    [
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": LEAVE}},
        {"type": "document", "source": {"type": "content", "content": [{"text": LEAVE}]}},
        {
            "type": "document",
            "source": {"type": "base64", "media_type": "text/csv", "data": ENCODED},
        },
        {"type": "search_result", "source": "hr", "content": [{"type": "text", "text": LEAVE}]},
        {"type": "file", "file": {"file_data": f"data:text/plain;base64,{ENCODED}"}},
        {"type": "file", "mime_type": "text/markdown", "base64": ENCODED},
        {"type": "text-plain", "text": LEAVE, "mime_type": "text/plain"},
        {"type": "a kind from next year", "body": {"lines": [LEAVE]}},
    ],
)
def test_text_in_any_kind_of_block_is_a_source(block, checker):
    messages = [{"role": "user", "content": [block, {"type": "text", "text": "How much leave?"}]}]
    assert doubt(messages, LEAVE, checker) < 0.5 < doubt(messages, "You get 31 days.", checker)


def test_each_source_says_who_said_it_and_a_passage_is_listed_once():
    thought = {"type": "thinking", "thinking": "Perhaps it is free."}
    messages = [
        {"role": "developer", "content": f"Use this:\n{PLANS}"},
        {"role": "user", "content": "Where is it?"},
        {"role": "assistant", "content": [thought], "tool_calls": [CALL]},
        {"role": "tool", "content": '{"city": "\\u00c5rhus"}', "tool_call_id": "c1"},
    ]
    tools = [{"type": "function", "function": {"name": "track"}}]
    sources = Request.of(messages, context=[PLANS], params={"tools": tools}).sources
    assert '"track"' in sources[0].text
    assert [(each.speaker, each.text) for each in sources[1:]] == [
        ("passage 1", PLANS),
        ("instructions", "Use this:\n(passage)"),
        ("user", "Where is it?"),
        ("tool call 1", 'name: track\n\narguments: {"id": 512}'),
        ("tool result 1", '{"city": "Århus"}'),
    ]


@pytest.mark.parametrize("field", ["tool_calls", "content"])
@pytest.mark.parametrize("odd", [[], None])
def test_a_message_with_nothing_in_it_is_no_source(field, odd):
    messages = [{"role": "assistant", field: odd}, {"role": "user", "content": "Where?"}]
    assert [each.speaker for each in Request.of(messages).sources] == ["user"]


def test_the_log_names_the_passage_and_sentence_and_the_decision_does_not():
    guard = Guard("rag", model=confident("Basic costs $4 per month. The warranty lasts 5 years."))
    decision = guard.ask("Tell me about it.", context=[PLANS, Document(WARRANTY)])
    assert (decision.action, decision.removed, decision.calls) == ("trim", ((26, 53),), 2)
    assert "years" not in decision.model_dump_json()
    first, second = guard.audit.get(decision.id).parts
    assert (first.quotes[0].origin, first.quotes[0].stance) == ("passage 1", "confirmed")
    assert first.quotes[0].text == "Basic costs $4 per month and covers 1 camera."
    assert (first.reason, bool(second.reason)) == ("", True)


def test_ask_shows_the_model_only_the_passages_that_the_messages_lack():
    model = confident("Two years.")
    messages = [{"role": "system", "content": PLANS}, {"role": "user", "content": "How long?"}]
    Guard("rag", model=model).ask(messages, context=[PLANS, f"Is it long? {WARRANTY}"])
    assert model.requests[0].prompt == f"Is it long? {WARRANTY}\n\nHow long?"
    assert model.requests[0].question == "How long?"


@pytest.mark.parametrize(
    "context, cause",
    [(5, "not int"), ([{"a": 1}], "not dict"), (["a" * 400_001], "limit"), (["a"] * 1001, "limit")],
)
def test_a_bad_context_is_refused_before_any_call(context, cause):
    model = confident("Paris")
    with pytest.raises(InputError, match=cause):
        Guard("rag", model=model).ask("Where?", context=context)
    assert not model.requests
