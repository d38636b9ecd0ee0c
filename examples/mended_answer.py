"""Mend a wrong answer from its passages, and show where each served sentence comes from.

Needs OPENAI_API_KEY, and OPENAI_BASE_URL for another API. The model named here is the judge.
"""

from guardrail import Guard
from guardrail.adapters.openai import OpenAIModel

PASSAGES = [
    "Unused items can be returned within 14 days of delivery.",
    "Refunds go back to the card that was used for the order.",
]
QUESTION = "How long do I have to return an unused helmet?"
DRAFT = "You can return it within **30 days** of delivery. Refunds go back to your card."

guard = Guard("rag", model=OpenAIModel("gpt-4.1"))

if __name__ == "__main__":
    decision = guard.check(QUESTION, DRAFT, context=PASSAGES)
    print(f"draft: {DRAFT}\n{decision.action}: {decision.text}")
    for each in decision.citations:
        if each.passage is not None:
            print(f"passage {each.passage + 1} supports: {decision.text[each.start : each.end]}")
