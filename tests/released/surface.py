"""What a program may depend on. `python -m tests.released.surface` prints it for a release."""

import dataclasses
import inspect
import json
import re
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path

import pydantic
import typer

from guardrail import Guard
from guardrail.cli.app import app
from guardrail.policy.policy import presets
from guardrail.policy.remarks import json_schema
from guardrail.server import create_app
from guardrail.testing import confident

# The reference's modules. None stands for the module's `__all__`.
MODULES = {
    "guardrail": None,
    "guardrail.audit": None,
    "guardrail.calibration": None,
    "guardrail.console": None,
    "guardrail.evaluation": None,
    "guardrail.server": None,
    "guardrail.testing": None,
    "guardrail.adapters.anthropic": ["AnthropicModel"],
    "guardrail.adapters.gaap": ["GAAP"],
    "guardrail.adapters.langchain": [
        "AdapterChatModel",
        "GuardMiddleware",
        "GuardedChatModel",
        "GuardedRunnable",
        "guarded",
    ],
    "guardrail.adapters.openai": ["OpenAIModel"],
    "guardrail.adapters.ray": ["application"],
    "guardrail.adapters.sentence_transformers": ["Embedding", "Entailment"],
    "guardrail.adapters.transformers": ["TransformersModel"],
}


def python_names():
    """Each public name and member, with its parameters if it is called."""
    found = {}
    for path, names in MODULES.items():
        module = import_module(path)
        for name in names or module.__all__:
            thing = getattr(module, name)
            found[f"{path}.{name}"] = parameters(thing)
            for member, value in members(thing).items() if inspect.isclass(thing) else ():
                found[f"{path}.{name}.{member}"] = parameters(value)
    return found


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("guardrail")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    public = sorted(name for name in names if not name.startswith(("_", "model_")))
    return {name: getattr(cls, name, None) for name in public}


def parameters(thing):
    """As they are written in a signature: `a`, `b=` if it is optional, `*`, `**rest`."""
    if inspect.isclass(thing):
        is_made = dataclasses.is_dataclass(thing) or issubclass(thing, pydantic.BaseModel)
        if not (is_made or inspect.isfunction(thing.__init__)):
            return []
    elif not (inspect.isfunction(thing) or inspect.ismethod(thing)):
        return []
    written = []
    for each in inspect.signature(thing).parameters.values():
        if each.kind in (each.KEYWORD_ONLY, each.VAR_POSITIONAL) and "*" not in written:
            written.append("*")
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            written.append(each.name + "=" * (each.default is not each.empty))
    return written


def commands(command=None, path="guardrail"):
    command = command or typer.main.get_command(app)
    yield path
    for parameter in command.params:
        yield from (f"{path} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, f"{path} {name}")


def routes():
    gateway = create_app(Guard("openai", model=confident("Paris")))
    for route in gateway.routes:
        methods = getattr(route, "methods", None) or {"MOUNT"}
        yield from (f"{method} {route.path}" for method in methods - {"HEAD"})


def policy_keys(schema=None, node=None, path="", inside=()):
    """Each key by its path, and each value that a key chooses from."""
    schema = schema or json_schema()
    node = schema if node is None else node
    if (reference := node.get("$ref")) and reference not in inside:
        target = schema["$defs"][reference.rpartition("/")[2]]
        yield from policy_keys(schema, target, path, (*inside, reference))
    yield from (f"{path}={value}" for value in node.get("enum", ()))
    for key, value in node.get("properties", {}).items():
        yield f"{path}.{key}".lstrip(".")
        yield from policy_keys(schema, value, f"{path}.{key}".lstrip("."), inside)
    for inner in (*node.get("anyOf", ()), node.get("items"), node.get("additionalProperties")):
        if isinstance(inner, dict):
            yield from policy_keys(schema, inner, path, inside)


def plugins():
    points = distribution("uncertainty-guardrail").entry_points
    return (f"{point.group} {point.name}" for point in points)


LISTS = {
    "commands": commands,
    "routes": routes,
    "policy keys": policy_keys,
    "plug-ins": plugins,
    "presets": presets,
}


def documented(names):
    """Leave out the members that the manual does not name, and constructors that it never calls."""
    root = Path(__file__).parents[2]
    manual = "".join(page.read_text() for page in (root / "README.md", *root.glob("docs/**/*.md")))
    code = " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", manual))
    words = set(re.findall(r"\w+", code))
    for path, written in names.items():
        name = path.rpartition(".")[2]
        is_only_returned = name[0].isupper() and f"{name}(" not in code
        if name in words:
            yield path, [] if is_only_returned else written


if __name__ == "__main__":
    listed = {kind: sorted(set(find())) for kind, find in LISTS.items()}
    names = {name: ", ".join(written) for name, written in documented(python_names())}
    print(json.dumps({"python": names, **listed}, indent=1))
