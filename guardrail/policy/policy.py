"""The policy: what to measure, and what to do about it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    ValidationError,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from guardrail.base.errors import PolicyError, unknown
from guardrail.base.options import Number, Options, Problem, number, one_of
from guardrail.detectors.contract import AnyDetector, Declaration
from guardrail.detectors.draft import HAS_CONTEXT, OF_THE_DRAFT
from guardrail.policy import coherence, yaml
from guardrail.policy import detectors as detector_block
from guardrail.policy.rules import ActionOption, Rule
from guardrail.policy.settings import AuditSettings, Budget, Limits, Price, ReviewSettings
from guardrail.policy.yaml import first_problem
from guardrail.values.decision import Mode
from guardrail.values.model import ModelSpec, expanded

PolicyLike: TypeAlias = "Policy | str | os.PathLike[str] | Mapping[str, Any]"
OnToolCall = Literal["pass", "check"]
Measure = Literal["all", "as_needed"]
Stream = Literal["whole", "sentences"]
Reasoning = Literal["withhold", "pass"]


def _version(value: object) -> int:
    if number(value) != 1:
        raise Problem(f"this release reads version 1, not {value}. Upgrade guardrail.")
    return 1


class Policy(Options):
    """A guardrail policy."""

    version: Annotated[Literal[1], BeforeValidator(_version)] = 1
    name: str = Field("policy", min_length=1)
    model: ModelSpec | None = None
    """The model that answers. Optional when the code passes one."""
    paraphraser: ModelSpec | None = None
    """The model that rewords questions. By default the one that answers."""
    detectors: Annotated[
        dict[str, detector_block.Configured],
        PlainValidator(detector_block.build),
        PlainSerializer(detector_block.document),
        WithJsonSchema({"type": "object", "minProperties": 1}),
    ]
    """What is measured: each detector's name and its options."""
    measure: Annotated[Measure, one_of("way to measure", Measure)] = "all"
    """With as_needed, a detector runs only when a rule that is reached needs its signal."""
    calibration: str | None = Field(None, min_length=1)
    """The file that `guardrail calibrate` wrote, relative to this one."""
    rules: tuple[Rule, ...] = ()
    """The first that matches decides."""
    default: ActionOption = "allow"
    """The action when no rule matches."""
    on_error: ActionOption = "abstain"
    """The action when the check could not be made."""
    on_tool_call: Annotated[OnToolCall, one_of("choice", OnToolCall)] = "pass"
    """Whether a tool call is passed on unchecked. Structured answers are always checked."""
    reasoning: Annotated[Reasoning, one_of("choice", Reasoning)] = "withhold"
    """Whether a model's reasoning, which is never checked, goes out with an untrimmed answer."""
    deadline_seconds: Number = Field(30, gt=0)
    """Over the draft, the probes and retries together."""
    wait_for_draft: bool = False
    """Send no probe until the draft is there: slower, but a failed draft wastes no calls."""
    early_stopping: bool = True
    """With as_needed or a calibration, stop probing once more would not change the action."""
    mode: Annotated[Mode, one_of("mode", Mode)] = "enforce"
    """shadow checks, then serves the draft whatever the action. monitor serves it, then checks."""
    sample: Number = Field(1, ge=0, le=1)
    """In monitor mode, the share of requests that is checked."""
    stream: Annotated[Stream, one_of("way to stream", Stream)] = "whole"
    """sentences releases each part of a streamed answer as soon as it has passed."""
    prices: dict[Annotated[str, AfterValidator(expanded)], Price] = Field(default_factory=dict)
    """By the model's name. With them, each decision has a cost."""
    budget: Budget = Budget()
    limits: Limits = Limits()
    audit: AuditSettings = AuditSettings()
    review: ReviewSettings = ReviewSettings()

    _folder: Path = PrivateAttr(default_factory=Path)
    _has_preset_model: bool = PrivateAttr(False)

    @field_validator("rules")
    @classmethod
    def _name_every_rule(cls, rules: tuple[Rule, ...]) -> tuple[Rule, ...]:
        return tuple(
            rule if rule.name else rule.model_copy(update={"name": f"rule {position}"})
            for position, rule in enumerate(rules, 1)
        )

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        coherence.check(self)
        return self

    @classmethod
    def load(cls, source: PolicyLike) -> Policy:
        """Read a YAML file, a preset's name, or a mapping with the same keys."""
        if isinstance(source, Policy):
            return source
        if isinstance(source, Mapping):
            return cls._validated(dict(source), Path.cwd())
        if not isinstance(source, str | os.PathLike):
            raise PolicyError(
                f"a policy is a path, a preset or a Policy, not {type(source).__name__}"
            )
        path = find(source)
        file = yaml.read(path)
        data = {"name": path.stem, **file.data} if isinstance(file.data, dict) else file.data
        policy = cls._validated(data, path.absolute().parent, file)
        policy._has_preset_model = path in presets().values()
        return policy

    def replace(self, **changes: Any) -> Policy:
        """A validated copy with some top-level keys changed."""
        policy = self._validated(dict(self) | changes, self._folder)
        policy._has_preset_model = self._has_preset_model and "model" not in changes
        return policy

    def with_checkers(self, calibrated: Mapping[str, Any]) -> Policy:
        """A copy in which each detector that names no checker has that of a calibration."""
        adopted = detector_block.with_checkers(self.detectors, calibrated)
        return self.replace(detectors=self.detectors | adopted) if adopted else self

    @classmethod
    def _validated(cls, data: object, folder: Path, file: yaml.YamlFile | None = None) -> Policy:
        try:
            policy = cls.model_validate(data)
        except ValidationError as error:
            problem = first_problem(error)
            place = ".".join(map(str, ("policy", *problem.path)))
            where = f"{file.name}:{file.line_of(problem.path)}" if file else place
            raise PolicyError(f"{where}: {problem}") from None
        policy._folder = folder
        if policy.calibration is None:
            return policy
        return policy.with_checkers(detector_block.calibrated(policy.beside(policy.calibration)))

    @property
    def measuring(self) -> dict[str, AnyDetector]:
        """The detectors, by name."""
        return {name: configured.detector for name, configured in self.detectors.items()}

    @property
    def declarations(self) -> dict[str, Declaration]:
        return {name: configured.declaration for name, configured in self.detectors.items()}

    @property
    def signals(self) -> tuple[str, ...]:
        """The signals that rules may use."""
        measured = (signal for each in self.declarations.values() for signal in each.signals)
        further = [HAS_CONTEXT] * self.reads_context + ["risk"] * bool(self.calibration)
        return tuple(dict.fromkeys([*measured, *OF_THE_DRAFT.signals, *further]))

    @property
    def signals_read(self) -> set[str]:
        """The signals that rules do use."""
        return {signal for rule in self.rules for _, signal, _ in rule.when.walk()}

    @property
    def signals_needed(self) -> set[str] | None:
        """Those that are worth a call to a judge. None stands for all: `risk` may read any."""
        return self.signals_read if self.rules and "risk" not in self.signals_read else None

    @property
    def judged(self) -> list[str]:
        """The detectors that may call a judge. Probes are judged only for a signal that is read."""
        needed = self.signals_needed
        return [
            name
            for name, each in self.declarations.items()
            if each.judged_signals
            and not (each.probing and needed is not None and needed.isdisjoint(each.judged_signals))
        ]

    @property
    def asks_a_judge(self) -> bool:
        return any(each.judged_signals for each in self.declarations.values())

    @property
    def has_preset_model(self) -> bool:
        """Whether its model block is a preset's, and so not the user's own choice."""
        return self._has_preset_model

    @property
    def reads_context(self) -> bool:
        return any(each.reads_context for each in self.declarations.values())

    @property
    def needs_trace(self) -> bool:
        return any(each.needs_trace for each in self.declarations.values())

    def beside(self, name: str) -> Path:
        """A path that the policy names, relative to the policy's own file."""
        return self._folder / Path(name).expanduser()

    def document(self) -> dict[str, Any]:
        """Every setting, defaults included, as JSON data. The database's URL is left out."""
        return self.model_dump(mode="json", exclude_none=True, exclude={"audit": {"url"}})


def presets() -> dict[str, Path]:
    folder = Path(str(files("guardrail.policies")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find(source: str | os.PathLike[str]) -> Path:
    """The file that a path or a preset's name stands for. A file of that name wins."""
    path = Path(source).expanduser()
    if path.is_file() or path.suffix or len(path.parts) > 1:
        return path
    if str(source) not in presets():
        raise PolicyError(f"no such file, and {unknown('preset', source, presets())}")
    return presets()[str(source)]
