"""Convert a decision, as `audit export` writes it, to a row of data."""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias, TypeGuard

from guardrail.evaluation.datasets.cells import embedded, label
from guardrail.evaluation.datasets.recording import marked, variants_of
from guardrail.evaluation.datasets.rows import Row, paraphraser_of, probes_in_full
from guardrail.inquiry import Probe
from guardrail.policy.validity import Settings, settings_of
from guardrail.text.trimming import Span
from guardrail.values.answer import Answer
from guardrail.values.request import text_of

_Fields: TypeAlias = dict[str, Any]
_Decision: TypeAlias = Mapping[str, Any]

_ESCAPED = re.compile(r"^'(?=\s*[=+\-@＝＋－＠]|[\t\r\n])")
_IN_PART = ("pending", "cancelled")
_FROM_CSV = "a CSV export lacks the messages and the settings, so export JSON Lines"
_STREAMED = "`stream: sentences` breaks drafts off, so take labels from `mode: monitor`"


def is_exported(record: object) -> TypeGuard[_Decision]:
    return isinstance(record, Mapping) and {"revision", "stored", "sampled"} <= record.keys()


def row_of(decision: _Decision) -> Row | None:
    """Convert a decision, or return None if its answer is not stored, unfinished or a tool call."""
    try:
        if decision["stored"] != "text" or decision.get("unchecked") in _IN_PART:
            return None
        fields = _from_json(decision) if "policy_revision" in decision else _from_csv(decision)
    except (KeyError, TypeError, AttributeError) as error:
        lack = f"it lacks {error}" if isinstance(error, KeyError) else "a field has another type"
        raise ValueError(f"this is not a decision as `audit export` writes it: {lack}") from None
    return Row.model_validate(fields) if fields else None


def _from_json(decision: _Decision) -> _Fields | None:
    is_passed_on = not (decision["checked"] or decision["error"] or decision.get("unchecked"))
    asked = [text_of(turn) for turn in decision["messages"] if turn["role"] == "user"]
    has_draft = decision["draft"] is not None and decision["finish_reason"] != "error"
    if not has_draft or is_passed_on or not (asked and asked[-1].strip()):
        return None
    prompt, question = asked[-1], decision["question"]
    reword = question if question and question in prompt else prompt
    probes = [_probe(each) for each in decision["probes"]]
    calls = variants_of(probes, prompt, reword)
    return {
        **{name: decision.get(name) for name in ("id", "messages", "context", "tags")},
        "model": _model(decision),
        "question": prompt,
        "reword": reword,
        "response": decision["draft"],
        "variants": tuple(marked(calls, decision["policy_revision"]["policy"])),
        "recording": {
            "finish_reason": decision["finish_reason"] or "stop",
            "refused": decision["refused"],
            "tool_calls": decision["draft_tool_calls"],
            # The log adds up all calls' tokens, so the draft's are known if it was the only one.
            "usage": decision["usage"] if decision["calls"] == 1 and not probes else {},
        },
        "made_under": _origin(decision),
        **_labels(decision),
    }


def _from_csv(decision: _Decision) -> _Fields | None:
    cells = {k: _ESCAPED.sub("", v) if isinstance(v, str) else v for k, v in decision.items()}
    if not (cells.get("draft") and cells.get("question")):
        return None
    correct = None if cells.get("correct") in (None, "") else label(cells["correct"])
    spot_check = "waiting" if correct is None else "labelled"
    read = {name: embedded(cells.get(name)) or () for name in ("removed", "spans")}
    read["filtered"] = label(cells.get("filtered") or False)
    return {
        **{name: cells.get(name) for name in ("id", "question", "tags")},
        "model": _model(cells),
        "response": cells["draft"],
        "context": embedded(cells.get("context") or None),
        "made_under": {
            "policy": str(cells["policy"]),
            "spot_check": spot_check if label(cells["sampled"]) else None,
            "flaw": _FROM_CSV,
        },
        **_labels({**cells, **read, "correct": correct}),
    }


def _model(decision: _Decision) -> Any:
    """Return the model's name, or None if the guard only checked an answer given to it."""
    return None if decision["model"] == "given" else decision["model"]


def _labels(decision: _Decision) -> _Fields:
    """Derive the draft's label and spans. The stored label may be about a trimmed answer."""
    if decision["correct"] is None or decision.get("escalation"):
        return {}
    spans_given = [tuple(span) for span in decision.get("spans") or ()]
    cut = map(tuple, decision.get("removed") or ()) if _is_about_the_rest(decision) else ()
    wrong = sorted({*spans_given, *cut})
    is_located = (decision["correct"] or spans_given) and not decision.get("filtered")
    spans = _in_words(wrong, decision["draft"]) if is_located else None
    return {"correct": decision["correct"] and not wrong, "spans": spans}


def _in_words(spans: list[Span], text: str) -> list[Span] | None:
    """Return the spans, or None if any covers only white space or lies outside the text."""
    fit = all(end <= len(text) and text[start:end].strip() for start, end in spans)
    return spans if fit else None


def _is_about_the_rest(decision: _Decision) -> bool:
    """Whether the label covers only the served text, so that the removed text counts as wrong."""
    is_whole = _is_reviewed(decision) and (decision.get("spans") or decision["action"] != "trim")
    return decision["mode"] == "enforce" and not is_whole


def _is_reviewed(decision: _Decision) -> bool:
    """Whether a reviewer labelled it. User feedback is self-selected, so it does not count."""
    return any(each["source"] != "feedback" for each in decision.get("labels", ()))


def _origin(decision: _Decision) -> _Fields:
    policy = decision["policy_revision"]["policy"]
    spot_check = "labelled" if _is_reviewed(decision) else "waiting"
    is_streamed = policy.get("stream") == "sentences" and decision["mode"] == "enforce"
    return {
        "settings": _settings(decision, policy),
        "paraphraser": paraphraser_of(policy),
        "policy": decision["policy"],
        "revision": decision["revision"],
        "params": decision["params"],
        "all_probes": probes_in_full(policy),
        "spot_check": spot_check if decision["sampled"] else None,
        "flaw": _STREAMED if is_streamed else None,
    }


def _settings(decision: _Decision, policy: _Decision) -> Settings | None:
    """Return the stored model settings, or else infer them from the policy and the request."""
    stored: Settings | None = decision.get("settings")
    if stored is not None:
        return stored
    inferred = settings_of(policy.get("model", {}), decision["params"])
    return inferred if inferred or "model" in policy else None


def _probe(stored: Mapping[str, Any]) -> Probe:
    text = stored["answer"]
    answer = None if text is None else Answer(text, refused=stored["refused"])
    kept = (stored[name] for name in ("error", "wording", "temperature"))
    return Probe(stored["kind"], stored["prompt"], answer, *kept)
