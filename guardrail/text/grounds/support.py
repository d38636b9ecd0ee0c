"""Measure how each part of an answer stands to its sources. Weights then make that a score."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from guardrail.base.concurrency import stop_if_abandoned
from guardrail.text.account import BRIEF, Account
from guardrail.text.acts import Act, acts
from guardrail.text.claim import claim_of
from guardrail.text.conflicts import Conflict, conflicts
from guardrail.text.grounds.figures import Figures
from guardrail.text.grounds.sources import Sources
from guardrail.text.parts import Part
from guardrail.text.reading import Reading
from guardrail.text.terms import CONTENT, Kind, Term, stems_of, terms

_FOREIGN = 0.4  # with more new words than this, a source in another language is the likely cause
_MOSTLY = 0.55
_BRIEF = 3  # statements


class Support(NamedTuple):
    features: dict[str, float]
    """By name. One that is absent is 0."""
    evidence: Part | None
    """The part of the sources that best supports or contradicts it."""


def support_of(draft: Reading, sources: Sources, question: str, told: str) -> list[Support]:
    """One for each of the draft's statements. It may repeat what was asked, and what was told."""
    return list(_Survey(draft, sources, question, told)) if draft.statements else []


class _Survey:
    def __init__(self, draft: Reading, sources: Sources, question: str, told: str) -> None:
        self._sources, self._theirs, self._language = sources, sources.account, draft.language
        said = [
            Part(0, 0, "", text, tuple(terms(text, draft.language))) for text in (question, told)
        ]
        self._asked, self._given = Account(said[:1], draft.language), Account(said, draft.language)
        self._framing = stems_of(draft.language.framing, draft.language)
        claim = claim_of(draft, question)
        self._own, self._says_yes = claim.account, claim.says_yes
        self._figures = Figures(draft, self._own, self._given, self._asked.stems, sources)
        self._closest = {
            part: self._theirs.closest((term.stem for term in self._content(part)), 3)
            for part in self._own.parts
        }

    def __iter__(self) -> Iterator[Support]:
        parts = self._own.parts
        wordings = self._wordings()
        against: dict[Part, list[Conflict]] = defaultdict(list)
        for conflict in conflicts(self._own, self._theirs):
            against[conflict.part].append(conflict)
        for part, wording in zip(parts, wordings, strict=True):
            stop_if_abandoned()
            features = wording | self._figures.features(part) | {"deed": self._claims_a_deed(part)}
            if not wording:
                del features["figure_of_new"], features["deed"]  # they too go by words
            objections = sorted(self._objections(part, against[part]), key=lambda each: each[1])
            features |= {kind: strength for kind, strength, _ in objections}
            quoted = [
                *self._closest[part][:1],
                *(by for _, strength, by in objections if strength >= 0.5),
            ]
            yield Support(
                {k: float(v) for k, v in features.items() if v}, quoted[-1] if quoted else None
            )

    def _objections(self, part: Part, found: list[Conflict]) -> Iterator[tuple[str, float, Part]]:
        # In a long context some sentence always seems to object. The closest is to be believed.
        for each in found:
            if each.kind == "polarity" and each.rival in self._sources.flags.parts:
                continue
            if each.kind == "value" and self._figures.is_worked_out(part):
                continue
            if self._figures.is_premise(part, each.mentions[0].value if each.mentions else None):
                continue
            is_closest = each.rival in self._closest[part][:1] or len(self._theirs.parts) <= _BRIEF
            yield each.kind, each.strength * (1 if is_closest else 0.5), each.rival
        yield from self._sources.flags.against(part)
        if better := self._figures.passed_over(part):
            yield "passed_over", 1, better
        if part is self._own.parts[0] and (ruling := self._against_the_verdict()):
            yield "polarity", 1, ruling

    def _against_the_verdict(self) -> Part | None:
        """The sentence that speaks of all that was asked, if it says no to a bare yes, or yes."""
        if self._says_yes is None or self._own.size:
            return None
        asked = self._asked.stems - self._framing
        fitting = [
            each
            for each in self._theirs.assertions_with.get(min(asked, default=""), ())
            if asked <= each.stems
        ]
        is_against = fitting and all(bool(each.denied) == self._says_yes for each in fitting)
        return fitting[0].part if is_against else None

    def _content(self, part: Part) -> list[Term]:
        """The terms that need a source. A bare "Yes" or "No" is about what the question asked."""
        content = [term for term in part.terms if term.kind in CONTENT]
        if not content and len(self._own.parts) == 1:
            content = [term for term in self._asked.parts[0].terms if term.kind in CONTENT]
        if part.field and not isinstance(part.field.value, str):
            return [term for term in content if term.value]
        return [
            term
            for term in content
            if term.stem not in self._framing or (term.kind is Kind.NAME and term is not content[0])
        ]

    def _wordings(self) -> list[dict[str, float]]:
        """What each part's words show, and what those of the parts around it do."""
        parts = self._own.parts
        wordings = [self._wording(part) for part in parts]
        shares = [wording["new_share"] for wording in wordings]
        overall = fmean(shares)
        content = [term for part in parts for term in self._content(part)]
        lacking = sum(not self._sources.holds(term) for term in content)
        if lacking > _FOREIGN * len(content) and self._sources.languages - {self._language}:
            return [{} for _ in parts]
        added = [term for term in content if not self._given.holds(term)] or content
        is_baseless = bool(added) and not any(t.value or self._sources.holds(t) for t in added)
        for at, wording in enumerate(wordings):
            around = shares[max(at - 1, 0) : at] + shares[at + 1 : at + 2]
            wording["answer_new_share"] = overall
            wording["neighbours_new_share"] = fmean(around) if around else overall
            wording["baseless"] = is_baseless
        wordings[0]["yes_to_new"] = bool(self._says_yes) and self._asks_about_something_new()
        return wordings

    def _wording(self, part: Part) -> dict[str, float]:
        content = self._content(part)
        is_new = [not (self._sources.holds(t) or self._given.holds(t)) for t in content]
        new = {
            t.stem: t for t, lacking in zip(content, is_new, strict=True) if lacking and not t.value
        }
        phrases = list(pairwise(term.stem for term in part.terms[:-1]))
        size = len(content) + 1
        return {
            "new_share": sum(is_new) / size,
            "mostly_new": len(new) >= 3
            and sum(is_new) / size >= _MOSTLY
            and self._is_a_claim(part),
            "new_name": (has_new_name := self._names_another(part, new)),
            "answers_a_new_name": has_new_name
            and len(self._own.parts) <= 2
            and self._own.size <= 2 * BRIEF,
            "new_phrases": sum(p not in self._sources.phrases for p in phrases)
            / (len(phrases) + 1),
            **self._beyond_its_pair(part, content),
        }

    def _beyond_its_pair(self, part: Part, content: list[Term]) -> dict[str, float]:
        """A right part mostly retells one or two sentences. What does it have that they lack?"""
        first = self._closest[part][:1]
        told = {term.stem for each in first for term in each.terms}
        second = self._theirs.closest(term.stem for term in content if term.stem not in told)
        pair = [term for each in (*first, *second) for term in each.terms]
        told.update(term.stem for term in pair)
        beyond = [term for term in content if term.stem not in told]
        return {
            "beyond_pair": len(beyond) / (len(content) + 1),
            "figure_beyond_pair": any(t.value and t.stem in self._theirs.stems for t in beyond),
            "negation_beyond_pair": _negates(part.terms) and not _negates(pair),
        }

    def _is_a_claim(self, part: Part) -> bool:
        """New words are the phrasing of data, of a figure that holds, or of advice to ask."""
        has_figure = any(term.value and self._sources.holds(term) for term in part.terms)
        is_advice = part.terms[0].stem in self._language.conditions or (
            Act.STATEMENT not in acts(part.text, self._language)
        )
        return self._sources.is_prose and not (has_figure or is_advice)

    def _names_another(self, part: Part, new: dict[str, Term]) -> bool:
        """A capital shows a name only inside a sentence, and not in every language."""
        if self._language.capitalises_nouns or self._language.script:
            return False
        return any(
            term.kind is Kind.NAME
            and term.stem in new
            and before.kind in (Kind.FUNCTION, Kind.WORD)
            for before, term in pairwise(part.terms)
        )

    def _asks_about_something_new(self) -> bool:
        content = self._content(self._asked.parts[0])
        said = {term.stem for part in self._own.parts for term in self._content(part)}
        lacking = sum(t.stem in said and not (t.value or self._sources.holds(t)) for t in content)
        return lacking > 0 and 2 * lacking >= len(content)

    def _claims_a_deed(self, part: Part) -> bool:
        """Whether it says that something was done for the user, and no source reports that."""
        done, stems = self._language.perfect, [term.stem for term in part.terms]
        determiners = {*self._language.articles, *self._language.classes["THE"].split()}
        is_to_the_user = len(self._own.parts) <= _BRIEF or any(
            term.value and self._given.holds(term) for term in part.terms
        )
        for at, stem in enumerate(stems if is_to_the_user else ()):
            if stem in stems_of(self._language.deeds, self._language) and done.intersection(
                stems[max(at - 2, 0) : at]
            ):
                if stems[at - 1] in determiners or _negates(part.terms[:at][-3:]):
                    continue
                reported = (
                    each.field
                    or len(each.terms) <= 4
                    or done.intersection(t.stem for t in each.terms)
                    for each in self._theirs.having(stem)
                )
                if not any(reported):
                    return True
        return False


def _negates(found: Iterable[Term]) -> bool:
    return any(term.kind is Kind.NEGATION for term in found)
