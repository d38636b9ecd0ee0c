"""Record a decision's model calls in its row, and play them back in place of a model."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple
from itertools import zip_longest
from typing import Any, TypeAlias

from guardrail.base.errors import CheckFailed, ModelError, PolicyError
from guardrail.base.plugins import Plugin
from guardrail.checkers.prompts import ANSWER, EARLIER, Prompt, Section, by_sources, sections
from guardrail.checkers.replies import Call, from_recording
from guardrail.evaluation.datasets.rows import CallDetails, Origin, Row, Variant
from guardrail.inquiry import (
    JUDGING,
    JUDGING_PROBES,
    JUDGING_SOURCES,
    PARAPHRASE,
    RESAMPLE,
    AnswerSource,
    Meter,
    Probe,
    Probing,
)
from guardrail.pipeline.pipeline import NoModel
from guardrail.pipeline.record import Record
from guardrail.policy.validity import digest
from guardrail.text.reading import read
from guardrail.values.answer import Answer, Usage
from guardrail.values.model import Model
from guardrail.values.request import Request

Live: TypeAlias = Callable[[], Awaitable[AnswerSource]]

_PLAIN = CallDetails()
_DETECTORS = {JUDGING_SOURCES: "grounding", JUDGING_PROBES: "inv_entropy"}


class Recorded:
    """The `AnswerSource` for a recorded row. It counts the calls that live traffic would make."""

    def __init__(self, row: Row, live: Live | None = None, most: int | None = None) -> None:
        """`live` is asked for any verdict that the row lacks. `most` limits the wordings."""
        self.meter = Meter()
        self.added: list[Variant] = []
        """The calls that were made to the live source."""
        self.no_judge: PolicyError | None = None
        """The error, if no live source was available."""
        self._live, self._most = live, most
        self._row, self._model = row, row.model or "recorded"
        self._before, self._question, self._after = row.question.rpartition(row.reworded)
        self._queues: dict[tuple[str, float, str], Iterator[tuple[str | None, CallDetails]]] = {}

    async def draft(self) -> Answer:
        return self._play(self._row.response, self._row.details, is_check=False)

    async def rewordings(self, perturber: Plugin, count: int) -> list[str]:
        name = perturber.name
        wordings = [] if name == RESAMPLE else self._wordings(name)
        if wordings and name == PARAPHRASE:
            made = self._row.made_under
            self.meter.calls += 1
            self.meter.charge(made.paraphraser or self._model, made.paraphrase_usage, is_check=True)
        wordings = wordings or self._resamples(name)
        if len(wordings) < count:
            self.meter.notes.append(f"the recording has fewer than the policy's {count} probes")
        return wordings[:count][: self._most]

    async def probe(self, probing: Probing, question: str) -> Answer:
        name, temperature = probing.perturber.name, probing.temperature
        key = (name, temperature, question)
        if key not in self._queues:
            asked = [v for v in self._serving(name) if self._wording(v) == question]
            usable = [v for v in asked if v.temperature in (None, temperature)]
            if asked and not usable:
                raise ModelError(f"the recording has none at temperature {temperature:g}")
            self._queues[key] = _replies(usable)
        if (reply := next(self._queues[key], None)) is None:
            raise ModelError("the recording has no further answer")
        return self._play(*reply)

    async def aside(self, kind: str, request: Request, model: Model | None = None) -> Answer:
        own = [v for v in self._row.variants if v.kind == kind]
        name = model.name if model else None
        if prompt := Prompt.read(request.messages):
            reply = _verdicts(_matching_calls(own, prompt, name), prompt, request.prompt)
        else:
            # A single recorded call on a text-only row is reused even if its prompt has changed.
            is_lone = len(own) == 1 and not self._row.image
            reply = next(_replies([v for v in own if is_lone or v.prompt == request.prompt]), None)
        if reply:
            return self._play(*reply, model=name)
        if not (prompt and self._live):
            raise ModelError("it is not in the recording")
        try:
            source = await self._live()
        except PolicyError as error:
            self.no_judge = error
            raise
        source.meter = self.meter
        answer = await source.aside(kind, request, model)
        (call,) = variants_of([Probe(kind, request.prompt, answer)], "", " ")
        marks = {"judge": name, "sources": _sources_digest(prompt)}
        self.added.append(call.model_copy(update=marks))
        return answer

    def _serving(self, perturber: str) -> list[Variant]:
        """Return the perturber's variants, or else the resamples and the variants with no kind."""
        own = [v for v in self._row.variants if v.kind == perturber]
        return own or [v for v in self._row.variants if v.kind in (None, RESAMPLE)]

    def _wordings(self, perturber: str) -> list[str]:
        serving = self._serving(perturber)
        # Each temperature has the same wordings, so one of them lists them all.
        once = (self._wording(v) for v in serving if v.temperature == serving[0].temperature)
        return [wording for wording in once if wording != self._question]

    def _resamples(self, perturber: str) -> list[str]:
        found = [v for v in self._serving(perturber) if self._wording(v) == self._question]
        if not found:
            kinds = dict.fromkeys(v.kind or "rewordings" for v in self._row.variants)
            only = f", only {' and '.join(kinds)}" if kinds else ""
            raise CheckFailed(f"the recording has no {perturber} probes{only}")
        if perturber != RESAMPLE:
            self.meter.notes.append(
                f"the recording has no rewordings, so resamples stand in for {perturber} "
                "and there is no inv_entropy or instability"
            )
        return [self._question] * sum(len(variant.responses) for variant in found)

    def _wording(self, variant: Variant) -> str:
        if variant.prompt.strip() == self._row.question.strip():
            return self._question
        return variant.prompt.removeprefix(self._before).removesuffix(self._after)

    def _play(
        self,
        text: str | None,
        details: CallDetails,
        model: str | None = None,
        is_check: bool = True,
    ) -> Answer:
        self.meter.calls += details.calls
        if details.error:
            raise ModelError(details.error)
        if details.calls or self._row.is_recorded:
            self.meter.charge(model or self._model, details.usage, is_check=is_check)
        return details.answer(text or "")


def recorded(row: Row, record: Record) -> Row:
    """Return the row with a recording of the model calls that a live decision made."""
    draft, calls = record.draft, variants_of(record.probes, row.question, row.reworded)
    variants = tuple(marked(calls, record.revision.policy, record.request))
    details = CallDetails.of(draft) if draft else CallDetails(error=record.decision.error)
    # Other calls, such as retries, are counted on the draft, so playback gives the same total.
    probing = sum(each.calls for _, each in _replies(variants))
    probing += any(variant.kind == PARAPHRASE for variant in variants)
    keeps_its_model = row.made_under.policy or record.decision.model == NoModel.name
    changes = {
        "response": draft.text if draft else row.response,
        "recording": details.model_copy(update={"calls": max(0, record.decision.calls - probing)}),
        "variants": variants,
        "reword": None if row.reworded == row.question else row.reworded,
        "model": row.model if keeps_its_model else record.decision.model,
        "made_under": _origin(row, record),
    }
    return row.model_copy(update=changes)


def variants_of(probes: Sequence[Probe], prompt: str, reworded: str) -> Iterator[Variant]:
    before, question, after = prompt.rpartition(reworded)
    grouped: dict[tuple[str, float | None, int, str], list[Probe]] = {}
    for probe in probes:
        wording = 0 if probe.prompt == question else probe.wording
        grouped.setdefault((probe.kind, probe.temperature, wording, probe.prompt), []).append(probe)
    for (kind, temperature, _, sent), asked in grouped.items():
        details = [
            CallDetails.of(p.answer) if p.answer else CallDetails(error=p.error) for p in asked
        ]
        is_aside = temperature is None
        yield Variant(
            prompt=sent if is_aside else before + sent + after,
            responses=tuple(probe.answer.text if probe.answer else "" for probe in asked),
            kind=kind,
            temperature=temperature,
            details=tuple(details) if any(each != _PLAIN for each in details) else (),
        )


def marked(
    variants: Iterable[Variant], policy: Mapping[str, Any], request: Request | None = None
) -> Iterator[Variant]:
    """Yield the variants, adding the judge's name and a digest of the sources to judge calls."""
    sources = None
    for variant in variants:
        if variant.kind not in JUDGING:
            yield variant
            continue
        if request and not sources:
            sources = _sources_digest(by_sources(request.sources, read("", "")))
        checker = policy["detectors"].get(_DETECTORS[variant.kind], {}).get("checker")
        named = checker.get("model") if isinstance(checker, Mapping) else None
        judge = named.get("name") if isinstance(named, Mapping) else None
        yield variant.model_copy(update={"judge": judge, "sources": sources})


def probes_in_full(policy: Mapping[str, Any]) -> bool:
    """Whether a policy document always sends every probe, whatever the first ones show.

    Otherwise even a full set of probes is a biased sample, as early results decided its size.
    """
    can_stop = policy.get("calibration") and policy.get("early_stopping", True)
    return not (can_stop or policy.get("measure") == "as_needed")


def paraphraser_of(policy: Mapping[str, Any]) -> str | None:
    name: str | None = policy.get("paraphraser", {}).get("name")
    return name


def _origin(row: Row, record: Record) -> Origin:
    policy, made = record.revision.policy, row.made_under
    answers = filter(None, [record.draft, *(probe.answer for probe in record.probes)])
    known = sum((answer.usage for answer in answers), Usage())
    rest = (
        max(0, a - b) for a, b in zip(*map(astuple, (record.decision.usage, known)), strict=True)
    )
    changes: dict[str, object] = {
        "settings": record.settings if row.response is None else made.settings,
        "paraphraser": paraphraser_of(policy),
        "paraphrase_usage": Usage(*rest),
    }
    if made.policy:
        changes |= {"revision": record.revision.id, "all_probes": probes_in_full(policy)}
    return made.model_copy(update=changes)


def _verdicts(
    calls: Sequence[Variant], prompt: Prompt, task: str
) -> tuple[str | None, CallDetails] | None:
    """Return the recorded reply to this exact prompt, or one merged from several calls.

    An unusable reply is played back too, so that the checker asks again or fails, as it did then.
    """
    same = [each for each in calls if each.prompt == task]
    for text, details in _replies([each for each in same if each.sources]):
        if not details.error:
            return text, details
    answered = [Call(each.prompt, Answer(text or "")) for each in calls for text in each.responses]
    if merged := from_recording(prompt, answered):
        return merged, next(each for _, each in _replies([*same, *calls]) if not each.error)
    return next(_replies(same), None)


def _replies(variants: Sequence[Variant]) -> Iterator[tuple[str | None, CallDetails]]:
    for variant in variants:
        for text, details in zip_longest(variant.responses, variant.details):
            yield text, details or _PLAIN


def _sources_digest(prompt: Prompt) -> str:
    return digest("\n".join(map(str, prompt.sources)))


def _matching_calls(
    variants: Iterable[Variant], prompt: Prompt, judge: str | None
) -> list[Variant]:
    """The calls that went to this judge, about these sources and this draft or a start of it.

    The judge sees the parts together, so editing any of them invalidates all the verdicts.
    """
    sources, parts = _sources_digest(prompt), _parts(prompt.task)
    return [
        each
        for each in variants
        if each.judge == judge
        and each.sources in (None, sources)
        and _parts(sections(each.prompt)) <= parts
    ]


def _parts(task: Sequence[Section]) -> set[tuple[int, str]]:
    of_the_draft = (each for each in task if each.heading in (EARLIER, ANSWER))
    return {line for each in of_the_draft for line in each.lines.items()}
