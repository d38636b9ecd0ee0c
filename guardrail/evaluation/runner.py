"""Run rows through a pipeline and grade them, live or from their recordings.

Nothing here writes to the audit log.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
from collections import Counter, deque
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from guardrail.base.concurrency import in_thread
from guardrail.base.errors import InputError, ModelError, PolicyError
from guardrail.detectors.contract import Declaration
from guardrail.detectors.draft import has_given_context, seems_to_hold_facts
from guardrail.evaluation.datasets.reader import Rows
from guardrail.evaluation.datasets.recording import Recorded, recorded
from guardrail.evaluation.datasets.rows import Row, Variant, paraphraser_of
from guardrail.evaluation.extra_signals import AtTemperature
from guardrail.evaluation.grading import ModelGrader, grade
from guardrail.evaluation.journal import Journal
from guardrail.inquiry import JUDGING, AnswerSource, Probing
from guardrail.pipeline.pipeline import NO_JUDGE, LazyPipeline, Pipeline, load_calibration
from guardrail.pipeline.record import Record
from guardrail.policy import Policy
from guardrail.policy.decide import NO_TAGS, skips, spared
from guardrail.policy.rules import Rule
from guardrail.policy.settings import Budget
from guardrail.policy.validity import settings_in_force, settings_mismatch
from guardrail.values.model import ModelLike, as_model
from guardrail.values.request import Request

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
        row, decision = self.row.document(), self.record.decision
        if self.row.image and Path(self.row.image).is_absolute():
            row["image"] = Path(os.path.relpath(self.row.image, folder)).as_posix()
        optional = {
            "rule": decision.rule,
            "not_needed": list(decision.not_needed),
            "cost": decision.cost and decision.cost.model_dump(),
            "error": decision.error,
            "notes": list(decision.notes),
            "judge": self.grader,
        }
        return {
            "id": self.row.id,
            "correct": self.row.correct,
            "action": decision.action,
            "text": decision.text,
            "removed": [list(span) for span in decision.removed],
            "signals": decision.signals,
            "probes_used": decision.probes_used,
            "calls": decision.calls,
            **{name: value for name, value in optional.items() if value},
            **row,
        }


def pipeline_for(
    policy: Policy, rows: Rows, model: ModelLike | None = None, paraphraser: ModelLike | None = None
) -> Pipeline:
    """Build the policy's pipeline, with a model only if some row needs one."""
    pipeline = Pipeline(policy, calibration=load_calibration(policy))
    may_call = rows.live or next(iter(rows)).made_under.policy
    if may_call and any(needs_calls(pipeline, row) for row in rows):
        pipeline = Pipeline.of(policy, model, paraphraser)
        _check_judge(pipeline, rows)
    if policy.asks_a_judge:
        pipeline.standby = LazyPipeline(
            measuring(policy), None if model is None else as_model(model)
        )
    return pipeline


async def run(
    pipeline: Pipeline,
    rows: Iterable[Row],
    *,
    out: Path | None = None,
    concurrency: int = 4,
    grader: ModelGrader | None = None,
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
    journal = _journal(out, pipeline, rows) if out else None
    recorder = _recorder(pipeline) if in_full else pipeline
    work = _RowRunner(pipeline, recorder, journal, grader, regrade, asyncio.Semaphore(concurrency))
    pending: deque[asyncio.Task[tuple[Result, int]]] = deque()
    try:
        for row in rows:
            pending.append(asyncio.create_task(work.do(row, work.key(row))))
            if len(pending) >= concurrency * _LOOKAHEAD:
                yield work.accept(*await pending.popleft())
        while pending:
            yield work.accept(*await pending.popleft())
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
    limits, is_free = pipeline.policy.limits, _is_free(pipeline, row)
    if row.is_recorded and is_free:
        return (await _played(pipeline, row))[1]
    try:
        request = await in_thread(row.request, limits)
        await in_thread(request.check, limits.prompt_chars, limits.image_bytes)
    except InputError as error:
        raise InputError(f"row {row.id}: {error}") from None
    if is_free:
        return await pipeline.run(request, source=Recorded(row), tags=row.tags)
    given = None if row.response is None else row.details.answer(row.response)
    return await pipeline.run(request, given=given, tags=row.tags)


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
        own = tuple(rule for rule in policy.rules if _signals_of(rule) & set(declared.signals))
        if declared.makes_calls and not declared.reads_context and all(map(_is_fixed, own)):
            alone = policy.model_copy(update={"rules": own})
            if any(name in spared(alone, NO_TAGS, has_context) for has_context in (0, 1)):
                found.update(declared.signals)
    return found


def needs_calls(pipeline: Pipeline, row: Row) -> bool:
    """Whether the row cannot be scored without calling a model."""
    if not row.is_recorded:
        return row.response is None or bool(_calling(pipeline.policy, row))
    return row.made_under.policy is not None and _lacks_evidence(pipeline, row)


def check_out(out: Path, data: Path | None) -> None:
    if data and out.exists() and out.samefile(data):
        raise InputError(f"{out} is the data itself. Choose another --out.")


def _check_judge(pipeline: Pipeline, rows: Rows) -> None:
    """Raise before any model call is made if some row needs a judge and none is available."""
    if not pipeline.policy.asks_a_judge or (pipeline.model and pipeline.is_model_chosen):
        return
    if any(
        _needs_a_chosen_model(pipeline.policy, row) and not _is_free(pipeline, row) for row in rows
    ):
        whose = "the only model is the preset's, which you did not choose"
        raise PolicyError(NO_JUDGE.format(why=whose if pipeline.model else "there is no model"))


def _is_free(pipeline: Pipeline, row: Row) -> bool:
    """Whether the row is scored without live calls. With no model, any recorded row is."""
    return (row.is_recorded and pipeline.model is None) or not needs_calls(pipeline, row)


async def _played(pipeline: Pipeline, row: Row) -> tuple[Row, Record]:
    """Score a row from its recording, and add to the row any verdicts that were fetched live."""
    request = row.request(pipeline.policy.limits)
    source = Recorded(
        row, partial(_live, pipeline.standby, row, request) if pipeline.standby else None
    )
    record = await pipeline.run(request, source=source, tags=row.tags)
    if source.no_judge:
        raise PolicyError(f"row {row.id} has no recorded verdicts: {source.no_judge}")
    return _with_verdicts(row, source.added), record


async def _live(standby: LazyPipeline, row: Row, request: Request) -> AnswerSource:
    if row.image and standby.policy.reads_context:
        raise PolicyError("a recording's image is not opened, so no judge can see it")
    return await standby.pipeline.for_judging(request)


def _with_verdicts(row: Row, verdicts: Iterable[Variant]) -> Row:
    new = [variant for variant in verdicts if variant not in row.variants]
    changes = {"variants": (*row.variants, *new), "reword": row.reword or row.reworded}
    return row.model_copy(update=changes) if new else row


def _recorder(pipeline: Pipeline) -> Pipeline:
    """Return a pipeline that sends every probe, so that its recording also suits other rules."""
    if pipeline.policy.measure == "all":
        return pipeline
    full = Pipeline(measuring(pipeline.policy), pipeline.model, pipeline.paraphraser)
    full = full.with_detectors(pipeline.detectors)
    full.is_model_chosen = pipeline.is_model_chosen
    return full


@dataclass
class _RowRunner:
    pipeline: Pipeline
    recorder: Pipeline
    journal: Journal | None
    grader: ModelGrader | None
    regrade: bool
    slots: asyncio.Semaphore

    def __post_init__(self) -> None:
        self._seen: Counter[str] = Counter()
        self._failures = 0

    def key(self, row: Row) -> str | None:
        """Return a resume key, independent of position, for a row that may need model calls."""
        may_ask = self.grader or self.pipeline.standby or not _is_free(self.pipeline, row)
        if self.journal is None or not may_ask:
            return None
        image = row.image and Path(row.image).name
        asked = [row.id, row.system, row.prompt, row.reword, image, row.response, *row.history]
        digest = _digest(
            [*asked, *row.messages, *map(str, () if row.recording else row.tool_calls)]
        )
        self._seen[digest] += 1
        return f"{digest}-{self._seen[digest]}"

    async def do(self, row: Row, key: str | None) -> tuple[Result, int]:
        async with self.slots:
            saved = self.journal.saved(key) if self.journal and key else {}
            is_free, given = _is_free(self.pipeline, row), row
            if saved and not is_free and not saved.get("error"):
                row, record = await _played(
                    self.pipeline, self._resumed(row, Row.model_validate(saved))
                )
            elif is_free and row.is_recorded:
                kept = (
                    Row.model_validate(saved).variants if saved and not saved.get("error") else ()
                )
                row = _with_verdicts(row, (variant for variant in kept if variant.kind in JUDGING))
                row, record = await _played(self.pipeline, row)
            elif is_free:
                record = await score(self.pipeline, row)
            else:
                row, record = await self._paid_for(row)
            if row is given and not (saved or self.grader):
                key = None  # nothing was paid for, so any later run may write over it
            try:
                result = await self._graded(row, record, saved)
            except BaseException:
                # Save the draft and probes, which are paid for.
                self._write(Result(row, record), key)
                raise
            return result, self._write(result, key)

    def accept(self, result: Result, offset: int) -> Result:
        if self.journal:
            self.journal.place(offset)
        return result

    async def _paid_for(self, row: Row) -> tuple[Row, Record]:
        record = await score(self.recorder, row)
        self._stop_after_failures(row, record)
        row = recorded(row, record)
        if self.recorder is self.pipeline or record.draft is None:
            return row, record
        return await _played(self.pipeline, row)

    def _resumed(self, row: Row, saved: Row) -> Row:
        """Combine the current row, whose answers may have been edited, with its saved calls."""
        then = saved.made_under.settings if row.response is None else None
        now = settings_in_force(self.pipeline.policy, self.pipeline.model)
        if then is not None and (mismatch := settings_mismatch(then, now)):
            raise InputError(
                f"the calls that were kept are for {mismatch}. Keep these in another file."
            )
        names = ("response", "recording", "variants", "reword", "model")
        made = saved.made_under.model_copy(update={"spot_check": row.made_under.spot_check})
        return row.model_copy(update={"made_under": made, **{n: getattr(saved, n) for n in names}})

    def _write(self, result: Result, key: str | None) -> int:
        if self.journal is None:
            return 0
        return self.journal.append(result.document(self.journal.path.parent), key)

    def _stop_after_failures(self, row: Row, record: Record) -> None:
        """Stop a run that cannot succeed, instead of failing on every row."""
        error = record.draft_error
        if isinstance(error, PolicyError):
            raise error
        self._failures = self._failures + 1 if error else 0
        if self._failures >= _FAILURES_IN_A_ROW:
            raise ModelError(f"stopped at row {row.id}, as draft after draft failed: {error}")

    async def _graded(self, row: Row, record: Record, saved: dict[str, Any]) -> Result:
        draft = record.draft
        if draft is None or (row.correct is not None and not self.regrade):
            return Result(row, record)
        if (matched := grade(row, draft.content)) is None:
            return Result(row, record)
        name = self.grader.model.name if self.grader else None
        if self.grader is None:
            judged = None
        elif saved.get("judge") == name and _is_same_case(row, Row.model_validate(saved)):
            judged = saved["correct"]
        else:
            judged = await self.grader.grade(row, draft.content)
        if judged is None:
            return Result(row.model_copy(update={"correct": matched}), record)
        return Result(row.model_copy(update={"correct": judged}), record, name)


def _is_same_case(row: Row, saved: Row) -> bool:
    return (row.response, row.answers, row.letter) == (saved.response, saved.answers, saved.letter)


def _journal(out: Path, pipeline: Pipeline, rows: Iterable[Row]) -> Journal:
    check_out(out, rows.path if isinstance(rows, Rows) else None)
    if out.exists() and not out.is_file():
        raise InputError(f"{out} is not a plain file, so a run could not resume from it")
    return Journal(out.resolve(), _setup(pipeline))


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
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def _needs_a_chosen_model(policy: Policy, row: Row) -> bool:
    """Whether the policy's model is to check a response that it did not write against sources."""
    if row.response is None or skips(policy, row.tags):
        return False
    return any(d.asks_drafting_model_to_judge and not d.probing for d in _calling(policy, row))


def _calling(policy: Policy, row: Row) -> list[Declaration]:
    """The detectors that may make a call about this row."""
    calling = {n: d for n, d in policy.declarations.items() if d.makes_calls or d.needs_trace}
    idle: set[str] = set()
    if calling and (rules := _fallback_rules(policy)):
        request = row.model_copy(update={"image": None}).request(policy.limits)
        narrowed = policy.model_copy(update={"rules": rules})
        if has_given_context(request):
            possible = [True]
        elif policy.asks_a_judge:  # it could decide either way
            possible = [False, True]
        else:
            possible = [seems_to_hold_facts(request.sources)]
        idle = set.intersection(*(spared(narrowed, row.tags, each) for each in possible))
    return [declared for name, declared in calling.items() if name not in idle]


def _lacks_evidence(pipeline: Pipeline, row: Row) -> bool:
    """Whether a logged decision lacks calls or a trace that this pipeline needs to score it."""
    made, calling = row.made_under, _calling(pipeline.policy, row)
    if any(each.needs_trace for each in calling):  # the log keeps no trace
        return not (row.recording and row.recording.trace)
    if made.revision == pipeline.revision.id:
        return False
    is_fair = made.all_probes and made.paraphraser == paraphraser_of(pipeline.revision.policy)
    # A verdict that the row lacks is asked for as it is played back.
    probing = [each.probing for each in calling if each.probing]
    return any(map(_asks, calling)) or not all(
        is_fair and _has_probes(row, each) for each in probing
    )


def _has_probes(row: Row, probing: Probing) -> bool:
    wanted = probing.perturber.name, probing.temperature
    found = (each.responses for each in row.variants if (each.kind, each.temperature) == wanted)
    return sum(map(len, found)) >= probing.probes * probing.replications


def _asks(declared: Declaration) -> bool:
    return declared.asks_aside or bool(declared.other_models and not declared.judged_signals)


def _fallback_rules(policy: Policy) -> tuple[Rule, ...]:
    signals = fallback_signals(policy)
    return tuple(rule for rule in policy.rules if signals & _signals_of(rule))


def _signals_of(rule: Rule) -> set[str]:
    return {signal for _, signal, _ in rule.when.walk()}


def _is_fixed(rule: Rule) -> bool:
    """Whether it needs no calibration."""
    limits = (limit for _, _, bound in rule.when.walk() for limit in bound.limits.values())
    return "risk" not in _signals_of(rule) and not any(isinstance(limit, str) for limit in limits)
