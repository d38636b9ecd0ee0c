"""An agent asks to refund 849 in place of 84.90. The call is sent back, and never runs.

Needs the langchain extra, and no key: the model is scripted. With your own chat model in place
of `AdapterChatModel`, the rest stays as it is.
"""

import json

from langchain.agents import create_agent

from guardrail import Answer, Guard, Request, ToolCall
from guardrail.adapters.langchain import AdapterChatModel, GuardMiddleware
from guardrail.testing import ScriptedModel


class Clerk(ScriptedModel):
    """Slips a digit, and gets it right when told. As a judge, it compares figures."""

    amounts = iter([849, 84.90])

    async def generate(self, request: Request) -> Answer:
        if request.purpose == "draft" and (amount := next(self.amounts, None)):
            arguments = json.dumps({"order": "A-17", "amount": amount})
            return Answer("", tool_calls=(ToolCall("refund", arguments),))
        return await super().generate(request)


def refund(order: str, amount: float) -> str:
    """Pay the money for an order back."""
    print(f"Ran: refund({order}, {amount:.2f})")
    return f"Refunded {amount:.2f} euros for order {order}."


guard = Guard("rag")
agent = create_agent(
    AdapterChatModel(model=Clerk("I refunded 84.90 euros for order A-17.")),
    [refund],
    system_prompt="Order A-17 came to 84.90 euros, and arrived broken.",
    middleware=[GuardMiddleware(guard)],
)
_, call, _, answer = agent.invoke({"messages": ["Please refund order A-17."]})["messages"]

decision = call.response_metadata["guardrail"]
[stopped] = guard.audit.get(decision["id"]).doubted_call.tool_calls  # only the audit log has it
print(f"Stopped before that: {stopped.name}({stopped.arguments})")
print(f"Answer: {answer.text}")
