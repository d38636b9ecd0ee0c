"""The JSON Schema of a policy file, for editors."""

from typing import Any

from pydantic import BaseModel

from guardrail.policy.detectors import installed
from guardrail.policy.policy import Policy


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
