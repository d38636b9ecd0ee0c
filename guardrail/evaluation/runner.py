"""Run rows through a pipeline and grade them, live or from their recordings.

Nothing here writes to the audit log.
"""

import asyncio
import json
import os
from collections import Counter, deque
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from guardrail.base.concurrency import in_thread
from guardrail.base.errors import InputError, ModelError, PolicyError
from guardrail.detectors.contract import Declaration
from guardrail.detectors.draft import has_given_context, seems_to_hold_facts
from guardrail.evaluation.datasets.reader import Rows
from guardrail.evaluation.datasets.recording import (
    Recorded,
    paraphraser_of,
    probes_in_full,
    recorded,
)
from guardrail.evaluation.datasets.rows import Mended, Row, Variant
from guardrail.evaluation.extra_signals import AtTemperature
from guardrail.evaluation.grading import ModelGrader, grade
from guardrail.evaluation.journal import Journal
from guardrail.inquiry import JUDGING, AnswerSource
from guardrail.pipeline.pipeline import NO_JUDGE, LazyPipeline, Pipeline, load_calibration
from guardrail.pipeline.record import Record
from guardrail.policy import Policy
from guardrail.policy.decide import NO_TAGS, skips, spared
from guardrail.policy.rules import Rule
from guardrail.policy.settings import Budget
from guardrail.policy.validity import digest, settings_in_force, settings_mismatch
from guardrail.values.model import ModelLike, as_model

_LOOKAHEAD = 8  # rows that each worker may be ahead of the slowest
_FAILURES_IN_A_ROW = 5


@dataclass(frozen=True)
class Result:
    """A row, now recorded and labelled, and the decision on it."""

    row: Row
    record: Record
    grader: str | None = None
    """The grading model that gave the label, if one did."""

    def document(self, folder: Path) -> dict[str, Any]:
        """The output row, for a file in `folder`."""
        row = self.row.document()
        if self.row.image and Path(self.row.image).is_absolute():
            row["image"] = Path(os.path.relpath(self.row.image, folder)).as_posix()
        decision = self.record.decision.model_dump(mode="json") | {"judge": self.grader}
        always = ("action", "text", "removed", "signals", "probes_used", "calls")
        optional = ("rule", "not_needed", "cost", "error", "notes", "judge")
        shown = {name: decision[name] for name in (*always, *filter(decision.get, optional))}
        return {"id": self.row.id, "correct": self.row.correct, **shown, **row}


def pipeline_for(
    policy: Policy, rows: Rows, model: ModelLike | None = None, paraphraser: ModelLike | None = None
) -> Pipeline:
    """Build the policy's pipeline, with a model only if some row needs one."""
    pipeline = Pipeline(policy, calibration=load_calibration(policy))
    may_call = rows.live or next(iter(rows)).made_under.policy
    if may_call and any(needs_calls(pipeline, row) for row in rows):
        pipeline = Pipeline.of(policy, model, paraphraser)
        lacks_judge = policy.asks_a_judge and not (pipeline.model and pipeline.is_model_chosen)
        if lacks_judge and any(_needs_a_chosen_model(pipeline, row) for row in rows):
            whose = "the only model is the preset's, which you did not choose"
            raise PolicyError(NO_JUDGE.format(why=whose if pipeline.model else "there is no model"))
    if policy.asks_a_judge:
        pipeline.standby = LazyPipeline(measuring(policy), as_model(model) if model else None)
    return pipeline


async def run(
    pipeline: Pipeline,
    rows: Iterable[Row],
    out: Path | None = None,
    concurrency: int = 4,
    grader: ModelGrader | None = None,
    *,
    regrade: bool = False,
    in_full: bool = False,
) -> AsyncGenerator[Result]:
    """Yield each row's result, in order.

    `out` gets every row as it finishes. Rows that it already holds are scored from there, and
    those that had failed are tried again. A row's own label stands, unless `regrade` is set.
    `in_full` records every signal's calls, and then plays back those that the policy needs.
    """
    if concurrency < 1:
        raise InputError("concurrency must be at least 1")
    data = rows.path if isinstance(rows, Rows) else None
    journal = Journal(out, _setup(pipeline), data) if out else None
    recorder = _recorder(pipeline) if in_full else pipeline
    work = _RowRunner(pipeline, recorder, journal, grader, regrade, asyncio.Semaphore(concurrency))
    pending: deque[asyncio.Task[Result]] = deque()
    try:
        for number, row in enumerate(rows):
            pending.append(asyncio.create_task(work.do(number, row, work.key(row))))
            if len(pending) >= concurrency * _LOOKAHEAD:
                yield await pending.popleft()
        while pending:
            yield await pending.popleft()
        if journal:
            journal.finish()
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
        if journal:
            journal.close()


async def score(pipeline: Pipeline, row: Row) -> Record:
    """Check one row: from its recording if it has one, and otherwise live."""
    if _is_free(pipeline, row):
        return (await _played(pipeline, row))[1]
    request = await in_thread(row.request, pipeline.policy.limits)
    given = None if row.response is None else row.details.answer(row.response)
    # A label is about the tool call that the row gives, so that call is not sent back.
    return await pipeline.run(request, given=given, tags=row.tags, may_retry=given is None)


def measuring(policy: Policy) -> Policy:
    """Return the policy without what needs a calibration or could skip a signal or a probe.

    Only a fallback detector keeps its rules, so that it sees the same requests as it does in use.
    """
    return policy.replace(
        rules=[Rule(when=rule.when, action="allow") for rule in _fallback_rules(policy)],
        measure="all",
        calibration=None,
        mode="enforce",
        sample=1,
        stream="whole",
        budget=Budget(request=policy.budget.request),
    )


def fallback_signals(policy: Policy) -> set[str]:
    """Return the signals of detectors that make calls and whose rules are for some requests."""
    found: set[str] = set()
    for name, declared in policy.declarations.items():
        own = tuple(rule for rule in policy.rules if rule.signals.intersection(declared.signals))
        is_calibrated = any(rule.needs_calibration for rule in own)
        if declared.makes_calls and not (declared.reads_context or is_calibrated):
            alone = policy.model_copy(update={"rules": own})
            if any(name in spared(alone, NO_TAGS, has_context) for has_context in (0, 1)):
                found.update(declared.signals)
    return found


def needs_calls(pipeline: Pipeline, row: Row) -> bool:
    """Whether the row needs live calls, other than for verdicts that its recording lacks."""
    if not row.is_recorded:
        return row.response is None or bool(_calling(pipeline.policy, row))
    if (made := row.made_under).policy is None:
        return False
    calling = _calling(pipeline.policy, row)
    if any(each.needs_trace for each in calling):  # the log keeps no trace
        return not row.details.trace
    if made.revision == pipeline.revision.id:
        return False
    if any(each.asks_aside or (each.other_models and not each.judged_signals) for each in calling):
        return True
    is_fair = made.all_probes and made.paraphraser == paraphraser_of(pipeline.revision.policy)
    held = Counter((each.kind, each.temperature) for each in row.variants for _ in each.responses)
    return any(
        not is_fair or held[p.perturber.name, p.temperature] < p.probes * p.replications
        for p in filter(None, (each.probing for each in calling))
    )


@dataclass
class _RowRunner:
    pipeline: Pipeline
    recorder: Pipeline
    journal: Journal | None
    grader: ModelGrader | None
    regrade: bool
    slots: asyncio.Semaphore
    _seen: Counter[str] = field(default_factory=Counter)
    _failures: int = 0

    def key(self, row: Row) -> str:
        """Return the row's key in the journal, which does not depend on its position."""
        if self.journal is None:
            return ""
        image = row.image and Path(row.image).name
        asked = [row.id, row.system, row.prompt, row.reword, image, row.response, *row.history]
        calls = () if row.recording else map(str, row.tool_calls)
        self._seen[name := _digest([*asked, *row.messages, *calls])] += 1
        return f"{name}-{self._seen[name]}"

    async def do(self, number: int, given: Row, key: str) -> Result:
        async with self.slots:
            saved = self.journal.saved(key) if self.journal else {}
            kept = Row.model_validate(saved) if saved and not saved.get("error") else None
            row, record = await self._scored(given, kept)
            is_paid = bool(saved or self.grader) or row is not given
            result = Result(_with_mended(row, record), record)
            try:
                result = await self._graded(result, saved)
            finally:  # the draft and probes are paid for, even if the grader fails
                if self.journal:
                    document = result.document(self.journal.path.parent)
                    self.journal.append(number, document, key if is_paid else None)
            return result

    async def _scored(self, row: Row, kept: Row | None) -> tuple[Row, Record]:
        if _is_free(self.pipeline, row):
            verdicts = (each for each in (kept.variants if kept else ()) if each.kind in JUDGING)
            return await _played(self.pipeline, _with_verdicts(row, verdicts))
        if kept:
            return await _played(self.pipeline, self._resumed(row, kept))
        record = await score(self.recorder, row)
        if isinstance(error := record.draft_error, PolicyError):
            raise error
        self._failures = self._failures + 1 if error else 0
        if self._failures >= _FAILURES_IN_A_ROW:
            raise ModelError(f"stopped at row {row.id}, as draft after draft failed: {error}")
        row = recorded(row, record)
        if self.recorder is self.pipeline or record.draft is None:
            return row, record
        return await _played(self.pipeline, row)

    def _resumed(self, row: Row, kept: Row) -> Row:
        """Combine the current row, whose answers may have been edited, with its saved calls."""
        then = kept.made_under.settings if row.response is None else None
        now = settings_in_force(self.pipeline.policy, self.pipeline.model)
        if then is not None and (mismatch := settings_mismatch(then, now)):
            raise InputError(f"the saved calls are for {mismatch}. Keep these in another file.")
        names = ("response", "recording", "variants", "reword", "model")
        made = kept.made_under.model_copy(update={"spot_check": row.made_under.spot_check})
        return row.model_copy(update={"made_under": made, **{n: getattr(kept, n) for n in names}})

    async def _graded(self, result: Result, saved: dict[str, Any]) -> Result:
        row, draft = result.row, result.record.draft
        if draft is None or (row.correct is not None and not self.regrade):
            return result
        if (correct := grade(row, draft.content)) is None:
            return result
        name = None
        if self.grader:
            case = row.document()
            is_same = all(saved.get(k) == case.get(k) for k in ("response", "answers", "letter"))
            if is_same and saved.get("judge") == self.grader.model.name:
                correct, name = saved["correct"], saved["judge"]
            elif (judged := await self.grader.grade(row, draft.content)) is not None:
                correct, name = judged, self.grader.model.name
        return Result(row.model_copy(update={"correct": correct}), result.record, name)


def _is_free(pipeline: Pipeline, row: Row) -> bool:
    """Whether the row is played back. With no model, any recorded row is."""
    return (row.is_recorded and pipeline.model is None) or not needs_calls(pipeline, row)


async def _played(pipeline: Pipeline, row: Row) -> tuple[Row, Record]:
    """Score a row from its recording, and add to the row any verdicts that were fetched live."""
    request, standby = row.request(pipeline.policy.limits), pipeline.standby

    async def live() -> AnswerSource:
        assert standby
        if row.image and standby.policy.reads_context:
            raise PolicyError("a recording's image is not opened, so no judge can see it")
        return await standby.pipeline.for_judging(request)

    source = Recorded(row, live if standby else None)
    record = await pipeline.run(request, source=source, tags=row.tags)
    if source.no_judge and not record.decision.checked:  # a missing second check is only noted
        raise PolicyError(f"row {row.id} has no recorded verdicts: {source.no_judge}")
    return _with_verdicts(row, source.added), record


def _with_verdicts(row: Row, verdicts: Iterable[Variant]) -> Row:
    new = [variant for variant in verdicts if variant not in row.variants]
    changes = {"variants": (*row.variants, *new), "reword": row.reword or row.reworded}
    return row.model_copy(update=changes) if new else row


def _with_mended(row: Row, record: Record) -> Row:
    """Add the text that `revise` made, which keeps its label only if it has not changed."""
    if record.mended is None:
        return row
    text = str(record.edited) if record.decision.replaced else record.mended.draft.text
    mended = Mended(text=text, correct=row.marked.label_of(text), signals=record.mended.signals)
    return row.model_copy(update={"mended": mended})


def _recorder(pipeline: Pipeline) -> Pipeline:
    """Return a pipeline that sends every probe, so that its recording also suits other rules."""
    if probes_in_full(pipeline.revision.policy):
        return pipeline
    policy = pipeline.policy.replace(measure="all", early_stopping=False, stream="whole")
    full = Pipeline(policy, pipeline.model, pipeline.paraphraser, pipeline.calibration)
    full.is_model_chosen = pipeline.is_model_chosen
    return full.with_detectors(pipeline.detectors)


def _setup(pipeline: Pipeline) -> str:
    """Hash the settings that decide which calls are made. Rules and deadlines are left out."""
    policy = pipeline.revision.policy
    params = [policy.get(block, {}).get("params") for block in ("model", "paraphraser")]
    names = [model and model.name for model in (pipeline.model, pipeline.paraphraser)]
    names += [pipeline.standby.name] if pipeline.standby else []
    stopping = pipeline.policy.early_stopping and pipeline.revision.calibration
    swept = [d.detector.temperature for d in pipeline.detectors if isinstance(d, AtTemperature)]
    return _digest([names, params, policy["detectors"], stopping or None, *swept])


def _digest(value: object) -> str:
    return digest(json.dumps(value, sort_keys=True))[:12]


def _needs_a_chosen_model(pipeline: Pipeline, row: Row) -> bool:
    """Whether the policy's model is to check a response that it did not write against sources."""
    if row.response is None or skips(pipeline.policy, row.tags) or _is_free(pipeline, row):
        return False
    calling = _calling(pipeline.policy, row)
    return any(each.asks_drafting_model_to_judge and not each.probing for each in calling)


def _calling(policy: Policy, row: Row) -> list[Declaration]:
    """The detectors that may make a call about this row."""
    calling = {n: d for n, d in policy.declarations.items() if d.makes_calls or d.needs_trace}
    idle: set[str] = set()
    if calling and (rules := _fallback_rules(policy)):
        request = row.model_copy(update={"image": None}).request(policy.limits)
        narrowed = policy.model_copy(update={"rules": rules})
        if has_given_context(request):
            possible = [True]
        elif policy.asks_a_judge:  # it could decide either way, unless its verdict is recorded
            is_judged = any(each.kind in JUDGING for each in row.variants)
            possible = [True] if is_judged and row.made_under.has_context else [False, True]
        else:
            possible = [seems_to_hold_facts(request.sources)]
        idle = set.intersection(*(spared(narrowed, row.tags, each) for each in possible))
    return [declared for name, declared in calling.items() if name not in idle]


def _fallback_rules(policy: Policy) -> tuple[Rule, ...]:
    signals = fallback_signals(policy)
    return tuple(rule for rule in policy.rules if signals & rule.signals)
