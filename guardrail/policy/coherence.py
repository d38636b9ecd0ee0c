"""Check that a policy's rules and detectors, each valid alone, can work together."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from guardrail.base.errors import unknown
from guardrail.base.options import Problem
from guardrail.detectors.contract import Declaration
from guardrail.detectors.draft import HAS_CONTEXT, OF_THE_DRAFT
from guardrail.policy.detectors import giver_of
from guardrail.policy.rules import CERTIFIED, Bound, Path, Rule, When
from guardrail.values.decision import BY_PART, RELEASING

_OF_THE_REQUEST = {HAS_CONTEXT, "context_length"}
_CALIBRATE = (
    "Add `calibration: FILE` to the policy, and write that file with `guardrail calibrate`."
)
_OR_WHOLE = "or use `stream: whole`."


def signals_of(declarations: Mapping[str, Declaration], is_calibrated: bool) -> tuple[str, ...]:
    """Return the signals that rules may use."""
    signals = [signal for each in (*declarations.values(), OF_THE_DRAFT) for signal in each.signals]
    if any(each.reads_context for each in declarations.values()):
        signals.append(HAS_CONTEXT)
    if is_calibrated:
        signals.append("risk")
    return tuple(dict.fromkeys(signals))


def check_signals(declarations: Mapping[str, Declaration], is_calibrated: bool) -> None:
    """Refuse a signal that has two sources, since a rule must know which one it reads."""
    givers = {"answer_length": "the guard"} | ({"risk": "the calibration"} if is_calibrated else {})
    for name, declaration in declarations.items():
        for signal in declaration.signals:
            giver = givers.setdefault(signal, name)
            if giver != name and (giver, name) != ("euq", "token_entropy"):
                raise Problem(
                    f'{giver} already gives the signal "{signal}". Rename it in {name}, or take '
                    "that detector out.",
                    *("detectors", name),
                )


def check_rules(
    rules: Sequence[Rule], declarations: Mapping[str, Declaration], is_calibrated: bool
) -> None:
    """Refuse a rule that these detectors cannot serve, or that cannot do what it says."""
    names, signals = [rule.name for rule in rules], signals_of(declarations, is_calibrated)
    unit_signals = {"risk", HAS_CONTEXT}.union(
        *(each.unit_signals for each in (OF_THE_DRAFT, *declarations.values()))
    )
    by_part = _part_signals(declarations)
    if by_part and is_calibrated:
        by_part.append("risk")
    for index, rule in enumerate(rules):
        if rule.name in names[:index]:
            raise Problem(f'another rule is already named "{rule.name}"', "rules", index, "name")
        for path, signal, bound in rule.when.walk("rules", index, "when"):
            if signal not in signals:
                raise Problem(_why_not_given(signal, signals, declarations), *path)
            _check_bound(signal, bound, path, signal in unit_signals, is_calibrated)
        if rule.action in BY_PART and not _picks_parts(rule.when, by_part):
            fix = (
                f"Give it a condition with `above` on one of: {', '.join(by_part)}."
                if by_part
                else "No detector here scores parts: add grounding or inv_entropy."
            )
            raise Problem(
                f"{rule.action} cuts the parts that score too high, and this rule can match "
                f"without a score for each part. {fix}",
                *("rules", index, "action"),
            )
    _check_escalations(rules)


def check_streaming(
    rules: Sequence[Rule], declarations: Mapping[str, Declaration], is_as_needed: bool
) -> None:
    """Refuse rules that cannot decide on a prefix of a draft, as `stream: sentences` must.

    Probes may still serve the requests that have no context, which are then answered whole.
    """
    probing = {name: each.signals for name, each in declarations.items() if each.probing}
    grounds = any(each.reads_context for each in declarations.values())
    conditions = [
        (rule, *condition)
        for index, rule in enumerate(rules)
        for condition in _conditions(rule.when, ("rules", index, "when"), bool(probing) and grounds)
    ]
    read = {signal for _, _, signal, _ in conditions}
    for name, signals in probing.items():
        if not (grounds and is_as_needed and read.isdisjoint(signals)):
            raise Problem(
                f"{name} compares whole answers, so it cannot pass one sentence at a time. "
                f"Take it out, {_OR_WHOLE}",
                "stream",
            )
    for rule, path, signal, bound in conditions:
        _check_streamed_bound(rule, signal, bound, path, _part_signals(declarations))
    for index, rule in enumerate(rules):
        if rule.target:
            raise Problem(
                f"{rule.target.name} cannot take over an answer that has begun to stream. "
                f"Choose another action, {_OR_WHOLE}",
                *("rules", index, "to"),
            )


def _part_signals(declarations: Mapping[str, Declaration]) -> list[str]:
    return [name for each in declarations.values() for name in each.part_signals]


def _conditions(when: When, path: Path, has_context: bool) -> Iterator[tuple[Path, str, Bound]]:
    """Yield every bound, or with `has_context` only those that matter when there is a context."""
    if has_context and _holds_with_context(when) is False:
        return
    yield from (((*path, signal), signal, bound) for signal, bound in when.bounds.items())
    options = when.any or ()
    if not (has_context and any(map(_holds_with_context, options))):
        for index, option in enumerate(options):
            yield from _conditions(option, (*path, "any", index), has_context)


def _holds_with_context(when: When) -> bool | None:
    """Tell whether the conditions hold given a context, or `None` if more is needed to say."""
    if (bound := when.bounds.get(HAS_CONTEXT)) is None:
        return None
    if isinstance(bound.below, int | float) and bound.below <= 1:
        return False
    is_alone = len(when.bounds) == 1 and not (when.any or when.tags) and bound.below is None
    return (is_alone and isinstance(bound.above, int | float) and bound.above < 1) or None


def _check_streamed_bound(
    rule: Rule, signal: str, bound: Bound, path: Path, by_part: list[str]
) -> None:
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


def _picks_parts(when: When, by_part: list[str]) -> bool:
    """Whether every way for the conditions to hold has a part's score above a threshold."""
    if any(name in by_part and bound.above is not None for name, bound in when.bounds.items()):
        return True
    return when.any is not None and all(_picks_parts(option, by_part) for option in when.any)


def _check_escalations(rules: Sequence[Rule]) -> None:
    """Refuse an escalation rule that would also match, and withhold, the second model's answer."""
    for index, rule in enumerate(rules):
        if rule.action in RELEASING and not rule.signals <= _OF_THE_REQUEST:
            return  # this rule may pass the second answer
        if rule.target and not rule.policy and rule.signals <= _OF_THE_REQUEST:
            raise Problem(
                f"this rule looks only at the request, so it would match the answer of "
                f"{rule.target.name} too, and withhold it. Give it a policy for that model, as in "
                "`policy: openai`.",
                *("rules", index, "to"),
            )


def _why_not_given(signal: str, signals: Sequence[str], detectors: Mapping[str, object]) -> str:
    if signal == "risk":
        return f"risk comes from a calibration. {_CALIBRATE}"
    given = f"This policy's detectors give: {', '.join(signals)}."
    giver = "grounding" if signal == HAS_CONTEXT else giver_of(signal)
    if giver in detectors:
        return f'{giver} does not give "{signal}" with these options (see its perturber). {given}'
    if giver:
        return f'no detector here gives "{signal}". Add `{giver}: {{}}` under detectors. {given}'
    message = unknown("signal", signal, signals)
    return f"{message} {given}" if message.endswith("?") else message


def _check_bound(signal: str, bound: Bound, path: Path, is_unit: bool, is_calibrated: bool) -> None:
    for side, threshold in bound.limits.items():
        if isinstance(threshold, str):
            if not is_calibrated:
                raise Problem(f"{threshold} comes from a calibration. {_CALIBRATE}", *path, side)
            if threshold == CERTIFIED and (signal, side) != ("risk", "above"):
                raise Problem("certified is used as `risk: {above: certified}` only", *path, side)
        elif is_unit and not 0 <= threshold <= 1:
            hint = f" Did you mean {threshold / 100:g}?" if 1 < threshold <= 100 else ""
            raise Problem(
                f"{signal} runs from 0 to 1, so {threshold:g} is out of range.{hint}", *path, side
            )
