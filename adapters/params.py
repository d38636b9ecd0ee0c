"""Fit a request's settings to what a model accepts, whichever client library calls it.

A setting that the provider refuses is left out and the call is repeated. One caller's mistake
never changes another caller's request.
"""

import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias
from uuid import NAMESPACE_OID, uuid5

from guardrail.base.errors import ModelError
from guardrail.values.answer import Answer, Usage
from guardrail.values.request import Message, Request
from guardrail.values.tools import for_probe

Send: TypeAlias = Callable[[Any], object]
"""Takes the next piece or chunk of a stream."""

CAPS = ("max_tokens", "max_completion_tokens")
TOKEN_LIMITS = (*CAPS, "max_output_tokens", "num_predict", "max_new_tokens")
"""The chat API's names for the token cap, and then those of other APIs."""
THOUGHTS = "thinking_blocks"
"""Claude's thinking in a message. As a setting, it says to send that, unless it is refused."""

_THINKING_TOKENS = 4096
_ANSWER_FORM = re.compile(
    r"tools|tool_choice|tool_config|parallel_tool_calls|max_tool_calls|functions|function_call"
    r"|response_(?:format|mime_type|schema|json_schema)|format|text|output_config"
    r"|ls_structured_output_format|structured_outputs|guided_\w+|grammar|json_schema|regex|ebnf"
    r"|stop(?:_\w+)?|max_output_tokens|min_tokens|logit_bias|\w+_penalty|n|(?:top_)?logprobs"
    r"|prediction|modalities|audio|instructions|previous_response_id"
)
# Frameworks send these for the model that they assume, which may not be the policy's.
_HINTS = ("reasoning_effort", "verbosity")
# Settings that some models reject, and that an answer can do without.
_OPTIONAL = ("temperature", "top_logprobs", "logprobs", "seed", "n", "stream_options", *_HINTS)
_REFUSES_THINKING = re.compile(r"`(?:redacted_)?thinking` block|Expected `thinking`")
_PARAM = re.compile(r"""['"]param['"]: ?['"]([^'"]+)""")  # the field of OpenAI's errors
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
_CONDITIONAL = re.compile(
    r"\b(?:when|while|if|unless|both|together|combination|without"
    r"|with (?!th(?:is|e) (?:\w+ )?model))\b",
    re.IGNORECASE,
)


def with_defaults(request: Request, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The request's settings, on top of those of a model's defaults that suit its purpose."""
    if request.purpose != "draft":
        defaults = for_probe(defaults)
    if request.purpose == "aside":
        defaults = {key: v for key, v in defaults.items() if not is_for_answer_only(key, v)}
    own = {key: v for key, v in request.params.items() if not (key in CAPS and v is None)}
    if not own.keys().isdisjoint(CAPS):
        defaults = {key: v for key, v in defaults.items() if key not in CAPS}
    return {**defaults, **own}


def is_for_answer_only(key: str, value: object) -> bool:
    """Whether a setting shapes the application's answer, so that an aside must not inherit it.

    An aside, such as the judge's call, asks for something else. A thinking budget counts too,
    because it allows no temperature but 1 and no token cap below the budget.
    """
    is_budget = key == "thinking" and isinstance(value, Mapping) and "budget_tokens" in value
    return is_budget or bool(_ANSWER_FORM.fullmatch(key))


def with_instructions(request: Request, instructions: object) -> Request | None:
    """A draft's request as the model read it, if the model has `instructions` of its own.

    The Responses API shows them to the model as a system message, so they are a source too.
    """
    if not (request.purpose == "draft" and instructions and isinstance(instructions, str)):
        return None
    system = {"role": "system", "content": instructions}
    return replace(request, messages=(system, *request.messages))


def hosted_turns(results: str) -> list[Message]:
    """The work of a provider's own tools as an ordinary call and its result, which checks read."""
    if not results:
        return []
    id, function = uuid5(NAMESPACE_OID, ascii(results)).hex, {"name": "hosted_tools"}
    call = {"id": id, "type": "function", "function": function | {"arguments": "{}"}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": id, "content": results},
    ]


@dataclass
class Quirks:
    """What earlier calls have shown about one model, such as the settings that it rejects."""

    unsupported: set[str] = field(default_factory=set)
    thinks: bool = False
    """Whether it spends tokens on reasoning before it writes any text."""


class Params:
    """The settings of one call, which change as the provider refuses them."""

    def __init__(self, wanted: Mapping[str, Any], purpose: str, quirks: Quirks) -> None:
        self._wanted, self._purpose, self._quirks = wanted, purpose, quirks
        self._refused = set(quirks.unsupported)
        self._for_everyone: set[str] = set()
        self._has_room = quirks.thinks and purpose == "aside"

    async def ask(self, model: str, call: Callable[[dict[str, Any]], Awaitable[Answer]]) -> Answer:
        """Make the call, and again with other settings for as long as that can help."""
        calls, usage, answer = 0, Usage(), None
        while answer is None or self._make_room(answer):
            try:
                answer = await call(self._current())
                calls, usage = calls + answer.calls, usage + answer.usage
            except ModelError as error:
                calls, answer, detail = calls + error.calls, None, error.detail or ""
                # An SDK that lacks a setting, as the Responses API lacks seed, raises TypeError.
                is_complaint = error.status in (400, 422) or detail.startswith("TypeError")
                if not (is_complaint and self._adapt(detail)):
                    error.calls = calls
                    raise
        # Only a success teaches anything: an error alone may just echo a caller's input.
        self._quirks.unsupported |= self._for_everyone
        self._quirks.thinks |= self._has_room
        left_out = sorted(self._wanted.keys() - self._current().keys() - set(CAPS))
        notes = (f"{model} rejects {key}, so it was left out" for key in left_out)
        return replace(answer, calls=calls, usage=usage, notes=(*answer.notes, *notes))

    def _current(self) -> dict[str, Any]:
        """The settings to send next."""
        params = {key: value for key, value in self._wanted.items() if key not in self._refused}
        if "logprobs" in self._refused:
            params.pop("top_logprobs", None)
        for cap, other in (CAPS, CAPS[::-1]):
            if cap in self._wanted and cap in self._refused and other not in self._refused:
                params.setdefault(other, self._wanted[cap])
        if self._has_room:
            params |= {cap: params[cap] + _THINKING_TOKENS for cap in CAPS if cap in params}
        return params

    def _adapt(self, complaint: str) -> bool:
        """Adjust the settings to a provider's error, and return whether to retry."""
        sent = self._current()
        if THOUGHTS in sent and _REFUSES_THINKING.search(complaint):
            self._refused.add(THOUGHTS)
            return True
        if THOUGHTS in self._wanted:  # a call to Anthropic, whose errors say "effort"
            complaint = re.sub(r"\beffort\b", "reasoning_effort", complaint)
        param = next(iter(_PARAM.findall(complaint)), None)
        clashing = ("temperature", "top_p")
        if self._purpose != "draft" and all(key in sent and key in complaint for key in clashing):
            self._refused.add("top_p")  # the guard's own temperature caused the conflict
            return True
        key = _unsupported(complaint, sent, param)
        if key and (key not in CAPS or self._refused.isdisjoint(CAPS)):
            self._refused.add(key)
            if _holds_for_all(complaint, sent[key]):
                self._for_everyone.add(key)
            return True
        if self._purpose == "draft":
            return False
        # The guard chose these values itself, so it may drop them on any error that names them.
        named = {param} if param else set(re.findall(r"\w+", complaint))
        ours = named & {"temperature", "seed"}
        if self._purpose == "aside" and not named.isdisjoint(TOKEN_LIMITS):
            ours.update(CAPS)
        self._refused |= ours
        return not ours.isdisjoint(sent)

    def _make_room(self, answer: Answer) -> bool:
        """Raise the guard's own token cap if reasoning used it up, and return whether it rose."""
        is_all_reasoning = answer.is_empty and answer.finish_reason == "length"
        may_rise = self._purpose == "aside" and not self._current().keys().isdisjoint(CAPS)
        if self._has_room or not (is_all_reasoning and may_rise):
            return False
        self._has_room = True
        return True


def _unsupported(complaint: str, sent: Mapping[str, Any], param: str | None) -> str | None:
    """Return the optional setting or token cap that an error explicitly calls unsupported.

    A value that is merely wrong is the caller's mistake, and must not change later requests.
    """
    complaint = complaint.replace("\\n", " ")
    if _OUT_OF_RANGE.search(complaint) or not _UNSUPPORTED.search(complaint):
        return None
    named = [param] if param else re.findall(r"\w+", complaint)
    known = (key for key in named if key in _OPTIONAL + CAPS and key in sent)
    return next((key for key in known if _is_sane(key, sent[key])), None)


def _holds_for_all(complaint: str, value: object) -> bool:
    """Whether the setting is always rejected, not just with this value or in this combination."""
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
