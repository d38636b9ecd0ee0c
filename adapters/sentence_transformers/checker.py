"""The checker `entailment`: a local encoder reads each part beside the sources, or a probe."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from pydantic import PrivateAttr
from pydantic.json_schema import SkipJsonSchema

from guardrail.base.concurrency import in_thread
from guardrail.base.errors import CheckFailed
from guardrail.base.options import Options
from guardrail.checkers.protocol import NO_CLAIM, Check, Finding
from guardrail.checkers.words import compared
from guardrail.inquiry import Inquiry
from guardrail.text.parts import Part, Role
from guardrail.text.reading import Reading, read
from guardrail.text.similarity import needs_no_reading
from guardrail.values.sources import ASSISTANT, Source

from .networks import Reader, reader_of
from .windows import Claims, Layout

_PARAGRAPH = re.compile(r"(?:.+\n?)+")
_WORD = re.compile(r"[^\s\d!-&(-@\[-`{-~]+")
_WITH_DIGITS = re.compile(r"(?<![!-~])[!-/:-~]*\d[!-~]*")
_LONGEST_QUOTE = 600
_FOREIGN = 30  # how many times likelier another language must be, for a text to count as unreadable
_OTHER_MODEL = "Name a `model` that can, with its `languages`, or use the checker `model`"


class EntailmentChecker(Options):
    """Checks every part with a local model. No text leaves the machine."""

    model: str | None = None
    """A folder from `guardrail train`, or the hub name or folder of an NLI model with two or three
    labels. By default, the adapter in this package."""
    base: str | None = None
    """A folder that holds the adapter's base model, so that it is not fetched from the hub."""
    device: str | None = None
    """Where the model runs, such as `cpu`. By default the accelerator, if there is one."""
    languages: tuple[str, ...] | None = None
    """The ISO 639-1 codes of the languages that the model reads. By default an adapter's own, or
    else English. Text in any other fails the check."""
    suspects: SkipJsonSchema[int | None] = None
    """Has no effect. Stored policies and calibrations may name it."""

    _reader: Reader = PrivateAttr()

    def model_post_init(self, context: object, /) -> None:
        self._reader = reader_of(self.model, self.base, self.device)

    async def prepare(self) -> None:
        """Load the model, or raise a `PolicyError` that says how to get it."""
        await self._reader.prepare()
        await in_thread(_identifier)

    async def against_sources(self, inquiry: Inquiry) -> Check:
        """Check each part against the sources. A stream's earlier parts are not read again."""
        draft, request = inquiry.reading, inquiry.request
        if draft.only_greets:
            return Check({part.start: NO_CLAIM for part in draft.parts})
        known = inquiry.memory.setdefault((EntailmentChecker, id(self)), {})
        keys = [(part.start, part.end, part.text) for part in draft.parts]
        skip = next((at for at, key in enumerate(keys) if key not in known), len(keys))
        if skip < len(keys):
            found = await in_thread(self.findings, draft, request.sources, request.question, skip)
            known |= {key: found[key[0]] for key in keys[skip:]}
        return Check({key[0]: known[key] for key in keys})

    async def against_probes(
        self, inquiry: Inquiry, answers: Sequence[str], question: str
    ) -> list[Check]:
        """Check each part against each answer. Bare values and results are compared exactly."""

        def check(answer: str) -> Check:
            draft = inquiry.reading
            other = read(answer, question, draft.language)
            if draft.only_greets or draft.is_worked or needs_no_reading(draft, other):
                return compared(draft, other, question)
            probe = Source("passage 1", answer, "")
            found = self.findings(draft, [probe], question.partition("\n")[0])
            # A probe that bears on no part at all is another answer.
            bearing = [each.support + each.conflict for each in found.values() if each.claims]
            return Check(found, max(bearing, default=1))

        return await in_thread(lambda: [check(answer) for answer in answers])

    def findings(
        self, draft: Reading, sources: Sequence[Source], question: str, skip: int = 0
    ) -> dict[int, Finding]:
        """Read the parts after the first `skip`, and return their findings by offset.

        Raises:
            CheckFailed: The model cannot read the draft, or a source that a doubted part may need.
        """
        prose = [part.text for part in draft.parts[skip:] if not part.is_code]
        if not all(map(self._can_read, [" ".join(prose), *prose])):
            raise CheckFailed(f"`entailment` cannot read the answer's language. {_OTHER_MODEL}")
        legible = [replace(each, text=_PARAGRAPH.sub(self._legible, each.text)) for each in sources]
        found: dict[int, Finding] = {}
        with self._reader.turn() as reader:
            layout = Layout(legible, question, reader.tokenizer, reader.window)
            for claims in layout.claims(draft.parts, skip, together=reader.is_adapter):
                for part, new in zip(
                    claims.parts, self._read(layout, claims, sources), strict=True
                ):
                    found[part.start] = _worse(found.get(part.start, new), new)
        if any(each.support < 0.5 for each in found.values()):
            if any(map(_is_foreign, sources, legible)):
                raise CheckFailed(f"`entailment` cannot read a source's language. {_OTHER_MODEL}")
            if any(source.media for source in sources):
                raise CheckFailed(
                    "`entailment` cannot read images or files. Use the checker `model`"
                )
        return found

    def _read(self, layout: Layout, claims: Claims, sources: Sequence[Source]) -> Iterator[Finding]:
        """Read window after window while a part is in doubt. The most decided window counts."""
        if not self._reader.is_adapter and claims.parts[0].role in (Role.NO_CLAIM, Role.FRAME):
            yield NO_CLAIM  # an NLI model would doubt it, and reads a lead-in with what follows
            return
        seen: list[list[Any]] = [[] for _ in claims.parts]
        for window, lines in layout.windows(claims):
            for own, scores in zip(seen, self._reader.outputs([window])[0].tolist(), strict=True):
                own.append((scores, lines))
            best = [max(own, key=lambda each: max(each[0][:2])) for own in seen]
            if all(support >= 0.5 for (support, *_), _ in best):
                break
        for part, (scores, lines) in zip(claims.parts, best, strict=True):
            yield _finding(part, scores, layout, lines, sources)

    def _legible(self, paragraph: re.Match[str]) -> str:
        return paragraph[0] if self._can_read(paragraph[0]) else " " * len(paragraph[0])

    def _can_read(self, text: str) -> bool:
        """Whether a text may be in one of the model's languages. Names and figures do not count."""
        found = _WORD.findall(_WITH_DIGITS.sub(" ", text[:4000]))
        words = [word for word in found if not word[0].isupper()]
        if len(words) < 3 and all(map(str.isascii, words)):
            return True  # too little to tell, as in "Juan de la Cruz"
        ranked = dict(_identifier().rank(" ".join(words)))
        own = sum(ranked.get(code, 0) for code in self.languages or self._reader.languages)
        return bool(own * _FOREIGN >= max(ranked.values()))


def _is_foreign(source: Source, legible: Source) -> bool:
    """Whether over a tenth of a source is unreadable, and not just a link or a footer."""
    whole, kept = (len("".join(each.text.split())) for each in (source, legible))
    return source.speaker != ASSISTANT and kept < 0.9 * whole


def _finding(
    part: Part, scores: Sequence[float], layout: Layout, lines: list[int], sources: Sequence[Source]
) -> Finding:
    support, conflict, no_claim, urgent = scores
    evidence = layout.evidence(part, lines)
    excerpts = tuple(dict.fromkeys(line.excerpt for line in evidence))
    quote = " … ".join(sources[at].text[start:end] for at, start, end in excerpts)
    return Finding(
        support,
        conflict,
        quote[:_LONGEST_QUOTE],
        sources[excerpts[0].source].origin if excerpts else "",
        claims=min(support, no_claim) < 0.5,
        kind="urgent" if urgent >= 0.5 else None,
        excerpts=excerpts,
    )


def _worse(first: Finding, second: Finding) -> Finding:
    """Combine the findings for two pieces of a long part."""
    worse = min(first, second, key=lambda each: each.support)
    return replace(worse, claims=first.claims or second.claims, kind=first.kind or second.kind)


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
