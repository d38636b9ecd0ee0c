"""What the user's message is after: a fact, an idea, some wording, or only small talk."""

from enum import Enum, auto
from functools import lru_cache

from guardrail.text.acts import Act, acts, clauses, is_question
from guardrail.text.language import Language, language_of
from guardrail.text.shapes import has, lexicon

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


@lru_cache(maxsize=32)
def wish(question: str, otherwise: Language | None = None) -> Wish:
    """Read the first line, as any others are rewordings of it."""
    message = question.strip().partition("\n")[0][:_LONGEST]
    language = language_of(message, otherwise)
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
