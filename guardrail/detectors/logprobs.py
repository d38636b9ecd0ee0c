"""Score the model's uncertainty from the log probabilities that an API returns with the draft."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field

from guardrail.base.concurrency import in_thread
from guardrail.base.errors import CheckFailed
from guardrail.base.options import Options, Whole, one_of
from guardrail.detectors.contract import Declaration, Measurement
from guardrail.detectors.pooling import Pooling, by_part, pool, said
from guardrail.inquiry import Inquiry
from guardrail.text.reading import Reading
from guardrail.uncertainty.baselines import top_entropy
from guardrail.values.answer import Answer
from guardrail.values.scores import TokenScore

_SIGNALS = ("surprise", "hesitation")


class Logprobs(Options):
    """How unsure the model was of each token and part of its draft. It makes no call."""

    top_logprobs: Whole = Field(5, ge=1, le=20)
    """How many candidates are asked for at each token."""
    pooling: Annotated[Pooling, one_of("pooling", Pooling)] = "doubt"
    """How the tokens' scores become a part's: weighted by doubt, their mean, or the worst."""

    @property
    def declaration(self) -> Declaration:
        return Declaration(
            signals=_SIGNALS,
            unit_signals=_SIGNALS,
            part_signals=_SIGNALS,
            draft_params={"logprobs": True, "top_logprobs": self.top_logprobs},
        )

    async def measure(self, inquiry: Inquiry) -> Measurement:
        return await in_thread(lambda: self.score(inquiry.draft, inquiry.reading))

    def score(self, draft: Answer, reading: Reading) -> Measurement:
        """Score each token and part. The answer gets its worst part's scores, at any length."""
        if not draft.token_logprobs:
            raise CheckFailed(_why_none(draft))
        tokens, logprobs = zip(*draft.token_logprobs, strict=True)
        # A caller may have asked for more candidates, which must not move the score.
        likeliest = (sorted(each.values())[-self.top_logprobs :] for each in draft.top_logprobs)
        entropy = np.array([top_entropy(each) for each in likeliest])
        columns = {
            "surprise": 1 - np.exp(np.minimum(logprobs, 0)),
            "hesitation": (entropy / math.log(self.top_logprobs + 1)).clip(max=1),
        }
        parts = by_part(tokens, columns, self.pooling, reading, "surprise")
        pooled = [part.signals for part in parts] or [
            pool(tokens, columns, self.pooling, said(tokens))
        ]
        scores = tuple(
            TokenScore(text, {name: float(values[index]) for name, values in columns.items()})
            for index, text in enumerate(tokens)
        )
        signals = {name: max(each[name] for each in pooled) for name in _SIGNALS}
        return Measurement(signals, scores, parts)


def _why_none(draft: Answer) -> str:
    if draft.tool_calls:
        return "the server gave no log probabilities for a tool call"
    return (
        "the draft came with no log probabilities: its server does not give `top_logprobs`, "
        "or it was written elsewhere. Use a server that does, or the detector inv_entropy"
    )
