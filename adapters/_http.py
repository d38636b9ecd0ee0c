"""What an upstream's failure means, whichever client library reports it."""

import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any

# Settings that some models reject, and that an answer can do without.
_OPTIONAL = (
    "max_completion_tokens",
    "max_tokens",
    "temperature",
    "top_logprobs",
    "logprobs",
    "seed",
    "n",
)
_OUT_OF_RANGE = re.compile(r"above_max|below_min|too (?:large|long)|context|exceed")


def is_retryable(status: int, code: object = None) -> bool:
    return (status in (408, 409, 429) or status >= 500) and code != "insufficient_quota"


def retry_after(headers: Mapping[str, str]) -> float | None:
    value = headers.get("retry-after", "")
    try:
        is_number = re.fullmatch(r"[\d.]+", value)
        seconds = (
            float(value) if is_number else parsedate_to_datetime(value).timestamp() - time.time()
        )
    except ValueError:
        return None
    return max(seconds, 0)


def rejected_param(complaint: str, sent: Mapping[str, Any], param: str | None = None) -> str | None:
    """The optional setting that the upstream does not take, if that is its complaint.

    A value that is merely out of range is the caller's mistake, and must not change later requests.
    """
    complaint = complaint.replace("\\n", " ")
    if _OUT_OF_RANGE.search(complaint):
        return None
    named = [param] if param in _OPTIONAL else re.findall(r"\w+", complaint)
    return next((k for k in named if k in _OPTIONAL and k in sent and _is_sane(k, sent[k])), None)


def _is_sane(key: str, value: object) -> bool:
    if key == "temperature":
        return isinstance(value, int | float) and 0 <= value <= 2
    return isinstance(value, int) and (key == "seed" or 0 < value < 100_000)
