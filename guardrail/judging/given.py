"""The source for an answer that is already written, where there is no model to ask."""

from dataclasses import dataclass, field

from guardrail.base.errors import ModelError
from guardrail.base.plugins import Plugin
from guardrail.detectors.inquiry import Probing
from guardrail.detectors.meter import Meter
from guardrail.values.answer import Answer
from guardrail.values.model import Model
from guardrail.values.request import Request

_NO_MODEL = "the policy names no model to ask"


@dataclass
class Given:
    answer: Answer
    meter: Meter = field(default_factory=Meter)

    async def draft(self) -> Answer:
        return self.answer

    async def rewordings(self, perturber: Plugin, count: int) -> list[str]:
        raise ModelError(_NO_MODEL)

    async def probe(self, probing: Probing, question: str) -> Answer:
        raise ModelError(_NO_MODEL)

    async def aside(self, kind: str, request: Request, model: Model | None = None) -> Answer:
        raise ModelError(_NO_MODEL)


class NoModel:
    """Stands for the guarded model where only a checker's own is there to ask."""

    name = "given"

    async def generate(self, request: Request) -> Answer:
        raise ModelError(_NO_MODEL)
