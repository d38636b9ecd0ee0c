"""The decision list, a decision's page, and the forms for reviewing and labelling it."""

import io
import json
from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Form, HTTPException, Query
from pydantic import AfterValidator, BaseModel, BeforeValidator, model_validator
from starlette.responses import Response

from guardrail.audit import AuditLog, Entry, Filter, NewLabel, UnknownDecision
from guardrail.audit.entry import Review, ReviewVerdict
from guardrail.base.errors import InputError
from guardrail.console.charts import thresholds
from guardrail.console.session import Admitted, Visit
from guardrail.values import images
from guardrail.values.answer import Answer
from guardrail.values.decision import Action

router = APIRouter(prefix="/decisions")

_PAGE = 50
_SIGNAL_COLUMNS = 3
_LARGEST_IMAGE = (2048, 2048)

_MarkedSpan = Annotated[tuple[int, int], BeforeValidator(lambda text: str(text).split("-"))]
"""The offsets of a part that is marked as wrong, sent as "12-40"."""


def _as_typed(text: str) -> str:
    """Normalise line ends and NUL as a browser's text box does, so they do not count as edits."""
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "\ufffd")


class MarksForm(BaseModel, frozen=True):
    """What verdicts and labels have in common: a note, and the parts marked as wrong."""

    note: Annotated[str, AfterValidator(str.strip)] = ""
    wrong: list[_MarkedSpan] = []

    def _was_stored(self, entry: Entry, reviewer: str, source: str) -> bool:
        return any(
            (label.reviewer, label.note or "") == (reviewer, self.note)
            and list(label.spans or ()) == sorted(self.wrong)
            for label in [label for label in entry.labels if label.source == source][-1:]
        )


class VerdictForm(MarksForm, frozen=True):
    verdict: ReviewVerdict
    text: Annotated[str, AfterValidator(_as_typed)] = ""
    discard: bool = False
    """Whether the reviewer confirmed that their edit should be discarded."""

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
            is_text_saved = _is_stored_correction(self.text, review)
        else:
            is_text_saved = self.discard or not self.is_edited(entry)
        return is_text_saved and self._was_stored(entry, reviewer, "review")


class LabelForm(MarksForm, frozen=True):
    """The answer to "Is the answer right?"."""

    correct: bool

    def save(self, visit: Visit, log: AuditLog, entry: Entry) -> None:
        """Store the label, unless this very form was saved already."""
        visit.check_form()
        name, earlier = visit.visitor.name, entry.spans or ()
        spans = []
        for start, end in self.wrong:  # a part that stays ticked keeps any finer marks in it
            within = [(max(start, a), min(end, b)) for a, b in earlier if a < end and start < b]
            spans += within or [(start, end)]
        form = self.model_copy(update={"wrong": spans})
        if not (entry.answer_correct == self.correct and form._was_stored(entry, name, "label")):
            log.label_all(
                [NewLabel(entry.decision.id, self.correct, spans, name, self.note or None)]
            )


class _SearchForm(BaseModel, frozen=True):
    """The form above the list."""

    q: str | None = None
    result: str | None = None
    action: Action | None = None
    only: Literal["failed", "sampled"] | None = None
    since: str | None = None
    until: str | None = None
    rule: str | None = None
    model: str | None = None
    revision: str | None = None
    user: str | None = None
    tag: str | None = None
    every_policy: bool = False
    before: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _skip_blanks(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: text for name, value in fields.items() if (text := str(value).strip())}

    def filter(self, policy: str) -> Filter:
        key, is_pair, value = (self.tag or "").partition("=")
        if self.tag and not is_pair:
            raise InputError("write a tag as key=value, such as app=helpdesk")
        return Filter(
            **self.model_dump(exclude={"q", "only", "tag", "every_policy", "before"}),
            search=self.q,
            failed=self.only == "failed" or None,
            sampled=self.only == "sampled" or None,
            tags={key.strip(): value.strip()} if self.tag else {},
            policy=None if self.every_policy else policy,
        )


@router.get("")
def decisions(visit: Admitted, search: Annotated[_SearchForm, Query()]) -> Response:
    guard = visit.guard
    if search.q and len(search.q) == 32 and search.q.isalnum():
        with suppress(HTTPException):
            _, entry = find(visit, search.q)
            return visit.redirect(visit.url(f"/decisions/{entry.decision.id}"))
    try:
        rows = guard.audit.list(search.filter(visit.policy), limit=_PAGE + 1, before=search.before)
    except InputError as error:
        return visit.page("decisions.html", 400, search=search, problem=str(error))
    limits = thresholds(guard.policy, guard.calibration)
    signals = dict.fromkeys([limit.signal for limit in limits] or guard.policy.signals)
    return visit.page(
        "decisions.html",
        search=search,
        problem=None,
        rows=rows[:_PAGE],
        has_older=len(rows) > _PAGE,
        signals=list(signals)[:_SIGNAL_COLUMNS],
    )


@router.get("/{id}")
def decision(visit: Admitted, id: str) -> Response:
    _, entry = find(visit, id, turn=True)
    return visit.page("decision.html", entry=entry, form=None, problem=None)


@router.get("/{id}/images/{index}")
def image(visit: Admitted, id: str, index: int) -> Response:
    """Serve an image re-encoded as PNG, since its stored bytes and media type are untrusted."""
    _, entry = find(visit, id)
    if not 0 <= index < len(entry.images):
        raise HTTPException(404, "This decision has no such image.")
    picture, buffer = images.decode(entry.images[index]), io.BytesIO()
    picture.thumbnail(_LARGEST_IMAGE)
    picture.save(buffer, "PNG", compress_level=1, icc_profile=None)
    return Response(buffer.getvalue(), media_type="image/png")


@router.post("/{id}/label")
def label(visit: Admitted, id: str, form: Annotated[LabelForm, Form()]) -> Response:
    log, entry = find(visit, id, turn=True)
    visit.path = f"/decisions/{id}"  # for the page's links, if an error shows it again
    try:
        form.save(visit, log, entry)
    except InputError as error:
        status = 400 if visit.has_own_form else 403
        return visit.page("decision.html", status, entry=entry, form=form, problem=str(error))
    return visit.redirect(visit.url(visit.path, done=1) + "#labels")


def find(visit: Visit, id: str, *, turn: bool = False) -> tuple[AuditLog, Entry]:
    """A decision from any policy's log, since a link or a header gives nothing but its id.

    With `turn`, the visit switches to the decision's policy, or to one with the same log.
    """
    for name, guard in {visit.policy: visit.guard, **visit.guards}.items():
        with suppress(UnknownDecision):
            entry = guard.audit.get(id)
            if turn:
                visit.turn_to(_owner(visit, entry) or name)
            return guard.audit, entry
    raise HTTPException(404, "No decision has this id.")


def _owner(visit: Visit, entry: Entry) -> str | None:
    """The policy that decided, if it is served here and still writes to the same log."""
    with suppress(KeyError, UnknownDecision):
        visit.guards[entry.decision.policy].audit.complete_id(entry.decision.id)
        return entry.decision.policy
    return None


def _is_stored_correction(text: str, review: Review) -> bool:
    if not review.tool_calls:
        return text == review.text
    try:
        return bool(
            json.loads(text) == json.loads(Answer("", tool_calls=review.tool_calls).content)
        )
    except (ValueError, RecursionError):
        return False
