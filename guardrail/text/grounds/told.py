"""Find what users say of their own case, which an answer may repeat and build on."""

from guardrail.text.language import language_of
from guardrail.text.reading import split
from guardrail.text.shapes import has, lexicon


def about_oneself(message: str) -> list[str]:
    """The sentences in the first person, but for those that pass on what was heard or guessed."""
    language = language_of(message)
    known = lexicon(language)
    tagged = ((part.text, known.tag(part.text)) for part in split(message, language))
    return [
        text
        for text, words in tagged
        if has(words, "PERSONAL") and not has(words, "HEARSAY", "HEDGE", "KNOWING")
    ]
