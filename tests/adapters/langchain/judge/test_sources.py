"""The judge is shown what the drafting model was shown."""

import base64
import json

import pytest
from langchain.agents.middleware import dynamic_prompt
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_openai import ChatOpenAI

from guardrail.checkers.prompts import Prompt
from tests.adapters.langchain.judge.support import (
    PAGE,
    QUESTION,
    TOOLS,
    Around,
    agent,
    assert_only_our_form,
    assert_trimmed,
    judged,
    sources_in,
    streamed,
)
from tests.adapters.langchain.support import chat_model, doubting_side_remarks


@pytest.fixture(autouse=True)
def invention_is_a_side_remark(upstream):
    upstream.judge = doubting_side_remarks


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
