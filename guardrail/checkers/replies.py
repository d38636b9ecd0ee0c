"""Read a judge's reply, and verify that it answers the prompt that was sent."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any, NamedTuple, Self, TypeVar

from pydantic import BaseModel, Field, model_serializer, model_validator

from guardrail.checkers.prompts import BY_PROBES, TOOL_CALLS, Prompt, sections
from guardrail.values.answer import Answer
from guardrail.values.scores import Kind

DOUBTED = 50
"""Against the sources, a part with a higher grade is not supported."""
SAME = 10
"""Against a probe, a part with a lower grade is confirmed."""
_SUPPORTED = 20  # below this, the judge says that the sources have it, and so must show where
_OBJECT = re.compile(r'\{\s*"')
_TRIES = 20


class Unusable(Exception):
    """The message says what is wrong with a reply. It quotes none of it."""


class Verdict(BaseModel, frozen=True):
    """The judge's row for one part. It is written as a list, which saves half of its tokens."""

    part: int
    kind: Kind | None = None
    grade: int = Field(ge=0, le=100)
    evidence: tuple[int, ...] = ()
    reason: str = ""
    replacement: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_row(cls, row: Any) -> Any:
        if not isinstance(row, list):
            return row
        part, *rest = row
        kind = rest.pop(0).lower() if isinstance(rest[0], str) and rest[0].isalpha() else None
        grade, *rest = (e for item in rest for e in (item if isinstance(item, list) else [item]))
        cited = list(takewhile(lambda item: not isinstance(item, str) or item.isdecimal(), rest))
        words = [item for item in rest[len(cited) :] if isinstance(item, str)][-2:]
        cited += [item for item in rest[len(cited) :] if isinstance(item, int)]
        cited = [item for item in cited if item is not None]
        said = dict(zip(("reason", "replacement"), words, strict=False))
        return {"part": part, "kind": kind, "grade": grade, "evidence": cited, **said}

    @model_serializer
    def _as_row(self) -> list[int | str]:
        words = [w for w in (self.reason, self.replacement) if w is not None] if self.reason else []
        return [self.part, *filter(None, [self.kind]), self.grade, *self.evidence, *words]


class Verdicts(BaseModel, frozen=True):
    """The judge's verdicts on all parts, against the sources or against one probe's answer."""

    declines: bool = False
    parts: list[Verdict]

    @property
    def by_part(self) -> dict[int, Verdict]:
        """If a part has two rows, the more doubtful one counts."""
        return {each.part: each for each in sorted(self.parts, key=lambda each: each.grade)}

    def verify(self, parts: Iterable[int], lines: Collection[int]) -> None:
        verdicts = self.by_part
        for part in (*parts, 0):
            if part not in verdicts:
                raise Unusable(f"it has no row for part {part}")
            if part and not all(line in lines for line in verdicts[part].evidence):
                raise Unusable(f"it cites a line that does not exist for part {part}")


class SourcesReply(Verdicts, frozen=True):
    id: int
    facts: bool = True

    def verified(self, prompt: Prompt) -> Self:
        self.verify(prompt.parts, {line for each in prompt.sources for line in each.lines})
        verdicts = self.by_part
        must_cite = self.facts and prompt.instructions != TOOL_CALLS
        for each in (verdicts[part] for part in prompt.parts if must_cite):
            if each.grade < _SUPPORTED and each.kind != "none" and not each.evidence:
                raise Unusable(f"it passes part {each.part}, and cites no line for it")
        return self


class ProbesReply(BaseModel, frozen=True):
    id: int
    declines: bool = False
    none: list[int] = []
    urgent: list[int] = []
    others: list[Verdicts]

    def verified(self, prompt: Prompt) -> Self:
        if len(self.others) != len(prompt.others):
            raise Unusable(f"it does not have {len(prompt.others)} entries in others")
        for verdicts, other in zip(self.others, prompt.others, strict=True):
            verdicts.verify(prompt.parts.keys() - self.none, other.lines)
        return self


R = TypeVar("R", SourcesReply, ProbesReply)


def on_sources(prompt: Prompt, reply: Answer) -> SourcesReply:
    return _first_usable(SourcesReply, prompt, reply)


def on_probes(prompt: Prompt, reply: Answer) -> ProbesReply:
    return _first_usable(ProbesReply, prompt, reply)


def _first_usable(kind: type[R], prompt: Prompt, reply: Answer) -> R:
    """Return the first JSON object of the right form, ignoring any text or fences around it."""
    for found in _objects(reply.said):
        try:
            read = kind.model_validate(found)
        except (ValueError, IndexError):
            continue
        if read.id != prompt.id:
            raise Unusable("its id is not the one in the first line of the sources")
        return read.verified(prompt)
    if reply.finish_reason == "length":
        raise Unusable("max_tokens cut it off")
    raise Unusable("it is a refusal" if reply.refused else "it is not JSON in the form asked for")


def _objects(text: str) -> Iterator[object]:
    for opening in islice(_OBJECT.finditer(text), _TRIES):
        with suppress(ValueError, RecursionError):
            yield json.JSONDecoder(strict=False).raw_decode(text, opening.start())[0]


class Call(NamedTuple):
    """A recorded call to the judge."""

    task: str
    """The last message of its prompt."""
    reply: Answer


def from_recording(prompt: Prompt, calls: Iterable[Call]) -> str | None:
    """The reply to a prompt, put together from recorded calls; None if they lack a verdict.

    A stream has its parts judged in several calls, and early stopping its probes. A replay may
    group them otherwise, so each verdict is looked up by the very text that it was about.
    """
    asked = [(replace(prompt, task=sections(call.task)), call.reply) for call in calls]
    merge = _merged_probes if prompt.instructions == BY_PROBES else _merged_parts
    try:
        return merge(prompt, asked).model_dump_json()
    except KeyError:
        return None


def _merged_parts(prompt: Prompt, calls: Iterable[tuple[Prompt, Answer]]) -> SourcesReply:
    known: dict[tuple[int, str], SourcesReply] = {}
    # A mended answer repeats parts of the draft. The very same call counts most, then the earliest.
    latest_first = reversed([*calls])
    for asked, answer in sorted(latest_first, key=lambda call: call[0].parts == prompt.parts):
        with suppress(Unusable):
            known |= dict.fromkeys(asked.parts.items(), on_sources(asked, answer))
    replies: Mapping[int, SourcesReply] = {n: known[n, text] for n, text in prompt.parts.items()}
    control = min((each.by_part[0] for each in replies.values()), key=lambda each: each.grade)
    verdicts = [reply.by_part[n] for n, reply in replies.items()]
    return replies[max(replies)].model_copy(update={"parts": [*verdicts, control]})


def _merged_probes(prompt: Prompt, calls: Iterable[tuple[Prompt, Answer]]) -> ProbesReply:
    known: dict[str, tuple[ProbesReply, Verdicts]] = {}
    for asked, answer in calls:
        with suppress(Unusable):
            reply = on_probes(asked, answer)
            for other, verdicts in zip(asked.others, reply.others, strict=True):
                if asked.parts == prompt.parts:
                    known[other.text] = reply, verdicts
    found = [known[other.text] for other in prompt.others]
    none = sorted({part for reply, _ in found for part in reply.none})
    return found[0][0].model_copy(update={"none": none, "others": [each for _, each in found]})
