"""What an upstream's failure means, whichever client library reports it."""

import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any

CAPS = ("max_tokens", "max_completion_tokens")

# Frameworks send these for the model that they assume, which may not be the policy's.
_HINTS = ("reasoning_effort", "verbosity")
# Settings that some models reject, and that an answer can do without.
_OPTIONAL = ("temperature", "top_logprobs", "logprobs", "seed", "n", "stream_options", *_HINTS)
_UNSUPPORTED = re.compile(
    r"unsupported|(?:not|n't) (?:\w+ )?(?:support|enabled|allowed|permitted)|unrecogni[sz]ed"
    r"|unknown[ _](?:name|field|param|arg|key)|unexpected (?:key|field)|extra_forbidden|deprecated",
    re.IGNORECASE,
)
_OUT_OF_RANGE = re.compile(
    r"above_max|below_min|too (?:large|long)|context|exceed|at most|(?:greater|less|more) than"
    r"|\babove\b|\brange\b|\d [<>] \d",
    re.IGNORECASE,
)
_TOO_LONG = re.compile(
    r"(?:this model's )?maximum context length|(?:prompt|input) is too long"
    r"|(?:the )?(?:request|input)[\w ()]{0,40} exceeds the",
    re.IGNORECASE,
)
_CONDITIONAL = re.compile(
    r"\b(?:when|while|if|unless|both|together|combination|without"
    r"|with (?!th(?:is|e) (?:\w+ )?model))\b",
    re.IGNORECASE,
)


def is_retryable(status: int, code: object = None) -> bool:
    return (status in (408, 409, 429) or status >= 500) and code != "insufficient_quota"


def is_too_long(complaint: str) -> bool:
    """Whether it starts by saying that the prompt does not fit the model's context window."""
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


def rejected_param(complaint: str, sent: Mapping[str, Any], param: str | None = None) -> str | None:
    """The optional setting that the upstream takes from nobody, if that is its complaint."""
    key = unsupported(complaint, sent, param)
    return key if key and key not in CAPS and holds_for_all(complaint, sent[key]) else None


def unsupported(complaint: str, sent: Mapping[str, Any], param: str | None = None) -> str | None:
    """The optional setting or token cap that a complaint calls unsupported, in so many words.

    A value that is merely wrong is the caller's mistake, and must not change later requests.
    """
    complaint = complaint.replace("\\n", " ")
    if _OUT_OF_RANGE.search(complaint) or not _UNSUPPORTED.search(complaint):
        return None
    named = [param] if param else re.findall(r"\w+", complaint)
    known = (key for key in named if key in _OPTIONAL + CAPS and key in sent)
    return next((key for key in known if _is_sane(key, sent[key])), None)


def holds_for_all(complaint: str, value: object) -> bool:
    """False if the complaint is about this value, or about another setting beside it."""
    names_value = re.search(rf"(?<![\w.]){re.escape(str(value))}(?!\.?\w)", complaint)
    is_echo = "extra_forbidden" in complaint  # pydantic quotes the input of any unknown field
    is_about_value = names_value and not is_echo and "only the default" not in complaint.lower()
    return not (is_about_value or _CONDITIONAL.search(complaint))


def _is_sane(key: str, value: object) -> bool:
    if key in _HINTS:
        return isinstance(value, str)
    if key == "stream_options":
        return isinstance(value, dict)
    if key == "temperature":
        return isinstance(value, int | float) and 0 <= value <= 2
    return isinstance(value, int) and (key == "seed" or value > 0)
