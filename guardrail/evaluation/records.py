"""Make a row of one record, whose columns a layout has named."""

from collections.abc import Mapping
from typing import Any

from guardrail.evaluation import conversations
from guardrail.evaluation.cells import TableRecord, embedded, field_name, label, split, strings_in
from guardrail.evaluation.columns import Layout, Wanted, flag, names_in, no_question
from guardrail.evaluation.rows import Row
from guardrail.text.unicode import well_formed_copy

RESULT_FIELDS = frozenset(
    (
        *("action", "text", "removed", "rule", "signals", "probes_used", "calls"),
        *("error", "notes", "judge", "resume_key", "cost", "not_needed"),
    )
)
"""What a run adds to a row. None of it is input to the next run."""

_PLURAL = ("answers", "ground_truths")
_ONE_TEXT = ("reference", "ground_truth", "expected_output")
_TYPED = ("answers", "answer", "choices")


def normalised(record: object) -> dict[str, Any]:
    """With its names in lower case, and None for a table's blank cells."""
    if not isinstance(record, Mapping):
        raise ValueError(f'a row looks like {{"question": "..."}}, not {type(record).__name__}')
    if isinstance(record, TableRecord):
        return TableRecord((field_name(k), v if v.strip() else None) for k, v in record.items())
    named = {field_name(name): value for name, value in record.items()}
    if len(named) < len(record):
        raise ValueError("two fields have the same name but for letter case")
    return named


def parse(cells: Mapping[str, Any], number: int, layout: Layout | None = None) -> Row:
    """Make a row of a normalised record, or raise ``ValueError``. ``number`` is the default id."""
    layout = layout or Layout({name: "the row" for name, _ in names_in(cells)}, Wanted(None))
    columns: dict[str, str] = {}
    fields: dict[str, Any] = {}
    for field, column, value in layout.fields(cells):
        if field not in RESULT_FIELDS:
            is_cell = isinstance(cells, TableRecord) and column in cells
            columns[field], fields[field] = column, _value(field, column, value, is_cell=is_cell)
    if isinstance(cells, TableRecord) and "response" in fields and embedded(fields.get("spans")):
        fields["response"] = cells.get(columns["response"], fields["response"])  # spaces count
    _unfold_messages(fields, columns)
    if "question" not in fields:
        filled = (name for name, is_filled in names_in(cells) if is_filled)
        if asking := layout.sources.get("question"):
            raise ValueError(f'there is no "{asking[0]}". This row has: {", ".join(filled)}.')
        raise ValueError(f'there is no "question". {no_question(filled)}')
    return _labelled({"id": number, **well_formed_copy(fields)})


def _labelled(fields: dict[str, Any]) -> Row:
    if label(fields.get("unanswerable", False)):
        fields["answers"] = ()
    if "response" not in fields:
        fields.pop("correct", None)  # it cannot be about a draft that is yet to be written
    row = Row.model_validate(fields)
    if row.spans and row.correct:
        raise ValueError("it is marked correct, yet has spans, which mark wrong text")
    if row.correct is None and row.spans is not None and row.response is not None:
        return row.model_copy(update={"correct": not row.spans})
    return row


def _value(field: str, column: str, value: Any, *, is_cell: bool) -> Any:
    if field == "answers" and isinstance(value, Mapping) and not conversations.is_message(value):
        example = flag(field, f"{column}.{next(iter(value), 'KEY')}")
        raise ValueError(f'"{column}" is an object. Name the key of its answers, as in {example}.')
    if not isinstance(value, str):
        return conversations.said(value) if field == "answers" else value
    text = value.strip() if is_cell else value
    if field not in ("answers", "choices", "context"):
        return text
    if not text.lstrip().startswith("["):
        return split(text) if is_cell and column in _TYPED else text
    try:
        if field == "answers":
            return _answers(text, column, is_cell=is_cell)
        return strings_in(text) or (embedded(text) if field == "choices" else _documents(text))
    except ValueError as error:
        raise ValueError(f"{column}: {error}") from None


def _answers(text: str, column: str, *, is_cell: bool) -> object:
    """A list has quotes around its items. Without them, as in [-1, 1], it is one answer."""
    if column in _ONE_TEXT or not (is_cell or column in _PLURAL):
        return text
    if text == "[]":
        return [] if is_cell and column in _PLURAL else text
    if not text.strip()[1:].lstrip().startswith(("'", '"')):
        return text
    if not isinstance(items := strings_in(text) or embedded(text), list):
        raise ValueError('this list cannot be read. Write it as JSON, as in ["Oslo", "Bergen"].')
    return items


def _documents(text: str) -> object:
    """An empty list, or one of LangChain's documents. Any other JSON is a passage."""
    found = embedded(text)
    is_list = isinstance(found, list) and all(
        isinstance(item, Mapping) and "page_content" in item for item in found
    )
    return found if is_list else text


def _unfold_messages(fields: dict[str, Any], columns: dict[str, str]) -> None:
    """Give a conversation its question, and have it end where the model was to answer."""
    if conversations.is_conversation(turns := embedded(fields.get("question"))):
        del fields["question"]
        fields["messages"], columns["messages"] = turns, columns["question"]
    if not (turns := embedded(fields.pop("messages", None))):
        return
    column = columns["messages"]
    try:
        messages = conversations.checked(turns)
    except ValueError as error:
        raise ValueError(f"{column}: {error}") from None
    ending = messages[-1]["role"]
    if str(fields.get("question", "")).strip() not in conversations.prompt_of(messages):
        if ending == "user" or "history" in fields:
            raise ValueError(f'the question is not in the last user message of "{column}"')
        fields["history"] = messages
        return
    if ending == "assistant" and len(messages) > 1:
        answer = conversations.said(messages.pop())
        if not ("response" in fields or "answers" in fields):
            raise ValueError(
                f'"{column}" ends with an answer. Pass {flag("response", f"{column}.-1")} if the '
                f"model gave it, or {flag('answers', f'{column}.-1')} if it is the right one."
            )
        if not columns.get("answers", "").startswith(f"{column}."):
            fields.setdefault("response", answer)
    fields["messages"] = messages
    fields.setdefault("question", conversations.prompt_of(messages))
