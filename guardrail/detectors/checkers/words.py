"""The checker that needs no model: it compares values, names, negation and wording."""

from collections.abc import Sequence

from guardrail.base.concurrency import in_thread
from guardrail.base.options import Options
from guardrail.detectors.checkers.protocol import Finding, Reference
from guardrail.detectors.inquiry import Inquiry
from guardrail.text.comparison import Match, across, compare
from guardrail.text.reading import read


class Words(Options):
    @property
    def asks_aside(self) -> bool:
        return False

    async def check(self, inquiry: Inquiry, references: Sequence[Reference]) -> list[list[Finding]]:
        return await in_thread(self._against_probes, inquiry, references)

    def _against_probes(self, inquiry: Inquiry, probes: Sequence[Reference]) -> list[list[Finding]]:
        draft, asked = inquiry.reading, probes[0].question
        others = [read(probe.passages[0], asked, draft.language) for probe in probes]
        by_probe = [compare(draft, other, asked) for other in others]
        by_part = [across(matches) for matches in zip(*by_probe, strict=True)]
        return [
            [_finding(part[n], other.text) for part in by_part] for n, other in enumerate(others)
        ]


def _finding(match: Match, text: str) -> Finding:
    if (quoted := match.counterpart) is None:
        return Finding(match.support, match.conflict)
    return Finding(match.support, match.conflict, 0, text[quoted.start : quoted.end])
