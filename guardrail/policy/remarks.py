"""Help for a policy's author: warnings about likely mistakes, and a JSON Schema for editors."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from guardrail.inquiry import PARAPHRASE
from guardrail.policy.decide import waves_of
from guardrail.policy.detectors import installed
from guardrail.policy.policy import Policy


def remarks(policy: Policy) -> list[str]:
    """List what is valid in a policy but probably not what its author wants."""
    return [*_idle_detectors(policy), *_unpriced_models(policy), *_tight_budget(policy)]


def json_schema() -> dict[str, Any]:
    schema = Policy.model_json_schema()
    options = {}
    for name, factory in installed():
        is_described = isinstance(factory, type) and issubclass(factory, BaseModel)
        described = factory.model_json_schema() if is_described else {"type": "object"}
        schema["$defs"].update(described.pop("$defs", {}))
        options[name] = {"anyOf": [described, {"type": "null"}]}
    schema["properties"]["detectors"] |= {
        "properties": options,
        "patternProperties": {":": {"type": ["object", "null"]}},
        "additionalProperties": False,
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _idle_detectors(policy: Policy) -> Iterator[str]:
    if policy.measure == "as_needed" and "risk" not in policy.signals_read:
        for name, declared in policy.declarations.items():
            if policy.signals_read.isdisjoint([*declared.signals, *declared.judged_signals]):
                yield f"no rule reads a signal of {name}, so with as_needed it never runs"


def _unpriced_models(policy: Policy) -> Iterator[str]:
    specs = [
        policy.model,
        policy.paraphraser,
        *(rule.target for rule in policy.rules),
        *(spec for each in policy.declarations.values() for spec in each.other_models),
    ]
    for name in dict.fromkeys(spec.name for spec in specs if spec and spec.name):
        if policy.prices and name not in policy.prices:
            yield f"prices has no entry for {name}, so a decision that calls it has no cost"


def _tight_budget(policy: Policy) -> Iterator[str]:
    most = policy.budget.request.calls if policy.budget.request else None
    for name, declared in policy.declarations.items():
        if most == 0 and name in policy.judged and not declared.probing:
            yield f"{name} needs a call to its judge, and the budget allows a request none"
        if most is None or (probing := declared.probing) is None or policy.calibration:
            continue
        wordings = min((probing.probes, *waves_of(policy)))
        fewest = (wordings + 1) * probing.replications - 1 + (probing.perturber.name == PARAPHRASE)
        fewest += name in policy.judged
        if most < fewest:
            yield f"{name} needs at least {fewest} calls, and the budget allows a request {most}"
