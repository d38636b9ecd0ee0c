"""Answer from a handbook, and abstain where the model would have to make something up.

Needs langchain-openai and OPENAI_API_KEY. For a server of your own, set OPENAI_BASE_URL and MODEL.
"""

import os
from pathlib import Path

from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_openai import ChatOpenAI

from guardrail.adapters.langchain import guarded

HANDBOOK = {
    "refund": "Refunds are paid within 14 days.",
    "warehouse": "The warehouse is in Rotterdam.",
}


def retrieve(inputs):
    """Any retriever fits here."""
    return "\n".join(page for topic, page in HANDBOOK.items() if topic in inputs["question"])


prompt = ChatPromptTemplate(
    [("system", "Answer in one short sentence.\n\n{context}"), ("human", "{question}")]
)
model = ChatOpenAI(model=os.getenv("MODEL", "gpt-4o-mini"), temperature=0.7)
policy = Path(__file__).parent / "policies/abstain.yaml"

# Retrieval stands before the guard, so it runs once and every probe reads the same pages.
rag = RunnablePassthrough.assign(context=retrieve) | guarded(prompt | model, policy)

for question in ("In which city is the warehouse?", "Who manages the warehouse?"):
    reply = rag.invoke({"question": question})
    decision = reply.response_metadata["guardrail"]
    print(f"{question}\n  {reply.text}\n  {decision['action']}: {decision['reason']}")
