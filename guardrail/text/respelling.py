"""Put set phrases into the words that can be compared: "noon" is "12:00 PM"."""

from collections import defaultdict
from functools import cache

from guardrail.text.language import Language


def respelled(tokens: list[str], language: Language) -> list[str]:
    """The tokens, with each phrase of the language's `respellings` replaced, longest first."""
    opening, lowered = _by_first_word(language), list(map(str.lower, tokens))
    written: list[str] = []
    done = 0
    for at in [at for at, word in enumerate(lowered) if word in opening]:
        for phrase, plain in opening[lowered[at]]:
            if at >= done and lowered[at : at + len(phrase)] == phrase:
                written += tokens[done:at] + plain
                done = at + len(phrase)
    return written + tokens[done:]


@cache
def _by_first_word(language: Language) -> dict[str, list[tuple[list[str], list[str]]]]:
    pairs = [
        (phrase.split(), plain.split())
        for entry in language.respellings
        for phrases, plain in [entry.split(" = ")]
        for phrase in phrases.split("|")
    ]
    found = defaultdict(list)
    for phrase, plain in sorted(pairs, key=lambda pair: -len(pair[0])):
        found[phrase[0]].append((phrase, plain))
    return found
