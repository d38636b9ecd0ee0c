"""What it takes to measure a row in full, and which rows are scored as they stand."""

from guardrail.detectors.contract import Declaration
from guardrail.detectors.has_context import has_context, seems_to_hold_facts
from guardrail.detectors.inquiry import Probing
from guardrail.evaluation.origin import paraphraser_of
from guardrail.evaluation.rows import Row
from guardrail.judging.judge import Judge
from guardrail.policy import Policy
from guardrail.policy.decide import NO_TAGS, skips, spared
from guardrail.policy.rules import Rule
from guardrail.policy.spending import Budget


def measuring(policy: Policy) -> Policy:
    """The policy without all that needs a calibration, or could leave a signal or a probe out.

    Only a fallback keeps its rules, so that it sees none but its own requests, as it does in use.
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
    """Those of the detectors that make calls, and whose rules are only for some requests."""
    found: set[str] = set()
    for name, declared in policy.declarations.items():
        own = tuple(rule for rule in policy.rules if _read(rule) & set(declared.signals))
        if declared.makes_calls and not declared.reads_context and all(map(_is_fixed, own)):
            alone = policy.model_copy(update={"rules": own})
            if any(name in spared(alone, NO_TAGS, has_context) for has_context in (0, 1)):
                found.update(declared.signals)
    return found


def needs_calls(judge: Judge, row: Row) -> bool:
    if not row.is_recorded:
        return row.response is None or bool(_calling(judge.policy, row))
    return row.made_under.policy is not None and _lacks_evidence(judge, row)


def needs_a_chosen_model(policy: Policy, row: Row) -> bool:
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
        narrowed, known = policy.model_copy(update={"rules": rules}), has_context(request)
        if known is None and not policy.asks_a_judge:
            known = seems_to_hold_facts(request.sources)
        possible = (0, 1) if known is None else (known,)
        idle = set.intersection(*(spared(narrowed, row.tags, each) for each in possible))
    return [declared for name, declared in calling.items() if name not in idle]


def _lacks_evidence(judge: Judge, row: Row) -> bool:
    """Whether a decision from the log was measured otherwise than this judge would measure it."""
    made, calling = row.made_under, _calling(judge.policy, row)
    if any(each.needs_trace for each in calling):  # the log keeps no trace
        return not (row.recording and row.recording.trace)
    if made.revision == judge.revision.id:
        return False
    is_fair = made.all_probes and made.paraphraser == paraphraser_of(judge.revision.policy)
    # A verdict that the row lacks is asked for as it is played back.
    probing = [each.probing for each in calling if each.probing]
    return any(map(_asks, calling)) or not all(is_fair and _has(row, each) for each in probing)


def _has(row: Row, probing: Probing) -> bool:
    wanted = probing.perturber.name, probing.temperature
    found = (each.responses for each in row.variants if (each.kind, each.temperature) == wanted)
    return sum(map(len, found)) >= probing.probes * probing.replications


def _asks(declared: Declaration) -> bool:
    return declared.asks_aside or bool(declared.other_models and not declared.judged_signals)


def _fallback_rules(policy: Policy) -> tuple[Rule, ...]:
    signals = fallback_signals(policy)
    return tuple(rule for rule in policy.rules if signals & _read(rule))


def _read(rule: Rule) -> set[str]:
    return {signal for _, signal, _ in rule.when.walk()}


def _is_fixed(rule: Rule) -> bool:
    """Whether it needs no calibration."""
    limits = (limit for _, _, bound in rule.when.walk() for limit in bound.limits.values())
    return "risk" not in _read(rule) and not any(isinstance(limit, str) for limit in limits)
