"""Scripted models, for testing a policy or an application without a real one."""

import asyncio
import re
from collections.abc import AsyncGenerator, Mapping, Sequence
from itertools import accumulate, cycle
from typing import TypeAlias

from guardrail.base.errors import CheckFailed, ModelError
from guardrail.checkers.index import Index
from guardrail.checkers.prompts import ANSWER, BY_PROBES, EARLIER, TOOL_CALLS, Prompt, Section
from guardrail.checkers.protocol import NO_CLAIM, Check, Finding
from guardrail.checkers.replies import (
    DOUBTED,
    SAME,
    ProbesReply,
    SourcesReply,
    Verdict,
    Verdicts,
)
from guardrail.checkers.words import Words, compared
from guardrail.detectors.draft import seems_to_hold_facts
from guardrail.text.declining import declines
from guardrail.text.outline import likely_answer
from guardrail.text.question import locate, option_lines
from guardrail.text.reading import Reading, read
from guardrail.values.answer import Answer, Piece
from guardrail.values.request import Request
from guardrail.values.scores import Kind
from guardrail.values.sources import ASSISTANT, INSTRUCTIONS, USER, Source

__all__ = ["ScriptedModel", "confident", "guessing"]

Reply: TypeAlias = str | Answer | Exception

_CONTROL = Verdict(part=0, kind="side", grade=99)
_LACKING = "The sources lack its words or figures."


class ScriptedModel:
    """A model whose replies you write. A reply is text, an `Answer`, or an exception to raise.

    Args:
        draft: The reply to every request for a draft.
        probes: The replies to probes, in turn. By default they equal the draft.
        aside: The reply to any other call, and to the judge's too if there is no other call. By
            default the call for paraphrases gets nothing, so that `reframe` steps in.
        judge: The replies to the judge's calls, in turn. By default they are the verdicts of the
            checker `words`, which does not read meaning. In a tool call they doubt a figure that
            the sources lack.
        replacements: What that default judge proposes for `revise`, by the doubted part's text.
        delay: The seconds that each call takes.
        name: The model's name in decisions.
        pause: The seconds between the words of a stream.

    Attributes:
        requests: Every request that it has been sent.
    """

    def __init__(
        self,
        draft: Reply,
        probes: Sequence[Reply] = (),
        *,
        aside: Reply = "",
        judge: Sequence[Reply] = (),
        replacements: Mapping[str, str] | None = None,
        delay: float = 0,
        name: str = "scripted",
        pause: float = 0,
    ) -> None:
        self.name = name
        self.requests: list[Request] = []
        self._delay, self._pause = delay, pause
        self._judge = cycle(judge) if judge else None
        self._spare_aside, self._replacements = aside, replacements
        self._replies = {
            "draft": cycle([draft]),
            "probe": cycle(probes or [draft]),
            "aside": cycle([aside]),
        }

    async def generate(self, request: Request) -> Answer:
        """Return the next scripted reply for the request's purpose, or raise it."""
        self.requests.append(request)
        reply = self._reply_to(request)
        await asyncio.sleep(self._delay)
        if isinstance(reply, Exception):
            raise reply
        return Answer(reply) if isinstance(reply, str) else reply

    async def stream(self, request: Request) -> AsyncGenerator[Piece | Answer, None]:
        """Yield that reply word by word, and then whole."""
        answer = await self.generate(request)
        for word in re.findall(r"\s*\S+|\s+", answer.text):
            yield Piece(word)
            await asyncio.sleep(self._pause)
        yield answer

    def _reply_to(self, request: Request) -> Reply:
        prompt = Prompt.read(request.messages) if request.purpose == "aside" else None
        if prompt and self._judge:
            return next(self._judge)
        if prompt:
            return self._spare_aside or reply_by_words(prompt, self._replacements)
        if request.purpose == "aside":
            self._spare_aside = ""
        return next(self._replies[request.purpose])


def confident(answer: str) -> ScriptedModel:
    """Return a model that gives `answer`, however it is asked."""
    return ScriptedModel(answer)


def guessing(draft: str) -> ScriptedModel:
    """Return a model that first gives `draft`, and then another answer to every probe."""
    others = ("Quartz", "Marigold", "Lantern", "Walnut", "Harbour", "Falcon", "Velvet", "Juniper")
    return ScriptedModel(draft, others)


def reply_by_words(
    prompt: Prompt, replacements: Mapping[str, str] | None = None
) -> str | ModelError:
    """Answer a judge's prompt with the verdicts of `words`, or an error if that cannot read it."""
    asked = next((each.text for each in reversed(prompt.sources) if each.heading == USER), "")
    question = asked[locate(asked)]
    parts = {
        n: line.replace("```", "")
        for s in prompt.task
        if s.heading in (EARLIER, ANSWER)
        for n, line in s.lines.items()
    }
    draft = read("\n".join(parts.values()), question)
    if prompt.instructions == TOOL_CALLS:
        return _on_calls(prompt).model_dump_json()
    if prompt.instructions == BY_PROBES:
        question = "\n".join([question, *option_lines(asked)])
        return _on_probes(prompt, draft, question).model_dump_json()
    try:
        return _on_sources(prompt, draft, parts, question, replacements or {}).model_dump_json()
    except CheckFailed as error:
        return ModelError(str(error), status=500)


def _on_sources(
    prompt: Prompt,
    draft: Reading,
    parts: Mapping[int, str],
    question: str,
    replacements: Mapping[str, str],
) -> SourcesReply:
    sources = [Source(s.heading, s.text, "") for s in prompt.sources if s.heading != ASSISTANT]
    is_given = any(each.speaker not in (INSTRUCTIONS, USER, "tools") for each in sources)
    has_facts = is_given or seems_to_hold_facts(sources)
    if has_facts:
        check = Words().supported(draft, Index(sources, question))
    else:
        check = Check({part.start: Finding(0, 0) for part in draft.statements})
    numbers = {line: n for each in prompt.sources for n, line in each.lines.items()}

    needed = likely_answer(draft, question)
    main = _by_line(Check(dict.fromkeys(needed, Finding(0, 0))), parts)

    def verdict(part: int, found: Finding) -> Verdict:
        grade = round(100 * (1 - found.support))
        kind: Kind = "none" if not found.claims else "main" if main[part].claims else "side"
        if grade > DOUBTED:
            new = next(
                (new for old, new in replacements.items() if parts[part].endswith(old)), None
            )
            return Verdict(part=part, kind=kind, grade=grade, reason=_LACKING, replacement=new)
        cited = (numbers.get(found.quote, 1),) if found.claims else ()
        return Verdict(part=part, kind=kind, grade=grade, evidence=cited)

    found = _by_line(check, parts)
    return SourcesReply(
        id=prompt.id,
        facts=has_facts,
        declines=declines(draft.text) == 1,
        parts=[*(verdict(part, found[part]) for part in prompt.parts), _CONTROL],
    )


def _on_calls(prompt: Prompt) -> SourcesReply:
    """Doubt each argument with a figure that the sources lack, as a wrong id or amount has."""
    known = _figures("\n".join(each.text for each in prompt.sources))
    verdicts = [
        Verdict(part=part, kind="main", grade=0)
        if _figures(line.partition(": ")[2] or line) <= known
        else Verdict(part=part, kind="main", grade=99, reason=_LACKING)
        for part, line in prompt.parts.items()
    ]
    return SourcesReply(id=prompt.id, parts=[*verdicts, _CONTROL])


def _figures(text: str) -> set[float]:
    return set(map(float, re.findall(r"\d+(?:\.\d+)?", text)))


def _on_probes(prompt: Prompt, draft: Reading, question: str) -> ProbesReply:
    checks = [
        compared(draft, read(o.text, question, draft.language), question) for o in prompt.others
    ]

    def verdicts(other: Section, check: Check) -> Verdicts:
        rows = [Verdict(part=0, grade=SAME)]
        for part, found in _by_line(check, prompt.parts).items():
            grade = round(100 * (1 - check.overall * (1 - found.conflict)))
            grade = max(grade, SAME) if found.support < 0.5 else grade
            cited = [n for n, line in other.lines.items() if found.quote and found.quote in line]
            rows.append(Verdict(part=part, grade=grade, evidence=tuple(cited[:1])))
        return Verdicts(declines=declines(other.text) == 1, parts=rows)

    return ProbesReply(
        id=prompt.id,
        declines=declines(draft.text) == 1,
        none=[n for n, found in _by_line(checks[0], prompt.parts).items() if not found.claims],
        others=list(map(verdicts, prompt.others, checks)),
    )


def _by_line(check: Check, parts: Mapping[int, str]) -> dict[int, Finding]:
    """Return the least supported finding for each numbered part of the judge's prompt."""
    found = dict.fromkeys(parts, NO_CLAIM)
    ends = list(zip(accumulate(len(line) + 1 for line in parts.values()), parts, strict=True))
    for start, finding in sorted(check.findings.items(), key=lambda pair: -pair[1].support):
        if finding.claims:
            found[next(part for end, part in ends if start < end)] = finding
    return found
