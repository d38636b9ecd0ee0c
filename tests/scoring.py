"""A detector that scores each part as the draft's own words tell it to."""

from guardrail import Guard
from guardrail.detectors.contract import Declaration, Measurement
from guardrail.testing import confident
from guardrail.values.scores import PartScore, Quote

SCORES = {"Zanzibar": 0.9, "Perhaps": 0.4}
DRAFT = "Cats purr. Cows come from Zanzibar. Dogs bark."
NOTE = "Part of this answer was left out, because it could not be confirmed."


class ByWord:
    """``doubt`` is scored by part. ``mood`` is not, and ``absent`` is never measured."""

    declaration = Declaration(signals=("doubt", "mood", "absent"), part_signals=("doubt",))

    async def measure(self, inquiry):
        parts = []
        for part in inquiry.reading.statements:
            score = max((n for word, n in SCORES.items() if word in part.text), default=0.0)
            text = inquiry.reading.text[part.start : part.end]
            quotes = (Quote("contradicted", "Cows come from Devon.", "passage 1"),) * (score > 0.5)
            parts.append(
                PartScore(part.label, text, score, part.start, part.end, {"doubt": score}, quotes)
            )
        doubt = max((part.score for part in parts), default=0.0)
        return Measurement({"doubt": doubt, "mood": 0.7}, parts=tuple(parts))


def rule(action="trim", above=0.5, signal="doubt", **keys):
    return {"when": {signal: {"above": above}}, "action": action, **keys}


def policy(*rules, **keys):
    return {"name": "test", "detectors": {"by_word": ByWord()}, "rules": rules or [rule()], **keys}


def guard(*rules, draft=DRAFT, **keys):
    return Guard(policy(*rules, **keys), model=confident(draft))
