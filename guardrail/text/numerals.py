"""Write spelt-out numbers in digits: "twenty-five" as 25."""

import re
from itertools import groupby

from text_to_num import alpha2digit

from guardrail.text.language import Language, by_word
from guardrail.text.words import normalise

_SPELT_BY_LIBRARY = ("en", "de", "fr", "es")


def in_digits(tokens: list[str], language: Language) -> list[str]:
    """The tokens, with each number that is spelt out written in digits."""
    spells = list(map(_spells_a_number(language), tokens))
    if not any(spells):
        return tokens

    def is_spelt(at: int) -> bool:
        joins = tokens[at] in language.and_words and 0 < at < len(tokens) - 1
        return spells[at - 1] and spells[at + 1] if joins else spells[at]

    written: list[str] = []
    for spelt, run in groupby(range(len(tokens)), is_spelt):
        places = list(run)
        words = [tokens[at] for at in places]
        # In "4.2 million" the scale stays a word, as it tells that the number is rounded.
        while spelt and words and normalise(words[0]) in language.scales:
            written.append(words.pop(0))
        digits = _digits(" ".join(words), language).split() if spelt else words
        written += (
            words if digits == ["1"] and _is_pronoun(tokens, places[-1], language) else digits
        )
    return _without_echoes(written)


def _without_echoes(tokens: list[str]) -> list[str]:
    """Contracts write "thirty (30) days"."""
    opening = (at for at, token in enumerate(tokens) if at and token == "(")
    echoes = [at for at in opening if tokens[at + 1 : at + 3] == [tokens[at - 1], ")"]]
    dropped = {at + step for at in echoes for step in range(3)}
    return [token for at, token in enumerate(tokens) if at not in dropped] if echoes else tokens


def _is_pronoun(tokens: list[str], at: int, language: Language) -> bool:
    """As "one" is in "one of the two" and "get a new one"."""
    after = "".join(tokens[at + 1 : at + 2])
    has_article = at > 1 and tokens[at - 2] in language.articles
    return after in language.date_links or (has_article and after not in language.units)


@by_word
def _spells_a_number(language: Language, token: str) -> bool:
    if not token.isalpha() or (word := normalise(token)) in language.grammar:
        return False
    is_vague = word not in language.scales and word[:-1] in language.scales  # "hundreds"
    return not (is_vague or word in language.units) and _digits(token, language)[:1].isdecimal()


def _digits(words: str, language: Language) -> str:
    if language.code in _SPELT_BY_LIBRARY:
        converted: str = alpha2digit(words, language.code, 0)
        return re.sub(r"(?<=\d)(?:\.|[ºª]|[eè]\w*)(?= |$)", "th", converted)
    counted = {word: str(number) for number, word in enumerate(language.counting)}
    # Chinese numerals are also parts of words, so they are read where terms are paired.
    return " ".join(counted.get(normalise(w), w) if len(w) > 1 else w for w in words.split())
