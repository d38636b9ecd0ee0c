"""Build the detectors that a policy's `detectors` block names, and keep their options."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from guardrail.base import plugins
from guardrail.base.errors import PolicyError
from guardrail.base.options import Problem
from guardrail.detectors.contract import Declaration, Detector, declaration_of
from guardrail.detectors.probing import ProbingDetector
from guardrail.policy.yaml import first_problem

_SHARED = ("perturber", "probes", "temperature")
_FIRST_CHECKER = "words"
"""The checker to assume for a stored calibration or row that names none."""


@dataclass(frozen=True)
class Configured:
    """A detector, with what it declares and the options that it was built from."""

    detector: Detector
    declaration: Declaration
    options: Mapping[str, Any]

    @property
    def defaults(self) -> dict[str, Any]:
        """The default options as JSON data, for those that are newer than a stored file or row."""
        fields = type(self.detector).model_fields if isinstance(self.detector, BaseModel) else {}
        return {
            name: to_jsonable_python(field.default, serialize_unknown=True)
            for name, field in fields.items()
            if not field.is_required()
        } | ({"checker": _FIRST_CHECKER} if self.has_checker else {})

    @property
    def has_checker(self) -> bool:
        """Whether the detector has a checker plug-in, and not just an option named `checker`."""
        return isinstance(getattr(self.detector, "checker", None), plugins.Plugin)


def build_detectors(block: object) -> dict[str, Configured]:
    if not isinstance(block, Mapping) or not block:
        raise Problem("name at least one detector, as in {inv_entropy: {}} or {euq: {}}")
    built: dict[str, Configured] = {}
    # The others follow the probes of inv_entropy, and token_entropy gives way to euq's exact value.
    for name in sorted(block, key=lambda name: (name != "inv_entropy", name != "euq")):
        probers = (c.detector for c in built.values() if isinstance(c.detector, ProbingDetector))
        try:
            built[name] = _build_one(str(name), block[name], next(probers, None))
        except ValidationError as error:
            problem = first_problem(error)
            raise Problem(str(problem), name, *problem.path) from None
        except (PolicyError, TypeError, ValueError) as error:
            raise Problem(str(error), name) from None
    return built


def options_of(block: Mapping[str, Configured]) -> dict[str, Any]:
    return {name: dict(configured.options) for name, configured in block.items()}


def adopt_checkers(block: Mapping[str, Configured], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return new options, with the stored checker, for each detector that names no checker."""
    return {
        name: {**dict(detector), "checker": stored[name].get("checker", _FIRST_CHECKER)}
        for name, configured in block.items()
        if isinstance(detector := configured.detector, BaseModel)
        and configured.has_checker
        and "checker" not in detector.model_fields_set
        and isinstance(stored.get(name), dict)
    }


def installed() -> Iterator[tuple[str, Any]]:
    """Every registered detector's name and class."""
    for name in plugins.names("detectors"):
        try:
            yield name, plugins.find("detectors", name)
        except (ImportError, AttributeError, PolicyError):
            continue  # another package's fault must not spoil the schema or a hint


def giver_of(signal: str) -> str | None:
    """The installed detector that gives this signal with its default options."""
    for name, factory in installed():
        try:
            if signal in declaration_of(factory()).signals:
                return name
        except (TypeError, ValueError, PolicyError):
            if signal == name:
                return name
    return None


def _build_one(name: str, value: object, leader: ProbingDetector | None) -> Configured:
    if isinstance(value, Configured):
        return value
    options: dict[str, Any] = {}
    detector: Any = value
    if isinstance(value, Mapping | None):
        factory, options = plugins.find("detectors", name), dict(value or {})
        if leader and isinstance(factory, type) and issubclass(factory, ProbingDetector):
            options = {key: getattr(leader, key) for key in _SHARED} | options
        detector = factory(**options) if callable(factory) else factory
    elif not hasattr(value, "measure"):
        raise PolicyError(f"expected a map of options, as in {name}: {{}}")
    if not callable(getattr(detector, "measure", None)):
        raise PolicyError(f"{name} is no detector: it needs a declaration and measure()")
    if isinstance(detector, BaseModel):
        options = detector.model_dump(mode="json", exclude_none=True)
    return Configured(detector, declaration_of(detector), options)
