"""Samples from the labelled decisions in an audit log."""

import asyncio
from collections.abc import Sequence

from guardrail.audit.entry import Entry
from guardrail.base.errors import InputError
from guardrail.calibration.samples import Progress, Sample
from guardrail.detectors.inquiry import Probe
from guardrail.evaluation.recording import recorded
from guardrail.evaluation.rows import Row
from guardrail.evaluation.runner import score
from guardrail.judging.judge import Judge
from guardrail.judging.record import Record
from guardrail.values.answer import Answer

_MEASURING = ("detectors", "paraphraser")


async def from_entries(
    judge: Judge, entries: Sequence[Entry], concurrency: int, progress: Progress
) -> list[Sample]:
    """Each decision is a unit of its own: a spot check is an independent draw from traffic."""
    usable = [entry for entry in entries if _is_usable(entry, judge)]
    if not usable:
        by = f' and the model "{judge.model.name}"' if judge.model else ""
        raise InputError(
            f'the log has no labelled decision of the policy "{judge.policy.name}"{by}. '
            "Set `review: {spot_check: 0.05}`, and label those with `guardrail review resolve`."
        )
    slots, done = asyncio.Semaphore(concurrency), 0

    async def sample(entry: Entry) -> Sample:
        nonlocal done
        async with slots:
            if _has_all_probes(entry, judge):
                row = recorded(_row(entry), _stored(entry))
                record = await score(judge, row)
            else:
                record = await judge.judge(entry.request, given=entry.answer)
                row = recorded(_row(entry), record)
        done += 1
        progress(done, len(usable))
        return Sample(row, record, entry.decision.id, entry.sampled)

    tasks = [asyncio.create_task(sample(entry)) for entry in usable]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _is_usable(entry: Entry, judge: Judge) -> bool:
    decision = entry.decision
    is_tool_call = not decision.checked and decision.error is None
    is_ours = judge.model is None or decision.model == judge.model.name
    is_about_another_draft = entry.escalation is not None and not entry.sampled
    return entry.draft is not None and is_ours and not (is_tool_call or is_about_another_draft)


def _row(entry: Entry) -> Row:
    request, decision = entry.request, entry.decision
    # After a trim the label is about what was left, so what was cut is taken to have been wrong.
    cut = decision.removed if decision.mode == "enforce" and entry.escalation is None else ()
    return Row(
        id=decision.id,
        question=request.prompt,
        reword=request.question,
        system=request.system_prompt or None,
        response=entry.draft,
        # After an escalation the label is about the stronger model's answer. Leaving the row out
        # would hide the riskiest drafts from the certificate, so it assumes the worst.
        correct=bool(entry.correct) and entry.escalation is None and not cut,
        spans=cut if entry.correct else None,
    )


def _has_all_probes(entry: Entry, judge: Judge) -> bool:
    """Under early stopping, even a full set is unusable: it is full because of what it showed."""
    then = entry.revision
    could_stop = then.calibration is not None and then.policy["early_stopping"]
    is_same = all(then.policy.get(k) == judge.revision.policy.get(k) for k in _MEASURING)
    # The log keeps neither traces nor log probabilities.
    needs_more = any(d.draft_params or not d.probing for d in judge.policy.declarations.values())
    return is_same and not (could_stop or needs_more)


def _stored(entry: Entry) -> Record:
    probes = tuple(
        Probe(
            probe.kind,
            probe.prompt,
            None if probe.answer is None else Answer(probe.answer, refused=probe.refused),
            probe.error,
            probe.wording,
            probe.temperature,
        )
        for probe in entry.probes
    )
    return Record(entry.decision, entry.revision, entry.request, entry.answer, probes)
