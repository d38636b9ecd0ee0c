"""The policy: what to measure, and what to do about it."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cached_property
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
from guardrail.detectors.contract import Declaration, Detector
from guardrail.policy import coherence, yaml
from guardrail.policy.detectors import Configured, adopt_checkers, build_detectors, options_of
from guardrail.policy.rules import ActionOption, Rule
from guardrail.policy.settings import AuditSettings, Budget, Limits, Price, ReviewSettings
from guardrail.values.decision import BY_PART, Mode
from guardrail.values.model import ModelSpec, ServedModelSpec, expanded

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
    """What a guard measures in an answer, and which action follows from the result.

    The fields are the keys of a policy file. A policy is immutable: make one with `Policy.load`,
    and a variant with `replace`.
    """

    version: Annotated[Literal[1], BeforeValidator(_version)] = 1
    """The version of the file format."""
    name: str = Field("policy", min_length=1)
    """The name that decisions are logged under. By default the file's name."""
    model: ServedModelSpec | None = None
    """The model that answers. Optional when the code passes one."""
    paraphraser: ModelSpec | None = None
    """The model that rewords questions. By default the one that answers."""
    detectors: Annotated[
        dict[str, Configured],
        PlainValidator(build_detectors),
        PlainSerializer(options_of),
        WithJsonSchema({"type": "object", "minProperties": 1}),
    ]
    """What is measured: each detector's name and its options."""
    measure: Annotated[Measure, one_of("way to measure", Measure)] = "all"
    """With as_needed, a detector runs only when a rule that is reached needs its signal."""
    calibration: str | None = Field(None, min_length=1)
    """The file that `guardrail calibrate` wrote, relative to this one.

    A detector that names no `checker` takes the one that this file was made with.
    """
    rules: tuple[Rule, ...] = ()
    """Conditions and their actions. The first rule that matches decides.

    Quote a tag value that YAML would read as another number, such as "007". An absent tag does not
    match. A rule on tags alone that escalates to a model needs its own `policy`.
    """
    default: ActionOption = "allow"
    """The action when no rule matches."""
    on_error: ActionOption = "abstain"
    """The action when the check could not be made."""
    on_tool_call: Annotated[OnToolCall, one_of("choice", OnToolCall)] = "pass"
    """Whether a tool call is checked before it runs. Structured answers always are.

    A call that the judge doubts goes back to the model once, before the rule's action applies.
    """
    unchecked_tools: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """The names of harmless tools, in which * stands for any text. Their calls are skipped."""
    skip_tools_without_judge: bool = False
    """Skip all tool calls if `grounding` has a local checker, which stops too many right ones."""
    reasoning: Annotated[Reasoning, one_of("choice", Reasoning)] = "withhold"
    """Whether a model's reasoning, which is never checked, goes out with an untrimmed answer."""
    deadline_seconds: Number = Field(30, gt=0)
    """The time allowed for the draft, the probes and retries together.

    Probes are cut off at 75% of it if a judge is to read them, and otherwise a tenth early (2 s at
    most). At the deadline built-in scoring stops, but a plug-in's thread runs to its end.
    """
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
    """Prices by the model's name. With them, each decision has a cost."""
    budget: Budget = Budget()
    """Caps on the calls and tokens that checks may spend.

    Calls pass their cap only where an adapter repeats one without a parameter that the API refused.
    Tokens are estimated at four characters each until usage is known. An escalation is a request of
    its own, and shares the period's count unless its rule names another policy.
    """
    limits: Limits = Limits()
    """Limits on concurrency, retries and the size of a request."""
    audit: AuditSettings = AuditSettings()
    """Where decisions are logged, and how much of their text is kept."""
    review: ReviewSettings = ReviewSettings()
    """Spot checks by people, and the webhook for their verdicts."""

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
        is_calibrated = self.calibration is not None
        coherence.check_signals(self.declarations, is_calibrated)
        _check_models(self)
        _check_review(self)
        if self.sample < 1 and self.mode != "monitor":
            raise Problem(
                f"sample goes with `mode: monitor`; {self.mode} checks every request", "sample"
            )
        for key in ("default", "on_error"):
            if (action := getattr(self, key)) in BY_PART:
                raise Problem(
                    f"{action} needs a rule to say which parts to cut, so it cannot be the {key} "
                    "action. Use abstain or warn.",
                    key,
                )
        coherence.check_rules(self.rules, self.declarations, is_calibrated)
        if self.stream == "sentences":
            coherence.check_streaming(self.rules, self.declarations, self.measure == "as_needed")
        return self

    @classmethod
    def load(cls, source: PolicyLike) -> Policy:
        """Load and validate a policy.

        Args:
            source: The path of a UTF-8 YAML file, a preset's name, a `Policy`, or a mapping with a
                file's keys. In a mapping, detectors, perturbers and similarities may be objects.

        Raises:
            PolicyError: The policy cannot be read or cannot work. The message names the line.
        """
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
        """Return a validated copy.

        Args:
            **changes: Top-level keys and their new values.

        Raises:
            PolicyError: The changed policy cannot work.
        """
        keys = {name: getattr(self, name) for name in type(self).model_fields}
        policy = self._validated(keys | changes, self._folder)
        policy._has_preset_model = self._has_preset_model and "model" not in changes
        return policy

    def with_checkers(self, calibrated: Mapping[str, Any]) -> Policy:
        """Return a copy in which detectors that name no checker take the `calibrated` one."""
        adopted = adopt_checkers(self.detectors, calibrated)
        return self.replace(detectors=self.detectors | adopted) if adopted else self

    @classmethod
    def _validated(cls, data: object, folder: Path, file: yaml.YamlFile | None = None) -> Policy:
        try:
            policy = cls.model_validate(data)
        except ValidationError as error:
            problem = yaml.first_problem(error)
            place = ".".join(map(str, ("policy", *problem.path)))
            where = f"{file.name}:{file.line_of(problem.path)}" if file else place
            raise PolicyError(f"{where}: {problem}") from None
        policy._folder = folder
        if policy.calibration is None:
            return policy
        try:
            stored = json.loads(policy.beside(policy.calibration).read_bytes())
            calibrated = dict(stored["valid_for"]["detectors"])
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            return policy  # `Calibration.load` reports a bad file
        return policy.with_checkers(calibrated)

    @property
    def measuring(self) -> dict[str, Detector]:
        """The detectors, by name."""
        return {name: configured.detector for name, configured in self.detectors.items()}

    @cached_property
    def declarations(self) -> Mapping[str, Declaration]:
        """What each detector needs and gives, by the detector's name."""
        return {name: configured.declaration for name, configured in self.detectors.items()}

    @property
    def signals(self) -> tuple[str, ...]:
        """The signals that rules may use."""
        return coherence.signals_of(self.declarations, self.calibration is not None)

    @property
    def signals_read(self) -> set[str]:
        """The signals that the rules use."""
        return {signal for rule in self.rules for signal in rule.signals}

    @property
    def signals_needed(self) -> set[str] | None:
        """The signals that are worth a call to a judge. `None` means all: `risk` may read any."""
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
        """Whether any detector has signals that come from a judge."""
        return any(each.judged_signals for each in self.declarations.values())

    @property
    def has_preset_model(self) -> bool:
        """Whether its model block is a preset's, and so not the user's own choice."""
        return self._has_preset_model

    @property
    def longest_prompt(self) -> int:
        """The most characters that are answered. Only enforce mode refuses a longer request."""
        return self.limits.prompt_chars if self.mode == "enforce" else sys.maxsize

    @property
    def reads_context(self) -> bool:
        """Whether any detector checks the answer against the context that the model was shown."""
        return any(each.reads_context for each in self.declarations.values())

    @property
    def needs_trace(self) -> bool:
        """Whether any detector reads the model's output head, and so needs a white-box model."""
        return any(each.needs_trace for each in self.declarations.values())

    def skips_tool(self, name: str) -> bool:
        """Tell whether `on_tool_call: check` lets a call pass unchecked.

        Args:
            name: The tool's name.

        Returns:
            Whether `unchecked_tools` or `skip_tools_without_judge` exempts it.
        """
        is_judged = any(d.reads_context and d.judged_signals for d in self.declarations.values())
        if self.skip_tools_without_judge and not is_judged:
            return True
        return any(fnmatchcase(name, pattern) for pattern in self.unchecked_tools)

    def beside(self, name: str) -> Path:
        """Resolve the path `name` relative to the policy's own file."""
        return self._folder / Path(name).expanduser()

    def document(self) -> dict[str, Any]:
        """Return every setting but the database's URL as JSON data, defaults included."""
        return self.model_dump(mode="json", exclude_none=True, exclude={"audit": {"url"}})


def presets() -> dict[str, Path]:
    """Return the files of the policies that ship with the package, by name."""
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


def _check_models(policy: Policy) -> None:
    if policy.calibration and policy.model and not policy.model.name:
        raise Problem("a calibration holds for one model, so give that model's name", "model")
    if not policy.needs_trace:
        return
    if policy.model and policy.model.is_black_box:
        raise Problem(
            f"euq reads the model's output head, which the provider {policy.model.provider} does "
            "not show. Use `provider: transformers`, or the detector inv_entropy.",
            *("detectors", "euq"),
        )
    for index, rule in enumerate(policy.rules):
        if rule.target and rule.target.is_black_box and not rule.policy:
            raise Problem(
                f"euq cannot guard the answer of {rule.target.name}. Give this rule a policy for "
                "that model, as in `policy: openai`.",
                *("rules", index, "to"),
            )


def _check_review(policy: Policy) -> None:
    if policy.audit.store == "text":
        return
    for_people: list[tuple[str | int, ...]] = [
        ("rules", index, "action")
        for index, rule in enumerate(policy.rules)
        if rule.action == "escalate" and not rule.target
    ]
    for_people += [(key,) for key in ("default", "on_error") if getattr(policy, key) == "escalate"]
    if policy.review.spot_check:
        for_people.append(("review", "spot_check"))
    if for_people:
        raise Problem(
            "a person cannot review a draft that is not stored. Set `audit: {store: text}`, "
            "with a redactor if need be.",
            *for_people[0],
        )
