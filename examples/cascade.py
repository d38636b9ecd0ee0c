"""A cheap model answers what it knows, and a strong one gets the rest.

Needs langchain-openai and OPENAI_API_KEY. For servers of your own, set OPENAI_BASE_URL and MODEL,
and STRONG_BASE_URL and STRONG_MODEL.
"""

import os
from pathlib import Path

from langchain_openai import ChatOpenAI

from guardrail import Guard
from guardrail.adapters.langchain import GuardedChatModel

cheap = ChatOpenAI(model=os.getenv("MODEL", "gpt-4o-mini"))
strong = ChatOpenAI(
    model=os.getenv("STRONG_MODEL", "gpt-4o"), base_url=os.getenv("STRONG_BASE_URL")
)

# escalate_to takes the place of the model that the policy's rule names.
guard = Guard(Path(__file__).parent / "policies/cascade.yaml", escalate_to=strong)
model = GuardedChatModel(model=cheap, guard=guard)

for question in ("What is the capital of France?", "Who wrote the novel Buddenbrooks?"):
    reply = model.invoke([("system", "Answer with the name only."), ("human", question)])
    decision = reply.response_metadata["guardrail"]
    print(f"{question}\n  {reply.text}\n  {decision['action']}: {decision['reason']}")
