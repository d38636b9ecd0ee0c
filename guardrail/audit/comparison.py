"""Would a new policy have measured what an old one stored? If so, what would it have done?"""

from __future__ import annotations

import json

from guardrail.audit.privacy import without_keys
from guardrail.audit.query import StoredRow
from guardrail.audit.revisions import calibration_of, wave_of
from guardrail.base.errors import CheckFailed
from guardrail.detectors.contract import SIGNAL_VERSION
from guardrail.judging.record import Revision
from guardrail.policy import Policy
from guardrail.policy.calibration import Calibration
from guardrail.policy.decide import decide
from guardrail.values.decision import Action


class CannotTell(Exception):
    """The message says why what is stored does not settle the new action."""


class Comparison:
    """The new policy beside one past revision: which of the stored signals it would have got."""

    def __init__(self, past: Revision, policy: Policy, calibration: Calibration | None) -> None:
        self._past, self._past_calibration = past, calibration_of(past)
        self._policy, self._calibration = policy, calibration
        self._document = without_keys(policy.document())
        self._stale = {
            signal: why
            for name, declaration in policy.declarations.items()
            if (why := self._difference(name))
            for signal in declaration.signals
        }

    def action(self, row: StoredRow, details: StoredRow) -> Action:
        policy, draft = self._policy, details["draft"]
        self._require_same_model(row["model"])
        if draft is None:
            return "abstain"
        if draft == "tool_call" and policy.on_tool_call == "pass":
            return "allow"
        if row["checked"]:
            return self._decide(json.loads(row["signals"]), details.get("wave"))
        if draft == "tool_call" and self._past.policy["on_tool_call"] == "pass":
            raise CannotTell("a tool call was passed on, so it has no signals")
        settings = ("detectors", "deadline_seconds", "limits")
        if any(self._document[key] != self._past.policy[key] for key in settings):
            raise CannotTell("the check failed, and might not with these detectors and limits")
        return policy.on_error

    def _decide(self, stored: dict[str, float], stopped_at: int | None) -> Action:
        policy, calibration = self._policy, self._calibration
        signals = {n: v for n, v in stored.items() if n not in self._stale and n != "risk"}
        wave = wave_of(self._past_calibration, stopped_at)
        if calibration and wave:  # the old risk model must not stand in for the new one
            wave = wave_of(calibration, stopped_at) or wave.model_copy(update={"risk": None})
        if calibration:
            signals = calibration.with_risk(signals, wave)
        try:
            verdict = decide(policy, signals, calibration.threshold if calibration else None)
        except CheckFailed as error:
            raise CannotTell(self._why_absent(error)) from None
        judge = calibration or self._past_calibration
        if wave and judge and not judge.settled(policy, signals, wave):
            raise CannotTell("probing stopped early, too near one of the new thresholds")
        return verdict.action

    def _why_absent(self, error: CheckFailed) -> str:
        for signal, why in self._stale.items():
            if signal in str(error).split():
                return f"the rules need {signal}, and {why}"
        return f"from what is stored, {error}"

    def _difference(self, detector: str) -> str | None:
        then, now = self._past.policy, self._document
        if self._past.signal_version != SIGNAL_VERSION:
            return f"it was measured by signal version {self._past.signal_version}"
        if detector not in then["detectors"]:
            return f"{detector} was not in use"
        options, used = now["detectors"][detector], then["detectors"][detector]
        if changed := sorted(key for key in options | used if options.get(key) != used.get(key)):
            return f"{detector} had other options ({', '.join(changed)})"
        if "perturber" in options and now.get("paraphraser") != then.get("paraphraser"):
            return f"{detector} had another paraphraser"
        old, new = (
            calibration.baselines.get(detector) if calibration else None
            for calibration in (self._past_calibration, self._calibration)
        )
        return None if old == new else f"{detector} had another calibration's baseline"

    def _require_same_model(self, name: str) -> None:
        then, now = self._past.policy.get("model"), self._document.get("model")
        if now is None or now == then:
            return
        if now["name"] != (then["name"] if then else name):
            raise CannotTell(f'the drafts are from "{name}", not "{now["name"]}"')
        if then and any(now.get(key) != then.get(key) for key in ("params", "revision")):
            raise CannotTell(f'the drafts are from "{name}" with other settings')
