"""An agent that pauses when it is unsure, and goes on once you have reviewed its draft.

Needs the langchain extra, langchain-openai and OPENAI_API_KEY. For a server of your own, set
OPENAI_BASE_URL and MODEL, and pass --no-tools if its model cannot call any.
"""

import os
import sys
from pathlib import Path

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from guardrail import Guard
from guardrail.adapters.langchain import GuardMiddleware


def order_status(number: int) -> str:
    """Look up an order."""
    return f"Order {number} left the warehouse on Monday."


guard = Guard(Path(__file__).parent / "policies/review.yaml")
agent = create_agent(
    ChatOpenAI(model=os.getenv("MODEL", "gpt-4o-mini")),
    [] if "--no-tools" in sys.argv else [order_status],
    system_prompt="Answer in one short sentence.",
    middleware=[GuardMiddleware(guard, interrupt=True)],
    checkpointer=InMemorySaver(),
)

thread = {"configurable": {"thread_id": "1"}}
result = agent.invoke({"messages": ["Who is the driver that delivers order 1042?"]}, thread)

while "__interrupt__" in result:
    decision = result["__interrupt__"][0].value["guardrail"]
    print(f"Paused: {decision['reason']}")
    print(f"Draft: {guard.audit.get(decision['id']).draft}")  # only the audit log has it
    typed = input("Type approve, reject, or a better answer: ").strip()
    is_verdict = typed in ("approve", "reject")
    review = {"verdict": typed} if is_verdict else {"verdict": "correct", "text": typed}
    result = agent.invoke(Command(resume={**review, "reviewer": "support desk"}), thread)

print(f"Answer: {result['messages'][-1].text}")
