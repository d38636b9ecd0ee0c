"""The settings blocks of a policy: `limits`, `audit`, `review`, `prices` and `budget`."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from guardrail.base.options import Number, Options, Problem, Whole, one_of
from guardrail.inquiry import Charge
from guardrail.values.answer import Usage
from guardrail.values.decision import Cost
from guardrail.values.model import HttpUrl, Variable

Store = Literal["text", "digests"]


class Limits(Options):
    concurrency: Whole = Field(16, ge=1)
    """Probes in flight for one decision."""
    retries: Whole = Field(2, ge=0, le=10)
    """Further attempts at a call that failed with a transient error."""
    prompt_chars: Whole = Field(400_000, ge=1)
    """Characters of text in all of a request's messages."""
    image_bytes: Whole = Field(20_000_000, ge=1)
    """The size of each image."""
    pending_checks: Whole = Field(1000, ge=1)
    """In monitor mode, the checks that may wait or run. Further ones are dropped."""
    concurrent_checks: Whole = Field(16, ge=1)
    """In monitor mode, the checks that run at a time."""


class AuditSettings(Options):
    url: str = "sqlite:///guardrail.db"
    """A SQLAlchemy URL for SQLite or PostgreSQL. GUARDRAIL_AUDIT_URL overrides it."""
    store: Annotated[Store, one_of("way to store", Store)] = "text"
    """digests keeps no text or image, only proof of what they were."""
    redactor: str | None = None
    """module:function, from text to text, applied to everything that is stored."""


class Webhook(Options):
    url: HttpUrl
    secret_env: Variable = "GUARDRAIL_WEBHOOK_SECRET"
    """The environment variable that holds the signing key."""


class ReviewSettings(Options):
    spot_check: Number = Field(0, ge=0, le=1)
    """The share of all decisions that is drawn at random for a person to label."""
    webhook: Webhook | None = None
    """Where the outcome of each escalation to a person is sent."""


class Price(Options):
    """What a million of a model's tokens cost, in any one currency."""

    input: Number = Field(ge=0)
    output: Number = Field(ge=0)
    cached_input: Number | None = Field(None, ge=0)
    """For input that the provider read from its cache. By default the same as input."""
    cache_write: Number | None = Field(None, ge=0)
    """For input that the provider wrote to its cache. By default the same as input."""

    def of(self, usage: Usage) -> float:
        read = min(usage.cached_tokens, usage.input_tokens)
        written = min(usage.cache_write_tokens, usage.input_tokens - read)
        return (
            (usage.input_tokens - read - written) * self.input
            + read * (self.input if self.cached_input is None else self.cached_input)
            + written * (self.input if self.cache_write is None else self.cache_write)
            + usage.output_tokens * self.output
        ) / 1e6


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
    """Sum the charges into a `Cost`. Every model that was charged must have a price."""
    amounts = [(each.is_check, prices[each.model].of(each.usage)) for each in charges]
    return Cost(
        draft=sum(amount for is_check, amount in amounts if not is_check),
        checks=sum(amount for is_check, amount in amounts if is_check),
    )
