"""What detectors learn from the rows that are fitted to: EUQ its traffic, `words` its weights."""

from collections.abc import Sequence
from typing import Any

from guardrail.calibration.samples import Sample
from guardrail.detectors.checkers import weights
from guardrail.detectors.checkers.protocol import Weighing
from guardrail.detectors.contract import Fittable
from guardrail.detectors.grounding import Grounding
from guardrail.policy import Policy
from guardrail.policy.shortfall import FEWEST_ROWS


def baselines(
    policy: Policy, samples: Sequence[Sample], prior: weights.Weights | None = None
) -> dict[str, dict[str, Any]]:
    """Each detector's part of the calibration. ``prior`` stands in for the shipped weights."""
    checked = [sample for sample in samples if sample.record.decision.checked]
    drafts = [s.record.draft for s in checked if s.is_random and s.record.draft]
    labelled = [sample for sample in checked if sample.row.correct is not None]
    # Labels of one kind alone would teach it to pass everything, or nothing.
    can_weigh = len(labelled) >= FEWEST_ROWS and len({s.row.correct for s in labelled}) == 2
    found = {}
    for name, detector in policy.measuring.items():
        if isinstance(detector, Fittable):
            found[name] = detector.fit(drafts)
        elif can_weigh and _has_weights(detector):
            examples = [sample.example for sample in labelled]
            found[name] = weights.fit(examples, prior or weights.shipped()).model_dump()
    return found


def _has_weights(detector: object) -> bool:
    return isinstance(detector, Grounding) and isinstance(detector.checker.target, Weighing)
