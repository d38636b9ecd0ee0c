"""Tell the parts that state something from those that greet, refuse, ask or introduce.

A part that is set aside is served unchecked, so in doubt it is a statement.
"""

from collections.abc import Sequence
from dataclasses import replace

from guardrail.base.memory import remembered
from guardrail.text import values
from guardrail.text.acts import Act, act_of, acts, clauses
from guardrail.text.asking import Wish, wish
from guardrail.text.language import Language
from guardrail.text.parts import Part, Role
from guardrail.text.shapes import Tags, has, is_topic, lexicon
from guardrail.text.terms import CONTENT, Kind, Term, terms

_MOST_STEPS = 12
_NEW_IN_LEAD_IN = 2  # words that the question lacks
_NEW_IN_POINTER = 6  # the same, after "Here are"


def with_roles(parts: Sequence[Part], question: str, language: Language) -> list[Part]:
    """Give each part its role."""
    wanted = wish(question, language)
    roles: list[Role] = []
    for at, part in enumerate(parts):
        if part.field or part.is_code:
            role = Role.STATEMENT
        elif (at + 1 < len(parts) and _introduces(part, question, language)) or (
            at and _cites(part, parts[at - 1], language)
        ):
            role = Role.FRAME
        elif any(_is_figure(term, part) for term in _new(part, question, language)):
            role = Role.STATEMENT
        elif at and roles[-1] is Role.COURTESY and _signs(part, parts[at - 1], language):
            role = Role.COURTESY
        else:
            role = _by_acts(_acts(part, language), after_refusal=roles[-1:] == [Role.REFUSAL])
            if role is Role.STATEMENT and _is_harmless(part, wanted, question, language):
                role = Role.COURTESY
        roles.append(role)
    if Role.STATEMENT not in roles and Role.REFUSAL not in roles:
        roles = _with_an_answer(roles, [_acts(part, language) for part in parts], wanted)
    return [
        part if role is part.role else replace(part, role=role)
        for part, role in zip(parts, roles, strict=True)
    ]


def _acts(part: Part, language: Language) -> tuple[Act, ...]:
    return (Act.STATEMENT,) if part.field or part.is_code else acts(part.text, language)


def _by_acts(done: Sequence[Act], *, after_refusal: bool) -> Role:
    if Act.STATEMENT in done or Act.EXCUSE in done:
        return Role.STATEMENT
    if Act.HAND_OFF in done:  # with no refusal, "Ask your manager" is the answer
        return Role.REFUSAL if after_refusal or Act.REFUSAL in done else Role.STATEMENT
    return Role.REFUSAL if Act.REFUSAL in done else Role.COURTESY


def _with_an_answer(roles: list[Role], done: Sequence[Sequence[Act]], wanted: Wish) -> list[Role]:
    """Where nothing else answers, a heading does, or "Of course!", or the song "Hello"."""
    if wanted in (Wish.IDEA, Wish.SMALL_TALK):
        return roles
    asks_back = any(Act.OFFER in each for each in done)

    def answers(role: Role, did: Sequence[Act]) -> bool:
        if wanted is Wish.ANSWER and (Act.ASSENT in did or not asks_back):
            return True
        return wanted is Wish.WORDING or (role is Role.FRAME and not asks_back)

    return [
        Role.STATEMENT if answers(role, did) else role
        for role, did in zip(roles, done, strict=True)
    ]


def _is_harmless(part: Part, wanted: Wish, question: str, language: Language) -> bool:
    """An idea that was asked for, or sympathy that only repeats what the user told."""
    if wanted not in (Wish.IDEA, Wish.UNSTATED):
        return False
    known, cut = lexicon(language), clauses(part.text, language)
    if wanted is Wish.IDEA:
        return not any(known.fits("vouching", clause.words) for clause in cut)
    return (
        len(cut) == 1
        and known.fits("sympathy", cut[0].words)
        and not _unasked(cut[0].words[1:], question, language)
        and has(cut[0].words, "NOT") == has(known.tag(question.partition("\n")[0]), "NOT")
    )


def _introduces(part: Part, question: str, language: Language) -> bool:
    """Whether it is a heading or a lead-in that says no more than what comes next is about."""
    kind = part.block.kind if part.block else "prose"
    if kind == "header":
        return True
    if kind != "heading" and not part.text.endswith((":", "：")):
        return False
    known, cut = lexicon(language), clauses(part.text, language)
    words = [tags for clause in cut for tags in clause.words]
    new = _new(part, question, language)
    if any(_is_figure(term, part) and not _counts_items(term, part, words) for term in new):
        return False
    if has(words[:1], "YES") or Act.REFUSAL in acts(part.text, language):
        return False
    stating = [clause.words for clause in cut if act_of(clause, known) is Act.STATEMENT]
    return all(
        _only_names_a_topic(each, _unasked(each, question, language), kind, language)
        for each in stating
    )


def _only_names_a_topic(
    words: Sequence[Tags], new: Sequence[Tags], kind: str, language: Language
) -> bool:
    if has(words, "NOT", "PROMISE") or has(new, "STAKE"):
        return False
    if kind == "heading":  # its capitals mean nothing, and its verb makes it a sentence
        return has(words[:1], "ASKING") or not has(words[1:], "AUXILIARY")
    is_label = is_topic(words) and len(words) <= _NEW_IN_LEAD_IN + 1
    if has(new, "NAME") and not (is_label or language.capitalises_nouns):
        return False
    if has(words, "POINTER", "ITEM"):
        return len(new) <= _NEW_IN_POINTER
    return is_label or len(new) <= _NEW_IN_LEAD_IN


def _counts_items(term: Term, part: Part, words: Sequence[Tags]) -> bool:
    """As in "Step 2", "3. Install", "Here are five tips" and "A summary in 60 words"."""
    if term.value is None or term.value.dimension not in (values.BARE, values.ORDINAL):
        return False
    is_numbered = part.text[0].isdigit() and part.text.lstrip("0123456789")[:1] in (".", ")")
    is_few = term.value.number <= _MOST_STEPS
    return (is_few and (is_numbered or has(words, "ITEM"))) or (
        has(words, "LENGTH") and has(words, "POINTER", "ITEM")
    )


def _cites(part: Part, before: Part, language: Language) -> bool:
    """Whether it is "Source: ...", or a link under "Sources:"."""
    label, colon, _ = part.text.partition(":")
    tag = lexicon(language).tag
    if colon and len(label) < 20 and lexicon(language).fits("citation", tag(label)):
        return True
    content = (t.value and t.value.dimension for t in part.terms if t.kind in CONTENT)
    is_link = next(content, None) == values.LINK and set(content) <= {values.LINK}
    return is_link and lexicon(language).fits("citation", tag(before.text[:20].rstrip(": ")))


def _signs(part: Part, before: Part, language: Language) -> bool:
    """Whether it is the name under "Best regards,"."""
    known = lexicon(language)
    return (
        len(part.text) < 60
        and known.fits("name", known.tag(part.text))
        and has(known.tag(before.text), "REGARDS")
    )


def _is_figure(term: Term, part: Part) -> bool:
    """A number, date, code or address; but not the "one" of "Which one?" or "One moment"."""
    if term.value is None:
        return False
    return term.kind is not Kind.NUMBER or term.value.number != 1 or "1" in part.text


def _new(part: Part, question: str, language: Language) -> list[Term]:
    asked = _stems(question, language)
    return [term for term in part.terms if term.value and term.stem not in asked]


def _unasked(words: Sequence[Tags], question: str, language: Language) -> list[Tags]:
    """The words that mean something, and are not the question's."""
    asked = _stems(question, language)
    return [
        tags
        for tags in words
        if tags.isdisjoint(("FILLER", "NOT", "POINTER", "ITEM", "LENGTH"))
        and not any(language.stem(tag) in asked for tag in tags if not tag.isupper())
    ]


@remembered(8)
def _stems(question: str, language: Language) -> frozenset[str]:
    return frozenset(term.stem for term in terms(question, language) if term.kind in CONTENT)
