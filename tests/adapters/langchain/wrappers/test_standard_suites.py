"""LangChain's own conformance tests for chat models, with the guard on and really probing."""

import json

import pytest
from langchain_tests.integration_tests import ChatModelIntegrationTests
from langchain_tests.unit_tests import ChatModelUnitTests

from guardrail import Guard
from guardrail.adapters.langchain import GuardedChatModel
from tests.adapters.langchain.support import asked, tool_call
from tests.policies import policy
from tests.upstream import completion

JOKE = {"setup": "Why did the cat sit on the computer?", "punchline": "To watch the mouse."}
ARGUMENTS = {
    "magic_function": {"input": 3},
    "magic_function_no_args": {},
    "greeting_generator": {"answer_style": "pirate"},
    "get_weather": {"location": "San Francisco"},
    "my_adder_tool": {"a": 3, "b": 4},
    "color_picker": {"fav_color": "green"},
}


def obliging(body):
    if body.get("tools") and body["messages"][-1]["role"] != "tool":
        name = body["tools"][0]["function"]["name"]
        arguments = {"customer_name": asked(body)} if "customer" in name else ARGUMENTS.get(name)
        return tool_call(name, **(JOKE if arguments is None else arguments))
    reply = completion(json.dumps(JOKE) if "response_format" in body else "Good morning.")
    reply.body["model"] = body["model"]
    return reply


class Guarded:
    chat_model_class = GuardedChatModel
    supports_json_mode = True
    supports_anthropic_inputs = True
    model_override_value = "another"

    @pytest.fixture(autouse=True)
    def _serve(self, upstream, chat):
        upstream.reply = obliging
        self._params = {"model": chat, "guard": Guard(policy({"probes": 1}))}

    @property
    def chat_model_params(self):
        return self._params


class TestUnit(Guarded, ChatModelUnitTests):
    @pytest.fixture(autouse=True)
    def _untimed(self, request):
        if "benchmark" in request.fixturenames:
            request.getfixturevalue("benchmark").disabled = True


@pytest.mark.filterwarnings("ignore:Received a Pydantic BaseModel V1")
class TestIntegration(Guarded, ChatModelIntegrationTests):
    pass
