"""Convert a provider's errors to `ModelError`, and quote its words only where that is safe.

Some servers quote what the model wrote, such as a tool call that did not parse. So the words are
passed on only when the error is known to be about the request, and was made before any answer.
"""

import re
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from time import time
from typing import Any

import httpx2

from guardrail.base.errors import ModelError
from guardrail.values.request import Request

TOO_LONG, NO_QUOTA = "context_length_exceeded", "insufficient_quota"

_STATUSES = {
    **dict.fromkeys((TOO_LONG, "invalid_request_error", "invalid_prompt"), 400),
    **dict.fromkeys((NO_QUOTA, "rate_limit_exceeded", "rate_limit_error"), 429),
    **{"authentication_error": 401, "billing_error": 402, "permission_error": 403},
    **{"not_found_error": 404, "request_too_large": 413, "overloaded_error": 529},
}
"""OpenAI's codes and Anthropic's types of error, with the status that each has outside a stream."""
_SAYS_TOO_LONG = re.compile(
    r"(?:this model's )?maximum context length|(?:prompt|input) is too long"
    r"|(?:the )?(?:request|input)[\w ()]{0,40} exceeds the|your input exceeds the context",
    re.IGNORECASE,
)
_REQUEST_CODES = re.compile(
    r"context_length_exceeded|invalid_(?:json_schema|function_parameters|value|type|image\w*)"
    r"|(?:unsupported|unknown|missing_required)_(?:parameter|value)|\w+_(?:above_max|below_min)\w*"
)
_ABOUT_A_SETTING = re.compile(
    r"invalid (?:json )?schema|\W?(?:max_\w*tokens|temperature|top_[pk])\b"
    r"|(?:messages|system|tools|tool_choice|thinking|output_config)[\w.]*: ",  # Anthropic's paths
    re.IGNORECASE,
)
_QUOTES_MODEL = re.compile(r"failed_generation|(?:reasoning_content|thinking)\\*['\"]:")
_FRAMING = ("content-length", "content-encoding", "transfer-encoding")
_SHORTEST_KEY = 6  # a shorter one is a stand-in such as "test", which may be a word of the error
_HINTS = {401: "; check the key", 404: "; check the model's name and base_url"}


def without_key(response: httpx2.Response, key: str) -> httpx2.Response:
    """Copy an error response without the key, which some servers quote."""
    headers = {k: v for k, v in response.headers.items() if k not in _FRAMING}
    text = response.text.replace(key, "[key]") if len(key) >= _SHORTEST_KEY else response.text
    return httpx2.Response(response.status_code, headers=headers, content=text.encode())


def error_in(response: httpx2.Response) -> dict[str, Any]:
    try:
        return fields_of(response.json())
    except (ValueError, RecursionError):
        return {}


def status_error(name: str, response: httpx2.Response, request: Request) -> ModelError:
    """Convert a response with an error status."""
    status, fields, detail = response.status_code, error_in(response), response.text
    said = str(fields.get("message", detail))
    code = _matching(r"[a-z_]{3,40}", fields.get("code"))
    # Anthropic has no `param`, and begins its message with the field.
    param = _matching(r"[\w.\[\]-]{1,200}", fields.get("param") or _field_in(said, request))
    message = f"{name} answered with status {status}{f' ({code})' if code else ''}"
    code = TOO_LONG if _SAYS_TOO_LONG.match(said) else code
    is_about_the_request = (
        _REQUEST_CODES.fullmatch(code or "")
        or _ABOUT_A_SETTING.match(said)
        or (param and _is_setting(param, request))
    )
    # Only a draft's error is safe: other requests contain model text, which it may quote.
    is_safe = request.purpose == "draft" and not request.withheld_turns
    is_safe = is_safe and status in (400, 413, 422) and not _QUOTES_MODEL.search(detail)
    if is_about_the_request and is_safe:
        message, code = f"{message}: {said[:500]}", code or "invalid_request"
        return ModelError(message, status=status, code=code, param=param, detail=detail[:2000])
    return failure(message + _HINTS.get(status, ""), status, code, detail, response.headers)


def library_error(name: str, error: Exception, code: str | None = None) -> ModelError:
    """Convert what any client library raised. Its message goes in `detail` alone."""
    kind = type(error).__name__
    in_stream, known = status_of(getattr(error, "body", None))
    code, detail = code or known, f"{kind}: {error}"[:2000]
    # Google's status is on the error that it wraps.
    if status := _status(error) or _status(error.__cause__) or in_stream or (code and 400):
        headers = getattr(getattr(error, "response", None), "headers", None)
        return failure(f"{name} answered with status {status}", status, code, detail, headers)
    is_passing = getattr(error, "is_retryable", False) or any(
        word in base.__name__ for base in type(error).__mro__ for word in ("Connect", "Timeout")
    )
    return ModelError(f"{name} raised {kind}", retryable=is_passing, detail=detail)


def failed_reply(message: str, reply: bytes, error: object = None) -> ModelError:
    """Report a failure inside a reply of status 200, with the error's own status if it has one."""
    status, code = status_of(error)
    message += f" ({code})" if code else ""
    return failure(message, status or 502, code, reply[:2000].decode(errors="replace"))


def failure(
    message: str, status: int, code: object, detail: str, headers: Mapping[str, str] | None = None
) -> ModelError:
    """Make an error that does not quote the provider."""
    return ModelError(
        message + ": the prompt does not fit its context window" * (code == TOO_LONG),
        status=status,
        code=str(code) if code in (TOO_LONG, NO_QUOTA) else None,
        retryable=(status in (408, 409, 429) or status >= 500) and code not in (TOO_LONG, NO_QUOTA),
        retry_after=retry_after(headers or {}),
        detail=detail[:2000],
    )


def status_of(error: object) -> tuple[int | None, str | None]:
    """Return the status and the known code of an error that came without a status of its own."""
    fields = fields_of(error)
    names = [str(fields.get("code")), str(fields.get("type"))]
    if _SAYS_TOO_LONG.match(str(fields.get("message"))):
        names.insert(0, TOO_LONG)
    code = next((name for name in names if name in _STATUSES), None)
    if re.fullmatch(r"[45]\d\d", str(fields.get("code"))):  # as OpenRouter and vLLM send it
        return int(str(fields["code"])), code
    return _STATUSES.get(code or ""), code


def fields_of(body: object) -> dict[str, Any]:
    match body:
        case [first, *_] | {"error": dict(first)}:  # Gemini sends a list
            return fields_of(first)
    return body if isinstance(body, dict) else {}


def retry_after(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if number := _matching(r"\d+(\.\d*)?|\.\d+", headers.get(name)):
            return float(number) / per_second
    try:
        return max(parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time(), 0)
    except ValueError:
        return None


def _field_in(message: str, request: Request) -> str | None:
    field, colon, _ = message.partition(": ")
    return field if colon and _is_setting(field, request) else None


def _is_setting(path: str, request: Request) -> bool:
    name, own = re.split(r"[.\[]", path)[0], request.params.get("anthropic")
    return name in request.params or (isinstance(own, Mapping) and name in own)


def _status(error: object) -> int | None:
    candidates = (
        getattr(error, "status_code", None),
        getattr(getattr(error, "response", None), "status_code", None),
        getattr(error, "code", None),
    )
    return next((code for code in candidates if isinstance(code, int) and 400 <= code < 600), None)


def _matching(pattern: str, value: object) -> str | None:
    return value if isinstance(value, str) and re.fullmatch(pattern, value) else None
