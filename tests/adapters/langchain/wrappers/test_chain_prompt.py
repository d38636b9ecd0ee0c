"""A detector under ``guarded(chain)`` sees the prompt that the answering model got."""

from operator import itemgetter

import pytest
from langchain_core.documents import Document
from langchain_core.language_models import FakeListLLM
from langchain_core.messages import ChatMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate, PromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnablePassthrough

from guardrail import Declaration, Guard, Measurement
from guardrail.adapters.langchain import guarded
from guardrail.values.request import text_of
from tests.adapters.langchain.support import PROMPT, QUESTION, asked

PASSAGES = ("George Eliot wrote Middlemarch.", "It came out in 1871.")
ANSWER = "George Eliot"
REWRITTEN = "Middlemarch author"
BOTH = "{context}\n\n{question}"
TEXT = StrOutputParser()


class Shelf(BaseRetriever):
    def _get_relevant_documents(self, query):
        return [Document(passage) for passage in PASSAGES]


RETRIEVE = RunnablePassthrough.assign(
    context=itemgetter("question")
    | Shelf()
    | (lambda found: "\n".join(d.page_content for d in found))
)


class Reader:
    """A plug-in that doubts an answer which is not in the prompt."""

    declaration = Declaration(signals=("unseen",))

    async def measure(self, inquiry):
        self.request, self.question = inquiry.request, inquiry.question
        self.shown = "\n".join(map(text_of, inquiry.request.messages))
        return Measurement({"unseen": float(inquiry.draft.text not in self.shown)})


@pytest.fixture
def check(call, upstream):
    """Runs a chain, asserts that the detector saw all it should, and returns what it saw."""
    replies = {"Rewrite": REWRITTEN, "Title": "On a novel"}
    upstream.reply = lambda body: replies.get(asked(body).split(":")[0], ANSWER)

    async def run(chain, **options):
        reader = Reader()
        rules = [{"name": "unseen", "when": {"unseen": {"above": 0.5}}, "action": "abstain"}]
        guard = Guard({"detectors": {"reader": reader}, "rules": rules})
        safe = guarded(chain, guard, **options).as_decision()
        decision = await call(safe, {"question": QUESTION})
        assert (decision.action, decision.text) == ("allow", ANSWER)
        assert all(passage in reader.shown for passage in PASSAGES)
        assert reader.question == QUESTION
        assert guard.audit.get(decision.id).request.messages == reader.request.messages
        return reader.request

    return run


@pytest.mark.parametrize(
    "prompt",
    [
        PROMPT,
        ChatPromptTemplate([("human", BOTH)]),
        ChatPromptTemplate([("human", "{question}"), ("human", "{context}")]),
        ChatPromptTemplate([("system", [{"type": "text", "text": "{context}"}]), "{question}"]),
        PromptTemplate.from_template(BOTH),
    ],
    ids=["system", "user", "after the question", "blocks", "text"],
)
async def test_passages_are_seen_wherever_the_prompt_puts_them(chat, upstream, check, prompt):
    request = await check(RETRIEVE | prompt | chat | TEXT)
    sent = upstream.requests[0]["messages"]
    assert [(m["role"], text_of(m)) for m in request.messages] == [
        (m["role"], text_of(m)) for m in sent
    ]


async def test_prompt_with_only_a_system_message_is_followed_by_the_question(chat, upstream, check):
    upstream.reply = lambda body: ANSWER
    request = await check(RETRIEVE | ChatPromptTemplate([("system", BOTH)]) | chat)
    assert request.system_prompt == upstream.requests[0]["messages"][0]["content"]
    assert request.prompt == QUESTION


async def test_message_with_a_role_of_its_own_counts_as_a_system_message(chat, check):
    def prompt(given):
        return [ChatMessage(given["context"], role="context"), given["question"]]

    assert (await check(RETRIEVE | prompt | chat)).system_prompt == "\n".join(PASSAGES)


async def test_text_model_is_seen_also_when_the_cache_answers(check, llm_cache):
    chain = RETRIEVE | PromptTemplate.from_template(BOTH) | FakeListLLM(responses=[ANSWER])
    fresh, cached = await check(chain), await check(chain)
    assert fresh.prompt == cached.prompt == "\n".join(PASSAGES) + f"\n\n{QUESTION}"


async def test_call_that_rewrites_the_question_is_passed_over(chat, check):
    rewrite = ChatPromptTemplate(["Rewrite: {question}"]) | chat | TEXT
    request = await check({"question": rewrite} | RETRIEVE | PROMPT | chat)
    assert request.prompt == REWRITTEN


async def test_call_after_the_answer_is_passed_over(chat, check):
    title = ChatPromptTemplate(["Title: {answer}"]) | chat | TEXT
    chain = RETRIEVE.assign(answer=PROMPT | chat | TEXT).assign(title=title)
    assert (await check(chain, output_key="answer")).prompt == QUESTION


async def test_last_model_counts_if_the_chain_edits_its_reply(chat, upstream, check):
    upstream.reply = lambda body: REWRITTEN if "Rewrite" in asked(body) else f"Answer: {ANSWER}"
    rewrite = ChatPromptTemplate(["Rewrite: {question}"]) | chat | TEXT
    answer = PROMPT | chat | (lambda reply: reply.text.removeprefix("Answer: "))
    assert (await check({"question": rewrite} | RETRIEVE | answer)).prompt == REWRITTEN


async def test_model_inside_a_function_is_seen(chat, check):
    request = await check(RETRIEVE | (lambda given: chat.invoke(BOTH.format(**given))))
    assert request.question == QUESTION
