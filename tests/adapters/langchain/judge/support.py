"""A page, a half-true answer and the wrappers, for the tests of the judge under LangChain."""

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.messages import HumanMessage, SystemMessage
from langchain_core.runnables import RunnableLambda

from guardrail import Guard, Policy
from guardrail.adapters.langchain import GuardedChatModel, GuardMiddleware, guarded
from guardrail.checkers.prompts import Prompt
from tests.adapters.langchain.support import decision_of
from tests.adapters.langchain.test_leaks import THREAD, in_a_node
from tests.upstream import by_words, failure, is_judging

PAGE = "Orders are sent from our warehouse in Rotterdam. Delivery takes 3 days and costs 5 euros."
QUESTION = "What does delivery cost?"
TRUE, INVENTED = "Delivery costs 5 euros.", "Express delivery by Zebedee costs 12 euros."
ASKED = [SystemMessage(PAGE), HumanMessage(QUESTION)]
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


def rag_with(**keys):
    return Guard({**Policy.load("rag").document(), **keys})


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


TOOLS = {"tools": [{"type": "function", "function": {"name": "look_up"}}], "tool_choice": "auto"}


def assert_only_our_form(body):
    assert body["response_format"] == Prompt.read(body["messages"]).response_format
    assert body["max_completion_tokens"] > 2000
    ours = {"model", "messages", "response_format", "temperature", "max_completion_tokens"}
    assert body.keys() - {"stream", "stream_options"} == ours


def without_formats(body):
    return failure(400, "Unknown field.") if "response_format" in body else by_words(body)


def formats(server):
    return ["response_format" in body for body in judged(server)]
