"""Set each part of an answer beside what another answer says on the same point."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from guardrail.base.concurrency import stop_if_abandoned
from guardrail.base.memory import remembered
from guardrail.text import code
from guardrail.text.account import BRIEF
from guardrail.text.claim import Claim, claim_of
from guardrail.text.conflicts import Conflict, conflicts
from guardrail.text.gist import gist, same_result, same_verdict
from guardrail.text.latitude import Latitude
from guardrail.text.parts import Part
from guardrail.text.reading import Reading
from guardrail.text.terms import CONTENT
from guardrail.text.values import Value

OTHER_RESULT = 0.88  # below 1, as the other result is often the wrong one
_LONE_HINT = 0.25
_PHRASE = 5  # terms; a longer value is prose, which can be worded in many ways


class Match(NamedTuple):
    """What another answer says on a part's point. With both shares low, it does not mention it."""

    support: float
    conflict: float
    counterpart: Part | None
    stray: Value | None = None
    is_hint: bool = False
    """The conflict is one of names or negation in a long text, where some are misread."""


def compare(draft: Reading, other: Reading, question: str) -> list[Match]:
    """A match for each of the draft's statements."""
    own, theirs = claim_of(draft, question), claim_of(other, question)
    if not (draft.statements and other.statements):
        return [Match(0, 0, None)] * len(draft.statements)
    against = strongest_conflicts(draft, other, question)
    matches = []
    for part, said in zip(draft.statements, own.account.parts, strict=True):
        stop_if_abandoned()
        if part.is_code:
            match = _code_match(part, theirs.parts)
        elif part.field and _fields(other) and not draft.is_worked:
            match = _field_match(part, draft, other)
        else:
            match = _prose_match(said, own, theirs)
        if (found := against.get(part.start)) and found.strength > match.conflict:
            support = min(match.support, 1 - found.strength)
            is_hint = found.kind in ("name", "polarity") and own.account.size > BRIEF
            is_hint &= own.says_yes is None or part is not draft.statements[0]
            stray = found.mentions[1].value if found.mentions and found.is_stray else None
            match = Match(support, found.strength, found.rival, stray, is_hint)
        matches.append(match)
    return matches


@remembered(32)  # the checker and the similarity both ask
def strongest_conflicts(draft: Reading, other: Reading, question: str) -> dict[int, Conflict]:
    """For each part of prose that is contradicted, by its start."""
    own, theirs = claim_of(draft, question), claim_of(other, question)
    if not (own.parts and theirs.parts):
        return {}
    leads = own.parts[0], theirs.parts[0]
    if (draft.is_worked or other.is_worked) and (same := same_result(own, theirs)) is not None:
        return {} if same else {leads[0].start: Conflict(*leads, "value", OTHER_RESULT)}
    if (verdict := same_verdict(own, theirs)) is False:
        return {leads[0].start: Conflict(*leads, "polarity", 1)}
    if verdict and own.choice:
        return {}
    by_field = bool(_fields(other)) and not draft.is_worked
    latitude = Latitude(own, theirs)
    found = (
        each
        for each in conflicts(own.account, theirs.account)
        if not (each.part.is_code or each.rival.is_code or (by_field and each.part.field))
        and not latitude.allows(each)
        and not (each.kind == "word" and (verdict or _has_its_facts(theirs, each.part, own)))
    )
    return {each.part.start: each for each in sorted(found, key=lambda each: each.strength)}


def _has_its_facts(theirs: Claim, part: Part, own: Claim) -> bool:
    """Where a part's names and figures are confirmed, another word is taken for phrasing."""
    facts = own.facts.intersection(term.stem for term in part.terms[1:])  # past the opening capital
    return bool(facts) and facts <= theirs.account.stems


def across(matches: Sequence[Match]) -> Sequence[Match]:
    """One part's matches with all the probes. What is a hint in one is a conflict in most.

    So it is also with a value that is different each time.
    """
    most = max(len(matches) // 2 + 1, 2)
    strays = [match.stray for match in matches if match.stray]
    is_unsteady = len(strays) >= most and not all(map(strays[0].equals, strays))
    hints = sum(match.is_hint for match in matches)

    def weighed(match: Match) -> Match:
        if (match.stray and is_unsteady) or (match.is_hint and hints >= most):
            return match._replace(support=0, conflict=1)
        is_lone = match.is_hint and hints == 1
        return match._replace(conflict=min(match.conflict, _LONE_HINT)) if is_lone else match

    return list(map(weighed, matches))


def _prose_match(said: Part, own: Claim, theirs: Claim) -> Match:
    """A term counts in full in the closest part, and by half elsewhere.

    What is missing counts more the more there is of it: two names that are not confirmed leave
    a sentence in doubt, however many others are.
    """
    content = {term.stem: term for term in said.terms if term.kind in CONTENT}
    closest = theirs.account.closest(content)
    beside = {term.stem for part in closest for term in part.terms}
    held = missing = 0.0
    for stem, term in content.items():
        is_held = theirs.account.holds(term)
        credit = is_held / 2 if stem in theirs.account.stems and stem not in beside else is_held
        held += own.weights[stem] * credit
        missing += own.weights[stem] * (1 - credit)
    support = held / (held + missing + missing**2 / 2) if content else gist(own, theirs)
    return Match(support, 0, next(iter(closest or theirs.parts[: support > 0]), None))


def _code_match(part: Part, others: Sequence[Part]) -> Match:
    language = part.block.marker if part.block else ""
    own = code.skeleton(part.text, language)
    theirs = [(code.skeleton(each.text, language), each) for each in others if each.is_code]
    if not theirs:
        quoted = next((each for each in others if part.text.strip() in each.text), None)
        return Match(quoted is not None, 0, quoted)
    closest, counterpart = max(theirs[:20], key=lambda pair: code.overlap(own, pair[0]))
    if code.differs_in_a_detail(own, closest):
        return Match(0, 1, counterpart)
    return Match(code.overlap(own, closest), 0, counterpart)


@remembered(32)
def _fields(reading: Reading) -> dict[tuple[object, ...], dict[str, Part]]:
    """The fields at each of their addresses, by their text."""
    found: dict[tuple[object, ...], dict[str, Part]] = defaultdict(dict)
    for part, addresses in _addresses(reading).values():
        for address in addresses:
            found[address].setdefault(part.text.casefold(), part)
    return found


@remembered(32)
def _addresses(reading: Reading) -> dict[int, tuple[Part, list[tuple[object, ...]]]]:
    """Lists come in any order, so an item goes by its first value, or else by the list alone."""
    first: dict[tuple[object, ...], str] = {}
    found: dict[int, tuple[Part, list[tuple[object, ...]]]] = {}
    for part in reading.statements:
        if part.field:
            path = part.field.path
            named = tuple(
                ("item", first.setdefault(path[: at + 1], part.text.casefold()))
                if isinstance(step, int)
                else step
                for at, step in enumerate(path)
            )
            found[part.start] = part, [named, tuple(s for s in path if isinstance(s, str))]
    return found


def _field_match(part: Part, draft: Reading, other: Reading) -> Match:
    theirs, own = _fields(other), _fields(draft)
    address = next((a for a in _addresses(draft)[part.start][1] if a in theirs), None)
    if address is None:
        return Match(0, 0, None)
    if same := theirs[address].get(part.text.casefold()):
        return Match(1, 0, same)
    rivals = (
        rival for text, rival in islice(theirs[address].items(), 50) if text not in own[address]
    )
    scored = [(_value_agreement(part, rival, draft), rival) for rival in islice(rivals, 8)]
    if not scored:
        return Match(0, 0, None)
    agreement, rival = max(scored, key=lambda pair: pair[0])
    is_prose = min(len(part.terms), len(rival.terms)) > _PHRASE
    return Match(agreement, (1 - agreement) ** (4 if is_prose else 2), rival)


def _value_agreement(part: Part, rival: Part, draft: Reading) -> float:
    assert part.field and rival.field
    if not (isinstance(part.field.value, str) or isinstance(rival.field.value, str)):
        return 0
    own, theirs = (Claim([each], "", draft.language) for each in (part, rival))
    worst = max((each.strength for each in conflicts(own.account, theirs.account)), default=0)
    return gist(own, theirs) * (1 - worst)
