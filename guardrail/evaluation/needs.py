"""Which rows cost calls under a policy, and which are scored as they stand."""

from guardrail.detectors.contract import Declaration
from guardrail.detectors.inquiry import Probing
from guardrail.detectors.no_context import lacks_context
from guardrail.evaluation.origin import paraphraser_of
from guardrail.evaluation.rows import Row
from guardrail.judging.judge import Judge
from guardrail.policy import Policy
from guardrail.policy.decide import holds
from guardrail.policy.rules import When


def fallbacks(policy: Policy) -> dict[str, list[When]]:
    """The detectors that make calls only for some requests, each with the conditions on those.

    Such is one whose every rule also reads a tag or `has_context`, under ``measure: as_needed``.
    """
    found = {}
    for name, declared in policy.declarations.items():
        if policy.measure == "as_needed" and _makes_calls(declared):
            naming = [rule.when for rule in policy.rules if signal_in(rule.when, declared)]
            conditions = [each for when in naming if (each := _on_the_request(when))]
            if naming and len(conditions) == len(naming):
                found[name] = conditions
    return found


def signal_in(when: When, declared: Declaration) -> str | None:
    """The first of a detector's signals that the conditions read."""
    return next((signal for _, signal, _ in when.walk() if signal in declared.signals), None)


def needs_calls(judge: Judge, row: Row) -> bool:
    if not row.is_recorded:
        return row.response is None or bool(_calling(judge.policy, row))
    return row.made_under.policy is not None and _lacks_evidence(judge, row)


def _calling(policy: Policy, row: Row) -> list[Declaration]:
    """The detectors that may make a call about this row."""
    calling = {name: each for name, each in policy.declarations.items() if _makes_calls(each)}
    for name, conditions in fallbacks(policy).items():
        request = row.model_copy(update={"image": None}).request(policy.limits)
        known = {"has_context": float(not lacks_context(request))}
        if not any(holds(when, known, tags=row.tags) for when in conditions):
            del calling[name]
    return list(calling.values())


def _lacks_evidence(judge: Judge, row: Row) -> bool:
    """Whether a decision from the log was measured otherwise than this judge would measure it."""
    made, calling = row.made_under, _calling(judge.policy, row)
    if any(each.needs_trace for each in calling):  # the log keeps no trace
        return not (row.recording and row.recording.trace)
    if made.revision == judge.revision.id:
        return False
    is_fair = made.all_probes and made.paraphraser == paraphraser_of(judge.revision.policy)
    return not all(
        is_fair and each.probing and _has(row, each.probing) and not _asks(each) for each in calling
    )


def _has(row: Row, probing: Probing) -> bool:
    wanted = probing.perturber.name, probing.temperature
    found = (each.responses for each in row.variants if (each.kind, each.temperature) == wanted)
    return sum(map(len, found)) >= probing.probes * probing.replications


def _makes_calls(declared: Declaration) -> bool:
    return bool(declared.probing or declared.needs_trace) or _asks(declared)


def _asks(declared: Declaration) -> bool:
    return declared.asks_aside or bool(declared.other_models)


def _on_the_request(when: When) -> When | None:
    """Those of a rule's conditions that the request settles by itself."""
    known: dict[str, object] = {"tags": when.tags} if when.tags else {}
    bound = when.bounds.get("has_context")
    if bound and not any(isinstance(limit, str) for limit in bound.limits.values()):
        known["has_context"] = bound
    return When.model_validate(known) if known else None
