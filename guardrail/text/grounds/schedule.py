"""Opening hours and timetables: which times go with which day, where "Monday to Friday" is five."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date

from guardrail.text.language import Language
from guardrail.text.parts import Part
from guardrail.text.terms import CONTENT, Term, clauses, stems_of
from guardrail.text.values import CLOCK, DAY, MONTH, WEEKDAY, YEAR, Value


def schedule_of(parts: Iterable[Part], language: Language) -> dict[int, list[Value]]:
    """For each day of the week that is named beside a time, the times in those parts."""
    times: dict[int, list[Value]] = defaultdict(list)
    for part in parts:
        clocks = [t.value for t in part.terms if t.value and t.value.dimension == CLOCK][:20]
        for day in set(days_in(part.terms, language)) if clocks else ():
            times[day] += clocks[: 100 - len(times[day])]
    return times


def departs_from(known: dict[int, list[Value]], part: Part, language: Language) -> bool:
    """Whether a part gives times for a day that has others or none, or shuts one that has."""
    if not known:
        return False
    if any(len(set(known.get(int(day.number), ()))) > 1 for day in days_shut(part, language)):
        return True
    said = schedule_of([part], language)
    return any(
        sum(any(map(time.equals, known.get(day, ()))) for time in times) < min(len(times), 2)
        for day, times in said.items()
    )


def days_shut(part: Part, language: Language) -> list[Value]:
    """The days of "closed on Sundays and Mondays". With a time or a "not", it is no such clause."""
    shut = stems_of(language.shut, language)
    days: list[Value] = []
    for clause in clauses(part.terms, language):
        content = [term for term in clause.terms if term.kind in CONTENT]
        own = [t.value for t in content if t.value and t.value.dimension == WEEKDAY]
        others = [term for term in content if term.value not in own]
        if others and others[-1].stem in shut and not clause.negated:
            days += own
    return days


def dates_in(found: Sequence[Term]) -> Iterator[tuple[int, int]]:
    """For each full date, its day of the month and its day of the week."""
    said = [term.value for term in found if term.value]
    for run in zip(said, said[1:], said[2:], strict=False):
        if (named := {each.dimension: each.number for each in run}).keys() == {YEAR, MONTH, DAY}:
            with suppress(ValueError):
                full = date(*(int(named[each]) for each in (YEAR, MONTH, DAY)))
                yield full.day, full.isoweekday()


def days_in(found: Sequence[Term], language: Language) -> Iterator[int]:
    spans = language.ranges - language.and_words - language.or_words
    last, last_at = 0, -3
    for at, term in enumerate(found):
        if term.value and term.value.dimension == WEEKDAY:
            day = int(term.value.number)
            between = found[at - 1].stem
            if at - last_at == 1 or (at - last_at == 2 and between in (*spans, "through")):
                yield from ((last + n) % 7 + 1 for n in range((day - last) % 7))
            yield day
            last, last_at = day, at
