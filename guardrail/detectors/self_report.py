"""Detectors that ask the model what it thinks of its own draft."""

import asyncio
import re
from statistics import fmean
from typing import Any, ClassVar

from pydantic import Field

from guardrail.base.options import Options, Whole
from guardrail.detectors.contract import Declaration, Measurement
from guardrail.detectors.inquiry import Inquiry
from guardrail.detectors.verdicts import is_negated, stated_verdict, weighed_verdict
from guardrail.values.answer import Answer
from guardrail.values.request import Request

_IS_IT_TRUE = "Is that answer true or false?"
_HOW_SURE = "What percent chance is there that your answer is right? Reply with just the number."
_NUMBER = r"(?<![\w.,-])(\d{1,3}(?:[.,]\d+)?|\.\d+)"
_SHARE = re.compile(rf"{_NUMBER}\s*(?:%|per ?cent|(?:/|out of)\s*(100|10|5)\b)", re.IGNORECASE)
_BARE_NUMBER = re.compile(rf"(?:[a-z ]+[:=])?[\s*]*{_NUMBER}[\s*.]*", re.IGNORECASE)


class _SelfReport(Options):
    signal: ClassVar[str]

    max_tokens: Whole = Field(16, ge=1)
    """The room for the model's reply. A reasoning model needs far more."""

    @property
    def declaration(self) -> Declaration:
        return Declaration(signals=(self.signal,), unit_signals=(self.signal,), asks_aside=True)

    def _follow_up(self, inquiry: Inquiry, question: str, **params: Any) -> Request:
        """The conversation goes on, so the model still has its context and images."""
        turns = (
            {"role": "assistant", "content": inquiry.draft.said},
            {"role": "user", "content": question},
        )
        return Request(inquiry.request.messages + turns, {"max_tokens": self.max_tokens, **params})

    def _doubt(self, confidence: float | None) -> Measurement:
        """With no confidence stated there is no signal, and a rule on it fails the check."""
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
