"""The blocks ``prices`` and ``budget``."""

from collections.abc import Iterable, Mapping
from typing import Self

from pydantic import Field, model_validator

from guardrail.base.options import Number, Options, Problem, Whole
from guardrail.detectors.meter import Charge
from guardrail.values.answer import Usage
from guardrail.values.decision import Cost


class Price(Options):
    """What a million of a model's tokens cost, in any one currency."""

    input: Number = Field(ge=0)
    output: Number = Field(ge=0)
    cached_input: Number | None = Field(None, ge=0)
    """For input that the provider read from its cache. By default the same as input."""

    def of(self, usage: Usage) -> float:
        cached = min(usage.cached_tokens, usage.input_tokens)
        fresh = (usage.input_tokens - cached) * self.input
        reused = cached * (self.input if self.cached_input is None else self.cached_input)
        return (fresh + reused + usage.output_tokens * self.output) / 1e6


class Cap(Options):
    """The most that checks may spend. Drafts do not count."""

    calls: Whole | None = Field(None, ge=0)
    tokens: Whole | None = Field(None, ge=0)
    """Input and output together."""

    @model_validator(mode="after")
    def _is_not_empty(self) -> Self:
        if self.calls is None and self.tokens is None:
            raise Problem("give calls, tokens or both, as in {calls: 6}")
        return self

    def __str__(self) -> str:
        return " and ".join(f"{most:,} {unit}" for unit, most in self if most is not None)


class Budget(Options):
    """Caps for one request, and for all of a guard's requests in a minute, hour or day of UTC."""

    request: Cap | None = None
    minute: Cap | None = None
    hour: Cap | None = None
    day: Cap | None = None


def cost_of(charges: Iterable[Charge], prices: Mapping[str, Price]) -> Cost:
    """Every model that is charged must have a price."""
    amounts = [(each.is_check, prices[each.model].of(each.usage)) for each in charges]
    return Cost(
        draft=sum(amount for is_check, amount in amounts if not is_check),
        checks=sum(amount for is_check, amount in amounts if is_check),
    )
