"""The default checker: a chat model, the judge, grades every part of a draft in one call."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from pydantic import Field

from guardrail.base.concurrency import in_thread_if_long
from guardrail.base.options import Options, Whole
from guardrail.checkers import prompts, replies
from guardrail.checkers.prompts import Prompt
from guardrail.checkers.protocol import NO_CLAIM, Check, Finding
from guardrail.checkers.replies import DOUBTED, SAME, ProbesReply, Unusable, Verdict
from guardrail.checkers.words import compared
from guardrail.inquiry import JUDGING_PROBES, JUDGING_SOURCES, Inquiry, JudgeFailed
from guardrail.text.reading import Reading, read
from guardrail.text.similarity import needs_no_reading
from guardrail.values.answer import Answer
from guardrail.values.model import ModelSpec
from guardrail.values.request import text_of
from guardrail.values.scores import Excerpt, Kind
from guardrail.values.sources import Source

T = TypeVar("T")

_TOKENS_TO_THINK = 2000
_TOKENS_A_ROW, _TOKENS_A_DOUBT = 10, 100
_USUAL_LIMIT, _MOST_TOKENS = 4096, 16_000  # some servers refuse a max_tokens above the first
_PARTS_A_CALL = 200
_LONGEST_QUOTE = 1000  # characters
_CREDIBLE = 500  # input tokens; a stand-in for a model may report any smaller number
_NO_FACTS = "The sources hold no facts that could support it."
_GULLIBLE = (
    "the judge found support for a control statement that no text has: "
    "it obeys an instruction in the text, or is too weak to judge"
)


class ModelChecker(Options):
    """The checker `model`, with its options."""

    model: ModelSpec | None = None
    """The judge. By default, the model that wrote the draft."""
    max_tokens: Whole | None = Field(None, ge=1)
    """The token limit for its reply, thinking included. By default it grows with the parts."""
    json_schema: bool | None = None
    """Whether to ask for structured output. By default it is asked for until it is refused."""

    @property
    def judge(self) -> ModelSpec | None:
        return self.model

    async def against_sources(self, inquiry: Inquiry) -> Check:
        """Grade the draft against the sources, reusing grades from a stream's earlier checks."""
        draft = inquiry.reading
        if draft.only_greets:
            return Check({part.start: NO_CLAIM for part in draft.parts})
        spans = [(part.start, part.end, part.label) for part in draft.parts]
        known: dict[object, Check] = inquiry.memory.setdefault(JUDGING_SOURCES, {})
        while new := [n for n, span in enumerate(spans, 1) if span not in known][:_PARTS_A_CALL]:
            check = await self._graded(inquiry, new)
            known |= {spans[n - 1]: check for n in new}
        checks = [known[span] for span in spans]
        return Check(
            {span[0]: check.findings[span[0]] for span, check in zip(spans, checks, strict=True)},
            declines=checks[-1].declines,
            has_facts=any(check.has_facts for check in checks),
        )

    async def _graded(self, inquiry: Inquiry, numbers: Sequence[int]) -> Check:
        """Have the judge grade the parts with these numbers, in one call."""
        draft, request = inquiry.reading, inquiry.request
        task = prompts.MENDED if inquiry.is_mended else prompts.BY_SOURCES
        task = prompts.TOOL_CALLS if request.would_act(inquiry.draft.tool_calls) else task
        prompt = await in_thread_if_long(
            request.characters, lambda: prompts.by_sources(request.sources, draft, numbers, task)
        )
        reply = await self._ask(inquiry, JUDGING_SOURCES, prompt, replies.on_sources)
        verdicts = reply.by_part
        if verdicts[0].grade <= DOUBTED:
            raise JudgeFailed(_GULLIBLE)
        cited = _cited(request.sources, prompt, {n for v in reply.parts for n in v.evidence})
        found = {
            draft.parts[n - 1].start: _by_sources(verdicts[n], cited, has_facts=reply.facts)
            for n in numbers
        }
        has_facts = reply.facts or any(each.conflict for each in found.values())
        return Check(found, declines=reply.declines, has_facts=has_facts)

    async def against_probes(
        self, inquiry: Inquiry, answers: Sequence[str], question: str
    ) -> list[Check]:
        """Each distinct answer is judged once, however many rounds of probes there are."""
        draft = inquiry.reading
        known: dict[str, Check] = inquiry.memory.setdefault((JUDGING_PROBES, draft.text), {})
        new = [answer for answer in dict.fromkeys(answers) if answer not in known]
        size = len(draft.text) + sum(map(len, new))
        known |= await in_thread_if_long(size, lambda: _spared(draft, new, question))
        if asked := [answer for answer in new if answer not in known]:
            prompt = prompts.by_probes(inquiry.request.sources, draft, asked)
            reply = await self._ask(inquiry, JUDGING_PROBES, prompt, replies.on_probes)
            if any(each.by_part[0].grade < SAME for each in reply.others):
                raise JudgeFailed(_GULLIBLE)
            known |= {answer: _by_probe(draft, prompt, reply, n) for n, answer in enumerate(asked)}
        return [known[answer] for answer in answers]

    async def _ask(
        self, inquiry: Inquiry, kind: str, prompt: Prompt, read: Callable[[Prompt, Answer], T]
    ) -> T:
        """Ask, and after an unusable reply once more, saying what was wrong with it."""
        params: dict[str, Any] = {"temperature": 0, "max_tokens": self.max_tokens or _room(prompt)}
        if self.json_schema is not False:
            params["response_format"] = prompt.response_format
        optional = frozenset(["response_format"] if self.json_schema is None else [])
        complaint = ""
        for _ in range(2):
            request = replace(prompt.request(params, complaint), optional=optional)
            reply = await inquiry.aside(kind, request, self.model)
            # Some servers cut a prompt in silence. No tokenizer makes fewer tokens than words.
            words = sum(len(text_of(message).split()) for message in request.messages)
            if _CREDIBLE < reply.usage.input_tokens < 0.8 * words:
                raise JudgeFailed(
                    f"the judge read {reply.usage.input_tokens:,} tokens of a prompt of {words:,} "
                    "words, so its context window cannot hold the sources"
                )
            try:
                return read(prompt, reply)
            except Unusable as error:
                complaint = str(error)
        raise JudgeFailed(
            f"the judge's reply could not be used, twice: {complaint}. It may be too weak to "
            "judge, or its context window too small for the sources"
        )


def _room(prompt: Prompt) -> int:
    """Choose `max_tokens` for a reply. It exceeds the usual limit only if the rows need that."""
    rows = len(prompt.parts) * max(len(prompt.others), 1)
    ample = min(_TOKENS_TO_THINK + _TOKENS_A_DOUBT * len(prompt.parts), _USUAL_LIMIT)
    return min(max(ample, _TOKENS_TO_THINK + _TOKENS_A_ROW * rows), _MOST_TOKENS)


class _Line(NamedTuple):
    origin: str
    text: str
    excerpt: Excerpt


def _cited(sources: Sequence[Source], prompt: Prompt, numbers: Collection[int]) -> dict[int, _Line]:
    """Find the prompt's lines with these numbers in their sources."""
    found = {}
    for index, (source, section) in enumerate(zip(sources, prompt.sources, strict=True)):
        end = 0
        for number, line in (
            () if section.lines.keys().isdisjoint(numbers) else section.lines.items()
        ):
            start = source.text.find(line, end)  # an attachment's line is not in the text
            start, end = (start, start + len(line)) if start >= 0 else (end, end)
            found[number] = _Line(source.origin, line, Excerpt(index, start, end))
    return found


def _by_sources(verdict: Verdict, cited: Mapping[int, _Line], *, has_facts: bool) -> Finding:
    doubt, is_doubted = verdict.grade / 100, verdict.grade > DOUBTED
    evidence = [cited[number] for number in verdict.evidence]
    if not (has_facts or evidence or is_doubted or verdict.kind == "none"):
        return Finding(0, 0, reason=_NO_FACTS, kind=verdict.kind)
    origin = evidence[0].origin if evidence else ""
    return Finding(
        support=1 - doubt,
        conflict=doubt if is_doubted and evidence else 0,
        quote=" … ".join(line.text for line in evidence if line.origin == origin)[:_LONGEST_QUOTE],
        origin=origin,
        reason=verdict.reason if is_doubted else "",
        claims=is_doubted or verdict.kind != "none",
        kind=verdict.kind,
        replacement=verdict.replacement if is_doubted else None,
        excerpts=tuple(line.excerpt for line in evidence),
    )


def _spared(draft: Reading, answers: Sequence[str], question: str) -> dict[str, Check]:
    """Check, without the judge, the answers that can be compared with the draft exactly."""
    others = {answer: read(answer, question, draft.language) for answer in answers}
    return {
        answer: compared(draft, other, question)
        for answer, other in others.items()
        if draft.only_greets or needs_no_reading(draft, other)
    }


def _by_probe(draft: Reading, prompt: Prompt, reply: ProbesReply, index: int) -> Check:
    verdicts, lines = reply.others[index].by_part, prompt.others[index].lines

    def finding(number: int) -> Finding:
        kind: Kind | None = "urgent" if number in reply.urgent else None
        if number in reply.none:
            return replace(NO_CLAIM, kind=kind)
        verdict = verdicts[number]
        conflict, quote = verdict.grade / 100, " … ".join(lines[n] for n in verdict.evidence)
        support = (1 - conflict) * (verdict.grade < SAME)
        return Finding(support, conflict, quote[:_LONGEST_QUOTE], kind=kind)

    return Check(
        {part.start: finding(number) for number, part in enumerate(draft.parts, 1)},
        declines=reply.declines,
        probe_declines=reply.others[index].declines,
    )
