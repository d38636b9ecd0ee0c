"""The errors that the package raises. None of them carries the text of a draft or a probe."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class GuardrailError(Exception):
    """The base of all errors here."""


class PolicyError(GuardrailError):
    """The policy, or something that it needs, cannot work as written."""


class InputError(GuardrailError):
    """The caller's question, image or file cannot be used."""


class AuditError(GuardrailError):
    """The audit log could not be read or written. No answer was released."""


class CheckFailed(GuardrailError):
    """Raised by a detector that cannot measure. The decision gets the policy's ``on_error``.

    The message reaches the caller, so it must not quote the model.
    """


class ModelError(GuardrailError):
    """A call to a model failed.

    ``status`` is the upstream's HTTP status, if there was one. ``detail`` may quote the model, so
    it goes to the audit log only, under ``decision_id``. ``code`` and ``param`` are the upstream's
    own, where it refused the request itself. ``calls`` are the upstream requests that it took.
    """

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        retryable: bool = False,
        retry_after: float | None = None,
        detail: str | None = None,
        decision_id: str | None = None,
        code: str | None = None,
        param: str | None = None,
        calls: int = 1,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retryable = retryable
        self.retry_after = retry_after
        self.detail = detail
        self.decision_id = decision_id
        self.code = code
        self.param = param
        self.calls = calls


class NotCertified(GuardrailError):
    """The rows do not show that the policy keeps to the target.

    ``max_error`` is the lowest target that they do support, at ``coverage``. ``more_rows`` is about
    how many more would reach the one asked for. Each is None if there is no such thing.
    """

    def __init__(
        self,
        message: str,
        max_error: float | None = None,
        coverage: float | None = None,
        more_rows: int | None = None,
    ) -> None:
        super().__init__(message)
        self.max_error = max_error
        self.coverage = coverage
        self.more_rows = more_rows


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
    """Say that ``name`` is no known ``kind``, with the nearest valid name or else all of them."""
    names = list(valid)
    nearest = get_close_matches(str(name).lower(), names, n=1)
    hint = f'Did you mean "{nearest[0]}"?' if nearest else f"Choose from: {', '.join(names)}."
    return f'unknown {kind} "{name}". {hint}'
