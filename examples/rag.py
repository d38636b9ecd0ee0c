"""Answer from a handbook, and cut what the model adds to it.

Needs the extra `local`, and no key. The first run downloads the model, about 700 MB.
"""

from langchain_core.documents import Document
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnablePassthrough

from guardrail import Guard, Policy
from guardrail.adapters.langchain import AdapterChatModel, guarded
from guardrail.adapters.transformers import TransformersModel

HANDBOOK = {
    "refund": "Refunds are paid within 14 days. "
    "The money goes back to the card that was used for the order.",
    "delivery": "Orders are sent from our warehouse in Rotterdam. "
    "Delivery takes 3 working days and costs 5 euros.",
    "warranty": "Every bicycle has a warranty of 2 years. "
    "The warranty covers the frame and the motor.",
}
QUESTIONS = (
    "What does delivery cost? What does express delivery cost?",
    "What does the warranty cover? What does an extension cost?",
    "When are refunds paid?",
)
SYSTEM = "You answer the customers of a bicycle shop from its handbook, in short sentences."


class Handbook(BaseRetriever):
    """Finds pages by their topic. Any retriever fits here."""

    def _get_relevant_documents(self, query, *, run_manager):
        return [Document(page) for topic, page in HANDBOOK.items() if topic in query.lower()]


def as_text(documents):
    return "\n\n".join(document.page_content for document in documents)


prompt = ChatPromptTemplate([("system", SYSTEM + "\n\n{context}"), ("human", "{question}")])
model = AdapterChatModel(
    model=TransformersModel("HuggingFaceTB/SmolLM2-360M-Instruct"), temperature=0, max_tokens=80
)

# By default the model judges its own answers, but this one is too small for that. The checker
# `words` needs no model. With a capable model, Guard("rag") is all that it takes.
detectors = {
    "grounding": {"checker": "words"},
    "inv_entropy": {"perturber": "reframe", "checker": "words"},
}
policy = Policy.load("rag").replace(detectors=detectors, deadline_seconds=600)  # for a slow CPU
guard = Guard(policy)

# The guard checks each sentence against the prompt that the model got.
retrieve = {"context": Handbook() | as_text, "question": RunnablePassthrough()}
chain = retrieve | guarded(prompt | model, guard)

if __name__ == "__main__":
    for question in QUESTIONS:
        reply = chain.invoke(question)
        decision = reply.response_metadata["guardrail"]
        print(f"{question}\n{decision['action']}: {reply.text}")
        draft = guard.audit.get(decision["id"]).draft  # only the log has what was cut
        for start, end in decision["removed"]:
            print(f"cut: {draft[start:end].strip()}")
        print()
