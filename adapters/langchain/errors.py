"""Convert provider errors to the guard's, and make those subclass LangChain's error types.

LangChain's retries and typed fallbacks depend on those types ("kinds"), and retry any other error.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from langchain_core import exceptions as kinds

from guardrail.base.errors import GuardrailError, InputError, ModelError

from ..http_errors import TOO_LONG, library_error

_BY_STATUS: dict[int, type[Exception]] = {
    401: kinds.ModelAuthenticationError,
    403: kinds.ModelPermissionDeniedError,
    404: kinds.ModelNotFoundError,
    408: kinds.ModelTimeoutError,
    429: kinds.ModelRateLimitError,
    504: kinds.ModelTimeoutError,
}


def model_error(name: str, error: Exception) -> GuardrailError:
    """Convert a provider's exception. Its message may quote the model, so it goes in `detail`."""
    code = TOO_LONG if isinstance(error, kinds.ContextOverflowError) else None
    return with_kind(library_error(name, error, code), kind_of(error))


def kind_of(error: Exception) -> type[Exception] | None:
    """Return the most specific LangChain model error type that the error inherits from."""
    own = (base for base in type(error).__mro__ if base.__module__ == kinds.__name__)
    return next((base for base in own if issubclass(base, kinds.ModelError)), None)


def failure_kind(error: ModelError) -> type[Exception] | None:
    """Return the LangChain error type to keep when the guard re-raises a draft's failure."""
    is_passing = error.retryable and error.status is None
    return kind_of(error) or (kinds.ModelAPIError if is_passing else None)


def with_kind(error: GuardrailError, kind: type[Exception] | None) -> GuardrailError:
    """The same error, as an instance of `kind` too."""
    if kind is None or kind_of(error):
        return error
    return _build(type(error), kind, error.args, vars(error))


@contextmanager
def langchain_kinds() -> Iterator[None]:
    """Re-raise each `GuardrailError` from the block with the matching LangChain error type."""
    try:
        yield
    except GuardrailError as error:
        raise with_kind(error, _matching(error)).with_traceback(error.__traceback__) from None


def _matching(error: GuardrailError) -> type[Exception]:
    if isinstance(error, InputError):
        return kinds.ModelInvalidRequestError
    if isinstance(error, ModelError) and error.status:
        usual = kinds.ModelAPIError if error.status >= 500 else kinds.ModelInvalidRequestError
        return _BY_STATUS.get(error.status, usual)
    return kinds.ModelError  # which is not retried


def _build(ours: type, kind: type, args: tuple[Any, ...], fields: dict[str, Any]) -> GuardrailError:
    both = _both(ours, kind)
    error = both.__new__(both, *args)
    vars(error).update(fields)
    return error


@cache
def _both(ours: type, kind: type) -> type[GuardrailError]:
    def reduce(error: GuardrailError) -> tuple[Any, ...]:  # pickle cannot find the class by name
        return _build, (ours, kind, error.args, vars(error))

    return type(ours.__name__, (ours, kind), {"__module__": ours.__module__, "__reduce__": reduce})
