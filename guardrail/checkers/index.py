"""Index the words and values of a request's sources, for the checkers that run on this machine."""

import html
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from guardrail.base.memory import remembered
from guardrail.text.language import Language, language_of
from guardrail.text.reading import lines
from guardrail.text.terms import CONTENT, Term, terms
from guardrail.text.values import Value, ValueSet
from guardrail.values.request import Request
from guardrail.values.sources import ASSISTANT, USER, Source

_STEM_START = 5  # letters in which "Canadian" and "Canada" agree
_COMMON = 50  # lines; a word that is in more says little about which of them a part retells
_COPIES = 20  # places at which a part's text is tried as a verbatim copy
_KEY_JOINT = re.compile(r"(?<=[a-z])(?=[A-Z])|_")
_CELL_JOINT = re.compile(r"(?<!\d),(?=\S)|,(?=[^\d\s])|^[-\d.,]+$")
_EMPTY_FIELD = re.compile(r"""["'](\w{1,60})["']: ?(?i:(null|none)\b|false\b|"no")""")
_ESCAPED_BREAK = re.compile(r"\\+[nrt]")


class Line(NamedTuple):
    origin: str
    text: str
    stems: frozenset[str]
    values: tuple[Value, ...]


class Index:
    """The words and values of the sources, by line. It is built in linear time and memory."""

    def __init__(self, sources: Sequence[Source], question: str) -> None:
        usual = language_of(question)
        self.has_media = any(source.media for source in sources)
        self.lines: list[Line] = []
        self.phrases: set[tuple[str, str]] = set()
        """The terms that follow each other, function words included."""
        self.null_keys: set[str] = set()
        self.false_keys: set[str] = set()
        """The last words of JSON keys with those values. They are there, but support nothing."""
        self._texts = [source.text for source in sources]
        self._sizes: Counter[Language] = Counter()
        self._having: dict[str, list[int]] = defaultdict(list)
        found: set[Term] = set()
        seen: set[str] = set()
        for source in sources:
            text = source.text.replace(question, "") if source.speaker == USER else source.text
            self._sizes[language := language_of(text, usual)] += len(text)
            for key, is_null in set(_EMPTY_FIELD.findall(text)):
                ending = _KEY_JOINT.split(key)[-2:]  # as "seating" or "takeout"
                names = (language.stem(n) for n in (ending[-1], "".join(ending)) if len(n) > 3)
                (self.null_keys if is_null else self.false_keys).update(names)
            for line in lines(text):
                if line not in seen:
                    seen.add(line)
                    found.update(self._add(source.origin, line, language))
        for keys in (self.null_keys, self.false_keys):  # another line may say more of the thing
            keys -= {stem for stem in keys if len(self._having.get(stem, ())) > 1}
        self._values = ValueSet(term.value for term in found if term.value)
        self._alike = {stem[:_STEM_START] for stem in self._having if len(stem) >= _STEM_START}
        self._joined = {first + second for first, second in self.phrases}
        asked = terms(question, usual)
        self._asked = {term.stem for term in asked}
        self._asked_values = ValueSet(term.value for term in asked if term.value)

    def holds(self, term: Term) -> bool:
        """Whether the sources have this value, this word, or one like it, such as "takeout"."""
        if term.value:
            return term.value in self._values
        stem = term.stem
        return stem in self._having or stem[:_STEM_START] in self._alike or stem in self._joined

    def was_asked(self, term: Term) -> bool:
        return term.value in self._asked_values if term.value else term.stem in self._asked

    @cached_property
    def is_prose(self) -> bool:
        """Whether most of the sources' text is something other than JSON."""
        data = sum(len(text) for text in self._texts if text.lstrip().startswith(("{", "[{")))
        return 2 * data <= sum(map(len, self._texts))

    def is_in(self, language: Language) -> bool:
        """Whether most of the sources' text is in this language."""
        return 2 * self._sizes[language] >= self._sizes.total()

    def has_verbatim(self, written: str) -> bool:
        """Whether a source has this text, from a word's start to a line's or sentence's end."""
        for text in self._texts:
            at = -1
            for _ in range(_COPIES):
                if (at := text.find(written, at + 1)) < 0:
                    break
                after = text[at + len(written) : at + len(written) + 80].partition("\n")[0]
                ends = not after.strip() or not (written[-1].isalnum() or after[0].isalnum())
                if ends and not text[max(at - 1, 0) : at].rstrip().isalnum():
                    return True
        return False

    def ranked(self, found: Iterable[Term]) -> list[int]:
        """The places in ``lines`` of those that share a word with these terms, the most first."""
        stems = dict.fromkeys(term.stem for term in found if term.kind in CONTENT)
        shared = Counter(at for stem in stems for at in self._having.get(stem, ())[:_COMMON])
        return sorted(shared, key=lambda at: -len(self.lines[at].stems.intersection(stems)))

    def closest(self, found: Iterable[Term]) -> tuple[str, str]:
        """The origin and the text of the line that shares most words with these terms."""
        return next((self.lines[at][:2] for at in self.ranked(found)), ("", ""))

    def has_other_figure(self, content: Sequence[Term]) -> bool:
        """Whether the lines that have all of a part's words give a different value in its unit."""
        words = {term.stem for term in content if not term.value}
        own = [term.value for term in content if term.value]
        fitting = (self.lines[at] for at in self.ranked(content) if words and own)
        theirs = [value for line in fitting if words <= line.stems for value in line.values]
        kinds = {(value.dimension, value.unit) for value in theirs}
        return any((v.dimension, v.unit) in kinds and not any(map(v.equals, theirs)) for v in own)

    def beyond_two_lines(self, content: Sequence[Term]) -> Sequence[Term]:
        """Return the terms that the two closest lines lack. A correct part mostly retells those."""
        for _ in range(2):
            for at in self.ranked(content)[:1]:
                content = [term for term in content if term.stem not in self.lines[at].stems]
        return content

    def _add(self, origin: str, line: str, language: Language) -> list[Term]:
        """A line of data is read a second time, with its keys and cells taken apart."""
        written = html.unescape(line)
        plain = _KEY_JOINT.sub(" ", _ESCAPED_BREAK.sub(" ", written))
        plain = plain.replace(",", ", ") if _CELL_JOINT.search(plain) else plain
        found = [term for text in dict.fromkeys((written, plain)) for term in terms(text, language)]
        self.phrases.update(pairwise(term.stem for term in found))
        stems = frozenset(term.stem for term in found if term.kind in CONTENT)
        for stem in stems:
            self._having[stem].append(len(self.lines))
        self.lines.append(Line(origin, line, stems, tuple(t.value for t in found if t.value)))
        return found


def index_of(request: Request) -> Index:
    """Return the index of all that the model was shown, except its own earlier turns."""
    return _index(request.sources, request.question)


@remembered  # a stream checks each longer prefix of its draft against the same sources
def _index(sources: tuple[Source, ...], question: str) -> Index:
    return Index([source for source in sources if source.speaker != ASSISTANT], question)
