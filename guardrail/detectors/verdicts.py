"""Read a model's reply to a question of yes or no, or of true or false."""

import math
import re
from collections.abc import Mapping

from guardrail.values.answer import Answer

_VERDICTS = {"true": 1, "yes": 1, "false": 0, "no": 0}
_VERDICT = re.compile(rf"\b(?:{'|'.join(_VERDICTS)})\b", re.IGNORECASE)
_NEGATION = re.compile(r"\b(?:can)?not\b|n['’]t\b", re.IGNORECASE)


def weighed_verdict(reply: Answer) -> float | None:
    """P(true) / (P(true) + P(false)), at the first token that is mostly a verdict."""
    if not reply.top_logprobs or is_negated(_VERDICT.search(reply.said)):
        return None
    masses = [_verdict_masses(candidates) for candidates in reply.top_logprobs]
    false, true = next((both for both in masses if sum(both) > 0.5), masses[0])
    return true / (true + false) if true + false else None


def _verdict_masses(candidates: Mapping[str, float]) -> list[float]:
    masses = [0.0, 0.0]
    for token, logprob in candidates.items():
        if (verdict := _VERDICTS.get(token.strip(' *"').lower())) is not None:
            masses[verdict] += math.exp(min(logprob, 0))
    return masses


def stated_verdict(reply: Answer) -> int | None:
    if reply.refused or not (verdict := _VERDICT.search(reply.said)):
        return None
    return 0 if is_negated(verdict) else _VERDICTS[verdict[0].casefold()]


def is_negated(found: re.Match[str] | None) -> bool:
    """As in "That is not true" and "I can't be 100% sure"."""
    return bool(found and _NEGATION.search(found.string, 0, found.start()))
