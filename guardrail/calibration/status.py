"""Say whether a policy's certificate is in force, and how many more labels one needs."""

from dataclasses import dataclass, replace
from pathlib import Path

from guardrail.audit import AuditLog, Entry, Filter
from guardrail.evaluation.datasets.rows import Marked
from guardrail.policy import Policy
from guardrail.policy.calibration import Calibration, Certificate
from guardrail.policy.shortfall import Shortfall, shortfall
from guardrail.policy.validity import digest, uncertifiable
from guardrail.text.words import words
from guardrail.values.decision import RELEASING
from guardrail.values.request import Request

_USUAL_TARGET = 0.1


@dataclass(frozen=True)
class CertificateStatus:
    """The state of a policy's certificate, which `str` gives in a sentence."""

    certificate: Certificate | None
    why_not: str | None
    """Why no certificate is in force."""
    labels: Shortfall
    """How many more labelled spot checks are needed to certify, or to renew the certificate."""

    @property
    def in_force(self) -> bool:
        return self.why_not is None

    def __str__(self) -> str:
        if self.why_not or not self.certificate:
            return f"No certificate is in force: {self.why_not}."
        error, confidence = self.certificate.max_error, self.certificate.confidence
        return (
            f"Certified: at most {error * 100:g}% of released answers are wrong, "
            f"with {confidence * 100:g}% confidence."
        )


def certificate_status(
    policy: Policy, calibration: Calibration | None, log: AuditLog, max_error: float | None = None
) -> CertificateStatus:
    """Return the policy's status. `max_error` is by default the certificate's, or else 10%."""
    proof = calibration.certificate if calibration else None
    if max_error is None:
        max_error = proof.max_error if proof else _USUAL_TARGET
    own = Filter(policy=policy.name)
    labels = labels_needed(log, own, max_error, proof.confidence if proof else 0.9)
    return CertificateStatus(proof, _why_not(policy, calibration), labels)


def labels_needed(
    log: AuditLog, where: Filter | None, max_error: float, confidence: float = 0.9
) -> Shortfall:
    """Estimate from the logged spot checks how many labels are lacking. Repeats count once."""
    units: dict[str, Entry] = {}
    waiting = 0
    for entry in log.entries(replace(where or Filter(), sampled=True)):
        if entry.stored != "text" or entry.draft is None or not entry.decision.checked:
            continue
        if any(label.source != "feedback" for label in entry.labels):
            units.setdefault(unit_of(entry.request), entry)
        else:
            waiting += 1
    released = [entry for entry in units.values() if entry.decision.action in RELEASING]
    return shortfall(
        max_error,
        confidence,
        labelled=len(units),
        released=len(released),
        wrong=sum(map(_is_wrong_as_served, released)),
        waiting=waiting,
    )


def unit_of(request: Request, image: str | None = None) -> str:
    """Return the key that groups dependent rows: those with the same image, or else question."""
    if not (image := image or next(iter(request.images), None)):
        return digest(" ".join(words(request.prompt)))
    # Use only a path's folder and name, so that the split is the same on every machine.
    return digest(image if ":" in image[:6] else "/".join(Path(image).parts[-2:]))


def _is_wrong_as_served(entry: Entry) -> bool:
    marked = Marked(entry.draft or "", bool(entry.correct), entry.spans or ())
    return marked.is_wrong(entry.decision.removed)


def _why_not(policy: Policy, calibration: Calibration | None) -> str | None:
    if why := uncertifiable(policy):
        return why
    if calibration is None or calibration.certificate is None:
        return "the policy has none"
    if mismatch := calibration.valid_for.policy_mismatch(policy):
        return f"it was made for {mismatch}"
    if policy.mode != "enforce":
        return f"in {policy.mode} mode every draft is served"
    return calibration.outdated(policy)
