"""pydantic's findings, in the words of someone who is editing YAML."""

from pydantic import ValidationError

from guardrail.base.options import Problem

_EXPECTED = {
    "model_type": "a map of keys and values",
    "dict_type": "a map of keys and values",
    "tuple_type": "a list, with a dash before each item",
    "string_type": "text; put it in quotes",
    "int_from_float": "a whole number",
}


def first_problem(error: ValidationError) -> Problem:
    finding = error.errors()[0]
    path = finding["loc"]
    cause = finding.get("ctx", {}).get("error")
    if isinstance(cause, Problem):
        return Problem(str(cause), *path, *cause.path)
    key = next((step for step in reversed(path) if isinstance(step, str)), "the policy")
    if finding["type"] == "missing":
        return Problem(f'"{key}" is missing', *path)
    if finding["input"] is None:
        return Problem(f'"{key}" has no value. Give it one, or take the key out.', *path)
    if finding["type"] in _EXPECTED:
        return Problem(f"{key} must be {_EXPECTED[finding['type']]}", *path)
    return Problem(f"{key}: {cause or finding['msg'].removeprefix('Input ')}", *path)
