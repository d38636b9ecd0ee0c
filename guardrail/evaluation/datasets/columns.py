"""Work out which column of a file holds which field of a row, by name or from `--column`."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from functools import lru_cache
from shlex import quote
from typing import Any

from guardrail.base.errors import InputError, unknown
from guardrail.evaluation.datasets.cells import embedded, field_name, is_blank
from guardrail.evaluation.datasets.rows import Row

_FIELDS = (*Row.model_fields, "unanswerable", "tags", "tools", "call")

# What Ragas, DeepEval, OpenAI evals and LangSmith call our fields.
_ALIASES = {
    "question": ("user_input", "input"),
    "answers": ("ground_truth", "ground_truths", "reference", "expected_output", "ideal"),
    "response": ("actual_output",),
    "context": ("retrieved_contexts", "retrieval_context", "contexts"),
    "history": ("chat_history",),
}
# Names that suggest a field, but are too ambiguous to be mapped automatically.
_HINTS = {
    "question": ("prompt", "query", "instruction"),
    "answers": ("gold", "gold_answer", "expected", "expected_answer", "target", "correct_answer"),
    "response": ("output", "prediction", "completion", "generation", "model_answer", "draft"),
    "context": ("passage", "passages", "documents", "docs", "chunks", "reference_contexts"),
    "correct": ("label", "is_correct", "verdict", "hallucinated"),
    "history": ("conversation", "turns"),
    "system": ("system_prompt", "system_message"),
    "choices": ("options",),
}
# LangSmith's three objects, nested or flattened into columns such as inputs.question.
_NESTED = re.compile(r"(input|output|reference)(?:_output)?s?[._](?!tokens$)(.+)")
_OBJECTS = ("input", "inputs", "outputs", "reference_outputs")
_TEXT_KEYS = ("answer", "output", "response", "result", "text", "content", "generations", "choices")
_OF_A_RUN = {"run_type", "start_time", "trace_id", "execution_time"}
# Columns that describe a question. Any other might hold its right answer, or mark a model's log.
_DESCRIPTIVE = re.compile(
    r"(?:category|categories|topic|subject|difficulty|type|split|lang|language|title|url|metadata"
    r"|note|comment|index|unnamed:\d+|createdat|modifiedat)s?"
)


@lru_cache(maxsize=4096)
def _plain(name: str) -> str:
    """Normalise a name, so that "Ground truth", "ground_truth" and "groundTruth" are equal."""
    return re.sub(r"[\s_-]", "", name).lower()


_FIELD_OF = {_plain(name): field for field, names in _ALIASES.items() for name in names}
_HINTED = {_plain(name): field for field, names in _HINTS.items() for name in names}
_ASKING = ("question", "messages")
_OF_A_RESPONSE = ("correct", "spans", "model")
_INPUTS = (*_ASKING, "context", "history", "system", "choices", "tools")


class Wanted:
    """The columns that the user has named, by field. An empty name leaves a field out."""

    def __init__(self, columns: Mapping[str, str] | None) -> None:
        if not isinstance(columns, Mapping | None):
            raise InputError('columns must be a mapping, such as {"question": "prompt"}')
        self.columns = {field_name(k): field_name(v) for k, v in (columns or {}).items()}
        for field in self.columns:
            if field not in _FIELDS:
                raise InputError(f"--column: {unknown('field', field, _FIELDS)}")

    def is_question(self, cell: str) -> bool:
        name = field_name(cell)
        if named := [path for field in _ASKING if (path := self.columns.get(field))]:
            return any(_is_under(path, name) for path in named)
        is_input = name == "inputs" or name.startswith(("inputs.", "input.", "input_"))
        return is_input or (_FIELD_OF.get(_plain(name)) or name) in _ASKING

    def knows(self, cell: str) -> bool:
        name = field_name(cell)
        is_named = any(_is_under(path, name) for path in self.columns.values() if path)
        is_ours = name in (*_FIELDS, "answer", *_OBJECTS) or _plain(name) in _FIELD_OF
        return is_named or is_ours or bool(_NESTED.fullmatch(name))


def names_in(record: Mapping[str, Any]) -> Iterator[tuple[str, bool]]:
    """A record's columns, those in LangSmith's objects too, and whether each holds anything."""
    for name, value in record.items():
        inner = embedded(value) if name in _OBJECTS[1:] else value
        if name in _OBJECTS and isinstance(inner, Mapping) and "question" not in record:
            yield from ((f"{name}.{field_name(k)}", not is_blank(v)) for k, v in inner.items())
        elif not (name in _OBJECTS[1:] and is_blank(value)):
            yield name, not is_blank(value)


class Layout:
    """Maps each field to its candidate columns. In each row, the first non-blank one is used.

    It is settled once for a file, as a row that lacks a column must not change what another means.
    `places` has each column's name, and where it is first seen. `filled` has those with a value.
    """

    def __init__(self, places: Mapping[str, str], filled: Collection[str], wanted: Wanted) -> None:
        self._places, self._filled = places, filled
        self.sources = {field: [path] if path else [] for field, path in wanted.columns.items()}
        self.taken: dict[tuple[str, str], None] = {}
        """Each field and column that has given a value so far."""
        for path in filter(None, wanted.columns.values()):
            if places and not any(_overlap(path, name) for name in places):
                raise InputError(f"--column: {unknown('column', path, places)}")
        self._free = [name for name in places if name not in wanted.columns.values()]
        self._settled = set(wanted.columns)
        for field in _FIELDS:
            own = [name for name in self._free if name == field]
            aliases = [name for name in self._free if _FIELD_OF.get(_plain(name)) == field]
            if field == "context" and aliases and _plain(aliases[0]) == "retrievalcontext":
                own = [aliases[0], *own]  # DeepEval's `context` is what ought to have been found
            self._take(field, own or self._only(field, aliases))
        asking = [path for field in _ASKING for path in self.sources.get(field, ())]
        if all(map(_NESTED.fullmatch, asking)):
            self._take_nested()
        if "answer" in self._free:
            self._take_answer("answer")

    def fields(self, record: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
        """Yield (field, column, value) for each field of a record, then for its other columns."""
        read = set(_FIELDS)
        for field, paths in self.sources.items():
            for path in paths:
                value = _at(record, path)
                if not is_blank(value) or (field == "response" and value == ""):
                    read.add(path)
                    self.taken[field, path] = None
                    yield field, path, value
                    break
        for name, value in record.items():
            if name not in read and not is_blank(value):
                if name in self.sources.get("answers", ()) and "response" not in self.sources:
                    raise ValueError(_ambiguous(name, "answers"))
                yield name, name, value

    def notes(self) -> Iterator[str]:
        """Say which column was taken for what, and which look meant for a field and were not."""
        if any(field != column for field, column in self.taken):
            yield "columns: " + ", ".join(f'{field} from "{name}"' for field, name in self.taken)
        for name in filter(self._filled.__contains__, self._places):
            if not any(_overlap(path, name) for _, path in self.taken):
                key = name.rpartition(".")[2]
                is_known = _plain(key) in _FIELD_OF or key in (*_FIELDS, "answer")
                if (field := _likely_field(key)) and (is_known or field not in self.sources):
                    yield f'the column "{name}" is not used. To use it, pass {flag(field, name)}'

    def _take(self, field: str, names: list[str]) -> None:
        if field not in self._settled and names:
            self.sources.setdefault(field, []).extend(names)
            self._free = [name for name in self._free if name not in names]

    def _take_nested(self) -> None:
        """Map LangSmith's columns. Outputs are a data set's accepted answers, a run's responses."""
        for field in _INPUTS:
            keys = self._nested("input") | (self._nested("output") if field == "context" else {})
            alike = [name for name, key in keys.items() if _nested_field(key) == field]
            self._take(field, [] if self.sources.get(field) else self._only(field, alike))
        if not any(map(self.sources.get, _ASKING)):
            self._take("question", self._main("input", "question"))
        if not self.sources.get("answers"):
            self._take("answers", self._main("reference", "answers"))
        answers, response = (self.sources.get(field, []) for field in ("answers", "response"))
        if (answers and response) or any(p.startswith("output") for p in (*answers, *response)):
            return
        if answers or not _OF_A_RUN.isdisjoint(self._places):
            self._take("response", [] if response else self._main("output", "response"))
        elif "dataset_id" in self._places:
            self._take("answers", self._main("output", "answers"))
        else:
            for name in self._main("output", "answers"):
                self._take_answer(name)

    def _nested(self, kind: str) -> dict[str, str]:
        """The free columns in one of LangSmith's objects, each with its key there."""
        whole = {name: "text" for name in self._free if name in _OBJECTS and name.startswith(kind)}
        matches = filter(None, map(_NESTED.fullmatch, self._free))
        return whole | {match[0]: match[2] for match in matches if match[1] == kind}

    def _main(self, kind: str, field: str) -> list[str]:
        """The column in such an object that has a usual name, or else its only one."""
        keys = self._nested(kind)
        return self._only(field, [name for name in keys if keys[name] in _TEXT_KEYS] or [*keys])

    def _take_answer(self, name: str) -> None:
        """Map a column that holds the model's answer in some files and the right one in others.

        Graded against itself a model is never wrong, so a doubt is for the user to settle.
        """
        answers, context = (self.sources.get(field, []) for field in ("answers", "context"))
        if "response" in self.sources or answers == ["answers"]:
            return self._take("answers", [name] if answers in ([], ["answers"]) else [])
        if "answers" in self.sources and answers != ["reference"]:  # which may be a citation
            return self._take("response", [name])
        doubts = [
            *answers,
            *(column for field in _OF_A_RESPONSE for column in self.sources.get(field, ())),
            *(path for path in context if _plain(path) in _FIELD_OF or path.startswith("output")),
            *(column for column in self._free if column != name and self._is_unexplained(column)),
        ]
        if doubts:
            raise InputError(f"{self._places[name]}: {_ambiguous(name, doubts[0])}")
        return self._take("answers", [name])

    def _is_unexplained(self, name: str) -> bool:
        is_named = any(_overlap(path, name) for paths in self.sources.values() for path in paths)
        key = self._nested("input").get(name, name)
        return not (name in _FIELDS or is_named or _DESCRIPTIVE.fullmatch(_plain(key)))

    def _only(self, field: str, names: list[str]) -> list[str]:
        if len(names) > 1 and field not in self._settled:
            flags = " or ".join(flag(field, name) for name in names[:5])
            raise InputError(
                f"{self._places[names[-1]]}: more than one column could hold the {field}. "
                f"Pass {flags}."
            )
        return names


def flag(field: str, name: str) -> str:
    return f"--column {quote(f'{field}={name}')}"


def _ambiguous(name: str, other: str) -> str:
    return (
        f'"{name}" is ambiguous beside "{other}". Pass {flag("response", name)} if the model gave '
        f"it, or {flag('answers', name)} if it is the right one."
    )


def listing(names: Iterable[str]) -> str:
    shown = [name.strip()[:40] for name in names if name.strip()][:20]
    return f"It has: {', '.join(shown) or 'nothing'}."


def no_question(names: Collection[str]) -> str:
    """Return advice for data that has these columns but no question column."""
    likely = (name.strip() for name in names if _likely_field(field_name(name)) == "question")
    return f"{listing(names)} Name the right one, as in {flag('question', next(likely, 'NAME'))}."


def _likely_field(name: str) -> str | None:
    known = _HINTED | _FIELD_OF | {field: field for field in _FIELDS if len(field) > 5}
    nearest = get_close_matches(_plain(name), known, n=1, cutoff=0.85)
    return known[nearest[0]] if nearest else None


def _nested_field(key: str) -> str | None:
    return key if key in _FIELDS else _FIELD_OF.get(_plain(key)) or _HINTED.get(_plain(key))


def _is_under(path: str, name: str) -> bool:
    return path == name or path.startswith(f"{name}.")


def _overlap(path: str, name: str) -> bool:
    return _is_under(path, name) or _is_under(name, path)


def _at(value: Any, path: str) -> Any:
    """The value at a path such as inputs.docs.0, or None. A key on a list is taken of each item."""
    value = embedded(value)
    if isinstance(value, Mapping):
        if path in value:
            return value[path]
        for key, inner in value.items():
            if _is_under(path, name := field_name(key)):
                return inner if name == path else _at(inner, path[len(name) + 1 :])
    elif isinstance(value, list | tuple):
        step, _, rest = path.partition(".")
        if not re.fullmatch(r"-?\d+", step):
            found = [each for item in value if (each := _at(item, path)) is not None]
            return found if found or not value else None
        with suppress(IndexError):
            return _at(value[int(step)], rest) if rest else value[int(step)]
    return None
