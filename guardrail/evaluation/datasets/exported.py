"""Convert a decision, as `audit export` writes it, to a row of data."""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias, TypeGuard

from guardrail.evaluation.datasets.cells import embedded, label
from guardrail.evaluation.datasets.recording import (
    marked,
    paraphraser_of,
    probes_in_full,
    variants_of,
)
from guardrail.evaluation.datasets.rows import Marked, Row
from guardrail.inquiry import Probe
from guardrail.policy.validity import settings_of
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
        **_labels(decision, _origin(decision)),
    }


def _from_csv(decision: _Decision) -> _Fields | None:
    cells = {k: _ESCAPED.sub("", v) if isinstance(v, str) else v for k, v in decision.items()}
    if not (cells.get("draft") and cells.get("question")):
        return None
    for name in cells.keys() & {"correct", "draft_correct", "answer_correct", "filtered"}:
        cells[name] = None if cells[name] in (None, "") else label(cells[name])
    cells |= {name: embedded(cells.get(name)) for name in ("removed", "replaced", "spans")}
    spot_check = "waiting" if cells["correct"] is None else "labelled"
    origin = {"policy": str(cells["policy"]), "flaw": _FROM_CSV}
    return {
        **{name: cells.get(name) for name in ("id", "question", "tags")},
        "model": _model(cells),
        "response": cells["draft"],
        "context": embedded(cells.get("context") or None),
        **_labels(cells, origin | ({"spot_check": spot_check} if label(cells["sampled"]) else {})),
    }


def _model(decision: _Decision) -> Any:
    """Return the model's name, or None if the guard only checked an answer given to it."""
    return None if decision["model"] == "given" else decision["model"]


def _labels(decision: _Decision, origin: _Fields) -> _Fields:
    """Derive the labels of the draft and of its mended text from the label of the answer."""
    if (correct := decision["correct"]) is None or decision.get("escalation"):
        return {"mended": _mended(decision, None), "made_under": origin}
    draft = decision["draft"]
    spans, removed = (decision.get(name) or [] for name in ("spans", "removed"))
    # An older export has only `correct`, which was about the rest if a cut was enforced.
    is_about_the_rest = correct and removed and decision["mode"] == "enforce"
    draft_correct = decision.get("draft_correct", None if is_about_the_rest else correct)
    answer_correct = decision.get("answer_correct", correct or None)
    if draft_correct is None and answer_correct:
        spans = removed
    fit = all(end <= len(draft) and draft[start:end].strip() for start, end in spans)
    is_located = fit and (spans or draft_correct) and not decision.get("filtered")
    if answer_correct is False and is_located and not Marked(draft, False, spans).is_wrong(removed):
        is_located = False  # what was served is wrong in some place that is not marked
    return {
        "correct": bool(draft_correct),
        "spans": spans if is_located else None,
        "mended": _mended(decision, answer_correct),
        "made_under": origin | {"is_presumed_wrong": draft_correct is None},
    }


def _mended(decision: _Decision, correct: bool | None) -> _Fields | None:
    second = decision.get("mended") or {}
    text = decision.get("edited") if decision.get("replaced") else second.get("draft")
    is_served = text == decision.get("edited")
    found = {"correct": correct if is_served else None, "signals": second.get("signals", {})}
    return {"text": text, **found} if text else None


def _origin(decision: _Decision) -> _Fields:
    policy = decision["policy_revision"]["policy"]
    # Users choose when to give feedback, so only a reviewer's label settles a spot check.
    is_reviewed = any(each["source"] != "feedback" for each in decision.get("labels", ()))
    spot_check = "labelled" if is_reviewed else "waiting"
    settings = decision.get("settings")
    if settings is None and ("model" in policy or settings_of({}, decision["params"])):
        settings = settings_of(policy.get("model", {}), decision["params"])
    is_streamed = policy.get("stream") == "sentences" and decision["mode"] == "enforce"
    return {
        "settings": settings,
        "paraphraser": paraphraser_of(policy),
        "policy": decision["policy"],
        "revision": decision["revision"],
        "params": decision["params"],
        "all_probes": probes_in_full(policy),
        "has_context": bool(decision["signals"].get("has_context")),
        "spot_check": spot_check if decision["sampled"] else None,
        "flaw": _STREAMED if is_streamed else None,
    }


def _probe(stored: Mapping[str, Any]) -> Probe:
    text = stored["answer"]
    answer = None if text is None else Answer(text, refused=stored["refused"])
    kept = (stored[name] for name in ("error", "wording", "temperature"))
    return Probe(stored["kind"], stored["prompt"], answer, *kept)
