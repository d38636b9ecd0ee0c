"""The review queue: one draft at a time, oldest first."""

from typing import Annotated

from fastapi import APIRouter, Form
from pydantic import BaseModel
from starlette.responses import Response

from guardrail.audit import Entry
from guardrail.audit.entry import ReviewVerdict, Waiting
from guardrail.base.errors import InputError
from guardrail.console.decisions import find
from guardrail.console.visit import OWN_FORM, Admitted, Visit

router = APIRouter(prefix="/review")

_PAGE = 50


class VerdictForm(BaseModel, frozen=True):
    verdict: ReviewVerdict
    text: str = ""
    note: str = ""
    next: str | None = None


@router.get("")
def queue(visit: Admitted, kind: Waiting | None = None, id: str | None = None) -> Response:
    entry = find(visit, id)[1] if id else None
    return _page(visit, kind, entry if entry and entry.waiting else None)


@router.post("", dependencies=OWN_FORM)
def resolve(
    visit: Admitted, id: str, form: Annotated[VerdictForm, Form()], kind: Waiting | None = None
) -> Response:
    log, _ = find(visit, id)
    text = form.text.replace("\r\n", "\n") if form.verdict == "correct" else None
    try:
        log.resolve(
            id, form.verdict, reviewer=visit.visitor.name, text=text, note=form.note.strip() or None
        )
    except InputError as error:  # the form comes back, with all that was typed into it
        entry = log.get(id)
        return _page(visit, kind, entry, 409 if entry.review else 400, form, str(error))
    return visit.redirect(visit.here(id=form.next, done=id))


def _page(
    visit: Visit,
    kind: Waiting | None,
    entry: Entry | None,
    status: int = 200,
    form: VerdictForm | None = None,
    problem: str | None = None,
) -> Response:
    log, after = visit.guard.audit, visit.query.get("after")
    items = log.queue(kind, limit=_PAGE + 1, after=after)
    if after and not (items or entry):
        return visit.redirect(visit.here(after=None))
    entry = entry or (log.get(items[0].id) if items else None)
    done = find(visit, visit.query["done"])[1] if "done" in visit.query else None
    return visit.page(
        "review.html",
        status,
        kind=kind,
        after=after,
        done=done if done and done.review else None,
        sizes=log.queue_size(),
        items=items[:_PAGE],
        has_more=len(items) > _PAGE,
        entry=entry,
        form=form,
        problem=problem,
    )
