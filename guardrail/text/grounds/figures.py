"""Check an answer's numbers, dates and codes against its sources."""

from collections import defaultdict
from functools import cached_property
from itertools import takewhile

from guardrail.text import values
from guardrail.text.account import Account, Mention
from guardrail.text.grounds.arithmetic import follows
from guardrail.text.grounds.schedule import days_shut, departs_from
from guardrail.text.grounds.sources import Sources
from guardrail.text.parts import Part, Role
from guardrail.text.reading import Reading
from guardrail.text.terms import CONTENT, stems_of, terms
from guardrail.text.values import Value

_OPERANDS = 12
_FEW = 4  # of the sources' figures may be operands that the answer does not state
_OPENING = 4  # terms
_RIVALS = 200
_COUNTABLE = 10


class Figures:
    def __init__(
        self, draft: Reading, own: Account, given: Account, asked: frozenset[str], sources: Sources
    ) -> None:
        """``given`` is all that the user said, and ``asked`` the stems of the question."""
        self._draft, self._own, self._sources = draft, own, sources
        self._given, self._asked = given, asked
        self._theirs = sources.account
        self._framing = stems_of(draft.language.framing, draft.language)
        self._mentions: dict[Part, list[Mention]] = defaultdict(list)
        for mention in own.mentions:
            self._mentions[mention.part].append(mention)

    def features(self, part: Part) -> dict[str, float]:
        said, language = self._mentions[part], self._draft.language
        shut = days_shut(part, language) if self._sources.schedule else []
        new = [each for each in said if not (self._is_known(each.value) or each.value in shut)]
        return {
            "new_figure": not all(map(self._may_be_counted, new)),
            "figure_of_new": bool(said) and self._measures_something_new(part),
            "other_hours": departs_from(self._sources.schedule, part, language),
        }

    def is_worked_out(self, part: Part) -> bool:
        """Whether it has a figure that follows from others, and so may differ from them all."""
        said = (mention.value for mention in self._mentions[part])
        return any(not self._theirs.values.find(v) and self._follows(v) for v in said)

    def is_premise(self, part: Part, value: Value | None) -> bool:
        """Whether it is the user's own figure, as in "For a $50 order, shipping is $6"."""
        opening = part.terms[:_OPENING]
        return (
            value is not None
            and opening[0].stem in self._draft.language.premises
            and any(term.value is value for term in opening)
            and len(self._mentions[part]) > 1
            and bool(self._given.values.find(value))
        )

    def passed_over(self, part: Part) -> Part | None:
        """The sentence that fits the question, if the answer took its figure from another."""
        asked = self._asked - self._framing
        for mention in self._mentions[part] if part is self._own.parts[0] else ():
            value = mention.value
            same = self._theirs.values.find(value)
            taken = max((len(asked & each.around) for each in same), default=len(asked))
            if taken > 1 or not (value.unit and value.size):
                continue
            for rival in self._theirs.mentions_of.get((value.dimension, ""), ())[:_RIVALS]:
                fits_better = len(asked & rival.around) >= max(taken + 2, 0.6 * len(asked))
                if fits_better and not self._own.values.find(rival.value):
                    return rival.part
        return None

    def _is_known(self, value: Value) -> bool:
        found = self._theirs.values.find(value) or self._given.values.find(value)
        return bool(found) or self._follows(value)

    def _follows(self, value: Value) -> bool:
        if value.dimension == values.WEEKDAY:
            return value.number in self._sources.days or value.number in self._days_of_dates
        return value in self._worked_out or self._is_rounded(value)

    def _is_rounded(self, value: Value) -> bool:
        """As 14% is of 14.2%, and "about 3" of 3.4. A plain "4 stars" is not 4.5."""
        size = abs(value.number)
        if not (size >= _COUNTABLE or (size and value.slack)) or size % 1:
            return False
        near = self._theirs.values.find(value._replace(slack=0.5 / size))
        return any(round(each.value.number) == value.number for each in near)

    @cached_property
    def _days_of_dates(self) -> set[int]:
        """The days of the week on which the sources' dates fall, if the draft gives them too."""
        said = {each.value.number for each in self._own.mentions_of.get((values.DAY, ""), ())}
        return {weekday for day, weekday in self._sources.dates if day in said}

    def _may_be_counted(self, mention: Mention) -> bool:
        """As in "three ways" or "seven days a week", but not the number that was asked for."""
        value = mention.value
        if value.unit == "day":
            return bool(self._sources.schedule) and value.number <= 7
        if mention.counted and any(
            rival.counted == mention.counted and len(rival.near & mention.near) > 1
            for rival in self._theirs.mentions_of.get((values.BARE, mention.counted), ())[:_RIVALS]
        ):
            return False  # the sources count the same thing
        is_the_answer = len(self._own.parts) <= 2 and value is self._own.mentions[0].value
        counts = mention.counted or value.number == 1 or value.dimension == values.ORDINAL
        is_small = bool(counts) and not value.unit and 0 <= value.number <= _COUNTABLE
        return is_small and not (is_the_answer and self._theirs.mentions_of.get((values.BARE, "")))

    def _measures_something_new(self, part: Part) -> bool:
        """As in "a 14-day free trial", where the sources have 14 days but no trial."""
        for at, term in enumerate(part.terms):
            if term.value and term.value.unit and term.value.size:
                named = list(takewhile(lambda t: t.kind in CONTENT, part.terms[at + 1 : at + 3]))
                is_new = not any(t.stem in self._framing or self._sources.holds(t) for t in named)
                if len(named) == 2 and is_new:
                    return True
        return False

    @cached_property
    def _worked_out(self) -> set[Value]:
        """The draft's figures that follow from the question's, the sources' and each other."""
        asked = [mention.value for mention in self._given.mentions][:_OPERANDS]
        earlier: list[Value] = []
        results: set[Value] = set()
        for part in self._draft.parts:
            if part.role not in (Role.STATEMENT, Role.WORKING):
                continue
            said = terms(part.text, self._draft.language) if self._draft.is_worked else part.terms
            own = [term.value for term in said if term.value][:_OPERANDS]
            lacking = [value for value in own if not self._theirs.values.find(value)]
            given = [value for value in own if value not in lacking]
            stated = [*asked, *(earlier if self._carries_on(part) else ()), *given][-_OPERANDS:]
            for value in lacking:
                # A factor, such as the 12 of "$9 × 12 = $108", goes without saying.
                is_factor = (
                    value.dimension == values.BARE and "=" in part.text and value is not own[-1]
                )
                known = self._operands(part)
                rates = [each for each in known if each.dimension == values.RATIO]
                if is_factor or follows(value, [*stated, *rates, *self._months(part)], known):
                    results.add(value)
                    stated.append(value)
            earlier = [*earlier, *given, *results.intersection(lacking)][-_OPERANDS:]
        return results

    def _months(self, part: Part) -> list[Value]:
        """A yearly amount is twelve monthly ones."""
        sides = self._draft.language.side_of
        is_yearly = any(sides.get(term.stem) == sides["year"] for term in part.terms)
        return [Value(values.BARE, 12, 12)] * is_yearly

    def _carries_on(self, part: Part) -> bool:
        """Whether it may build on the figures before it, and is not about something new."""
        language = self._draft.language
        totals = language.totals | stems_of(language.totals, language)
        if self._draft.is_worked or "=" in part.text or any(t.stem in totals for t in part.terms):
            return True
        named = (t for t in part.terms if t.kind in CONTENT and not t.value)
        return all(
            t.stem in self._framing or self._sources.holds(t) or self._given.holds(t) for t in named
        )

    def _operands(self, part: Part) -> list[Value]:
        mentions = self._theirs.mentions
        if len(mentions) <= _FEW:
            return [mention.value for mention in mentions]
        stems = (*(term.stem for term in part.terms), *self._asked)
        nearby = (term.value for each in self._theirs.closest(stems, 2) for term in each.terms)
        return [value for value in nearby if value][:_FEW]
