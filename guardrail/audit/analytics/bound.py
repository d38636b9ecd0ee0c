"""The live bound: how many of a policy's answers can be wrong, given its labelled spot checks.

Spot checks are read in the order in which they were drawn, up to the last that has a label. The
bound is a confidence sequence over them, so it holds wherever a reviewer chooses to stop.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import sqlalchemy as sa
from pydantic import BaseModel, Field

from guardrail.audit.privacy import without_keys
from guardrail.audit.storage.decode import REVIEWED, Reader
from guardrail.audit.storage.query import Filter, StoredRow
from guardrail.audit.storage.schema import decisions, queue
from guardrail.pipeline.record import Revision
from guardrail.policy.validity import check_target
from guardrail.uncertainty.betting import labels_to_show, upper_bound
from guardrail.values.decision import RELEASING

SERVED = sa.or_(
    decisions.c.action.in_(sorted(RELEASING)),
    # A stream that a rule ended has served its first sentences.
    sa.and_(decisions.c.mode == "enforce", decisions.c.released, decisions.c.action != "escalate"),
)
"""Whether the policy serves this draft's text, or would if it were enforced."""

_TARGETS = (0.1, 0.05, 0.02, 0.01)
_NOT_DECIDING = {"name", "mode", "sample", "review", "audit", "prices", "limits"}


class ErrorBound(BaseModel, frozen=True):
    """A bound on the share of wrong answers among those that a policy serves from one model.

    In shadow or monitor mode it is about the answers that enforcing would serve. It does not cover
    unchecked tool calls, or what a person or a stronger model answers after an escalation. `str`
    gives it as a sentence.
    """

    policy: str
    """The policy's name."""
    model: str
    """The model's name."""
    confidence: float
    """The chance that the bound is never too low."""
    at_most: float
    """The bound. It is 1 while there are no labels."""
    labelled: int
    """The spot checks of served answers that a reviewer has labelled."""
    wrong: int
    """How many of those are wrong."""
    skipped: int
    """Those without a label that are older than a labelled one. They count as wrong."""
    withheld: dict[Literal["right", "wrong"], int]
    """The labels on drafts that are withheld or escalated. The bound is not about those."""
    waiting: int
    """The later spot checks, which do not count yet."""
    to_label: tuple[str, ...] = Field((), exclude=True, repr=False)
    """The ids of the spot checks that are in the queue and would count, in the bound's order."""
    target: float
    """The bound that `more` is about."""
    more: int | None
    """About how many more labels would show `target`, or `None` if too many answers are wrong."""

    def __str__(self) -> str:
        if not self.labelled:
            return "There is no bound yet: no spot check of a served answer has a label."
        return (
            f"With {self.confidence * 100:g}% confidence, at most {self.percent} of the answers "
            "that this policy serves are wrong."
        )

    @property
    def percent(self) -> str:
        """The bound as a percentage, rounded up."""
        return f"{math.ceil(round(self.at_most * 1000, 6)) / 10:g}%"

    @property
    def evidence(self) -> str:
        """Sentences on the labels that it rests on, and on those that the target needs."""
        target, said = f"{self.target * 100:g}%", []
        if self.labelled:
            said.append(f"Served answers labelled wrong: {self.wrong:,} of {self.labelled:,}.")
        if self.skipped:
            said.append(f"Skipped, and counted as wrong until labelled: {self.skipped:,}.")
        if withheld := sum(self.withheld.values()):
            wrong = f"{self.withheld['wrong']:,} of {withheld:,}"
            said.append(f"Withheld drafts labelled wrong, which do not count: {wrong}.")
        if self.more is None:
            said.append(f"At this rate, more labels will not bring the bound down to {target}.")
        elif self.more:
            said.append(f"To bring the bound down to {target}, label about {self.more:,} more.")
            if (at_hand := len(self.to_label)) < self.more:
                said.append(f"With {at_hand:,} waiting, that takes more traffic.")
        else:
            said.append(f"That meets the target of {target}.")
        return " ".join(said)


def bounds(
    reader: Reader,
    where: Filter,
    revision: Revision | None,
    confidence: float,
    max_error: float | None,
) -> list[ErrorBound]:
    """Return a bound for each policy and model that has spot checks."""
    check_target(max_error, confidence)
    drawn: dict[tuple[str, str], list[StoredRow]] = defaultdict(list)
    for row in sorted(spot_checks(reader, where), key=lambda row: row["seq"]):
        drawn[row["policy"], row["model"]].append(row)
    found = []
    for (policy, model), rows in sorted(drawn.items()):
        latest = reader.scan(replace(where, policy=policy), "revision_digest", limit=1)
        now = revision or reader.revision(next(latest, rows[-1])["revision_digest"])
        if current := decided_alike(reader, rows, now):
            found.append(_bound(policy, model, current, confidence, max_error))
    return found


def spot_checks(reader: Reader, where: Filter, limit: int | None = None) -> list[StoredRow]:
    """Return the latest spot checks, each with `served`, `correct` and `is_queued`."""
    names = "id", "policy", "model", "revision_digest"
    is_queued = sa.exists().where(queue.c.seq == decisions.c.seq)
    also = SERVED.label("served"), REVIEWED.label("correct"), is_queued.label("is_queued")
    return list(reader.scan(replace(where, sampled=True), *names, *also, limit=limit))


def decided_alike(reader: Reader, rows: Sequence[StoredRow], now: Revision) -> list[StoredRow]:
    """Keep the rows of revisions that decide as this one does."""
    digests = {row["revision_digest"] for row in rows}
    alike = {each for each in digests if _deciding(reader.revision(each)) == _deciding(now)}
    return [row for row in rows if row["revision_digest"] in alike]


def _deciding(revision: Revision) -> object:
    """Return all that can change which text is served, so no name, message or mode."""
    policy = without_keys(revision.policy)
    settings = {key: value for key, value in policy.items() if key not in _NOT_DECIDING}
    settings["rules"] = [(rule["when"], rule["action"]) for rule in policy["rules"]]
    settings["model"] = {**policy.get("model", {}), "allow": None}  # each model has its own bound
    return settings, revision.calibration, revision.signal_version


def _bound(
    policy: str, model: str, rows: Sequence[StoredRow], confidence: float, target: float | None
) -> ErrorBound:
    last = max((row["seq"] for row in rows if row["correct"] is not None), default=0)
    labels = [row["correct"] for row in rows if row["served"] and row["seq"] <= last]
    wrong, skipped = labels.count(False), labels.count(None)
    labelled = len(labels) - skipped
    withheld = [row["correct"] for row in rows if not row["served"]]
    at_most = upper_bound(wrong + skipped, len(labels), confidence)
    target = target or next((each for each in _TARGETS if each < at_most), _TARGETS[-1])
    more: int | None = 0
    if at_most > target:
        needed = labels_to_show(target, wrong / max(labelled, 1), confidence)
        # A reviewer also labels the drafts that are withheld, which add nothing to the bound.
        served = (sum(row["served"] for row in rows) + 1) / (len(rows) + 1)
        more = needed and max(math.ceil((needed - labelled) / served), skipped, 1)
    return ErrorBound(
        policy=policy,
        model=model,
        confidence=confidence,
        at_most=at_most,
        labelled=labelled,
        wrong=wrong,
        skipped=skipped,
        withheld={"right": withheld.count(True), "wrong": withheld.count(False)},
        waiting=sum(row["seq"] > last for row in rows),
        to_label=tuple(r["id"] for r in rows if r["is_queued"] and r["correct"] is None),
        target=target,
        more=more,
    )
