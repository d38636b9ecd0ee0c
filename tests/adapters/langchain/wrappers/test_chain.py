import asyncio
import copy
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter

import pytest
from langchain_core.callbacks import UsageMetadataCallbackHandler, get_usage_metadata_callback
from langchain_core.documents import Document
from langchain_core.messages import AIMessageChunk, HumanMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import ConfigurableField, RunnableLambda, RunnablePassthrough

from guardrail import AnswerWithheld, Decision, Guard, InputError, ModelError, PolicyError
from guardrail.adapters.langchain import guarded
from guardrail.testing import confident
from tests.adapters.langchain.support import (
    DRAFT,
    INPUT,
    PROMPT,
    QUESTION,
    Author,
    as_json,
    as_tool_call,
    asked,
    decision_of,
    guesses,
    leaks,
    tool_call,
)
from tests.policies import on_disagreement, policy
from tests.upstream import completion

UNSURE = policy(rules=on_disagreement("abstain", message="Not sure."))


async def test_stable_text_is_returned_as_text(chat, upstream, guard, call):
    assert await call(guarded(PROMPT | chat | StrOutputParser(), guard), INPUT) == "Paris"
    assert len({asked(body) for body in upstream.requests}) == 5
    assert {body["messages"][0]["content"] for body in upstream.requests} == {
        "Use this: the shelf list"
    }


async def test_unstable_text_is_replaced_by_the_message(chat, upstream, call):
    upstream.reply = guesses()
    assert await call(guarded(PROMPT | chat | StrOutputParser(), UNSURE), INPUT) == "Not sure."


def test_allowed_message_keeps_its_id_usage_and_metadata(chat, guard):
    plain, safe = (PROMPT | chat).invoke(INPUT), guarded(PROMPT | chat, guard).invoke(INPUT)
    decision = safe.response_metadata.pop("guardrail")
    assert safe.model_dump(exclude={"id"}) == plain.model_dump(exclude={"id"})
    assert safe.id[:6] == plain.id[:6]
    assert (decision["action"], decision["model"], decision["calls"]) == ("allow", "mock", 5)


def test_caveat_is_added_to_text(chat, upstream):
    upstream.reply = guesses()
    safe = guarded(PROMPT | chat, policy(rules=on_disagreement("warn", message="Check this.")))
    assert safe.invoke(INPUT).text == f"{DRAFT}\n\nCheck this."


def test_decision_form_knows_what_the_parser_dropped(chat, upstream, guard):
    upstream.reply = lambda body: completion("Paris", "length")
    decision = guarded(PROMPT | chat | StrOutputParser(), guard).as_decision().invoke(INPUT)
    assert isinstance(decision, Decision)
    assert (decision.text, decision.truncated, decision.usage.input_tokens) == ("Paris", True, 50)


async def test_raising_form_falls_back(chat, upstream, guard, call):
    upstream.reply = guesses()
    safe = guarded(PROMPT | chat, guard, raise_on_withheld=True)
    fallback = RunnableLambda(lambda _: "Ask a librarian.")
    either = safe.with_fallbacks([fallback], exceptions_to_handle=(AnswerWithheld,))
    assert await call(either, INPUT) == "Ask a librarian."


@pytest.mark.parametrize(
    "given",
    [
        QUESTION,
        HumanMessage(QUESTION),
        [("system", "Be brief."), ("human", QUESTION)],
        [{"role": "user", "content": QUESTION}],
        [{"type": "text", "text": QUESTION}],
        PROMPT.invoke(INPUT),
        {"anything": QUESTION},
        {"messages": [HumanMessage(QUESTION)], "language": "en"},
    ],
    ids=lambda given: type(given).__name__,
)
def test_probes_have_the_shape_of_the_input(guard, given):
    received, before = [], copy.deepcopy(given)
    assert guarded(lambda value: received.append(value) or "Eliot", guard).invoke(given) == "Eliot"
    assert {type(value) for value in received} == {type(given)}
    if isinstance(given, list):
        assert {type(value[-1]) for value in received} == {type(given[-1])}
    assert (
        len(
            {
                repr(value).split("additional_kwargs={}, response_metadata={'probe")[0]
                for value in received
            }
        )
        == 5
    )
    assert given == before


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"a": "x", "b": "y"}, "input_key"),
        ({"question": 3}, "must be text"),
        ({"question": " "}, "empty"),
        ([], "empty"),
        ([3], "must be text"),
        (None, "must be text"),
    ],
)
def test_unusable_input_is_refused_with_no_call(guard, given, complaint):
    with pytest.raises(InputError, match=complaint):
        guarded(lambda value: pytest.fail("called"), guard).invoke(given)


def test_mistakes_are_refused_when_wrapping(chat, guard):
    with pytest.raises(PolicyError, match='Did you mean "question"'):
        guarded(PROMPT | chat, guard, input_key="qestion")
    with pytest.raises(PolicyError, match="input_key"):
        guarded(ChatPromptTemplate(["{a} {b}"]) | chat, guard)
    with pytest.raises(PolicyError, match="paraphraser"):
        guarded(PROMPT | chat, policy({"perturber": "paraphrase"}))
    with pytest.raises(PolicyError, match="output head"):
        guarded(PROMPT | chat, {"detectors": {"euq": {}}})
    with pytest.raises(PolicyError, match="needs a Runnable"):
        guarded("a chain", guard)


def test_chat_model_on_its_own_takes_asides(chat, upstream):
    assert guarded(chat, policy({"perturber": "paraphrase"})).invoke(QUESTION).text == "Paris"
    assert sum(asked(body).startswith("Reword") for body in upstream.requests) == 1


def test_config_is_passed_on(chat, upstream, guard):
    model = chat.configurable_fields(model_name=ConfigurableField("name"))
    seen = []
    noting = RunnableLambda(lambda value, config: seen.append(config) or value)
    safe = guarded(noting | PROMPT | model, guard)
    config = {"configurable": {"name": "other"}, "tags": ["t"], "metadata": {"tenant": "x"}}
    safe.invoke(INPUT, config)
    assert [body["model"] for body in upstream.requests] == ["other"] * 5
    assert all("t" in c["tags"] and c["metadata"]["tenant"] == "x" for c in seen)
    assert [spec.id for spec in safe.config_specs] == ["name"]


async def test_batch_keeps_inputs_apart(chat, upstream, guard):
    upstream.reply = lambda body: body["messages"][0]["content"].split()[-1]
    safe = guarded(PROMPT | chat | StrOutputParser(), guard)
    names = ["Austen", "Eliot", "Hardy"]
    inputs = [INPUT | {"context": name} for name in names]
    assert safe.batch(inputs) == await safe.abatch(inputs) == names


def test_one_chain_serves_blocking_callers_and_a_loop(chat, guard):
    safe = guarded(PROMPT | chat | StrOutputParser(), guard)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(safe.invoke, INPUT).result()
    assert [first, asyncio.run(safe.ainvoke(INPUT)), safe.invoke(INPUT)] == ["Paris"] * 3


async def test_stream_yields_chunks_that_add_up(chat, guard):
    safe = RunnablePassthrough() | guarded(PROMPT | chat, guard)
    for chunks in (list(safe.stream(INPUT)), [chunk async for chunk in safe.astream(INPUT)]):
        whole = sum(chunks[1:], chunks[0])
        assert isinstance(whole, AIMessageChunk)
        assert (whole.text, decision_of(whole)["action"]) == ("Paris", "allow")


@pytest.mark.parametrize(("inside", "retrievals"), [(False, 1), (True, 5)])
def test_retrieval_runs_once_or_for_every_probe(chat, guard, inside, retrievals):
    queries = []
    retrieve = RunnablePassthrough.assign(context=lambda x: queries.append(x["question"]) or "c")
    answer = PROMPT | chat
    rag = guarded(retrieve | answer, guard) if inside else retrieve | guarded(answer, guard)
    assert rag.invoke({"question": QUESTION}).text == "Paris"
    assert len(set(queries)) == len(queries) == retrievals


def test_withheld_dict_keeps_its_sources_and_nothing_of_the_draft(chat, upstream):
    upstream.reply = guesses()
    sources = [Document("A list.")]
    chain = (
        RunnablePassthrough.assign(context=lambda _: sources)
        .assign(raw=PROMPT | chat)
        .assign(answer=itemgetter("raw") | StrOutputParser())
    )
    output = guarded(chain, UNSURE, output_key="answer").invoke({"question": QUESTION})
    assert output == {"question": QUESTION, "context": sources, "raw": None, "answer": "Not sure."}
    with pytest.raises(PolicyError, match="no such key"):
        guarded(chain, UNSURE, output_key="result").invoke({"question": QUESTION})


def test_structured_output_is_returned_or_raises(chat, upstream, guard):
    safe = guarded(PROMPT | chat.with_structured_output(Author), guard)
    upstream.reply = lambda body: as_json("Eliot")
    assert safe.invoke(INPUT) == Author(name="Eliot")
    upstream.reply = guesses(as_json)
    with pytest.raises(AnswerWithheld) as raised:
        safe.invoke(INPUT)
    assert not leaks(raised.value.decision, str(raised.value))


@pytest.mark.parametrize("choice", ["any", "Author"])
def test_forced_call_is_checked_and_never_left_to_a_parser_outside(chat, upstream, guard, choice):
    upstream.reply = guesses(as_tool_call)
    with pytest.raises(AnswerWithheld):
        guarded(PROMPT | chat.bind_tools([Author], tool_choice=choice), guard).invoke(INPUT)


def test_tool_call_passes_with_no_probe_and_no_text(chat, upstream, guard):
    upstream.reply = lambda body: tool_call("Author", DRAFT, name="x")
    message = guarded(PROMPT | chat.bind_tools([Author]), guard).invoke(INPUT)
    assert (message.tool_calls[0]["args"], message.text) == ({"name": "x"}, "")
    assert len(upstream.requests) == 1


@pytest.mark.parametrize("structured", [False, True])
def test_refused_probes_count_as_declining(chat, upstream, guard, structured):
    refusal = completion(None, refusal="No.")
    upstream.reply = lambda body: as_json("Eliot") if asked(body) == QUESTION else refusal
    answer = chat.with_structured_output(Author) if structured else chat | StrOutputParser()
    assert guarded(PROMPT | answer, guard).as_decision().invoke(INPUT).rule == "declined"


def test_parser_error_does_not_quote_the_draft(chat, upstream, guard):
    upstream.reply = lambda body: DRAFT
    with pytest.raises(ModelError) as raised:
        guarded(PROMPT | chat.with_structured_output(Author), guard).invoke(INPUT)
    error = raised.value
    assert not leaks(str(error), vars(error), error.__context__)
    assert DRAFT in guard.audit.get(error.decision_id).failure


def test_audit_row_and_stronger_model_get_the_prompt_that_the_chain_built(chat, upstream):
    upstream.reply = guesses()
    strong = confident("George Eliot")
    guard = Guard(policy(rules=on_disagreement("escalate", to=upstream.model)), escalate_to=strong)
    labels = {"guardrail_user": "u17", "guardrail_tags": {"app": "library"}}
    message = guarded(PROMPT | chat, guard).invoke(INPUT, {"metadata": labels})
    assert message.text == "George Eliot"
    assert {request.system_prompt for request in strong.requests} == {"Use this: the shelf list"}
    entry = guard.audit.get(decision_of(message)["id"])
    assert entry.messages[0]["content"] == "Use this: the shelf list"
    assert (entry.question, entry.user, entry.tags) == (QUESTION, "u17", {"app": "library"})


def test_token_counters_see_each_call_once(chat, guard):
    passed = UsageMetadataCallbackHandler()
    with get_usage_metadata_callback() as ambient:
        guarded(PROMPT | chat, guard).invoke(INPUT, {"callbacks": [passed]})
    assert [c.usage_metadata["mock"]["input_tokens"] for c in (passed, ambient)] == [50, 50]
