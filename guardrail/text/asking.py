"""What the user's message is after: a fact, an idea, some wording, or only small talk."""

from enum import Enum, auto

from guardrail.base.memory import remembered
from guardrail.text.acts import Act, acts, clauses, is_question
from guardrail.text.language import Language, language_of, languages
from guardrail.text.shapes import Tags, has, lexicon

_LONGEST = 600  # characters that are read


class Wish(Enum):
    ANSWER = auto()
    IDEA = auto()
    """A name for a bakery, or a poem. It cannot be wrong."""
    WORDING = auto()
    """A translation or a quotation, which may look like a greeting or a question."""
    SMALL_TALK = auto()
    UNSTATED = auto()
    """The message tells, or replies: "my order hasn't arrived", "2"."""


@remembered(32)
def wish(question: str, otherwise: Language | None = None) -> Wish:
    """Read the first line, as any others are rewordings of it."""
    message = question.strip().partition("\n")[0][:_LONGEST]
    language = language_asked(message) or language_of(message, otherwise)
    known = lexicon(language)
    cut = [clause.words for clause in clauses(message, language)]
    if any(has(words, "QUOTING") for words in cut):
        return Wish.WORDING
    if cut and all(known.fits("small_talk", words) for words in cut):
        return Wish.SMALL_TALK
    ideas = [words for words in cut if known.fits("idea", words) and not known.fits("work", words)]
    requests = [w for w in cut if has(w[:2], "ASKING", "REQUESTING") or has(w[:1], "AUXILIARY")]
    if ideas and all(words in ideas for words in requests):
        return Wish.IDEA
    if requests or is_question(message):
        return Wish.ANSWER
    return Wish.UNSTATED if Act.STATEMENT in acts(message, language) else Wish.SMALL_TALK


def language_asked(message: str) -> Language | None:
    """The language of a question, which may be too short for ``language_of``; None if unsure."""
    opening = message[:_LONGEST]
    likely = language_of(opening)
    if likely.script or has(lexicon(likely).tag(opening), "ASKING", "REQUESTING", "AUXILIARY"):
        return likely
    return next(
        (each for each in languages() if has(lexicon(each).tag(opening)[:2], "ASKING")), None
    )


def is_whole_question(message: str) -> bool:
    """Whether it asks in a full sentence, unlike "and for the Pro plan?", "why?" or "2"."""
    words = _words(message)
    is_fragment = has(words[:1], "CONTINUING") or all("FILLER" in tags for tags in words)
    return wish(message) in (Wish.ANSWER, Wish.IDEA, Wish.WORDING) and not is_fragment


def refers_back(message: str) -> bool:
    """Whether its meaning may hang on the turns before it."""
    words = _words(message)
    has_verb = has(words, "ASKING", "REQUESTING", "AUXILIARY")
    return not (is_whole_question(message) and has_verb) or has(words, "REFERRING")


def is_personal(message: str) -> bool:
    """Whether it is about the one who asks, so that nobody else could ask it in the same words."""
    return has(_words(message), "PERSONAL")


def _words(message: str) -> list[Tags]:
    known = lexicon(language_asked(message) or language_of(message))
    return [tags for tags in known.tag(message[:_LONGEST]) if "PAUSE" not in tags]
