"""`stream: sentences`: check each longer prefix of a draft, and release what is new in it.

Each prefix is checked just as a whole draft is. The one difference: released text stays released,
and what was skipped stays skipped, even if a later check would have it otherwise.
"""

from dataclasses import replace

from guardrail.base.concurrency import in_thread
from guardrail.detectors.draft import HAS_CONTEXT
from guardrail.pipeline.drafting import LiveDraft
from guardrail.pipeline.record import Record, amended
from guardrail.policy import Policy
from guardrail.policy.decide import RuleOutcome
from guardrail.text.reading import read
from guardrail.text.reasoning import reasoning_spans, without_reasoning
from guardrail.text.trimming import Span
from guardrail.text.unfinished import has_more_parts, settled
from guardrail.text.words import words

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
        self._removed: list[Span] = []
        self._trim: Record | None = None
        self._shown, self._cut = "", tuple[Span, ...]()  # by the last check that released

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
        # After an error, the whole draft may yet be checked.
        if record.decision.error or self._is_from_memory(record):
            self._waits_for_the_end = True
        elif record.answer:
            return self._take(record)
        elif self._is_final(record):
            self.ended = record
        return ""

    def outcome(self, record: Record) -> Record:
        """Amend the last check's record to match the text that the caller actually received."""
        decision, draft = record.decision, record.draft
        if not (self.text and draft):
            return record
        if decision.tool_calls and not decision.text:  # the words just before a call are unchecked
            return amended(self._rest_withheld(record), text=self.text)
        if record.answer is None:
            message = record.replaced_message or decision.message
            record = amended(self._rest_withheld(record), message=message)
            record = replace(record, replaced_message=None)
        else:
            self._take(record)
            record = self._with_real_cuts(record)
        message = None if decision.tool_calls or _is_broken(record) else record.decision.message
        text = f"{self.text.rstrip()}\n\n{message}" if message else self.text
        answer = replace(draft.showing(self.text), tool_calls=decision.tool_calls)
        if draft.tool_calls != decision.tool_calls:
            answer = replace(answer, finish_reason="stop", native=None)
        return amended(replace(record, answer=answer), text=text, released=True)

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

    def _is_final(self, record: Record) -> bool:
        """Whether a withheld prefix ends the stream. An escalation waits for the whole draft.

        "The handbook does not say." may yet go on, a cut may yet leave something to show, and the
        words may lead up to a tool call, which passes without them.
        """
        decision, request, policy = record.decision, self._draft.request, self._policy
        may_call = request.params.get("tools") and policy.on_tool_call == "pass"
        is_cut = any(r.name == decision.rule and r.action == "trim" for r in policy.rules)
        answers = decision.signals.get("checkable") and not decision.signals.get("refusal")
        is_withheld = bool(answers and not is_cut)
        if decision.action == "escalate" or (is_withheld and may_call):
            self._waits_for_the_end = True
            return False
        return is_withheld or bool(decision.unchecked)

    def _take(self, record: Record) -> str:
        assert record.draft and record.answer
        draft, cut, done = record.draft.text, record.decision.removed, self._done
        shown = without_reasoning(record.answer.text).lstrip()
        is_consistent = tuple(span for span in cut if span[0] < done) == self._cut
        if is_consistent and shown.startswith(self._shown):
            fresh = shown[len(self._shown) :]
        else:
            fresh = _kept(draft, self._draft.request.question, done, cut)
        if skipped := [(max(start, done), end) for start, end in cut if end > done]:
            self._removed += skipped
            self._trim = record
        self._shown, self._cut, self._done = shown, cut, len(draft)
        self.text += fresh
        return fresh

    def _rest_withheld(self, record: Record) -> Record:
        end = len(record.draft.text) if record.draft else 0
        rest = [(self._done, end)] if self._done < end else []
        return amended(record, removed=(*self._removed, *rest))

    def _with_real_cuts(self, record: Record) -> Record:
        decision, removed = record.decision, tuple(self._removed)
        if decision.removed == removed:
            return record
        is_late = not set(decision.removed) <= set(removed)
        record = amended(record, removed=removed, notes=(*decision.notes, *[_TOO_LATE] * is_late))
        if self._trim is None:
            return amended(record, action="warn", message=RuleOutcome("warn", "").message)
        if decision.action == "trim":
            return record
        trim = self._trim.decision
        message = " ".join(dict.fromkeys(filter(None, (trim.message, decision.message))))
        return amended(record, action="trim", rule=trim.rule, reason=trim.reason, message=message)


def _kept(draft: str, question: str, start: int, cut: tuple[Span, ...]) -> str:
    """The parts from `start` on that are not cut, each with the space or bullet before it."""
    kept, before = [], start
    for part in read(draft, question).parts:
        if part.end > start and (part.start, part.end) not in cut:
            kept.append(without_reasoning(draft[before : part.end]))
        before = max(before, part.end)
    if not (cut and cut[-1][1] == before):
        kept.append(without_reasoning(draft[before:]))
    return "".join(kept)


def _is_broken(record: Record) -> bool:
    """Whether the stream failed or was cancelled, so that the caller got no closing message."""
    return bool(record.draft_error) or record.decision.unchecked == "cancelled"
