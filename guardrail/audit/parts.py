"""A draft's parts in the log: how they are stored, and which of them an operator looks at first."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from guardrail.audit.privacy import TextFilter
from guardrail.detectors.inquiry import JUDGING
from guardrail.judging.record import Record
from guardrail.values.scores import PartScore, Quote
from guardrail.values.sources import readable

_DOUBTFUL = 0.5
_OF_TOOLS = ("tools", "tool call")
"""The speakers of the sources that are in no message's content."""


def encoded(record: Record, stored: TextFilter) -> Iterator[list[Any]]:
    """Each part as a list of its fields. The first release stored only the first three."""
    whole = record.draft.content if record.draft else ""
    is_unchanged = stored.text(whole) == whole
    piece = stored.pieces(whole)
    is_quoting = any(part.quotes or part.reason for part in record.parts)
    quoting = stored.pieces(whole, *quotable(record)) if is_quoting else stored.text
    for part in record.parts:
        if not math.isfinite(part.score):
            continue
        label, text = part.label, part.text
        if not is_unchanged:
            label, text = stored.text(label), piece(text)
        offsets = [None if at is None else int(at) for at in (part.start, part.end)]
        quotes = [[q.stance, quoting(q.text), stored.readable(q.origin)] for q in part.quotes]
        is_told = part.reason or part.claims is not None
        checked = [quoting(part.reason), part.claims] if is_told else []
        yield [label, text, float(part.score), *offsets, finite(part.signals), quotes, *checked]


def decoded(stored: Sequence[Any]) -> PartScore:
    quotes = [tuple(Quote(*quote) for quote in each) for each in stored[6:7]]
    return PartScore(*stored[:6], *quotes, *stored[7:])


def finite(scores: Mapping[str, float]) -> dict[str, float]:
    """Plain floats, without NaN and the infinities, which JSON cannot spell."""
    return {name: float(score) for name, score in scores.items() if math.isfinite(score)}


def quotable(record: Record) -> Iterator[str]:
    """The texts, beside the draft, that a part's evidence or a judge can quote."""
    yield from (p.answer.content for p in record.probes if p.answer and p.kind not in JUDGING)
    yield from map(readable, record.request.messages)
    yield from record.request.context or ()
    yield from (each.text for each in record.request.sources if each.speaker.startswith(_OF_TOOLS))


@dataclass(frozen=True)
class Doubt:
    """A doubtful part, and the sentence that was set against it."""

    part: PartScore
    is_cut: bool
    quote: Quote | None

    @property
    def relation(self) -> str:
        """Such as "contradicted by probe 2"."""
        if self.quote is None:
            return ""
        lead = {"contradicted": "contradicted by", "confirmed": "supported by"}
        return f"{lead.get(self.quote.stance, 'nearest in')} {self.quote.origin}"


def doubts(parts: Sequence[PartScore], removed: Sequence[tuple[int, int]]) -> list[Doubt]:
    """The parts that were cut, contradicted or scored above a half, the worst first."""
    found = [Doubt(part, is_cut(part, removed), _rival(part)) for part in parts]
    doubtful = (d for d in found if d.is_cut or d.part.score > _DOUBTFUL or _against(d.part))
    return sorted(doubtful, key=lambda d: (-d.is_cut, -_against(d.part), -d.part.score))


def is_cut(part: PartScore, removed: Sequence[tuple[int, int]]) -> bool:
    return part.start is not None and any(start <= part.start < end for start, end in removed)


def _against(part: PartScore) -> int:
    return sum(quote.stance == "contradicted" for quote in part.quotes)


def _rival(part: PartScore) -> Quote | None:
    order = ("contradicted", "not mentioned", "confirmed")
    quotes = (q for stance in order for q in part.quotes if q.stance == stance and q.text)
    return next(quotes, None)
