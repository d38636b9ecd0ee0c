"""What one decision has spent. Every call passes through here, so a cap can refuse it."""

from dataclasses import dataclass, field
from typing import Protocol

from guardrail.base.errors import CheckFailed
from guardrail.values.answer import Answer, Usage
from guardrail.values.request import Request, text_of

_CHARACTERS_PER_TOKEN = 4


class BudgetSpent(CheckFailed):
    """A call that a check needs would pass a cap."""


class Allowance(Protocol):
    """What is left of a budget."""

    def take(self, calls: int, tokens: int) -> None:
        """Raise ``BudgetSpent``, and take nothing, if there is not that much."""

    def correct(self, calls: int, tokens: int) -> None:
        """Add what a call turned out to cost beyond what was taken for it. It may be negative."""


@dataclass(frozen=True)
class Charge:
    """The tokens of one answered call."""

    model: str
    usage: Usage
    is_check: bool


@dataclass
class Meter:
    """What a decision has cost so far, and what is worth saying about how it was made."""

    calls: int = 0
    usage: Usage = field(default_factory=Usage)
    notes: list[str] = field(default_factory=list)
    charges: list[Charge] = field(default_factory=list)
    allowance: Allowance | None = None

    def admit(self, request: Request) -> None:
        """Count an attempt that is about to be sent. No budget ever refuses a draft."""
        if self.allowance and request.purpose != "draft":
            self.allowance.take(1, _estimate(request))
        self.calls += 1

    def count(self, model: str, request: Request, answer: Answer) -> None:
        """Count what an admitted attempt came back with."""
        is_check = request.purpose != "draft"
        self.calls += answer.calls - 1
        self.notes += answer.notes
        self.charge(model, answer.usage, is_check=is_check)
        if self.allowance and is_check:
            reported = answer.usage.input_tokens + answer.usage.output_tokens
            taken = _estimate(request)
            spent = reported or taken + len(answer.content) // _CHARACTERS_PER_TOKEN
            self.allowance.correct(answer.calls - 1, spent - taken)

    def charge(self, model: str, usage: Usage, *, is_check: bool) -> None:
        """Add tokens, to be priced as this model's."""
        self.usage += usage
        self.charges.append(Charge(model, usage, is_check))


def _estimate(request: Request) -> int:
    """Calls go out side by side, so each is reckoned at its prompt until its usage is known."""
    return sum(len(text_of(message)) for message in request.messages) // _CHARACTERS_PER_TOKEN
