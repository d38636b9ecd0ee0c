"""Replay past traffic with other thresholds. No model is called, and no policy is changed."""

import io
import re
from collections.abc import Mapping
from itertools import chain, count
from typing import Any

from fastapi import APIRouter
from ruamel.yaml import YAML
from starlette.responses import Response

from guardrail.audit import Filter
from guardrail.base.errors import CheckFailed, PolicyError
from guardrail.console import charts
from guardrail.console.charts import PERIODS, PeriodName, thresholds
from guardrail.console.session import Admitted, Visit
from guardrail.policy import Policy
from guardrail.policy.rules import Path

router = APIRouter(prefix="/what-if")


@router.get("")
def what_if(visit: Admitted, period: PeriodName = "30d") -> Response:
    guard, calibration = visit.guard, visit.guard.calibration
    chosen = Filter(policy=visit.policy, since=PERIODS[period].since())
    in_force = thresholds(guard.policy, calibration)
    signals = guard.audit.signals(chosen, limit=charts.SAMPLE)
    context = {
        "period": period,
        "in_force": in_force,
        "scales": charts.distributions(signals, in_force),
    }
    try:
        policy = guard.policy.replace(rules=_rules(visit))
        tried = thresholds(policy, calibration)
        replay = guard.audit.replay(policy, chosen, calibration=calibration, limit=charts.SAMPLE)
    except (PolicyError, CheckFailed) as error:
        problem = re.sub(r"^policy\.rules\S*: ", "", str(error))
        return visit.page("what_if.html", 400, problem=problem, tried={}, **context)
    return visit.page(
        "what_if.html",
        problem=None,
        replay=replay,
        tried={threshold.key: threshold for threshold in tried},
        distributions=charts.distributions(
            {t.signal: signals.get(t.signal, ()) for t in tried}, tried
        ),
        yaml=_as_yaml(policy) if policy.rules != guard.policy.rules else None,
        is_void=bool(calibration and calibration.valid_for.policy_mismatch(policy)),
        **context,
    )


def rules_with(policy: Policy, changes: Mapping[Path, str]) -> list[dict[str, Any]]:
    """The rules as JSON data, with some thresholds as someone typed them."""
    rules = [
        rule.model_dump(mode="json", exclude_none=True, exclude_unset=True) for rule in policy.rules
    ]
    for written, rule in zip(rules, policy.rules, strict=True):
        if rule.target:  # with any ${NAME}, and not this machine's value of it
            written["to"] = rule.target.as_written()
    for (*steps, side), typed in changes.items():
        holder: Any = rules
        for step in steps:
            holder = holder[step]
        holder[side] = typed
    return rules


def _rules(visit: Visit) -> list[dict[str, Any]]:
    """The rules in force, as the form has changed them."""
    guard, query = visit.guard, visit.query
    limits = thresholds(guard.policy, guard.calibration)
    rules = rules_with(guard.policy, {t.place: query[t.key] for t in limits if t.key in query})
    if "above" in query:
        when = {query.get("signal", ""): {"above": query["above"]}}
        names = chain(["new rule"], (f"new rule {number}" for number in count(2)))
        name = next(name for name in names if all(rule["name"] != name for rule in rules))
        rules.append({"name": name, "when": when, "action": query.get("action", "abstain")})
    return rules


def _as_yaml(policy: Policy) -> str:
    writer, text = YAML(), io.StringIO()
    writer.default_flow_style = None
    writer.indent(sequence=4, offset=2)
    writer.dump({"rules": rules_with(policy, {})}, text)
    return text.getvalue()
