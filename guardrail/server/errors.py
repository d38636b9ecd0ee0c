"""Failures as responses, in the shape that OpenAI's or Anthropic's clients read."""

import logging
import math
import traceback
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import Scope

from guardrail.base.errors import AuditError, GuardrailError, InputError, ModelError
from guardrail.text.words import well_formed

ACTION_HEADER = "x-guardrail-action"
DECISION_HEADER = "x-guardrail-decision"

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}

log = logging.getLogger("guardrail.server")


class Rejected(HTTPException):
    """A request that the gateway turns down. `code` is for programs, the message for people."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        headers: Mapping[str, str] | None = None,
        param: str | None = None,
    ) -> None:
        super().__init__(status, message, headers)
        self.code, self.param = code, param

    @property
    def fields(self) -> dict[str, str | None]:
        kind = "invalid_request_error" if self.status_code < 500 else "server_error"
        message = well_formed(self.detail)
        return {"message": message, "type": kind, "param": self.param, "code": self.code}

    @property
    def for_anthropic(self) -> dict[str, Any]:
        """The body in Anthropic's shape, which is also its error event."""
        otherwise = "invalid_request_error" if self.status_code < 500 else "api_error"
        kind = _ANTHROPIC_TYPES.get(self.status_code, otherwise)
        return {"type": "error", "error": self.fields | {"type": kind}}


class UpstreamFailed(Rejected):
    """The model gave no draft. If the guard already retried, the client is told not to."""

    def __init__(self, error: ModelError, *, was_retried: bool) -> None:
        headers = {DECISION_HEADER: error.decision_id} if error.decision_id else {}
        if was_retried:
            headers["x-should-retry"] = "false"
        if error.retry_after is not None and math.isfinite(
            milliseconds := 1000 * error.retry_after
        ):
            headers["retry-after"] = str(math.ceil(error.retry_after))
            headers["retry-after-ms"] = str(math.ceil(milliseconds))
        status = error.status if error.status and 400 <= error.status < 600 else 502
        super().__init__(status, error.code or "upstream_error", str(error), headers, error.param)


def as_rejected(error: Exception) -> Rejected:
    """Convert an error to one that is safe to show the caller, and log any internal details."""
    match error:
        case Rejected():
            return error
        case HTTPException():
            code = HTTPStatus(error.status_code).name.lower()
            return Rejected(error.status_code, code, error.detail, error.headers)
        case InputError():
            return Rejected(400, "invalid_input", str(error))
        case AuditError():
            log.error("%s", error)
            message = "the audit log is unavailable, so the request failed. Try again later."
            return Rejected(503, "audit_unavailable", message, {"retry-after": "1"})
    log.error("a request failed: %s", loggable(error))
    return Rejected(500, "internal_error", "the gateway failed. Its log has the cause.")


def error_response(error: Exception, scope: Scope) -> JSONResponse:
    rejected = as_rejected(error)
    body = rejected.for_anthropic if "/v1/messages" in scope["path"] else {"error": rejected.fields}
    return JSONResponse(body, rejected.status_code, rejected.headers)


def loggable(error: Exception) -> str:
    """Describe an error for the log. Other libraries' messages may quote a model, so omit them."""
    if isinstance(error, GuardrailError):
        return str(error)
    return "".join([f"{type(error).__name__} at\n", *traceback.format_tb(error.__traceback__)])
