"""The checker that needs no model: it looks for words, names and figures that are new.

It is a free baseline, and a stand-in for a judge in tests. It does not read meaning, so a wrong
claim that is made of the sources' own words passes, and a free paraphrase is doubted.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import log1p
from statistics import fmean
from typing import Self

from pydantic import PrivateAttr

from guardrail.base.concurrency import in_turn
from guardrail.base.errors import CheckFailed
from guardrail.base.options import Options
from guardrail.checkers.index import Index, index_of
from guardrail.checkers.protocol import NO_CLAIM, Check, Finding
from guardrail.checkers.weights import Example, Weights, shipped
from guardrail.inquiry import Inquiry
from guardrail.text.parts import Part, Role
from guardrail.text.question import is_question
from guardrail.text.reading import Reading, read
from guardrail.text.similarity import compare
from guardrail.text.terms import CONTENT, Kind, Term
from guardrail.text.words import words
from guardrail.values.request import Request

_FEW = 10  # a bare number up to this may be the answer's own count of things
_LONGEST_LINE = 2000  # characters; a longer one is compared sentence by sentence
_MOSTLY = 0.7
_FRAGMENT = 3  # words; so few new ones do not prove an invention, and are left to the weights
_INVENTED = ("empty_key", "new_figure", "other_figure", "mostly_new", "all_new")
FEATURES = frozenset(
    (
        *_INVENTED,
        *("verbatim", "introduces", "new_share", "new_words", "new_name", "new_count"),
        *("new_phrases", "null_key", "false_key", "scattered", "scattered_figure"),
        *("answer_new_share", "neighbours_new_share"),
    )
)
_USE_A_JUDGE = "Use the checker `model`"


class Words(Options):
    _weights: Weights | None = PrivateAttr(None)

    def with_weights(self, weights: Weights) -> Self:
        checker = self.model_copy()
        checker._weights = weights
        return checker

    async def against_sources(self, inquiry: Inquiry) -> Check:
        request = inquiry.request
        size = request.characters + len(inquiry.draft.content)
        return await in_turn(size, lambda: self.supported(inquiry.reading, index_of(request)))

    async def against_probes(
        self, inquiry: Inquiry, answers: Sequence[str], question: str
    ) -> list[Check]:
        def checks() -> list[Check]:
            draft = inquiry.reading
            return [compared(draft, read(a, question, draft.language), question) for a in answers]

        return await in_turn(sum(map(len, answers)), checks)

    def supported(self, draft: Reading, index: Index) -> Check:
        """Check each part against the sources, or raise ``CheckFailed`` if words cannot tell."""
        claims = _claims(draft)
        if claims and not any(_content(part, draft) or part.field for part in claims):
            raise CheckFailed(f"`words` cannot check a bare yes or no. {_USE_A_JUDGE}")
        findings = {part.start: NO_CLAIM for part in draft.parts}
        for part, measured in zip(claims, features(draft, index), strict=True):
            doubt = unsupported(measured, self._weights or shipped())
            source, line = index.closest(part.terms)
            # A part that passes with no word from the sources is treated as making no claim.
            findings[part.start] = Finding(
                1 - doubt, 0, line, source, claims=doubt > 0.5 or bool(line)
            )
        if any(each.support < 0.5 for each in findings.values()):
            if not index.is_in(draft.language):
                raise CheckFailed(f"`words` cannot compare across languages. {_USE_A_JUDGE}")
            if index.has_media:
                raise CheckFailed(f"`words` cannot read images or files. {_USE_A_JUDGE}")
        return Check(findings)


def compared(draft: Reading, other: Reading, question: str) -> Check:
    """Check a draft's statements against a probe's answer."""
    overall, matches = compare(draft, other, question)
    findings = {
        part.start: Finding(support, conflict, rival.written_in(other.text) if rival else "")
        for part, (support, conflict, rival) in zip(draft.statements, matches, strict=True)
    }
    return Check(findings, overall)


def unsupported(measured: Mapping[str, float], weights: Weights) -> float:
    """Return P(unsupported) by the weights. A verbatim copy always passes, an invention never."""
    probability = weights.probability(measured)
    if measured.get("verbatim"):
        return min(probability, 0.01)
    return (1 + probability) / 2 if any(map(measured.get, _INVENTED)) else probability


def features(draft: Reading, index: Index) -> list[dict[str, float]]:
    """Compute the features of each part that may make a claim."""
    claims = _claims(draft)
    measured = [_measured(part, draft, index) for part in claims]
    shares = [each["new_share"] for each in measured]
    overall = fmean(shares or [0])
    content = [term for part in claims for term in _content(part, draft)]
    added = [term for term in content if not index.was_asked(term)] or content
    is_all_new = bool(added) and not any(map(index.holds, added))
    for at, each in enumerate(measured):
        around = shares[max(at - 1, 0) : at] + shares[at + 1 : at + 2]
        each["answer_new_share"] = overall
        each["neighbours_new_share"] = fmean(around) if around else overall
        each["all_new"] = is_all_new
    return [{name: float(value) for name, value in each.items() if value} for each in measured]


def example_of(
    request: Request, draft: str, correct: bool, spans: Sequence[Sequence[int]] | None
) -> Example:
    """A labelled answer, for fitting weights. ``spans`` are the offsets of its wrong text."""
    reading = read(draft, request.question)
    wrong = [
        any(start < part.end and part.start < end for start, end in spans or ())
        for part in _claims(reading)
    ]
    return Example(features(reading, index_of(request)), wrong if correct or spans else None)


def _claims(draft: Reading) -> list[Part]:
    return [part for part in draft.parts if part.role is not Role.NO_CLAIM]


def _content(part: Part, draft: Reading) -> list[Term]:
    """Return the terms to look up in the sources, which excludes yes, no and JSON booleans."""
    if part.field and not isinstance(part.field.value, str):
        return [term for term in part.terms if term.value]
    verdicts = set(map(draft.language.stem, draft.language.yes | draft.language.no))
    return [term for term in part.terms if term.kind in CONTENT and term.stem not in verdicts]


def _measured(part: Part, draft: Reading, index: Index) -> dict[str, float]:
    content = _content(part, draft)
    new = [term for term in content if not (index.holds(term) or index.was_asked(term))]
    figures = [term.value for term in new if term.value]
    is_counting = len(content) > 2 * len(figures) + 1
    counts = [v for v in figures if is_counting and not v.unit and abs(v.number) <= _FEW]
    is_plain = index.is_prose and part.role is Role.STATEMENT and not is_question(part.text)
    is_plain &= len(words(part.text)) > _FRAGMENT
    stems = {term.stem for term in content}
    block = part.block if part.block and part.block.end - part.block.start < _LONGEST_LINE else part
    line = draft.text[block.start : block.end]
    is_negated = any(term.kind is Kind.NEGATION for term in part.terms)
    beyond = index.beyond_two_lines(content)
    phrases = list(pairwise(term.stem for term in part.terms[:-1]))
    return {
        "verbatim": any(map(index.has_verbatim, {part.written_in(draft.text), line})),
        "introduces": part.role is Role.FRAME,
        "new_share": len(new) / (len(content) + 1),
        "new_words": log1p(len({term.stem for term in new})),
        "new_name": any(
            term.kind is Kind.NAME and term in new and before.kind in (Kind.FUNCTION, Kind.WORD)
            for before, term in pairwise(part.terms)
        ),
        "new_figure": len(figures) > len(counts) and not (part.role is Role.FRAME and is_counting),
        "other_figure": index.has_other_figure(content),
        "new_count": bool(counts),
        "new_phrases": sum(each not in index.phrases for each in phrases) / (len(phrases) + 1),
        "mostly_new": is_plain and len(new) >= 3 and len(new) >= _MOSTLY * len(content),
        "empty_key": not (is_negated or stems.isdisjoint(index.null_keys | index.false_keys)),
        "null_key": not stems.isdisjoint(index.null_keys),
        "false_key": not stems.isdisjoint(index.false_keys),
        "scattered": len(beyond) / (len(content) + 1),
        "scattered_figure": any(term.value for term in beyond),
    }
