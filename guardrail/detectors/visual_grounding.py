"""Ask the model whether each thing that a draft names is really in the picture."""

import asyncio
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import ClassVar

from pydantic import Field

from guardrail.base.concurrency import in_thread
from guardrail.base.errors import CheckFailed
from guardrail.base.options import Options, Whole
from guardrail.detectors.contract import Declaration, Measurement
from guardrail.detectors.inquiry import Inquiry
from guardrail.detectors.things import tagger, things
from guardrail.detectors.verdicts import stated_verdict, weighed_verdict
from guardrail.text.language import language_of
from guardrail.text.parts import Part
from guardrail.text.reading import Reading
from guardrail.values.request import Request
from guardrail.values.scores import PartScore, Quote, Stance

_KIND = "visual_grounding"
_ORIGIN = "the picture"
_YES_OR_NO = "Answer yes or no."


class VisualGrounding(Options):
    """Whether the things that the draft names are in the picture, by the model's second look."""

    questions: Whole = Field(32, ge=1, le=256)
    """The most questions for one draft. A part that needs more is not confirmed."""
    max_tokens: Whole = Field(16, ge=1)
    """The room for each reply. 1 is enough for a local model; a reasoning model needs far more."""

    declaration: ClassVar[Declaration] = Declaration(
        signals=("unseen", "things_named"),
        unit_signals=("unseen",),
        part_signals=("unseen",),
        asks_aside=True,
    )

    async def prepare(self) -> None:
        if not tagger.cache_info().currsize:
            await in_thread(tagger)

    async def measure(self, inquiry: Inquiry) -> Measurement:
        if not inquiry.request.images:
            raise CheckFailed("the request has no picture for visual_grounding to look at")
        reading = inquiry.reading
        needed = await in_thread(questions_on, reading, len(inquiry.request.images))
        distinct = list(dict.fromkeys(chain(*needed.values())))
        chances = await self._chances(inquiry, distinct[: self.questions])
        parts = tuple(_scored(part, asked, chances, reading) for part, asked in needed.items())
        unseen = max((part.score for part in parts), default=0.0)
        return Measurement({"unseen": unseen, "things_named": len(distinct)}, parts=parts)

    async def _chances(self, inquiry: Inquiry, questions: Sequence[str]) -> dict[str, float]:
        """P(yes) for each question that got a yes or a no. If none did, the check fails."""
        replies = await asyncio.gather(
            *(self._chance(inquiry, question) for question in questions), return_exceptions=True
        )
        failures = [reply for reply in replies if isinstance(reply, BaseException)]
        for failure in failures:
            if len(failures) == len(replies) or not isinstance(failure, CheckFailed):
                raise failure
        pairs = zip(questions, replies, strict=True)
        return {question: reply for question, reply in pairs if isinstance(reply, float)}

    async def _chance(self, inquiry: Inquiry, question: str) -> float:
        """The model sees the images and the question alone: its draft would lead it to say yes."""
        messages = inquiry.request.messages
        contents = (m["content"] for m in messages if isinstance(m.get("content"), list))
        images = [part for part in chain(*contents) if part["type"] == "image_url"]
        asking = {"role": "user", "content": [*images, {"type": "text", "text": question}]}
        params = {"temperature": 0, "logprobs": True, "top_logprobs": 5}
        reply = await inquiry.aside(
            _KIND, Request((asking,), params | {"max_tokens": self.max_tokens})
        )
        for verdict in (weighed_verdict(reply), stated_verdict(reply)):
            if verdict is not None:
                return float(verdict)
        raise CheckFailed("the model said neither yes nor no to what visual_grounding asked")


def questions_on(reading: Reading, images: int = 1) -> dict[Part, list[str]]:
    """What to ask about each statement. In a language other than English, it is asked whole."""
    where = "the image" if images == 1 else "one of the images"

    def on(part: Part) -> list[str]:
        if language_of(part.text, reading.language).code == "en":
            return [question_on(thing, where) for thing in things(part.text)]
        return [f'{_YES_OR_NO} Is this true of {where}: "{part.text}"?']

    return {part: on(part) for part in reading.statements}


def question_on(thing: str, where: str = "the image") -> str:
    """The thing comes last, so that a batch shares all the rest. "Any" suits every noun."""
    return f"{_YES_OR_NO} Does {where} show any {thing}?"


def _scored(
    part: Part, questions: Sequence[str], chances: Mapping[str, float], reading: Reading
) -> PartScore:
    """A part is as doubtful as its least likely thing. One with no verdict counts as absent."""
    unseen = 1 - min((chances.get(question, 0.0) for question in questions), default=1.0)
    quotes = tuple(_quote(question, chances.get(question)) for question in questions)
    written = part.written_in(reading.text)
    return PartScore(part.label, written, unseen, part.start, part.end, {"unseen": unseen}, quotes)


def _quote(question: str, chance: float | None) -> Quote:
    asked = question.removeprefix(_YES_OR_NO).strip()
    if chance is None:
        return Quote("not mentioned", f"{asked} Not asked, or not answered.", _ORIGIN)
    stance: Stance = "confirmed" if chance >= 0.5 else "contradicted"
    return Quote(stance, f"{asked} Yes: {chance:.0%}.", _ORIGIN)
