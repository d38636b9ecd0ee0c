"""`stream: sentences`: check each longer prefix of a draft, and release what is new in it.

Each prefix is checked just as a whole draft is. From the first doubt on, the stream waits for the
whole draft, and so goes on with the text that `stream: whole` would serve. The one difference is
that released text stays released.
"""

from dataclasses import replace

from guardrail.base.concurrency import in_thread
from guardrail.detectors.draft import HAS_CONTEXT
from guardrail.pipeline.citations import located
from guardrail.pipeline.drafting import LiveDraft
from guardrail.pipeline.record import Record, amended
from guardrail.policy import Policy
from guardrail.policy.decide import RuleOutcome
from guardrail.policy.trimming import urgent_advice
from guardrail.text.reading import read
from guardrail.text.reasoning import reasoning_spans, without_reasoning
from guardrail.text.unfinished import has_more_parts, settled
from guardrail.text.words import words
from guardrail.values.decision import BY_PART, Citation, Decision

_GROWTH = 1.05  # the least growth from one checked prefix to the next, so the work stays linear
_READING_GROWTH = 1.01  # the same for splitting into parts, which in code each token would trigger
_SHORT = 1000  # characters; a shorter draft is split faster than a thread starts
_FEWEST_WORDS = 3  # in the first prefix: by itself, "Sure!" would be judged as the answer
_TOO_LATE = "a part had passed and gone out, and was in doubt only beside the rest"


class SentenceReleaser:
    """Releases the parts of one draft as they pass, and keeps track of what has gone out."""

    def __init__(self, draft: LiveDraft, policy: Policy, *, opens_thinking: bool) -> None:
        """`opens_thinking`: this model's drafts start with thinking that has no opening tag."""
        self.text = ""
        self.ended: Record | None = None
        """The record of the check that stopped the stream early, if one did."""
        self._draft, self._policy, self._opens_thinking = draft, policy, opens_thinking
        self._waits_for_the_end = draft.request.wants_json
        self._seen = self._read = self._checked = self._done = 0  # offsets in the draft
        self._passed: Decision | None = None  # on the prefix that has gone out
        self._doubted: Record | None = None  # on the prefix that stopped the release

    async def advance(self) -> str:
        """Check the parts completed since the last call, and return the text to release."""
        end = await self._next_end()
        if end <= self._checked * _GROWTH:
            return ""
        start = self._draft.so_far(end)
        if not self._checked and len(words(start.said)) < _FEWEST_WORDS:
            return ""
        self._checked = end
        record = await self._draft.check(start)
        decision = record.decision
        # After an error, the whole draft may yet be checked.
        if decision.error or self._is_from_memory(record):
            self._waits_for_the_end = True
        elif self._is_cut(decision):
            self._waits_for_the_end, self._doubted = True, record
        elif record.answer:
            fresh = self._rest(record, self._done)
            self.text, self._done, self._passed = self.text + fresh, end, decision
            return fresh
        elif decision.unchecked:
            self.ended = record
        elif decision.signals.get("checkable") and not decision.signals.get("refusal"):
            # It is withheld, and is not just a "The handbook does not say." that may go on.
            self._waits_for_the_end, self._doubted = True, record
            self.ended = None if self._needs_the_rest(decision) else record
        return ""

    def outcome(self, record: Record) -> Record:
        """Amend the last check's record to match the text that the caller actually received."""
        if self._doubted and record.decision.error and not record.draft_error:
            record = _withheld(record, self._doubted)
        decision, draft = record.decision, record.draft
        if not (self._passed and self.text and draft):
            return record
        done = 0 if decision.retried else self._done  # what went out was the first reply's
        if record.answer and decision.text:
            said, cited = self.text + self._rest(record, done), decision
            record = _with_real_cuts(record, done)
        else:  # also the words just before a call that passed without them
            said, cited = self.text, self._passed
            rest = [(done, len(draft.text))] if done < len(draft.text) else []
            record = amended(self._without_repeats(record), removed=tuple(rest), replaced=())
        message = None if decision.tool_calls or _is_broken(record) else record.decision.message
        text = f"{said.rstrip()}\n\n{message}" if message else said
        answer = replace(draft.showing(said), tool_calls=decision.tool_calls)
        if draft.tool_calls != decision.tool_calls:
            answer = replace(answer, finish_reason="stop", native=None)
        record = replace(record, answer=answer, edited=said if record.decision.removed else None)
        return amended(record, text=text, released=True, citations=_moved(cited, said))

    async def _next_end(self) -> int:
        text = self._draft.text
        is_soon = len(text) <= max(self._checked * _GROWTH, self._read * _READING_GROWTH)
        # Once the draft is whole, one call to a judge can take all the rest.
        is_over = self._draft.whole and self._policy.asks_a_judge
        if self._waits_for_the_end or is_soon or is_over:
            return 0
        seen, self._seen = self._seen, len(text)
        if not has_more_parts(text, seen) or (self._opens_thinking and not reasoning_spans(text)):
            return 0
        self._read, question = len(text), self._draft.request.question
        if len(text) < _SHORT:
            return settled(text, question)
        return await in_thread(settled, text, question)

    def _is_from_memory(self, record: Record) -> bool:
        """Whether the check found no facts in the request, so that the draft is checked whole.

        Probes are compared with a whole draft only, and a judge would be paid for each prefix to
        say the same again. The signal is the judge's answer, or the guess of a local checker.
        """
        decision, declarations = record.decision, self._policy.declarations.values()
        if decision.unchecked:
            return False
        if any(each.probing for each in declarations):
            return not decision.signals.get(HAS_CONTEXT)
        return self._policy.asks_a_judge and decision.signals.get(HAS_CONTEXT) == 0

    def _is_cut(self, decision: Decision) -> bool:
        rules = (rule for rule in self._policy.rules if rule.name == decision.rule)
        return bool(decision.removed) or any(rule.action in BY_PART for rule in rules)

    def _needs_the_rest(self, decision: Decision) -> bool:
        """Whether the draft is worth finishing, though its start is withheld.

        A reviewer reads all of it, a tool call may follow, and a judge may find urgent advice.
        """
        has_tools = bool(self._draft.request.params.get("tools"))
        return decision.action == "escalate" or has_tools or self._policy.asks_a_judge

    def _rest(self, record: Record, done: int) -> str:
        """Return what the record releases beyond the draft's offset `done`, which has gone out."""
        assert record.draft and record.answer
        shown = without_reasoning(record.answer.text).lstrip()
        if shown.startswith(self.text):
            return shown[len(self.text) :]
        spans = {(p.start, p.end) for p in record.parts if p.start is not None and p.end}
        out = sorted(span for span in spans - {*record.decision.removed} if span[1] <= done)
        after = max((end for _, end in located(out, record.draft.text, shown).values()), default=0)
        return shown[after:] if after else f"\n\n{shown}"

    def _without_repeats(self, record: Record) -> Record:
        """Take the draft's words out of the message, but for urgent advice not yet given."""
        message, plain = record.decision.message or "", record.replaced_message
        if not plain or (
            message.endswith(plain) and message.removesuffix(plain).strip() not in self.text
        ):
            return record
        return amended(replace(record, replaced_message=None), message=plain)


def _withheld(record: Record, doubted: Record) -> Record:
    """After a failed check, withhold what an earlier one doubted, but keep its urgent advice."""
    if record.answer:
        message = RuleOutcome("abstain", "").message
        shown = {"text": message, "message": message, "tool_calls": (), "removed": ()}
        record = amended(replace(record, answer=None), action="abstain", released=False, **shown)
    if not (doubted.draft and any(part.kind == "urgent" for part in doubted.parts)):
        return record
    advice = urgent_advice(read(doubted.draft.text), doubted.parts, doubted.decision.removed)
    message = f"{advice}\n\n{record.decision.message}"
    record = replace(record, replaced_message=record.decision.message)
    return amended(record, text=message, message=message)


def _with_real_cuts(record: Record, done: int) -> Record:
    """Turn a cut that came too late, for text that has gone out, into a warning."""
    decision = record.decision
    removed = tuple(span for span in decision.removed if span[0] >= done)
    if removed == decision.removed:
        return record
    replaced = tuple(span for span in decision.replaced if span in removed)
    warning = RuleOutcome("warn", "").message
    note = decision.message if removed != replaced else None
    return amended(
        record,
        action="revise" if replaced else "trim" if removed else "warn",
        message=" ".join(dict.fromkeys(filter(None, (note, warning)))),
        removed=removed,
        replaced=replaced,
        notes=(*decision.notes, _TOO_LATE),
    )


def _moved(decision: Decision, said: str) -> tuple[Citation, ...]:
    """Return the decision's citations, with their offsets in the text that went out."""
    spans = [*dict.fromkeys((each.start, each.end) for each in decision.citations)]
    places = located(spans, decision.text, said)
    return tuple(
        each.model_copy(update={"start": place[0], "end": place[1]})
        for each in decision.citations
        if (place := places.get((each.start, each.end)))
    )


def _is_broken(record: Record) -> bool:
    """Whether the stream failed or was cancelled, so that the caller got no closing message."""
    return bool(record.draft_error) or record.decision.unchecked == "cancelled"
