"""Detectors that ask the model what it thinks of its own draft, and read its yes or no."""

import asyncio
import math
import re
from collections.abc import Mapping
from statistics import fmean
from typing import Any, ClassVar

from pydantic import Field

from guardrail.base.options import Options, Whole
from guardrail.detectors.contract import Declaration, Measurement
from guardrail.inquiry import Inquiry
from guardrail.values.answer import Answer
from guardrail.values.request import Request

_VERDICTS = {"true": 1, "yes": 1, "false": 0, "no": 0}
_VERDICT = re.compile(rf"\b(?:{'|'.join(_VERDICTS)})\b", re.IGNORECASE)
_NEGATION = re.compile(r"\b(?:can)?not\b|n['’]t\b", re.IGNORECASE)

_IS_IT_TRUE = "Is that answer true or false?"
_HOW_SURE = "What percent chance is there that your answer is right? Reply with just the number."
_NUMBER = r"(?<![\w.,-])(\d{1,3}(?:[.,]\d+)?|\.\d+)"
_SHARE = re.compile(rf"{_NUMBER}\s*(?:%|per ?cent|(?:/|out of)\s*(100|10|5)\b)", re.IGNORECASE)
_BARE_NUMBER = re.compile(rf"(?:[a-z ]+[:=])?[\s*]*{_NUMBER}[\s*.]*", re.IGNORECASE)


class _SelfReport(Options):
    signal: ClassVar[str]

    max_tokens: Whole = Field(16, ge=1)
    """The token limit for the model's reply. A reasoning model needs far more."""

    @property
    def declaration(self) -> Declaration:
        return Declaration(signals=(self.signal,), unit_signals=(self.signal,), asks_aside=True)

    def _follow_up(self, inquiry: Inquiry, question: str, **params: Any) -> Request:
        """Build a follow-up turn, so that the model still has its context and images."""
        turns = (
            {"role": "assistant", "content": inquiry.draft.said},
            {"role": "user", "content": question},
        )
        return Request(inquiry.request.messages + turns, {"max_tokens": self.max_tokens, **params})

    def _doubt(self, confidence: float | None) -> Measurement:
        """Return 1 - confidence, or no signal if none was stated, so that a rule on it fails."""
        return Measurement({} if confidence is None else {self.signal: 1 - confidence})


class PTrue(_SelfReport):
    """One minus the probability that the model calls its draft true."""

    signal = "p_true"

    samples: Whole = Field(5, ge=1, le=100)
    """How often a model that gives no log probabilities is asked. Others are asked once."""

    async def measure(self, inquiry: Inquiry) -> Measurement:
        request = self._follow_up(
            inquiry, _IS_IT_TRUE, temperature=1, logprobs=True, top_logprobs=5
        )
        first = await inquiry.aside("p_true", request)
        if (probability := weighed_verdict(first)) is not None:
            return self._doubt(probability)
        # Its own seed keeps each sample a separate observation, even behind a cache.
        more = (
            inquiry.aside(
                f"p_true {n}", self._follow_up(inquiry, _IS_IT_TRUE, temperature=1, seed=n)
            )
            for n in range(2, self.samples + 1)
        )
        verdicts = map(stated_verdict, [first, *await asyncio.gather(*more)])
        votes = [verdict for verdict in verdicts if verdict is not None]
        return self._doubt(fmean(votes) if votes else None)


class Verbalised(_SelfReport):
    """One minus the confidence that the model states when it is asked for one."""

    signal = "verbalised"

    async def measure(self, inquiry: Inquiry) -> Measurement:
        request = self._follow_up(inquiry, _HOW_SURE, temperature=0)
        return self._doubt(_stated_confidence(await inquiry.aside("verbalised", request)))


def _stated_confidence(reply: Answer) -> float | None:
    """Read 80%, 8/10, or a number alone. A number in a sentence may be the answer repeated."""
    if (share := _SHARE.search(reply.said)) and not is_negated(share):
        confidence = float(share[1].replace(",", ".")) / int(share[2] or 100)
    elif bare := _BARE_NUMBER.fullmatch(reply.said.strip()):
        number = float(bare[1].replace(",", "."))
        confidence = number if number <= 1 and not bare[1].isdecimal() else number / 100
    else:
        return None
    return confidence if confidence <= 1 else None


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
    """Whether a negation comes before the match, as in "That is not true"."""
    return bool(found and _NEGATION.search(found.string, 0, found.start()))
