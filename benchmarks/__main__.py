"""List the benchmarks, or run one. docs/benchmarks.md has their figures.

Each is a module with a ``main()`` that reads its own arguments. The first line of its docstring
describes it in the list.
"""

import ast
import sys
from importlib import import_module
from pathlib import Path

COMMAND = "python -m benchmarks"
MODULES = {
    "judge": "accuracy.judge",
    "mending": "accuracy.mending",
    "words": "accuracy.words",
    "entailment": "accuracy.entailment",
    "training-rows": "accuracy.training_rows",
    "trimming": "accuracy.trimming",
    "short-answers": "accuracy.short_answers",
    "long-answers": "accuracy.long_answers",
    "paper": "accuracy.paper",
    "local-text": "accuracy.local_text",
    "grading": "accuracy.grading",
    "local-vision": "vision.questions",
    "local-describe": "vision.descriptions",
    "describe-speed": "vision.describe_speed",
    "calls": "speed.calls",
    "overhead": "speed.overhead",
    "local-speed": "speed.local_models",
    "entailment-speed": "speed.entailment",
    "audit-log": "speed.audit_log",
    "bound": "accuracy.bound",
    "forecast": "accuracy.forecast",
    "outage": "speed.outage",
    "gateway-cpu": "gateway.cpu",
    "gateway-load": "gateway.load",
    "gateway-streams": "gateway.streams",
    "replicas": "gateway.replicas",
    "ray": "gateway.ray_serve",
}


def summary(module: str) -> str:
    """Read the docstring without importing the module, which may need an extra."""
    file = Path(__file__).parent.joinpath(*module.split(".")).with_suffix(".py")
    return ast.get_docstring(ast.parse(file.read_bytes())).splitlines()[0]


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in MODULES:
        sys.argv = [f"{COMMAND} {name}", *arguments]
        import_module(f"benchmarks.{MODULES[name]}").main()
    elif name in ("-h", "--help"):
        print(f"usage: {COMMAND} NAME [--help] ...\n")
        for each, module in MODULES.items():
            print(f"{each:<17}{summary(module)}")
    else:
        sys.exit(f"There is no benchmark named {name!r}. `{COMMAND}` lists them.")


if __name__ == "__main__":
    main()
