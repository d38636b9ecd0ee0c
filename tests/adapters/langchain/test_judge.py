"""The model that wrote a draft judges it, in a call that the application does not see."""

import base64
import json
import logging
import traceback

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ModelFallbackMiddleware, dynamic_prompt
from langchain_core.chat_history import InMemoryChatMessageHistory
from langchain_core.language_models import LLM
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import ConfigurableField, RunnableBranch, RunnableLambda
from langchain_core.runnables.history import RunnableWithMessageHistory
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver

from guardrail import AnswerWithheld, Guard, ModelError, Policy, PolicyError
from guardrail.adapters.langchain import GuardedChatModel, GuardMiddleware, guarded
from guardrail.adapters.openai import OpenAIModel
from guardrail.checkers.prompts import CONTROL, Prompt
from tests.adapters.langchain.support import QUESTION as ABOUT_A_BOOK
from tests.adapters.langchain.support import (
    Author,
    Spy,
    as_json,
    chat_model,
    decision_of,
    guesses,
)
from tests.adapters.langchain.test_leaks import APPS, MODES, THREAD, in_a_node
from tests.upstream import Upstream, by_words, completion, failure, is_judging

pytestmark = pytest.mark.filterwarnings("ignore:.*MessageHistory.* deprecated")

PAGE = "Orders are sent from our warehouse in Rotterdam. Delivery takes 3 days and costs 5 euros."
QUESTION = "What does delivery cost?"
TRUE, INVENTED = "Delivery costs 5 euros.", "Express delivery by Zebedee costs 12 euros."
ASKED = [SystemMessage(PAGE), HumanMessage(QUESTION)]
REASON, REPLACEMENT = "Nothing names Obsidian.", "Ask Tamarind."
OVERFLOW = failure(400, "The prompt is too long for Obsidian.", code="context_length_exceeded")
AS_GIVEN = RunnableLambda(list)


def agent(model, guard, *inner, **settings):
    built = create_agent(model, middleware=[GuardMiddleware(guard), *inner], **settings)
    return (lambda messages: {"messages": messages}) | built | (lambda s: s["messages"][-1])


WRAPPERS = {
    "chain": lambda model, guard: guarded(AS_GIVEN | model, guard),
    "chat model": lambda model, guard: GuardedChatModel(model=model, guard=guard),
    "middleware": agent,
}
"""Each takes messages and gives the reply."""


@pytest.fixture(params=WRAPPERS)
def wrap(request):
    return WRAPPERS[request.param]


@pytest.fixture(autouse=True)
def half_true(upstream):
    upstream.reply = lambda body: f"{TRUE} {INVENTED}"


@pytest.fixture
def other(upstream):
    """Another provider, with the same names for its models."""
    with Upstream() as server:
        server.reply = upstream.reply
        yield server


@pytest.fixture
def rag():
    return Guard("rag")


def rag_with(**keys):
    return Guard({**Policy.load("rag").document(), **keys})


@pytest.fixture(params=["whole", "sentences"])
def guard(request):
    return Guard("rag") if request.param == "whole" else rag_with(stream="sentences")


async def streamed(runnable, value, config=None, *, blocking=False):
    """The reply, with a listener at hand for which the model writes in chunks."""
    graph = in_a_node(runnable)
    asked = {"messages": value}, THREAD | (config or {})
    if blocking:
        list(graph.stream(*asked, stream_mode="messages"))
    else:
        _ = [each async for each in graph.astream(*asked, stream_mode="messages")]
    return graph.get_state(THREAD).values["messages"][-1]


def judged(server):
    return list(filter(is_judging, server.requests))


def sources_in(body):
    return "\n".join(each.text for each in Prompt.read(body["messages"]).sources)


def assert_trimmed(reply):
    assert decision_of(reply)["action"] == "trim", decision_of(reply)
    assert reply.text.startswith(TRUE)
    assert "Zebedee" not in repr(reply)


def failure_of(guard, reply):
    """What the log says of a check that failed, and so withheld the answer."""
    assert decision_of(reply)["action"] == "abstain"
    assert TRUE not in reply.text
    return repr(guard.audit.get(decision_of(reply)["id"]))


class Around(AgentMiddleware):
    """Changes each request on its way to the model, and each reply on its way back."""

    def __init__(self, change, restore=lambda text: text):
        self._change, self._restore = change, restore

    def wrap_model_call(self, request, handler):
        return self._restored(handler(self._change(request)))

    async def awrap_model_call(self, request, handler):
        return self._restored(await handler(self._change(request)))

    def _restored(self, response):
        [message] = response.result
        return message.model_copy(update={"content": self._restore(message.text)})


@pytest.mark.parametrize("blocking", [True, False], ids=["sync", "async"])
async def test_own_model_judges_and_the_presets_is_not_called(
    wrap, guard, blocking, chat, upstream, other, monkeypatch
):
    monkeypatch.setenv("OPENAI_BASE_URL", other.url)
    monkeypatch.setenv("OPENAI_API_KEY", "test")
    assert_trimmed(await streamed(wrap(chat, guard), ASKED, blocking=blocking))
    draft, *rest = upstream.requests
    assert bool(draft.get("stream")) == guard.streams
    assert rest == judged(upstream)
    assert len(rest) in ((1, 2) if guard.streams else (1,))
    assert all(body["model"] == "mock" and "Rotterdam" in sources_in(body) for body in rest)
    assert other.requests == []


async def test_own_model_judges_the_probes_of_a_request_with_no_facts(
    wrap, chat, upstream, rag, call
):
    upstream.reply = guesses(lambda name: f"It was written by the novelist {name}.")
    reply = await call(wrap(chat, rag), [HumanMessage(ABOUT_A_BOOK)])
    assert decision_of(reply)["rule"] == "unstable"
    assert any(Prompt.read(body["messages"]).others for body in judged(upstream))


FORM = {"stop": ["}"], "logit_bias": {7: -100}, "max_tokens": 60}
HOSTED = {"web_search_options": {"search_context_size": "low"}}
TOOLS = {"tools": [{"type": "function", "function": {"name": "look_up"}}], "tool_choice": "auto"}
SHAPED = {
    "bound": lambda server: chat_model(server).bind(**FORM, **HOSTED, **TOOLS),
    "built in": lambda server: chat_model(server, **FORM, model_kwargs=HOSTED | TOOLS),
    "extra body": lambda server: chat_model(server, extra_body=FORM | HOSTED | TOOLS),
    "format": lambda server: chat_model(
        server, model_kwargs={"response_format": {"type": "text"}}, streaming=True
    ),
    "grammar": lambda server: chat_model(server, extra_body={"guided_regex": ".*"}),
    "thinking": lambda server: chat_model(server, extra_body={"thinking": {"budget_tokens": 9000}}),
}


def assert_only_our_form(body):
    assert body["response_format"] == Prompt.read(body["messages"]).response_format
    assert body["max_completion_tokens"] > 2000
    ours = {"model", "messages", "response_format", "temperature", "max_completion_tokens"}
    assert body.keys() - {"stream", "stream_options"} == ours


@pytest.mark.parametrize("shaped", SHAPED)
async def test_judge_has_our_format_and_none_of_the_callers(wrap, shaped, upstream, rag, call):
    assert_trimmed(await call(wrap(SHAPED[shaped](upstream), rag), ASKED))
    draft, judging = upstream.requests
    assert draft.keys() & {"stop", "response_format", "guided_regex", "thinking"}
    assert_only_our_form(judging)


def test_judge_has_nothing_of_what_one_call_or_the_agent_adds(chat, upstream, rag):
    def look_up() -> str:
        """Read the handbook."""

    model = GuardedChatModel(model=chat, guard=rag, stop=["}"], max_tokens=60)
    assert_trimmed(model.bind_tools([look_up]).invoke(ASKED, **HOSTED))
    assert_trimmed(guarded(chat, rag).invoke(ASKED, **FORM, **TOOLS))
    assert_trimmed(agent(chat, rag, tools=[look_up], system_prompt="Be brief.").invoke(ASKED))
    assert len(judged(upstream)) == 3
    for body in judged(upstream):
        assert_only_our_form(body)


def test_structured_answer_is_judged_in_our_format(chat, upstream, rag):
    upstream.reply = lambda body: as_json("Rotterdam")
    author = Author(name="Rotterdam")
    model = GuardedChatModel(model=chat, guard=rag)
    assert model.with_structured_output(Author).invoke(ASKED) == author
    assert guarded(chat.with_structured_output(Author), rag).invoke(ASKED) == author
    assert len(judged(upstream)) == 2
    for body in judged(upstream):
        assert_only_our_form(body)


def test_judge_keeps_what_routes_the_call(wrap, chat, upstream, rag):
    routed = chat.bind(model="large", extra_body={"provider": {"only": ["near"]}})
    assert_trimmed(wrap(routed, rag).invoke(ASKED))
    [body] = judged(upstream)
    assert (body["model"], body["provider"]) == ("large", {"only": ["near"]})


def without_formats(body):
    return failure(400, "Unknown field.") if "response_format" in body else by_words(body)


def formats(server):
    return ["response_format" in body for body in judged(server)]


async def test_refused_format_is_left_out_from_then_on(wrap, chat, upstream, rag, call):
    upstream.judge = without_formats
    app = wrap(chat, rag)
    for _ in range(2):
        assert_trimmed(await call(app, ASKED))
    assert formats(upstream) == [True, False, False]


def test_refused_format_is_remembered_of_a_model_that_each_call_builds(chat, upstream, rag):
    upstream.judge = without_formats
    app = guarded(chat.configurable_fields(model_name=ConfigurableField("name")), rag)
    for _ in range(2):
        assert_trimmed(app.invoke(ASKED, {"configurable": {"name": "large"}}))
    assert formats(upstream) == [True, False, False]
    assert {body["model"] for body in upstream.requests} == {"large"}


def test_reply_that_is_cut_off_is_no_refusal_of_the_format(wrap, chat, upstream, rag):
    upstream.judge = lambda body: completion('{"id": ', "length")
    assert "max_tokens cut it off" in failure_of(rag, wrap(chat, rag).invoke(ASKED))
    assert formats(upstream) == [True, True]


async def test_context_overflow_names_its_cause(wrap, chat, upstream, rag, call):
    upstream.judge = lambda body: OVERFLOW
    reply = await call(wrap(chat, rag), ASKED)
    assert "does not fit its context window" in failure_of(rag, reply)
    assert formats(upstream) == [True]
    upstream.reply = upstream.judge
    with pytest.raises(ModelError, match="does not fit its context window"):
        await call(wrap(chat, rag), ASKED)


def alternatives(default, **others):
    return default.configurable_alternatives(ConfigurableField("llm"), **others)


def by_function(used, unused):
    return RunnableLambda(lambda messages: used if messages else unused)


CHOICES = {
    "first branch": lambda used, unused: RunnableBranch((bool, used), unused),
    "last branch": lambda used, unused: RunnableBranch((lambda _: False, unused), used),
    "function": by_function,
    "primary": lambda used, unused: used.with_fallbacks([unused]),
    "primary chain": lambda used, unused: (AS_GIVEN | used).with_fallbacks([AS_GIVEN | unused]),
    "default": lambda used, unused: alternatives(used, far=unused),
    "alternative": lambda used, unused: alternatives(unused, near=used),
    "built on demand": lambda used, unused: alternatives(unused, near=lambda: used),
}


@pytest.mark.parametrize("choice", CHOICES)
async def test_sources_go_only_to_the_model_that_was_asked(choice, guard, chat, upstream, other):
    upstream.judge = without_formats  # a failure, on which a fallback would step in
    chain = AS_GIVEN | CHOICES[choice](chat, chat_model(other))
    chosen = {"llm": "near"} if choice in ("alternative", "built on demand") else {}
    config = {"configurable": THREAD["configurable"] | chosen}
    assert_trimmed(await streamed(guarded(chain, guard), ASKED, config))
    assert judged(upstream)
    assert other.requests == []


async def test_alternative_that_the_chain_itself_chooses(chat, upstream, other, rag, call):
    chain = (AS_GIVEN | alternatives(chat_model(other), near=chat)).with_config(llm="near")
    assert_trimmed(await call(guarded(chain, rag), ASKED))
    assert other.requests == []


@pytest.mark.parametrize("chosen", [True, False])
def test_branches_that_bind_one_client_to_two_providers(chosen, chat, upstream, rag):
    near, far = (chat.bind(extra_body={"provider": name}) for name in ("near", "far"))
    assert_trimmed(guarded(RunnableBranch((lambda _: chosen, near), far), rag).invoke(ASKED))
    assert [body["provider"] for body in upstream.requests] == ["near" if chosen else "far"] * 2


async def test_fallback_that_wrote_the_draft_judges_it(chat, upstream, other, rag, call):
    other.reply = lambda body: failure(500)
    primary = chat_model(other)
    for app in (
        guarded(primary.with_fallbacks([chat]), rag),
        agent(primary, rag, ModelFallbackMiddleware(chat)),
    ):
        other.judge = other.reply
        assert_trimmed(await call(app, ASKED))
    assert len(judged(upstream)) == 2


@pytest.mark.parametrize("writer", ["hidden model", "no model"])
def test_check_fails_rather_than_ask_a_model_of_another_branch(writer, chat, other, rag):
    hidden = {"hidden model": chat.invoke, "no model": lambda _: AIMessage(TRUE)}
    chain = RunnableBranch((bool, lambda messages: hidden[writer](messages)), chat_model(other))
    assert "cannot reach a model" in failure_of(rag, guarded(chain, rag).invoke(ASKED))
    assert other.requests == []


@pytest.mark.parametrize("named", [[], [PAGE + " We never close."]], ids=["direct", "handler"])
def test_fallback_middleware_gets_no_sources_when_the_judge_fails(
    named, chat, upstream, other, rag
):
    upstream.judge = without_formats
    app = agent(chat, rag, ModelFallbackMiddleware(chat_model(other)))
    assert_trimmed(app.invoke(ASKED, {"metadata": {"guardrail_context": named or None}}))
    assert formats(upstream) == [True, False]
    assert other.requests == []


def test_model_that_inner_middleware_chose_judges(chat, upstream, other, rag):
    app = agent(chat_model(other), rag, Around(lambda request: request.override(model=chat)))
    assert_trimmed(app.invoke(ASKED))
    assert other.requests == []


def test_inner_middleware_cannot_give_the_sources_to_another_model(chat, other, rag):
    def by_length(request):
        return request.override(model=chat) if len(request.messages) < 3 else request

    reply = agent(chat_model(other), rag, Around(by_length)).invoke(ASKED)
    assert "cannot reach a model" in failure_of(rag, reply)
    assert other.requests == []


def test_chain_with_no_chat_model_is_refused_with_the_ways_out(chat, upstream):
    hidden = {"it": chat}
    chain = RunnableLambda(lambda messages: hidden["it"].invoke(messages))
    with pytest.raises(PolicyError, match=r"no chat model.*`model` block.*local checker"):
        guarded(chain, "rag")
    assert upstream.requests == []
    rules = [{"when": {"unsupported": {"above": 0.5}}, "action": "trim"}]
    for checker in ("words", {"name": "model", "model": upstream.model}):
        policy = {"detectors": {"grounding": {"checker": checker}}, "rules": rules}
        assert_trimmed(guarded(chain, policy).invoke(ASKED))
    assert len(judged(upstream)) == 1


def with_page(request):
    *earlier, last = request.messages
    return request.override(messages=[*earlier, HumanMessage(f"{PAGE}\n\n{last.text}")])


RETRIEVERS = {"system": dynamic_prompt(lambda request: PAGE), "user": Around(with_page)}


@pytest.mark.parametrize("where", RETRIEVERS)
async def test_passages_that_inner_middleware_adds_are_sources(where, guard, chat, upstream):
    offering = type("Offering", (Around,), {})(lambda request: request.override(**TOOLS))
    app = agent(chat, guard, RETRIEVERS[where], offering)
    assert_trimmed(await streamed(app, [HumanMessage(QUESTION)]))
    assert upstream.requests[1:] == judged(upstream)
    for body in judged(upstream):
        assert "warehouse" in sources_in(body)
        assert json.dumps(body).count("warehouse") == 1
        assert_only_our_form(body)


@pytest.mark.parametrize("secret_in", ["prompt", "context", "draft"])
def test_what_inner_middleware_redacts_does_not_reach_the_judge(secret_in, chat, upstream, rag):
    def redacted(request):
        return request.override(
            messages=[type(m)(m.text.replace("Obsidian", "NAME")) for m in request.messages]
        )

    upstream.reply = lambda body: "Delivery costs 5 euros for NAME."
    name = "Obsidian" if secret_in == "draft" else "NAME"
    app = agent(chat, rag, Around(redacted, lambda text: text.replace("NAME", name)))
    context = ["Obsidian pays by card."] if secret_in == "context" else None
    asked = [SystemMessage(f"{PAGE} The customer is Obsidian."), HumanMessage(QUESTION)]
    app.invoke(asked, {"metadata": {"guardrail_context": context}})
    assert judged(upstream)
    assert "Obsidian" not in repr(upstream.requests)


ENCODED = base64.b64encode(PAGE.encode()).decode()
TEXT = {"mime_type": "text/plain"}
BLOCKS = {
    "document": {
        "type": "document",
        "source": {"type": "text", "media_type": "text/plain", "data": PAGE},
    },
    "text-plain": {"type": "text-plain", "text": PAGE, **TEXT},
    "encoded text-plain": {"type": "text-plain", "base64": ENCODED, **TEXT},
    "file": {"type": "file", "base64": ENCODED, "filename": "page.txt", **TEXT},
    "older file": {"type": "file", "source_type": "base64", "data": ENCODED, **TEXT},
    "older text file": {"type": "file", "source_type": "text", "text": PAGE, **TEXT},
}


class TakesAnyBlock(ChatOpenAI):
    """Stands for the providers that read the blocks which OpenAI's format has no part for."""

    def _get_request_payload(self, input_, **kwargs):
        messages = [type(message)(message.text) for message in input_]
        return super()._get_request_payload(messages, **kwargs)


@pytest.mark.filterwarnings("ignore:.*filename")
@pytest.mark.parametrize("block", BLOCKS)
def test_content_blocks_are_sources(wrap, block, upstream, rag):
    chat = chat_model(upstream, kind=TakesAnyBlock)
    asked = [HumanMessage([BLOCKS[block], {"type": "text", "text": QUESTION}])]
    assert_trimmed(wrap(chat, rag).invoke(asked))
    [body] = judged(upstream)
    assert "warehouse in Rotterdam" in sources_in(body)


async def test_cache_answers_the_draft_and_never_the_judge(
    wrap, chat, upstream, rag, llm_cache, call
):
    app = wrap(chat, rag)
    for _ in range(2):
        assert_trimmed(await call(app, ASKED))
    assert list(map(is_judging, upstream.requests)) == [False, True, True]
    assert not told(vars(llm_cache))


def test_text_model_judges_a_draft_from_its_cache(rag, llm_cache):
    prompts = []

    class TextModel(LLM):
        @property
        def _llm_type(self):
            return "text"

        def _call(self, prompt, *args, **kwargs):
            prompts.append(prompt)
            return TRUE

    app = guarded(ChatPromptTemplate([ASKED[0], ("human", "{question}")]) | TextModel(), rag)
    app.invoke({"question": QUESTION})
    prompts.clear()
    app.invoke({"question": QUESTION})
    assert prompts
    assert all(map(told, prompts))
    assert not told(vars(llm_cache))


def with_reasons(body):
    reply = json.loads(by_words(body))
    for row in reply["parts"]:
        if isinstance(row[-1], str):
            row[-2:] = REASON, REPLACEMENT
    return json.dumps(reply)


JUDGES = {
    "verdicts": with_reasons,
    "prose": lambda body: f"{REASON} {REPLACEMENT}",
    "refusal": lambda body: completion(None, refusal=REASON),
    "error": lambda body: failure(400, f"{REASON} {body['messages']}"),
    "overflow": lambda body: OVERFLOW,
}


def told(*things):
    """The marks of the judge's prompt and reply that these hold."""
    text = repr(things)
    marks = (CONTROL[:25], "Obsidian", "Tamarind", '"parts"', "'name': 'check'")
    return [mark for mark in marks if mark in text]


def test_marks_are_in_what_the_judge_reads_and_writes(chat, upstream, rag):
    upstream.judge = with_reasons
    assert_trimmed(guarded(chat, rag).invoke(ASKED))
    [body] = judged(upstream)
    assert len(told(body, with_reasons(body))) == 5


@pytest.mark.parametrize("judge", ["verdicts", "prose", "error"])
@pytest.mark.parametrize("build", ["chain", "chat model", "middleware", "interrupting"])
async def test_streams_events_callbacks_and_checkpoints_hold_nothing_of_the_judge(
    build, judge, guard, chat, upstream, caplog
):
    caplog.set_level(logging.INFO)
    upstream.judge = JUDGES[judge]
    app, spy = APPS[build](chat, guard), Spy()
    config = THREAD | {"callbacks": [spy]}
    parts = list(app.stream({"messages": ASKED}, config, stream_mode=MODES))
    again = config | {"configurable": {"thread_id": "2"}}
    events = [event async for event in app.astream_events({"messages": ASKED}, again, version="v2")]
    assert len(judged(upstream)) >= 2
    assert sum(event["event"] == "on_chat_model_start" for event in events) == 1
    seen = parts, events, spy.seen, list(app.checkpointer.list(None)), caplog.text
    assert not told(seen)
    assert "Zebedee" not in repr(seen)


def test_history_holds_nothing_of_the_judge(wrap, chat, upstream, rag):
    upstream.judge = with_reasons
    history = InMemoryChatMessageHistory()
    chatting = RunnableWithMessageHistory(wrap(chat, rag), lambda session_id: history)
    chatting.invoke(ASKED, {"configurable": {"session_id": "1"}})
    assert len(history.messages) == 3
    assert_trimmed(history.messages[-1])
    assert not told(history.messages)


@pytest.mark.parametrize("judge", JUDGES)
async def test_exceptions_hold_nothing_of_the_judge(judge, chat, upstream, rag, call):
    upstream.reply, upstream.judge = lambda body: INVENTED, JUDGES[judge]
    saver, spy = InMemorySaver(), Spy()
    middleware = GuardMiddleware(rag, raise_on_withheld=True)
    for app in (
        guarded(AS_GIVEN | chat | StrOutputParser(), rag, raise_on_withheld=True),
        GuardedChatModel(model=chat, guard=rag, raise_on_withheld=True),
        (lambda messages: {"messages": messages})
        | create_agent(chat, middleware=[middleware], checkpointer=saver),
    ):
        with pytest.raises(AnswerWithheld) as raised:
            await call(app, ASKED, THREAD | {"callbacks": [spy]})
        error = raised.value
        assert not told(traceback.format_exception(error), vars(error), error.__context__)
    assert len(judged(upstream)) >= 3
    assert not told(spy.seen, list(saver.list(None)))


def cap_of(body):
    return body.get("max_tokens") or body.get("max_completion_tokens")


@pytest.fixture(params=[*WRAPPERS, "OpenAIModel"])
def action_of(request, upstream):
    """Asks the question through each wrapper, and through the OpenAI adapter."""
    if request.param in WRAPPERS:
        wrapped = WRAPPERS[request.param](chat_model(upstream), Guard("rag"))
        return lambda: decision_of(wrapped.invoke(ASKED))["action"]
    guard = Guard("rag", model=OpenAIModel("mock", base_url=upstream.url))
    return lambda: guard.ask(QUESTION, context=[PAGE]).action


def test_judge_that_spends_its_cap_on_reasoning_gets_more_from_then_on(action_of, upstream):
    upstream.judge = lambda b: by_words(b) if cap_of(b) > 4096 else completion("", "length")
    assert [action_of(), action_of()] == ["trim", "trim"]
    first, *later = map(cap_of, judged(upstream))
    assert later == [first + 4096] * 2


@pytest.mark.parametrize(
    "complaint",
    [
        "`temperature` may only be set to 1 when thinking is enabled.",
        "invalid temperature: only 1 is allowed for this model",
    ],
)
def test_judge_is_asked_again_without_a_refused_temperature(action_of, upstream, complaint):
    upstream.judge = lambda b: failure(400, complaint) if "temperature" in b else by_words(b)
    assert action_of() == "trim"
    assert ["response_format" in body for body in judged(upstream)] == [True, True]


@pytest.mark.parametrize("param", ["max_tokens", None])
def test_judge_is_asked_again_without_a_cap_over_the_servers_limit(action_of, upstream, param):
    refusal = failure(400, "max_tokens is too large. This model supports at most 99.", param=param)
    upstream.judge = lambda body: refusal if cap_of(body) else by_words(body)
    assert action_of() == "trim"
    assert ["response_format" in body for body in judged(upstream)] == [True, True]


@pytest.mark.parametrize(
    "blocks",
    [
        [{"type": "server_tool_result", "tool_call_id": "s", "status": "success", "output": PAGE}],
        [{"type": "code_execution_tool_result", "tool_use_id": "s", "content": {"stdout": PAGE}}],
        [{"type": "file_search_call", "id": "s", "status": "completed", "results": [PAGE]}],
    ],
)
def test_hosted_results_of_an_earlier_turn_are_sources(wrap, chat, upstream, rag, blocks):
    earlier = AIMessage([*blocks, {"type": "text", "text": "I looked it up."}])
    wrap(chat, rag).invoke([HumanMessage("Look it up."), earlier, HumanMessage(QUESTION)])
    sources = Prompt.read(judged(upstream)[0]["messages"]).sources
    [heading] = [each.heading for each in sources if "Rotterdam" in each.text]
    assert "tool result" in heading


async def test_instructions_of_the_model_are_a_source(wrap, upstream, guard):
    model = chat_model(upstream, extra_body={"instructions": PAGE})
    assert_trimmed(await streamed(wrap(model, guard), [HumanMessage(QUESTION)]))
    assert all("Rotterdam" in sources_in(b) and "instructions" not in b for b in judged(upstream))
