"""Checks across a policy's blocks: each is valid, but can they work together?

Whether a policy can decide on the start of a draft, as `stream: sentences` needs.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from guardrail.base.errors import unknown
from guardrail.base.options import Problem
from guardrail.detectors.draft import HAS_CONTEXT, OF_THE_DRAFT
from guardrail.policy.detectors import giver_of
from guardrail.policy.rules import CERTIFIED, Bound, Path, Rule, When
from guardrail.values.decision import RELEASING

if TYPE_CHECKING:
    from guardrail.policy.policy import Policy

_OR_WHOLE = "or use `stream: whole`."


def _check_streaming(policy: Policy) -> None:
    """Probes may serve the requests that have no context, which are then answered whole."""
    if policy.stream != "sentences":
        return
    probing = {name: each.signals for name, each in policy.declarations.items() if each.probing}
    grounds = HAS_CONTEXT in policy.signals
    conditions = [
        (rule, *condition)
        for index, rule in enumerate(policy.rules)
        for condition in _conditions(rule.when, ("rules", index, "when"), bool(probing) and grounds)
    ]
    read = {signal for _, _, signal, _ in conditions}
    for name, signals in probing.items():
        if not (grounds and policy.measure == "as_needed" and read.isdisjoint(signals)):
            raise Problem(
                f"{name} compares whole answers, so it cannot pass one sentence at a time. "
                f"Take it out, {_OR_WHOLE}",
                "stream",
            )
    for rule, path, signal, bound in conditions:
        _check_condition(policy, rule, signal, bound, path)
    for index, rule in enumerate(policy.rules):
        if rule.target:
            raise Problem(
                f"{rule.target.name} cannot take over an answer that has begun to stream. "
                f"Choose another action, {_OR_WHOLE}",
                *("rules", index, "to"),
            )


def _conditions(when: When, path: Path, has_context: bool) -> Iterator[tuple[Path, str, Bound]]:
    """Every bound; or with ``has_context``, those that can matter to a request that has one."""
    if has_context and _holds_with_context(when) is False:
        return
    yield from (((*path, signal), signal, bound) for signal, bound in when.bounds.items())
    options = when.any or ()
    if not (has_context and any(map(_holds_with_context, options))):
        for index, option in enumerate(options):
            yield from _conditions(option, (*path, "any", index), has_context)


def _holds_with_context(when: When) -> bool | None:
    """None if that turns on more than the context."""
    if (bound := when.bounds.get(HAS_CONTEXT)) is None:
        return None
    if isinstance(bound.below, int | float) and bound.below <= 1:
        return False
    is_alone = len(when.bounds) == 1 and not (when.any or when.tags) and bound.below is None
    return (is_alone and isinstance(bound.above, int | float) and bound.above < 1) or None


def _check_condition(policy: Policy, rule: Rule, signal: str, bound: Bound, path: Path) -> None:
    by_part = [name for each in policy.declarations.values() for name in each.part_signals]
    is_nothing_to_check = (signal, bound.limits) == ("checkable", {"below": 1})
    if signal in ("context_length", HAS_CONTEXT, "refusal") or is_nothing_to_check:
        return
    if signal not in by_part:
        raise Problem(
            f"{signal} is known only when the answer is whole, and by then its sentences are out. "
            f"Use a signal that is scored for each part ({', '.join(by_part) or 'add grounding'}), "
            f"{_OR_WHOLE}",
            *path,
        )
    if bound.below is not None and rule.action in ("abstain", "refuse"):
        raise Problem(
            f"{signal} can rise with every sentence, so a stream cannot end because it is low. "
            f"Take `below` out, {_OR_WHOLE}",
            *path,
        )


_OF_THE_REQUEST = {HAS_CONTEXT, "context_length"}
_CALIBRATE = (
    "Add `calibration: FILE` to the policy, and write that file with `guardrail calibrate`."
)


def check(policy: Policy) -> None:
    _check_signals(policy)
    _check_models(policy)
    _check_review(policy)
    if policy.sample < 1 and policy.mode != "monitor":
        raise Problem(
            f"sample goes with `mode: monitor`; {policy.mode} checks every request", "sample"
        )
    names = [rule.name for rule in policy.rules]
    for index, rule in enumerate(policy.rules):
        if rule.name in names[:index]:
            raise Problem(f'another rule is already named "{rule.name}"', "rules", index, "name")
        for path, signal, bound in rule.when.walk("rules", index, "when"):
            if signal not in policy.signals:
                raise Problem(_why_not_given(policy, signal), *path)
            _check_bound(policy, signal, bound, path)
    _check_trimming(policy)
    _check_escalations(policy)
    _check_streaming(policy)


def _check_trimming(policy: Policy) -> None:
    for key in ("default", "on_error"):
        if getattr(policy, key) == "trim":
            raise Problem(
                f"trim needs a rule to say which parts to cut, so it cannot be the {key} action. "
                "Use abstain or warn.",
                key,
            )
    by_part = [name for each in policy.declarations.values() for name in each.part_signals]
    if by_part and policy.calibration:
        by_part.append("risk")
    for index, rule in enumerate(policy.rules):
        if rule.action == "trim" and not _picks_parts(rule.when, by_part):
            fix = (
                f"Give it a condition with `above` on one of: {', '.join(by_part)}."
                if by_part
                else "No detector here scores parts: add grounding or inv_entropy."
            )
            raise Problem(
                f"trim cuts the parts that score too high, and this rule can match without a "
                f"score for each part. {fix}",
                *("rules", index, "action"),
            )


def _picks_parts(when: When, by_part: list[str]) -> bool:
    """Whether every way for the conditions to hold has a part's score above a threshold."""
    if any(name in by_part and bound.above is not None for name, bound in when.bounds.items()):
        return True
    return when.any is not None and all(_picks_parts(option, by_part) for option in when.any)


def _check_escalations(policy: Policy) -> None:
    """The stronger model gets the same request, and one that escalates again is withheld."""
    for index, rule in enumerate(policy.rules):
        read = {signal for _, signal, _ in rule.when.walk()}
        if rule.action in RELEASING and not read <= _OF_THE_REQUEST:
            return  # this rule may pass the second answer
        if rule.target and not rule.policy and read <= _OF_THE_REQUEST:
            raise Problem(
                f"this rule looks only at the request, so it would match the answer of "
                f"{rule.target.name} too, and withhold it. Give it a policy for that model, as in "
                "`policy: openai`.",
                *("rules", index, "to"),
            )


def _check_signals(policy: Policy) -> None:
    """A rule must know whose signal it reads."""
    givers = {"answer_length": "the guard"} | (
        {"risk": "the calibration"} if policy.calibration else {}
    )
    for name, declaration in policy.declarations.items():
        for signal in declaration.signals:
            giver = givers.setdefault(signal, name)
            if giver != name and (giver, name) != ("euq", "token_entropy"):
                raise Problem(
                    f'{giver} already gives the signal "{signal}". Rename it in {name}, or take '
                    "that detector out.",
                    *("detectors", name),
                )


def _check_models(policy: Policy) -> None:
    if not policy.needs_trace:
        return
    if policy.model and policy.model.is_black_box:
        raise Problem(
            f"euq reads the model's output head, which the provider {policy.model.provider} does "
            "not show. Use `provider: transformers`, or the detector inv_entropy.",
            *("detectors", "euq"),
        )
    for index, rule in enumerate(policy.rules):
        if rule.target and rule.target.is_black_box and not rule.policy:
            raise Problem(
                f"euq cannot guard the answer of {rule.target.name}. Give this rule a policy for "
                "that model, as in `policy: openai`.",
                *("rules", index, "to"),
            )


def _check_review(policy: Policy) -> None:
    if policy.audit.store == "text":
        return
    for_people: list[Path] = [
        ("rules", index, "action")
        for index, rule in enumerate(policy.rules)
        if rule.action == "escalate" and not rule.target
    ]
    for_people += [(key,) for key in ("default", "on_error") if getattr(policy, key) == "escalate"]
    if policy.review.spot_check:
        for_people.append(("review", "spot_check"))
    if for_people:
        raise Problem(
            "a person cannot review a draft that is not stored. Set `audit: {store: text}`, "
            "with a redactor if need be.",
            *for_people[0],
        )


def _why_not_given(policy: Policy, signal: str) -> str:
    if signal == "risk":
        return f"risk comes from a calibration. {_CALIBRATE}"
    given = f"This policy's detectors give: {', '.join(policy.signals)}."
    giver = "grounding" if signal == HAS_CONTEXT else giver_of(signal)
    if giver in policy.detectors:
        return f'{giver} does not give "{signal}" with these options (see its perturber). {given}'
    if giver:
        return f'no detector here gives "{signal}". Add `{giver}: {{}}` under detectors. {given}'
    message = unknown("signal", signal, policy.signals)
    return f"{message} {given}" if message.endswith("?") else message


def _check_bound(policy: Policy, signal: str, bound: Bound, path: Path) -> None:
    is_unit = signal in ("risk", HAS_CONTEXT) or any(
        signal in each.unit_signals for each in (OF_THE_DRAFT, *policy.declarations.values())
    )
    for side, threshold in bound.limits.items():
        if isinstance(threshold, str):
            if not policy.calibration:
                raise Problem(f"{threshold} comes from a calibration. {_CALIBRATE}", *path, side)
            if threshold == CERTIFIED and (signal, side) != ("risk", "above"):
                raise Problem("certified is used as `risk: {above: certified}` only", *path, side)
        elif is_unit and not 0 <= threshold <= 1:
            hint = f" Did you mean {threshold / 100:g}?" if 1 < threshold <= 100 else ""
            raise Problem(
                f"{signal} runs from 0 to 1, so {threshold:g} is out of range.{hint}", *path, side
            )
