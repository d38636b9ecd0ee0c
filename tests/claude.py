"""Anthropic's Messages API on loopback, as strict as its documentation says that it is.

It binds each thinking block to all that stands before it, and keeps a prompt cache.
"""

import hashlib
import json
import re

from guardrail.checkers.prompts import Prompt
from guardrail.testing import reply_by_words
from tests.upstream import Events, Raw, Upstream

_FIELDS = {"model", "messages", "system", "max_tokens", "stream", "tools", "tool_choice", "top_k"}
_FIELDS |= {"temperature", "top_p", "stop_sequences", "thinking", "output_config", "metadata"}
_FIELDS |= {"cache_control", "mcp_servers", "inference_geo"}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def thinking(words):
    return {"type": "thinking", "thinking": words}


def tool_use(name, id="toolu_1", **arguments):
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def error(status, kind, message):
    return Raw({"type": "error", "error": {"type": kind, "message": message}}, status)


def prompt_of(body):
    """The judge's prompt in a body, or None for any other call."""
    system = "".join(block["text"] for block in body.get("system", ()))
    return Prompt.read([{"role": "system", "content": system}, *body["messages"]])


class Claude(Upstream):
    """Set `says` to a function from a body to text, a list of blocks, `Raw` or `Events`.

    A call to the judge goes to `judges`, with its `Prompt`. `usages` has the counts of each reply.
    """

    def __init__(self):
        super().__init__()
        self.model = {"provider": "anthropic", "name": "claude", "base_url": self.url}
        self.says, self.judges = lambda body: "Paris", reply_by_words
        self.reply = self.judge = self._answer
        self.usages, self.refusals, self._cached = [], [], set()

    def _answer(self, body):
        for holder, key in [(body, "system"), *((turn, "content") for turn in body["messages"])]:
            if isinstance(holder.get(key), str):
                holder[key] = [text(holder[key])]
        if self.heads[-1][0].endswith("/count_tokens"):
            return Raw({"input_tokens": len(blocks_of(body))})
        if fault := _fault(body):
            self.refusals.append(fault)
            return error(400, "invalid_request_error", fault)
        said = self.judges(prompt) if (prompt := prompt_of(body)) else self.says(body)
        if not isinstance(said, str | list):
            return said
        signed = {"signature": _digest(blocks_of(body))}
        content = [text(said)] if isinstance(said, str) else said
        content = [block | signed if block["type"] == "thinking" else block for block in content]
        ending = "tool_use" if content[-1]["type"] == "tool_use" else "end_turn"
        self.usages.append(usage := self._usage(blocks_of(body)))
        reply = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"]}
        reply |= {"content": content, "stop_reason": ending, "stop_sequence": None, "usage": usage}
        return Events(list(events_of(reply))) if body.get("stream") else Raw(reply)

    def _usage(self, blocks):
        """Each block is 100 tokens."""
        marks = [n for n, block in enumerate(blocks, 1) if "cache_control" in json.dumps(block)]
        read = max((n for n in marks if _digest(blocks[:n]) in self._cached), default=0)
        self._cached |= {_digest(blocks[:n]) for n in marks}
        written = max(marks, default=0) - read
        return {
            "input_tokens": 100 * (len(blocks) - read - written),
            "cache_read_input_tokens": 100 * read,
            "cache_creation_input_tokens": 100 * written,
            "output_tokens": 10,
        }


def blocks_of(body, turns=None):
    messages = [block for turn in body["messages"][:turns] for block in turn["content"]]
    return [*body.get("tools", ()), *body.get("system", ()), *messages]


def events_of(reply):
    start = reply | {"content": [], "stop_reason": None}
    yield {"type": "message_start", "message": start}
    yield {"type": "ping"}
    for index, block in enumerate(reply["content"]):
        empty, deltas = _in_deltas(block)
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": reply["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": 10}}
    yield {"type": "message_stop"}


def _in_deltas(block):
    def pieces(kind, key, whole):
        return [{"type": kind, key: piece} for piece in re.findall(r"\s*\S+|\s+", whole)]

    match block["type"]:
        case "text":
            cited = [{"type": "citations_delta", "citation": c} for c in block.get("citations", ())]
            empty = {"text": ""} | ({"citations": []} if cited else {})
            return empty, [*cited, *pieces("text_delta", "text", block["text"])]
        case "thinking":
            deltas = pieces("thinking_delta", "thinking", block["thinking"])
            deltas += pieces("signature_delta", "signature", block["signature"])
            return {"thinking": "", "signature": ""}, deltas
        case "tool_use":
            whole = json.dumps(block["input"])
            return {"input": {}}, pieces("input_json_delta", "partial_json", whole)
    return {}, []


def _fault(body):
    if extra := sorted(body.keys() - _FIELDS):
        return f"{extra[0]}: Extra inputs are not permitted"
    if "max_tokens" not in body:
        return "max_tokens: Field required"
    if '"anthropic":' in json.dumps(body):
        return "messages.0.anthropic: Extra inputs are not permitted"
    has_budget = "budget_tokens" in body.get("thinking", {})
    if has_budget and body.get("temperature", 1) != 1:
        return "`temperature` may only be set to 1 when thinking is enabled."
    for place, turn in enumerate(body["messages"]):
        kinds = [block["type"] for block in turn["content"]]
        is_start = place and body["messages"][place - 1]["content"][0]["type"] != "tool_result"
        if has_budget and is_start and "tool_use" in kinds and kinds[0] != "thinking":
            return f"messages.{place}.content.0.type: Expected `thinking` or `redacted_thinking`"
        signatures = {block["signature"] for block in turn["content"] if "signature" in block}
        if signatures - {_digest(blocks_of(body, place))}:
            return f"messages.{place}.content.0: Invalid `signature` in `thinking` block"
    return None


def _digest(blocks):
    """Cache marks may move from turn to turn."""
    plain = [{key: v for key, v in block.items() if key != "cache_control"} for block in blocks]
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()
