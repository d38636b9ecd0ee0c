"""Choose the rows that a calibration may use, before any call is paid for, and measure them."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from guardrail.audit import AuditLog, Filter
from guardrail.base.errors import InputError, NotCertified
from guardrail.checkers.weights import Example
from guardrail.checkers.words import example_of
from guardrail.evaluation import simulation
from guardrail.evaluation.datasets.reader import Rows
from guardrail.evaluation.datasets.rows import Row
from guardrail.evaluation.runner import run
from guardrail.evaluation.simulation import Observation
from guardrail.pipeline.pipeline import Pipeline
from guardrail.pipeline.record import Record
from guardrail.policy import Policy
from guardrail.policy.decide import skips
from guardrail.policy.validity import Settings, digest, settings_mismatch
from guardrail.text.words import words

SPOT_CHECKS = "Set `review: {spot_check: 0.1}`, and label those with `guardrail review label`."


@dataclass(frozen=True)
class Sample:
    """A row that can be scored again with no model call, and the record of its first run."""

    row: Row
    record: Record
    unit: str
    """Rows with the same source, or else image, or else question, are not independent."""
    has_source: bool = False

    @property
    def is_random(self) -> bool:
        return not self.row.is_chosen

    @property
    def is_waiting(self) -> bool:
        return self.row.made_under.spot_check == "waiting"

    @property
    def tested_label(self) -> bool | None:
        """Return the label for certification. A spot check is wrong until labelled right.

        Hard cases wait longest, and risky drafts go to a stronger model, whose answer then gets
        the label. To leave those out would hide the worst drafts from the certificate.
        """
        if self.row.made_under.spot_check:
            return bool(self.row.correct) and not self.is_waiting
        return self.row.correct

    @cached_property
    def example(self) -> Example:
        """The labelled row, as the `words` checker learns from it."""
        content = self.record.draft.content if self.record.draft else ""
        return example_of(self.record.request, content, bool(self.row.correct), self.row.spans)


def decisions_in(log: AuditLog, policy: Policy, where: Filter | None) -> list[dict[str, Any]]:
    """The policy's spot checks, labelled or not, and its other labelled decisions."""
    own = replace(where or Filter(), policy=(where and where.policy) or policy.name)
    chosen = (entry for entry in log.labelled(own) if not entry.sampled)
    found = {entry.seq: entry for entry in (*chosen, *log.entries(replace(own, sampled=True)))}
    if not any(entry.labels and entry.stored == "text" for entry in found.values()):
        name = own.policy
        raise InputError(f'the log has no labelled decision of the policy "{name}". {SPOT_CHECKS}')
    return [found[seq].document() for seq in sorted(found)]


def own_rows(rows: Sequence[Row], policy: Policy, model: str | None) -> list[Row]:
    """Of decisions from the log, keep the labels and spot checks of this policy and model.

    If none has the policy's name, the user chose another's on purpose.
    """
    kept = [row for row in rows if not row.made_under.policy]
    logged = [row for row in rows if row.made_under.policy]
    named = [row for row in logged if row.made_under.policy == policy.name] or logged
    own = [row for row in named if not (model and row.model) or row.model == model]
    if not (own or kept):
        others = ", ".join(sorted({f'"{row.model}"' for row in named}))
        raise InputError(
            f'the log has no decision by the policy\'s model, "{model}", but only by {others}. '
            "Give the one that you guard as `model.name` in the policy, or as --model."
        )
    kept += [row for row in own if row.correct is not None or row.made_under.spot_check]
    if not kept:
        by = f' by the model "{model}"' if model else ""
        raise InputError(f"there is no labelled decision{by}. {SPOT_CHECKS}")
    if all(row.is_chosen for row in kept):
        raise InputError(
            f"none of the {len(kept):,} labelled decisions was drawn as a spot check, and only "
            f"spot checks show what ordinary traffic is like. {SPOT_CHECKS} The labels that you "
            "have will then help to fit `risk`, and `guardrail eval --from-audit` uses them now."
        )
    return kept


def commonest_settings(rows: Sequence[Row]) -> Settings | None:
    """Return the model settings that most rows were made under; of a tie, the latest."""
    known = [row.made_under.settings for row in rows if row.made_under.settings is not None]
    counts = Counter(str(sorted(settings.items())) for settings in known)
    return max(reversed(known), key=lambda each: counts[str(sorted(each.items()))], default=None)


def certifying_rows(
    rows: Sequence[Row], policy: Policy, settings: Settings | None
) -> tuple[list[Row], list[str]]:
    """Keep the rows that were made with these model settings, and remark on the others."""
    flaws = [_flaw(row, policy, settings) for row in rows]
    kept = [row for row, flaw in zip(rows, flaws, strict=True) if not flaw]
    counted = Counter(filter(None, flaws)).most_common(3)
    remarks = [f"{count:,} rows were left out: {flaw}" for flaw, count in counted]
    if not kept:
        raise NotCertified(f"none of these rows can certify the policy: {counted[0][0]}.")
    rule = next((r for r in policy.rules if r.when.reads_tags and r.signals), None)
    if rule and not any(row.tags or row.made_under.policy for row in kept):
        raise NotCertified(
            f'the rule "{rule.name}" reads tags, and no row has any, so what it releases '
            'would go untested. Give rows their `tags`, as in {"topic": "refund"}.'
        )
    unstated = [row for row in kept if row.response and row.made_under.settings is None]
    if unstated and settings:  # they are trusted, unless a response exceeds `max_tokens`
        longest = max(unstated, key=lambda row: len(str(row.response).split()))
        length, most = len(str(longest.response).split()), settings.get("max_tokens")
        if isinstance(most, int) and length > most:
            raise NotCertified(
                f"the response of row {longest.id} has {length} words, so it was not made under "
                f"the policy's max_tokens: {most}. Only rows made under its settings can certify."
            )
        remarks.append(
            f"{len(unstated):,} responses do not say which settings they were made under, and "
            f"are taken to have had the policy's {', '.join(settings)}"
        )
    return kept, remarks


async def from_rows(
    pipeline: Pipeline,
    rows: Rows,
    out: Path | None,
    concurrency: int,
    progress: Callable[[int, int], None],
    chosen: Sequence[Row] | None = None,
) -> list[Sample]:
    """Measure the `chosen` rows; by default, all."""
    samples: list[Sample] = []
    async with aclosing(run(pipeline, chosen or rows, out, concurrency)) as results:
        async for result in results:
            row, record, source = result.row, result.record, rows.source_of(result.row)
            if row.made_under.spot_check == "labelled" and row.correct is None:
                row = row.model_copy(update={"correct": False})
            samples.append(Sample(row, record, digest(source or _topic(row, record)), bool(source)))
            progress(len(samples), len(chosen or rows))
    return samples


async def observe(pipeline: Pipeline, sample: Sample, waves: Sequence[int]) -> Observation:
    """Score a sample after each probe round and with all probes, as live traffic is scored."""
    row = sample.row
    if sample.is_waiting:  # so far, only a user's feedback could have set these
        row = row.model_copy(update={"spans": None, "mended": None})
    is_complete = pipeline.calibration is None
    found = await simulation.observe(pipeline, row, sample.record, waves, is_complete=is_complete)
    return replace(found, unit=sample.unit, is_random=sample.is_random)


def _flaw(row: Row, policy: Policy, wanted: Settings | None) -> str | None:
    if skips(policy, row.tags):
        return "their tags let them skip the check, and so the certificate"
    made = row.made_under
    if made.flaw or made.settings is None or wanted is None or row.response is None:
        return made.flaw
    mismatch = settings_mismatch(wanted, made.settings)
    return mismatch and (
        f"they were made under other settings than those in force ({mismatch}). "
        "Make new ones, or give the policy's model block the settings that are really used"
    )


def _topic(row: Row, record: Record) -> str:
    if not (image := row.image or next(iter(record.request.images), None)):
        return " ".join(words(record.request.prompt))
    # Use only a path's folder and name, so that the split is the same on every machine.
    return image if ":" in image[:6] else "/".join(Path(image).parts[-2:])
