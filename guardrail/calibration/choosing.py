"""Select the rows that a calibration may use, before any model call is paid for."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from guardrail.audit import AuditLog, Filter
from guardrail.base.errors import InputError, NotCertified
from guardrail.evaluation.datasets.rows import Row
from guardrail.evaluation.runner import needs_calls
from guardrail.pipeline.pipeline import Pipeline
from guardrail.policy import Policy
from guardrail.policy.decide import skips
from guardrail.policy.validity import Settings, says_settings, settings_in_force, settings_mismatch
from guardrail.values.model import Model

SPOT_CHECKS = "Set `review: {spot_check: 0.05}`, and label those with `guardrail review label`."


def decisions_in(log: AuditLog, policy: Policy, where: Filter | None) -> list[dict[str, Any]]:
    """The policy's spot checks, labelled or not, and its other labelled decisions."""
    own = replace(where or Filter(), policy=(where and where.policy) or policy.name)
    chosen = (entry for entry in log.labelled(own) if not entry.sampled)
    found = {entry.seq: entry for entry in (*chosen, *log.entries(replace(own, sampled=True)))}
    if not any(entry.labels and entry.stored == "text" for entry in found.values()):
        name = own.policy
        raise InputError(f'the log has no labelled decision of the policy "{name}". {SPOT_CHECKS}')
    return [found[seq].document() for seq in sorted(found)]


@dataclass
class RowSelection:
    """The rows selected for calibration, with remarks on those that were left out."""

    rows: list[Row]
    remarks: list[str] = field(default_factory=list)
    settings: Settings | None = None
    """The model settings that a certificate from these rows is valid for."""

    def keep_own(self, policy: Policy, model: str | None) -> None:
        """Of decisions from the log, keep the labels and spot checks of this policy and model.

        If none has the policy's name, the user chose another's on purpose.
        """
        if not (logged := [row for row in self.rows if row.made_under.policy]):
            return
        named = [row for row in logged if row.made_under.policy == policy.name] or logged
        own = [row for row in named if not (model and row.model) or row.model == model]
        self.rows = [row for row in self.rows if not row.made_under.policy]
        if not (own or self.rows):
            others = ", ".join(sorted({f'"{row.model}"' for row in named}))
            raise InputError(
                f'the log has no decision by the policy\'s model, "{model}", but only by {others}. '
                "Give the one that you guard as `model.name` in the policy, or as --model."
            )
        self.rows += [row for row in own if row.correct is not None or row.made_under.spot_check]
        if not self.rows:
            by = f' by the model "{model}"' if model else ""
            raise InputError(f"there is no labelled decision{by}. {SPOT_CHECKS}")

    def keep_certifying(self, policy: Policy, model: Model | None) -> None:
        """Keep the rows that were generated with the model settings that the policy will use."""
        if says_settings(policy, model) or any(row.response is None for row in self.rows):
            self.settings = settings_in_force(policy, model)
        else:  # only the application knows its model, so the rows must tell
            self.settings = _commonest(row.made_under.settings for row in self.rows)
        flaws = [self._flaw(policy, row) for row in self.rows]
        self.rows = [row for row, flaw in zip(self.rows, flaws, strict=True) if not flaw]
        counted = Counter(filter(None, flaws)).most_common(3)
        self.remarks += [f"{count:,} rows were left out: {flaw}" for flaw, count in counted]
        if not self.rows:
            raise NotCertified(f"none of these rows can certify the policy: {counted[0][0]}.")
        self._check_unstated()
        self._check_tags(policy)

    def check_measurable(self, pipeline: Pipeline) -> None:
        recordings = (row for row in self.rows if row.is_recorded)
        if pipeline.model is None and any(needs_calls(pipeline, row) for row in recordings):
            raise InputError(
                "the log does not hold every probe that this policy measures with, so the drafts "
                "must be probed again. Give the policy a model block, or pass a model."
            )

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Add the likely causes to the message of a `NotCertified` raised in the block."""
        try:
            yield
        except NotCertified as error:
            causes = [f"{remark}." for remark in self.remarks if "left out" in remark]
            if waiting := sum(row.made_under.spot_check == "waiting" for row in self.rows):
                causes.append(
                    f"{waiting:,} spot checks wait for a label, and count as wrong until they "
                    "have one: `guardrail review list` shows them."
                )
            if causes:
                message = str(error)
                error.args = (" ".join([*causes, message[0].upper() + message[1:]]),)
            raise

    def _flaw(self, policy: Policy, row: Row) -> str | None:
        if skips(policy, row.tags):
            return "their tags let them skip the check, and so the certificate"
        made, wanted = row.made_under, self.settings
        if made.flaw or made.settings is None or wanted is None or row.response is None:
            return made.flaw
        mismatch = settings_mismatch(wanted, made.settings)
        return mismatch and (
            f"they were made under other settings than those in force ({mismatch}). "
            "Make new ones, or give the policy's model block the settings that are really used"
        )

    def _check_unstated(self) -> None:
        """Trust rows with no recorded settings, unless a response exceeds `max_tokens`."""
        unstated = [r for r in self.rows if r.response and r.made_under.settings is None]
        if not (unstated and self.settings):
            return
        most = self.settings.get("max_tokens")
        for row in unstated:
            if isinstance(most, int) and (words := len(str(row.response).split())) > most:
                raise NotCertified(
                    f"the response of row {row.id} has {words} words, so it was not made under "
                    f"the policy's max_tokens: {most}. Only rows made under the settings in force "
                    "can certify."
                )
        self.remarks.append(
            f"{len(unstated):,} responses do not say which settings they were made under, and "
            f"are taken to have had the policy's {', '.join(self.settings)}"
        )

    def _check_tags(self, policy: Policy) -> None:
        mixed = (rule for rule in policy.rules if rule.when.reads_tags and any(rule.when.walk()))
        rule = next(mixed, None)
        if rule and not any(row.tags or row.made_under.policy for row in self.rows):
            raise NotCertified(
                f'the rule "{rule.name}" reads tags, and no row has any, so what it releases '
                'would go untested. Give rows their `tags`, as in {"topic": "refund"}.'
            )


def _commonest(found: Iterable[Settings | None]) -> Settings | None:
    known = [settings for settings in found if settings is not None]
    counts = Counter(map(_spelt, known))
    return max(reversed(known), key=lambda settings: counts[_spelt(settings)], default=None)


def _spelt(settings: Settings) -> str:
    return str(sorted(settings.items()))
