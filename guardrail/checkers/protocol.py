"""The protocol that every checker follows, and the results that it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from guardrail.base.errors import CheckFailed
from guardrail.checkers.weights import Weights
from guardrail.inquiry import Inquiry
from guardrail.text.parts import Part
from guardrail.values.model import ModelSpec
from guardrail.values.scores import Excerpt, Kind, Stance


@dataclass(frozen=True, repr=False)
class Finding:
    """How far the evidence, which is the sources or one probe's answer, supports one part.

    Raises:
        CheckFailed: `support` or `conflict` is not from 0 to 1, or they add up to more than 1.
    """

    support: float
    """From 0 to 1. Against the sources, the part's `unsupported` is 1 minus this."""
    conflict: float
    """How far the evidence contradicts it. The rest, up to 1, means that it is not mentioned."""
    quote: str = ""
    """The evidence: the words that best support or contradict the part."""
    origin: str = ""
    """The `Source.origin` of a quote from the sources."""
    reason: str = ""
    """Why the part is doubted. It goes to the audit log, and never to the caller."""
    claims: bool = True
    """False if the part says nothing that could be wrong."""
    kind: Kind | None = None
    """`main`, `side`, `urgent` or `none`, if the checker can tell what the part does."""
    replacement: str | None = None
    """For `revise`: what a doubted part should say, in its own markup. An empty one deletes it."""
    excerpts: tuple[Excerpt, ...] = ()
    """Where the evidence is, for citations. By default the `quote` is looked up in its source."""

    def __post_init__(self) -> None:
        if not (self.support >= 0 and self.conflict >= 0 and self.support + self.conflict < 1.0001):
            raise CheckFailed(
                f"the checker gave a support of {self.support} and a conflict of {self.conflict}. "
                "Each must be from 0 to 1, and together they are at most 1"
            )

    @property
    def stance(self) -> Stance:
        """The word that the audit log shows beside the evidence."""
        if self.conflict >= 0.5:
            return "contradicted"
        return "confirmed" if self.support >= 0.5 and self.claims else "not mentioned"


NO_CLAIM = Finding(1, 0, claims=False)
"""The finding for a part that says nothing that could be wrong."""


@dataclass(frozen=True)
class Check:
    """The result of checking a draft against its sources, or against one probe's answer.

    Only `findings` is required. Without the flags, the guard guesses them from the wording.
    """

    findings: Mapping[int, Finding]
    """One for each part, keyed by `part.start`."""
    overall: float = 1
    """How similar the probe's answer is to the draft, from 0 to 1, apart from any conflicts."""
    declines: bool | None = None
    """Whether the draft refuses, or says that it does not know."""
    probe_declines: bool | None = None
    """Whether the probe's answer does."""
    has_facts: bool | None = None
    """Whether the request holds anything to check the draft against."""

    def of(self, part: Part) -> Finding:
        """Return the finding for a part, or raise `CheckFailed` if the checker left it out."""
        if part.start not in self.findings:
            raise CheckFailed(
                f"the checker gave no finding for the part at offset {part.start}. "
                "`Check.findings` needs one for every part, keyed by `part.start`"
            )
        return self.findings[part.start]


class Checker(Protocol):
    """Compares each part of a draft with the evidence, for `grounding` and `inv_entropy`.

    A policy names it by import path, or in Python gives its class or an instance. Its options are
    its constructor's keyword arguments. It may have `async prepare()`, for slow set-up. If it calls
    a chat model with `inquiry.aside`, it has the attribute `judge`: that model's block, or None
    for the model that wrote the draft.
    """

    async def against_sources(self, inquiry: Inquiry) -> Check:
        """Check the draft against all that the model was shown.

        Args:
            inquiry: Has the parts in `reading.parts`, and the sources in `request.sources`.

        Returns:
            A check with a finding for every part.

        Raises:
            CheckFailed: It cannot read the text. The policy's `on_error` then applies.
        """
        ...

    async def against_probes(
        self, inquiry: Inquiry, answers: Sequence[str], question: str
    ) -> list[Check]:
        """Check the draft against the model's answers to rewordings of the question.

        Args:
            inquiry: Has the parts in `reading.parts`.
            answers: The answers to the probes. A refused one is empty.
            question: Every wording, one on each line. Echoing it does not count as agreement.

        Returns:
            One check for each answer, in their order.

        Raises:
            CheckFailed: It cannot read the text. The policy's `on_error` then applies.
        """
        ...


@runtime_checkable
class Judging(Protocol):
    """A checker that asks a chat model: its own, or with None the one that wrote the draft."""

    @property
    def judge(self) -> ModelSpec | None: ...


@runtime_checkable
class Weighing(Protocol):
    """A checker that can take a calibration's weights for `words`."""

    def with_weights(self, weights: Weights) -> Checker: ...
