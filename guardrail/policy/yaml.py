"""Read a policy's UTF-8 YAML file, and explain its faults by line, in the terms of YAML."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from guardrail.base.errors import PolicyError
from guardrail.base.options import Problem

_MAX_BYTES = 200_000
_MAX_DEPTH = 20


_EXPECTED = {
    "model_type": "a map of keys and values",
    "dict_type": "a map of keys and values",
    "tuple_type": "a list, with a dash before each item",
    "string_type": "text; put it in quotes",
    "int_from_float": "a whole number",
}


@dataclass(frozen=True)
class YamlFile:
    name: str
    data: Any
    root: nodes.Node

    def line_of(self, path: Iterable[object]) -> int:
        """The line of the deepest step of `path` that the file has."""
        node, line = self.root, self.root.start_mark.line
        for step in path:
            if isinstance(node, nodes.MappingNode):
                for key, value in node.value:
                    if key.value == str(step):
                        node, line = value, key.start_mark.line
                        break
            elif isinstance(node, nodes.SequenceNode) and isinstance(step, int):
                node = node.value[step]
                line = node.start_mark.line
        return int(line) + 1


def read(path: Path) -> YamlFile:
    """Parse a file, refusing YAML that would not mean what it seems to."""
    text = _decode(path)
    lines = [*text.split("\n"), ""]
    try:
        _screen(_parser().parse(text), lines)
        root, data = _parser().compose(text), _parser().load(text)
    except MarkedYAMLError as error:
        line = (error.problem_mark or error.context_mark).line
        for at, written in enumerate(lines[: line + 1], 1):
            if re.match(r" *(- +)?(\w+:)?\xa0", written):
                cause = "this line has a no-break space, as web pages do. Type a plain space."
                raise PolicyError(f"{path}:{at}: {cause}") from None
        raise PolicyError(f"{path}:{line + 1}: {_explain(error, lines[line])}") from None
    except (YAMLError, ValueError, TypeError, AssertionError) as error:
        raise PolicyError(f"{path}: not valid YAML: {str(error).splitlines()[0]}") from None
    if data is None:
        raise PolicyError(
            f"{path}: the file is empty. `guardrail init` writes a policy to start from."
        )
    return YamlFile(str(path), data, root)


def first_problem(error: ValidationError) -> Problem:
    """Put pydantic's first error in the words of someone who is editing YAML."""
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


def _parser() -> YAML:
    return YAML(typ="safe", pure=True)


def _decode(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise PolicyError(f"{path}: {error.strerror}") from None
    if len(raw) > _MAX_BYTES:
        raise PolicyError(f"{path}: a policy has at most {_MAX_BYTES:,} bytes")
    if b"\0" in raw:  # valid in UTF-8, so decoding would not fail on it
        raise PolicyError(f"{path}: not valid: it has NUL bytes, as UTF-16 does. Save it as UTF-8.")
    try:
        return re.sub(r"\r\n?", "\n", raw.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise PolicyError(f"{path}:{line}: this is not UTF-8 text. Save it as UTF-8.") from None


def _screen(stream: Iterable[events.Event], lines: list[str]) -> None:
    """Reject deep nesting, aliases and easily misread values, before any value is built."""
    depth = 0
    for event in stream:
        depth += isinstance(event, events.CollectionStartEvent)
        depth -= isinstance(event, events.CollectionEndEvent)
        problem = None
        if depth > _MAX_DEPTH:
            problem = f"nested more than {_MAX_DEPTH} levels deep"
        elif isinstance(event, events.AliasEvent):
            problem = "aliases (*name) are not supported. Write the value out."
        elif isinstance(event, events.ScalarEvent) and event.value and not event.style:
            rest = lines[event.end_mark.line][event.end_mark.column :]
            if re.fullmatch(r"-?\d+", event.value) and (
                comma := re.match(r"(?:,\d+)+\s*[,}]", rest)
            ):
                written = event.value + comma[0].rstrip(",} ")
                problem = (
                    f'"{written}" has a comma. Write decimals with a point, and no separators.'
                )
            elif " " in event.value and re.match(r" #\w", rest):
                problem = "# starts a comment here and cuts the text short. Put the text in quotes."
        if problem:
            raise MarkedYAMLError(problem=problem, problem_mark=event.start_mark)


def _explain(error: MarkedYAMLError, line: str) -> str:
    problem = str(error.problem)
    if "\t" in line and "\\t" in problem:
        return "YAML does not allow a tab here. Use spaces."
    if line.startswith("```"):
        return "this line belongs to Markdown. Take it out, and the one that closes the block."
    if duplicate := re.match(r'found duplicate key (".*?")', problem):
        return f"duplicate key {duplicate[1]}. Keep one of them."
    if re.search(r":\s*\{?\s*[<>]=?\s*\d", line):
        return "write a comparison as {above: 0.5} or {below: 0.5}"
    if "${" in line:
        return 'between { and }, put a value with ${NAME} in quotes, as in {name: "${LLM_MODEL}"}'
    if "mapping values are not allowed" in problem:
        return "a colon is out of place. Check the indentation, and quote text that has a colon."
    return problem
