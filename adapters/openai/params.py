"""Fit a request's settings to what a model takes, without one caller's mistake reaching another."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from guardrail.values.request import Request
from guardrail.values.tools import for_probe

from ..http_errors import CAPS, holds_for_all, unsupported

_THINKING_TOKENS = 4096
_ANSWER_FORM = re.compile(
    r"tools|tool_choice|parallel_tool_calls|max_tool_calls|functions|function_call"
    r"|response_format|text|structured_outputs|guided_\w+|grammar|json_schema|regex|ebnf"
    r"|stop(?:_\w+)?|max_output_tokens|min_tokens|logit_bias|\w+_penalty"
    r"|prediction|modalities|audio|instructions|previous_response_id"
)
"""The settings that say what the application's answer looks like, in OpenAI's API and its copies.

An aside, such as the judge's call, asks for something else, so it takes no default for these.
"""


@dataclass
class Quirks:
    """What has been learned about one model."""

    unsupported: set[str] = field(default_factory=set)
    thinks: bool = False
    """It spends tokens on reasoning before any text."""


class Params:
    """The settings of one call, which change as the upstream complains."""

    def __init__(
        self, defaults: Mapping[str, Any], request: Request, quirks: Quirks, way: Mapping[str, Any]
    ) -> None:
        """``way`` holds the settings for a stream, over which the request has no say."""
        if request.purpose != "draft":
            defaults = for_probe(defaults)
        if request.purpose == "aside":
            defaults = {key: v for key, v in defaults.items() if not _ANSWER_FORM.fullmatch(key)}
        has_cap = any(request.params.get(cap) is not None for cap in CAPS)
        self._wanted = {
            **{key: value for key, value in defaults.items() if not (has_cap and key in CAPS)},
            **{key: v for key, v in request.params.items() if not (key in CAPS and v is None)},
            **way,
        }
        self._purpose, self._quirks = request.purpose, quirks
        self._refused = set(quirks.unsupported)
        self._for_everyone: set[str] = set()
        self._has_room = quirks.thinks and request.purpose == "aside"

    def current(self) -> dict[str, Any]:
        params = {key: value for key, value in self._wanted.items() if key not in self._refused}
        if "logprobs" in self._refused:
            params.pop("top_logprobs", None)
        for cap, other in (CAPS, CAPS[::-1]):
            if cap in self._wanted and cap in self._refused:
                params.setdefault(other, self._wanted[cap])
        if self._has_room:
            params |= {cap: params[cap] + _THINKING_TOKENS for cap in CAPS if cap in params}
        return params

    def adapt(self, complaint: str, param: str | None) -> bool:
        """Change the settings to meet a complaint. False if that cannot be done."""
        sent = self.current()
        clashing = ("temperature", "top_p")
        if self._purpose != "draft" and all(key in sent and key in complaint for key in clashing):
            self._refused.add("top_p")  # the temperature is the guard's, so the clash is too
            return True
        key = unsupported(complaint, sent, param)
        if key is None and self._purpose != "draft":  # these two are the guard's, to do without
            named = {param} if param else set(re.findall(r"\w+", complaint))
            ours = named & sent.keys() & {"temperature", "seed"}
            self._refused |= ours
            return bool(ours)
        if key is None or (key in CAPS and not self._refused.isdisjoint(CAPS)):
            return False
        self._refused.add(key)
        if holds_for_all(complaint, sent[key]):
            self._for_everyone.add(key)
        return True

    def make_room(self) -> bool:
        """Raise a cap that went on thinking. Only a cap that the guard chose may be raised."""
        if self._has_room or self._purpose != "aside" or self._wanted.keys().isdisjoint(CAPS):
            return False
        self._has_room = True
        return True

    def worked(self) -> None:
        """Remember the changes only now: a complaint can quote whatever a caller made up."""
        self._quirks.unsupported |= self._for_everyone
        self._quirks.thinks |= self._has_room

    def notes(self, model: str) -> tuple[str, ...]:
        left_out = sorted(self._wanted.keys() - self.current().keys() - set(CAPS))
        return tuple(f"{model} rejects {key}, so it was left out" for key in left_out)
