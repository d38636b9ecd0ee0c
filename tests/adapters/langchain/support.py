"""A real ChatOpenAI on the loopback server, and replies for it."""

import json
import ssl
from itertools import cycle

import openai
from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from guardrail.adapters.langchain import GuardedChatModel, GuardMiddleware, guarded
from guardrail.values.request import text_of
from tests.upstream import by_words, completion

QUESTION = "Who wrote Middlemarch?"
DRAFT = "Zebedee"
GUESSES = ("Quartz", "Marigold", "Lantern", "Walnut")
KEPT = "George Eliot wrote Middlemarch."
THOUGHT = f"<think>Was it {DRAFT}?</think>"
PROMPT = ChatPromptTemplate([("system", "Use this: {context}"), ("human", "{question}")])
INPUT = {"context": "the shelf list", "question": QUESTION}

_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading them is slow


class Author(BaseModel):
    """Who wrote a book."""

    name: str


def chat_model(upstream, name="mock", kind=ChatOpenAI, **settings):
    return kind(
        model=name,
        base_url=upstream.url,
        api_key="test",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(verify=_NO_CERTIFICATES),
        http_async_client=openai.DefaultAsyncHttpxClient(verify=_NO_CERTIFICATES),
        **settings,
    )


def asked(body):
    return text_of([message for message in body["messages"] if message["role"] == "user"][-1])


def guesses(form=lambda name: name, draft=DRAFT):
    """Replies with the draft to the question as it was put, and otherwise with something else."""
    others = cycle(GUESSES)
    return lambda body: form(draft if asked(body) == QUESTION else next(others))


def partly_guessed():
    """Replies whose second sentence is a guess, which is in the log-probabilities too."""

    def form(name):
        reply = completion(f"{KEPT} Its first publisher was {name}.")
        token = {"token": name, "logprob": -1.0}
        reply.body["choices"][0]["logprobs"] = {"content": [token | {"top_logprobs": [token]}]}
        return reply

    return guesses(form)


def tool_call(name, text=None, /, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    calls = [{"id": f"call_{name}", "type": "function", "function": function}]
    return completion(text, "tool_calls", tool_calls=calls)


def as_json(name):
    return json.dumps({"name": name})


def as_tool_call(name):
    return tool_call("Author", name=name)


def leaks(*things):
    text = repr(things)
    return [word for word in (DRAFT, *GUESSES) if word in text]


def decision_of(message):
    return message.response_metadata["guardrail"]


class Spy(BaseCallbackHandler):
    """Keeps all that any callback is told."""

    def __init__(self):
        self.seen = []

    def __getattribute__(self, name):
        if name.startswith("on_"):
            return lambda *args, **kwargs: self.seen.append((name, repr(args), repr(kwargs)))
        return super().__getattribute__(name)


WRAPPERS = {
    "chain": lambda model, guard: (
        RunnableLambda(lambda q: {"question": q})
        | guarded(ChatPromptTemplate(["{question}"]) | model, guard)
    ),
    "wrapped model": guarded,
    "chat model": lambda model, guard: GuardedChatModel(model=model, guard=guard),
    "middleware": lambda model, guard: answering(
        create_agent(model, middleware=[GuardMiddleware(guard)])
    ),
}
"""Each takes a question and gives the reply."""


def answering(agent):
    return (lambda question: {"messages": [question]}) | agent | (lambda s: s["messages"][-1])


def doubting_side_remarks(body):
    """Judge as `words` does, which takes all for the direct answer if the user has stated facts."""
    reply = json.loads(by_words(body))
    for row in reply["parts"]:
        row[1] = "side" if row[2] > 50 else row[1]
    return json.dumps(reply)
