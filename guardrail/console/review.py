"""The review queue: one draft at a time, oldest first, and a different one for each reviewer.

A draft is only ever shown at an address that has its id. A browser puts typed text back by
address, so a page that showed whichever draft was next would put it under the wrong one.
"""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Form, Query
from starlette.responses import Response

from guardrail.audit import Entry, Summary
from guardrail.audit.entry import Waiting
from guardrail.audit.review.labels import in_draft
from guardrail.audit.review.queue import trimmed
from guardrail.base.errors import InputError
from guardrail.console.decisions import LabelForm, MarksForm, VerdictForm, find
from guardrail.console.session import Admitted

router = APIRouter(prefix="/review")

_PAGE = 50


@dataclass
class _Queue:
    """The drafts that a reviewer has chosen to work on. The list starts `after` an id."""

    visit: Admitted
    kind: Waiting | None = None
    after: str | None = None
    every_policy: bool = False

    @property
    def policy(self) -> str | None:
        return None if self.every_policy else self.visit.policy

    def url(self, path: str = "/review", **query: object) -> str:
        kept = {"kind": self.kind, "after": self.after, "every_policy": self.every_policy or None}
        return self.visit.url(path, **kept | query)

    def listed(self, after: str | None, limit: int) -> list[Summary]:
        return self.visit.guard.audit.queue(self.kind, limit, after, policy=self.policy)

    def claim(self, id: str | None = None, past: str | None = None) -> str | None:
        visitor, log = self.visit.visitor, self.visit.guard.audit
        return log.claim(
            visitor.name, id, session=visitor.token, kind=self.kind, policy=self.policy, after=past
        )

    def move_on(self, past: str | None, done: str | None) -> Response | None:
        """Go to the next free draft, with a page of the list that has it."""
        if not (id := self.claim(past=past)):
            return None
        starts = (s for s in (self.after, None) if id in [row.id for row in self.listed(s, _PAGE)])
        return self.visit.redirect(self.url(id=id, after=next(starts, past), done=done))

    def page(
        self,
        entry: Entry | None,
        status: int = 200,
        form: MarksForm | None = None,
        problem: str | None = None,
    ) -> Response:
        visit, log = self.visit, self.visit.guard.audit
        is_taken = bool(entry and entry.waiting and not self.claim(entry.decision.id))
        items = self.listed(self.after, _PAGE + 1)
        done = find(visit, visit.query["done"])[1] if "done" in visit.query else None
        return visit.page(
            "review.html",
            status,
            queue=self,
            done=done if done and done.labels else None,
            sizes=log.queue_size(policy=self.policy),
            in_log=sum(log.queue_size().values()),
            items=items[:_PAGE],
            has_more=len(items) > _PAGE,
            entry=entry,
            is_taken=is_taken,
            form=form,
            problem=problem,
        )


_ChosenQueue = Annotated[_Queue, Depends()]


@router.get("")
def draft(
    queue: _ChosenQueue, id: str | None = None, past: str | None = None, done: str | None = None
) -> Response:
    if id:
        return queue.page(find(queue.visit, id, turn=True)[1])
    return queue.move_on(past or queue.after, done) or queue.page(None)


@router.post("")
def resolve(queue: _ChosenQueue, id: str, form: Annotated[VerdictForm, Form()]) -> Response:
    visit, name = queue.visit, queue.visit.visitor.name
    log, entry = find(visit, id, turn=True)
    try:
        visit.check_form()
        text, note = form.correction(entry), form.note or None
        log.resolve(id, form.verdict, reviewer=name, text=text, spans=form.wrong, note=note)
    except InputError as error:  # the form comes back, with all that was typed into it
        entry = log.get(id)
        if not (visit.has_own_form and form.is_repeat(entry, name)):
            status = 403 if not visit.has_own_form else 409 if entry.review else 400
            return queue.page(entry, status, form, str(error))
    return visit.redirect(queue.url(past=id, done=id))


@router.post("/label")
def label(queue: _ChosenQueue, id: str, form: Annotated[LabelForm, Form()]) -> Response:
    visit = queue.visit
    log, entry = find(visit, id, turn=True)
    visit.path = "/review"  # for the page's links, if an error shows it again
    try:
        form.save(visit, log, entry)
    except InputError as error:
        return queue.page(entry, 400 if visit.has_own_form else 403, form, str(error))
    return visit.redirect(queue.url(past=id, done=id))


@router.get("/{id}/rest")
def rest(visit: Admitted, id: str, marks: Annotated[MarksForm, Query()]) -> Response:
    """What the caller would get without the marked parts. Parts that depend on them go too."""
    _, entry = find(visit, id)
    try:
        if not marks.wrong:
            raise InputError("mark the parts that are wrong")
        text = trimmed(entry, in_draft(entry, marks.wrong))
    except InputError as error:
        return visit.page("rest.html", problem=str(error))
    return visit.page("rest.html", problem=None, text=text)
