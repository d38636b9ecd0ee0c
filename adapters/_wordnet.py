"""Related words from WordNet's database files, whose format is given in wndb(5).

NLTK's reader is not used because it needs files that Debian's package leaves out.
"""

import os
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path

from guardrail.base.errors import PolicyError

_DEBIAN = "/usr/share/wordnet"
# For each part of speech, the regular endings and what they become in the base form.
_ENDINGS = {
    "noun": "s: ses:s xes:x zes:z ches:ch shes:sh men:man ies:y",
    "verb": "s: ies:y es:e es: ed:e ed: ing:e ing:",
    "adj": "er: est: er:e est:e",
    "adv": "",
}
_BROADER_OR_NARROWER = ("@", "~")
_SENSES = 2  # later senses are rare, and mostly change the subject


def find(folder: str | None) -> "WordNet":
    """The database in ``folder``, else in WNSEARCHDIR, else where Debian puts it."""
    path = Path(folder or os.environ.get("WNSEARCHDIR") or _DEBIAN).expanduser()
    for name in (n for part in _ENDINGS for n in (f"index.{part}", f"data.{part}", f"{part}.exc")):
        if not (path / name).is_file():
            raise PolicyError(
                f"gaap needs WordNet, and {path} has no {name}. Run `apt install wordnet-base`, "
                "or set the option wordnet to the dict folder of WordNet 3."
            )
    return _opened(path)


class WordNet:
    def __init__(self, folder: Path) -> None:
        self._parts = [_PartOfSpeech(folder, name) for name in _ENDINGS]

    def related(self, word: str) -> list[str]:
        """Synonyms, hypernyms and hyponyms, in the part of speech where the word is commonest."""
        word = word.lower().replace(" ", "_")
        readings = [(part, base) for part in self._parts for base in part.base_forms(word)]
        if not readings:
            return []
        part, base = max(readings, key=lambda reading: reading[0].commonness(reading[1]))
        others = (other for other in part.related(base) if other.lower() not in (word, base))
        return [other.replace("_", " ") for other in dict.fromkeys(others)]


class _PartOfSpeech:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name

    def base_forms(self, word: str) -> list[str]:
        rules = (rule.split(":") for rule in _ENDINGS[self._name].split())
        regular = [word.removesuffix(old) + new for old, new in rules if word.endswith(old)]
        forms = [word, *(self._irregular.get(word, "").split() or regular)]
        return [form for form in forms if form in self._index]

    def commonness(self, base: str) -> int:
        """How many of the word's senses were seen in WordNet's tagged texts."""
        fields = self._index[base].split()
        return int(fields[-int(fields[1]) - 1])

    def related(self, base: str) -> Iterator[str]:
        fields = self._index[base].split()
        for offset in fields[-int(fields[1]) :][:_SENSES]:
            synonyms, neighbours = self._synset(offset)
            yield from synonyms
            yield from (self._synset(neighbour)[0][0] for neighbour in neighbours)

    def _synset(self, offset: str) -> tuple[list[str], list[str]]:
        """A sense's words, and the offsets of its hypernyms and hyponyms."""
        with (self._folder / f"data.{self._name}").open("rb") as file:
            file.seek(int(offset))
            fields = file.readline().decode().split()
        end = 4 + 2 * int(fields[3], 16)
        pointers = range(end + 1, end + 1 + 4 * int(fields[end]), 4)
        return (
            [word.partition("(")[0] for word in fields[4:end:2]],
            [fields[at + 1] for at in pointers if fields[at] in _BROADER_OR_NARROWER],
        )

    @cached_property
    def _index(self) -> dict[str, str]:
        return self._by_first_word(f"index.{self._name}")

    @cached_property
    def _irregular(self) -> dict[str, str]:
        return self._by_first_word(f"{self._name}.exc")

    def _by_first_word(self, name: str) -> dict[str, str]:
        lines = (self._folder / name).read_text("utf-8").splitlines()
        return {word: rest for word, _, rest in (line.partition(" ") for line in lines) if word}


_opened = cache(WordNet)
