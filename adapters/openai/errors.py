"""Convert an API's error status to a `ModelError`, quoting its message only where safe.

Some servers quote what the model wrote, such as a tool call that did not parse. So the words are
passed on only when the error is known to be about the request, and was made before any answer.
"""

import re

import openai

from guardrail.base.errors import ModelError
from guardrail.values.request import Request

from ..http_errors import is_retryable, is_too_long, retry_after

_CONTEXT_CODE = "context_length_exceeded"
_REQUEST_CODES = re.compile(
    r"context_length_exceeded|invalid_(?:json_schema|function_parameters|value|type|image\w*)"
    r"|(?:unsupported|unknown|missing_required)_(?:parameter|value)|\w+_(?:above_max|below_min)\w*"
)
_ABOUT_A_SETTING = re.compile(
    r"invalid (?:json )?schema|\W?(?:max_\w*tokens|temperature|top_[pk])\b", re.IGNORECASE
)
_QUOTES_MODEL = re.compile(r"failed_generation|reasoning_content['\"]: |thinking['\"]: ")
_HINTS = {401: "; check the key", 404: "; check the model's name and base_url"}


def status_error(name: str, error: openai.APIStatusError, request: Request) -> ModelError:
    status, fields = error.status_code, _fields(error.body)
    said = str(fields.get("message", error.body))
    for header in ("authorization", "api-key"):
        if key := error.request.headers.get(header, "").removeprefix("Bearer "):
            said = said.replace(key, "[key]")
    code = _matching(r"[a-z_]{3,40}", fields.get("code"))
    param = _matching(r"[\w.\[\]-]{1,200}", fields.get("param"))
    message = f"{name} answered with status {status}{f' ({code})' if code else ''}"
    if _is_about(request, error, said, code, param):
        code = _CONTEXT_CODE if is_too_long(said) else code or "invalid_request"
        return ModelError(f"{message}: {said[:500]}", status=status, code=code, param=param)
    if request.purpose != "draft" and (code == _CONTEXT_CODE or is_too_long(said)):
        message = (
            f"{name} answered with status {status}: the prompt does not fit its context window"
        )
        return ModelError(message, status=status, code=_CONTEXT_CODE, detail=said[:2000])
    return ModelError(
        message + _HINTS.get(status, ""),
        status=status,
        retryable=is_retryable(status, code),
        retry_after=retry_after(error.response.headers),
        detail=said[:2000],
    )


def _is_about(
    request: Request, error: openai.APIStatusError, said: str, code: str | None, param: str | None
) -> bool:
    # Only a draft's error is safe: other requests contain model text, which it may quote.
    if request.purpose != "draft" or error.status_code not in (400, 413, 422):
        return False
    names_a_setting = param and re.split(r"[.\[]", param)[0] in request.params
    is_known = is_too_long(said) or _ABOUT_A_SETTING.match(said)
    return not _QUOTES_MODEL.search(str(error.body)) and bool(
        _REQUEST_CODES.fullmatch(code or "") or names_a_setting or is_known
    )


def _fields(body: object) -> dict[str, object]:
    match body:
        case [first, *_] | {"error": dict(first)}:  # Gemini sends a list
            return _fields(first)
    return body if isinstance(body, dict) else {}


def _matching(pattern: str, value: object) -> str | None:
    return value if isinstance(value, str) and re.fullmatch(pattern, value) else None
