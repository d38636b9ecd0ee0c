"""Whether the quotes that a model gives for its verdict are real, and bear on the part."""

import re
from collections.abc import Sequence

from guardrail.detectors.checkers.protocol import Reference
from guardrail.text.grounds.sources import Sources
from guardrail.text.language import language_of
from guardrail.text.parts import Part
from guardrail.text.reading import Reading
from guardrail.text.terms import CONTENT, Term, terms
from guardrail.text.unicode import well_formed
from guardrail.text.words import words

_RELATED = 0.25  # of a part's content; a paraphrase may change the rest
_FOREIGN = 0.2  # with fewer of the draft's words than this, a text may be in another language
_BARE = 2  # with so few terms, as in "Yes" or "Two years", the subject is the question's
_ELLIPSIS = re.compile(r"\.{3}|…")
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|[nrt])")


class Evidence:
    """One reference, in which quotes about one draft are looked up."""

    def __init__(self, draft: Reading, reference: Reference) -> None:
        self._draft, self._reference = draft, reference
        self._spellings = [_spelling(passage) for passage in reference.passages]
        self._draft_words = {word for part in draft.statements for word in words(part.text)}

    def passage_of(self, quote: str) -> int | None:
        """The first passage with these words, case and punctuation aside. "..." may skip some."""
        pieces = [piece for piece in map(_spelling, _ELLIPSIS.split(quote)) if piece.strip()]
        for index, spelling in enumerate(self._spellings):
            if pieces and all(piece in spelling for piece in pieces):
                return index
        return None

    def bears_on(self, part: Part, quotes: Sequence[str], translation: str, passage: int) -> bool:
        """Whether the quotes share enough words with the part, or else with its translation."""
        if self._reference.kind == "probe" and len(self._draft.statements) == 1:
            return True  # both answer one question, as "Paris" and "Lyon" do
        language, question = self._draft.language, self._reference.question
        theirs = language_of(self._reference.passages[passage], language)
        subjects = [_content(part.terms)]
        if part.field:
            subjects.append(_content(terms(part.label.replace("_", " "), language)))
        elif len(subjects[0]) <= _BARE:
            subjects.append(_content(terms(question, language)))
        shared = self._draft_words.intersection(self._spellings[passage].split())
        if theirs is not language or len(shared) < _FOREIGN * len(self._draft_words):
            subjects.append(_content(terms(translation, theirs)))
        quoted = Sources([*map(_unescaped, quotes)], theirs)
        return any(_shared(each, quoted) >= _RELATED * len(each) for each in subjects if each)

    def is_near_copy(self, part: Part, quotes: Sequence[str]) -> bool:
        """Whether the part is its quotes over again, but for one term at most."""
        content, quoted = _content(part.terms), Sources(quotes, self._draft.language)
        held = sum(map(quoted.holds, content))
        return held >= max(len(content) - 1, _BARE)


def _content(found: Sequence[Term]) -> list[Term]:
    return [term for term in found if term.kind in CONTENT]


def _shared(subject: Sequence[Term], quoted: Sources) -> int:
    """A word such as "included" fits any subject, so it counts only beside another."""
    held = [term for term in subject if quoted.holds(term)]
    is_topical = any(term.stem not in quoted.account.language.side_of for term in held)
    return len(held) if is_topical or len(held) == len(subject) else 0


def _spelling(text: str) -> str:
    return f" {' '.join(words(_unescaped(text)))} "


def _unescaped(text: str) -> str:
    """A model may or may not undo the escapes in a tool's JSON."""
    return well_formed(_ESCAPE.sub(lambda match: chr(int(match[1] or "20", 16)), text))
