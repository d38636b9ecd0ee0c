"""Run a policy on recorded rows, replay a judge's replies, and print tables of figures."""

import asyncio
import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sklearn.metrics import roc_auc_score

from guardrail import Answer, Decision, Model, ModelError, Policy, Request
from guardrail.evaluation.datasets.reader import Rows
from guardrail.evaluation.datasets.rows import Row
from guardrail.evaluation.runner import pipeline_for, run
from guardrail.inquiry import Probe
from guardrail.values.scores import PartScore


class Judged(NamedTuple):
    row: Row
    action: str
    signals: Mapping[str, float]
    parts: Sequence[PartScore] = ()
    decision: Decision | None = None
    calls: Sequence[Probe] = ()

    @property
    def is_withheld(self) -> bool:
        return self.action not in ("allow", "warn", "trim", "revise")

    @property
    def is_altered(self) -> bool:
        return self.action != "allow"


def judged(rows: Iterable[Row], policy: Policy, model: Model | None = None) -> list[Judged]:
    """``model`` is the judge, for a policy that asks one."""
    listed = Rows([row.document() for row in rows])
    judge = pipeline_for(policy.replace(deadline_seconds=3600), listed, model)

    async def every() -> list[Judged]:
        return [
            Judged(
                each.row, decision.action, decision.signals, record.parts, decision, record.probes
            )
            async for each in run(judge, listed)
            for record, decision in [(each.record, each.record.decision)]
        ]

    return asyncio.run(every())


def with_checker(policy: str, checker: object) -> Policy:
    """A preset, with this checker in all its detectors."""
    loaded = Policy.load(policy)
    options = loaded.document()["detectors"]
    return loaded.replace(
        detectors={name: {**each, "checker": checker} for name, each in options.items()}
    )


def source_of(row: Row) -> int:
    """A number that all rows about one document or question share."""
    return zlib.crc32(str(row.document().get("source") or row.question).encode())


def held_out(found: Iterable[Judged]) -> list[Judged]:
    """The sources with an odd CRC-32. The features of `words` were chosen on the others."""
    return [each for each in found if source_of(each.row) % 2]


def auroc(found: Sequence[Judged], signal: str) -> float:
    """For finding wrong answers. A row that lacks the signal counts as the most doubtful."""
    scores = [each.signals.get(signal, 1e9) for each in found]
    return float(roc_auc_score([not each.row.correct for each in found], scores))


def by_part(found: Iterable[Judged], signal: str) -> float:
    """The AUROC for finding the parts that overlap a span of wrong text."""
    wrong, scores = [], []
    for each in found:
        spans = each.row.document().get("spans") or ()
        for part in each.parts:
            wrong.append(any(start < part.end and part.start < end for start, end in spans))
            scores.append(part.signals[signal])
    return float(roc_auc_score(wrong, scores))


def share(found: Iterable[Judged], outcome: str, *, correct: bool) -> float:
    """Among the right or the wrong answers, the share that `is_withheld` or `is_altered`."""
    among = [getattr(each, outcome) for each in found if each.row.correct is correct]
    return sum(among) / len(among) if among else float("nan")


def line(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def head(*names: str) -> None:
    print()
    line(*names)
    print("|---" * len(names) + "|")


class KeptReplies:
    """A judge whose replies are kept in a file, so that a benchmark replays with no model.

    A kept reply fits only its exact prompt. Any other goes to ``model``, and is then kept.
    """

    name = "judge"

    def __init__(self, file: Path, model: Model | None = None) -> None:
        self._file, self._model = file, model
        lines = file.read_text(encoding="utf-8").splitlines() if file.exists() else []
        self._replies = {each["prompt"]: each["reply"] for each in map(json.loads, lines)}

    async def generate(self, request: Request) -> Answer:
        key = hashlib.sha256(json.dumps(request.messages).encode()).hexdigest()[:16]
        if key in self._replies:
            return Answer(self._replies[key])
        if self._model is None:
            raise ModelError("no reply to this prompt is kept")
        answer = await self._model.generate(request)
        self._replies[key] = answer.text
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._file.open("a", encoding="utf-8") as file:
            print(json.dumps({"prompt": key, "reply": answer.text}, ensure_ascii=False), file=file)
        return answer
