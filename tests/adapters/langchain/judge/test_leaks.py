"""No cache, stream, callback, history or exception holds anything of the judge's call."""

import json
import logging
import traceback

import pytest
from langchain.agents import create_agent
from langchain_core.chat_history import InMemoryChatMessageHistory
from langchain_core.language_models import LLM
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables.history import RunnableWithMessageHistory
from langgraph.checkpoint.memory import InMemorySaver

from guardrail import AnswerWithheld
from guardrail.adapters.langchain import GuardedChatModel, GuardMiddleware, guarded
from guardrail.checkers.prompts import CONTROL
from tests.adapters.langchain.judge.support import (
    AS_GIVEN,
    ASKED,
    INVENTED,
    OVERFLOW,
    QUESTION,
    TRUE,
    assert_trimmed,
    judged,
)
from tests.adapters.langchain.support import Spy
from tests.adapters.langchain.test_leaks import APPS, MODES, THREAD
from tests.upstream import by_words, completion, failure, is_judging

pytestmark = pytest.mark.filterwarnings("ignore:.*MessageHistory.* deprecated")
REASON, REPLACEMENT = "Nothing names Obsidian.", "Tamarind charges 77 euros."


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
            row[-1:] = REASON, REPLACEMENT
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
    body, _second_check = judged(upstream)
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
