"""The errors that the package raises. None of them carries the text of a draft or a probe."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from difflib import get_close_matches


class GuardrailError(Exception):
    """The base class of every error that this package raises."""


class PolicyError(GuardrailError):
    """The policy cannot work as written, or something that it needs is missing.

    That may be an API key, an extra that is not installed, or a model to act as the judge.
    """


class InputError(GuardrailError):
    """The caller's question, passages, image or file cannot be used."""


class AuditError(GuardrailError):
    """The audit log could not be read or written. No answer was released."""


class CheckFailed(GuardrailError):
    """Raise this in a custom detector or checker that cannot measure an answer.

    The guard catches it and takes the policy's `on_error` action. The message reaches the caller
    in `Decision.error`, so it must not quote the model.
    """


@dataclass(eq=False, repr=False)
class ModelError(GuardrailError):
    """A call to a model failed. A guard raises it when there is no draft to check.

    A custom `Model` raises it to report a failure. If the `prepare()` of a model or a detector
    fails, the status is 503, no call is made, and the next request tries again.

    Attributes:
        message: What the caller is told. It must not quote the model.
        status: The provider's HTTP status, if there was one.
        retryable: Whether the guard should try the call again.
        retry_after: The seconds that the provider asked the caller to wait.
        detail: The provider's own words. They may quote the model, so only the audit log has them.
        decision_id: The decision under which the audit log has the failure.
        code: The provider's error code, if it refused the request itself.
        param: The parameter that the provider refused.
        calls: How many requests to the provider the failed call took.
    """

    message: str
    _: KW_ONLY
    status: int | None = None
    retryable: bool = False
    retry_after: float | None = None
    detail: str | None = None
    decision_id: str | None = None
    code: str | None = None
    param: str | None = None
    calls: int = 1

    def __post_init__(self) -> None:
        self.args = (self.message,)


@dataclass(eq=False, repr=False)
class NotCertified(GuardrailError):
    """The labelled rows do not show that the policy keeps to the target error rate.

    Attributes:
        message: What fell short, and what to do about it.
        max_error: The lowest target that the rows do support, or None if they support none.
        coverage: The share of answers that would be served at `max_error`.
        more_rows: About how many more rows would reach the target, or None if none would.
    """

    message: str
    max_error: float | None = None
    coverage: float | None = None
    more_rows: int | None = None

    def __post_init__(self) -> None:
        self.args = (self.message,)


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import inside the block into an error that gives the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise PolicyError(
            f"{purpose} needs {error.name}, which is not installed. "
            f'Run: pip install "uncertainty-guardrail[{extra}]"'
        ) from None


def unknown(kind: str, name: object, valid: Iterable[str]) -> str:
    """Say that `name` is no known `kind`, with the nearest valid name or else all of them."""
    names = list(valid)
    nearest = get_close_matches(str(name).lower(), names, n=1)
    hint = f'Did you mean "{nearest[0]}"?' if nearest else f"Choose from: {', '.join(names)}."
    return f'unknown {kind} "{name}". {hint}'
