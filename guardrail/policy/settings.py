"""The blocks of a policy that are not rules or detectors."""

from typing import Annotated, Literal

from pydantic import Field

from guardrail.base.options import Number, Options, Whole, one_of
from guardrail.values.model_spec import HttpUrl, Variable
from guardrail.values.model_spec import ModelSpec as ModelSpec

Store = Literal["text", "digests"]


class Limits(Options):
    concurrency: Whole = Field(16, ge=1)
    """Probes in flight for one decision."""
    retries: Whole = Field(2, ge=0, le=10)
    """Further attempts at a call that failed for a passing reason."""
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
