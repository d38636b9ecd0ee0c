"""Interpret a provider's HTTP errors, whichever client library reports them."""

import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

_TOO_LONG = re.compile(
    r"(?:this model's )?maximum context length|(?:prompt|input) is too long"
    r"|(?:the )?(?:request|input)[\w ()]{0,40} exceeds the",
    re.IGNORECASE,
)


def is_retryable(status: int, code: object = None) -> bool:
    return (status in (408, 409, 429) or status >= 500) and code != "insufficient_quota"


def is_too_long(complaint: str) -> bool:
    """Whether an error message starts by saying that the prompt exceeds the context window."""
    return bool(_TOO_LONG.match(complaint))


def retry_after(headers: Mapping[str, str]) -> float | None:
    if re.fullmatch(r"\d+(\.\d+)?", milliseconds := headers.get("retry-after-ms", "")):
        return float(milliseconds) / 1000
    value = headers.get("retry-after", "")
    try:
        is_number = re.fullmatch(r"[\d.]+", value)
        seconds = (
            float(value) if is_number else parsedate_to_datetime(value).timestamp() - time.time()
        )
    except ValueError:
        return None
    return max(seconds, 0)
