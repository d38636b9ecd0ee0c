"""Notice a draft that talks around the question, which probes may do just as steadily."""

from guardrail.text.claim import Claim
from guardrail.text.declining import declines, without_disclaimer
from guardrail.text.reading import read


def evasion(draft: str, question: str) -> float:
    """How far the draft's first statement is from a direct answer.

    1 if it declines or denies the premise ("There is no such film"); 0.5 if it hedges, or has no
    verdict and no new name or number; else 0.
    """
    reading = read(without_disclaimer(draft), question)
    first = Claim((reading.statements or reading.parts)[:1], question, reading.language)
    has_verdict = first.says_yes is not None or first.choice is not None
    if first.denials and not has_verdict and first.implies_yes is not False:
        return 1.0
    return max(declines(draft), 0.0 if has_verdict or first.facts else 0.5)
