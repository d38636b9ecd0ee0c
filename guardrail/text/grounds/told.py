"""Find what users say of their own case, which an answer may repeat and build on."""

from guardrail.text.language import language_of
from guardrail.text.reading import split
from guardrail.text.shapes import has, lexicon


def about_oneself(message: str) -> list[str]:
    """The sentences that are in the first person."""
    language = language_of(message)
    known = lexicon(language)
    return [part.text for part in split(message, language) if has(known.tag(part.text), "PERSONAL")]
