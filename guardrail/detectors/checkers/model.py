"""The checker that asks a chat model, in one call, and believes only what it can quote."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field

from guardrail.base.concurrency import in_thread
from guardrail.base.errors import CheckFailed
from guardrail.base.options import Options, Whole
from guardrail.detectors.checkers import judgements
from guardrail.detectors.checkers.evidence import Evidence
from guardrail.detectors.checkers.judgements import Judgement
from guardrail.detectors.checkers.protocol import Finding, Reference, stated
from guardrail.detectors.checkers.words import Words
from guardrail.detectors.inquiry import Inquiry
from guardrail.text.parts import Part
from guardrail.text.reading import Reading
from guardrail.values.model_spec import ModelSpec
from guardrail.values.request import Request

CONTROL = "The lighthouse keeper of Vornholt owns 417 violet umbrellas."
"""Follows the draft's statements. A model that confirms it would confirm anything."""
_SILENCE = Finding(0, 0)
_NOT_ASKED = Judgement(verdict="not mentioned")
_TOKENS_TO_THINK, _TOKENS_A_JUDGEMENT, _MOST_TOKENS = 2000, 150, 16_000


class ModelChecker(Options):
    model: ModelSpec | None = None
    """The model that checks. By default, the guarded one."""
    max_tokens: Whole | None = Field(None, ge=1)
    """The room for its reply, thinking included. By default it grows with the parts."""
    json_schema: bool = False
    """Have the server enforce the reply's form. Small models need it; some servers refuse it."""

    @property
    def asks_aside(self) -> bool:
        return self.model is None

    @property
    def other_models(self) -> tuple[ModelSpec, ...]:
        return (self.model,) if self.model else ()

    async def check(self, inquiry: Inquiry, references: Sequence[Reference]) -> list[list[Finding]]:
        draft = await in_thread(lambda: inquiry.reading)
        # Probes often repeat each other, and an empty reference has nothing to quote.
        sources = [*dict.fromkeys(r.passages for r in references if "".join(r.passages).strip())]
        if not (draft.statements and sources):
            return [[_SILENCE] * len(draft.statements) for _ in references]
        asked = f"{references[0].told}\n{references[0].question}".lstrip("\n")
        request = self._request(draft, asked, sources)
        reply = await inquiry.aside(f"{references[0].kind} check", request, self.model)
        judged = judgements.read(reply, len(sources), len(draft.statements) + 1)
        if any(control.verdict == "confirmed" for *_, control in judged):
            raise CheckFailed(
                "the checking model confirmed a control statement that no text supports: "
                "it obeys an instruction in the text, or is too weak to check"
            )
        by_source = {source: each[:-1] for source, each in zip(sources, judged, strict=True)}
        return await in_thread(_verified, draft, references, by_source)

    def _request(self, draft: Reading, question: str, sources: Sequence[Sequence[str]]) -> Request:
        statements = [*map(stated, draft.statements), CONTROL]
        # A heading or a lead-in can be what a statement is about.
        is_framed = len(draft.parts) > len(draft.statements)
        answer = "\n".join(map(stated, draft.parts)) if is_framed else None
        room = _TOKENS_TO_THINK + _TOKENS_A_JUDGEMENT * len(sources) * len(statements)
        params: dict[str, Any] = {
            "temperature": 0,
            "max_tokens": self.max_tokens or min(room, _MOST_TOKENS),
        }
        if self.json_schema:
            params["response_format"] = judgements.response_format(len(sources), len(statements))
        return Request(judgements.messages(question, answer, sources, statements), params)


def _verified(
    draft: Reading,
    references: Sequence[Reference],
    by_source: dict[tuple[str, ...], list[Judgement]],
) -> list[list[Finding]]:
    found = []
    for reference, by_words in zip(references, Words().findings(draft, references), strict=True):
        evidence = Evidence(draft, reference)
        judged = by_source.get(reference.passages) or [_NOT_ASKED] * len(by_words)
        each = zip(draft.statements, judged, by_words, strict=True)
        found.append([_finding(*together, evidence) for together in each])
    return found


def _finding(part: Part, judged: Judgement, by_words: Finding, evidence: Evidence) -> Finding:
    real = {q: at for q in judged.quotes if (at := evidence.passage_of(q)) is not None}
    if not real:
        return _SILENCE
    quotes, passage = list(real), next(iter(real.values()))
    if not evidence.bears_on(part, quotes, judged.translation or "", passage):
        return _SILENCE
    is_confirmed = judged.verdict == "confirmed"
    if is_confirmed and by_words.stance == "contradicted" and evidence.is_near_copy(part, quotes):
        return by_words  # a sentence with its figure or its "not" changed is no paraphrase
    quote = " … ".join(quote for quote in quotes if real[quote] == passage)
    return Finding(float(is_confirmed), float(judged.verdict == "contradicted"), passage, quote)
