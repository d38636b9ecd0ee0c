"""What a reviewer sends: a verdict from the queue, or a label from a decision's page."""

import json
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator

from guardrail.audit import Entry
from guardrail.audit.entry import Review, ReviewVerdict
from guardrail.base.errors import InputError
from guardrail.values.answer import Answer

Marked = Annotated[tuple[int, int], BeforeValidator(lambda text: str(text).split("-"))]
"""The offsets of a part that is marked as wrong, sent as "12-40"."""


def _as_typed(text: str) -> str:
    """A text box changes line ends and NUL, which is no edit."""
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "\ufffd")


class Remarks(BaseModel, frozen=True):
    note: Annotated[str, AfterValidator(str.strip)] = ""
    wrong: list[Marked] = []

    def _was_stored(self, entry: Entry, reviewer: str, source: str) -> bool:
        return any(
            (label.reviewer, label.note or "") == (reviewer, self.note)
            and list(label.spans or ()) == sorted(self.wrong)
            for label in [label for label in entry.labels if label.source == source][-1:]
        )


class VerdictForm(Remarks, frozen=True):
    verdict: ReviewVerdict
    text: Annotated[str, AfterValidator(_as_typed)] = ""
    discard: bool = False
    """The reviewer was asked, and does not want their edit."""

    def is_edited(self, entry: Entry) -> bool:
        return self.text.strip() not in ("", _as_typed(entry.final.editable).strip())

    def would_drop_edit(self, entry: Entry) -> bool:
        return self.verdict != "correct" and self.is_edited(entry)

    def correction(self, entry: Entry) -> str | None:
        if entry.waiting and self.would_drop_edit(entry) and not self.discard:
            raise InputError(
                "you edited the text, and this verdict would drop your edit. "
                'Did you mean Correct? If not, tick "Discard my edit"'
            )
        if self.verdict != "correct":
            return None
        is_untouched = self.text.strip() and not self.is_edited(entry)
        return entry.final.editable if is_untouched else self.text

    def is_repeat(self, entry: Entry, reviewer: str) -> bool:
        """Whether this very form was saved already, as after a double click."""
        review = entry.review
        if not (review and review.verdict == self.verdict):
            return False
        if self.verdict == "correct":
            is_text_spent = _spells(self.text, review)
        else:
            is_text_spent = self.discard or not self.is_edited(entry)
        return is_text_spent and self._was_stored(entry, reviewer, "review")


class LabelForm(Remarks, frozen=True):
    correct: bool

    def is_repeat(self, entry: Entry, reviewer: str) -> bool:
        return entry.correct == self.correct and self._was_stored(entry, reviewer, "label")


def _spells(text: str, review: Review) -> bool:
    if not review.tool_calls:
        return text == review.text
    try:
        return bool(
            json.loads(text) == json.loads(Answer("", tool_calls=review.tool_calls).content)
        )
    except (ValueError, RecursionError):
        return False
