"""What the three wrappers share: a Runnable as the guard's model, and one pass through a guard."""

from __future__ import annotations

import copy
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

from langchain_core.runnables import Runnable

from guardrail.base import plugins
from guardrail.guard import Guard, Ruling
from guardrail.values.answer import Answer
from guardrail.values.model import WhiteBox
from guardrail.values.request import Request

from .adapter_chat_model import AdapterChatModel
from .hidden import detached, quietly
from .structure import answering_model, name_of

if TYPE_CHECKING:
    from guardrail.policy.policy import PolicyLike


class Wrapped:
    """A ``Model`` with the name and the abilities of the chat model that answers in a Runnable."""

    def __init__(self, runnable: Runnable[Any, Any], *, takes_asides: bool = True) -> None:
        model = answering_model(runnable)[0]
        self.name = name_of(runnable)
        self.takes_asides = takes_asides
        self._adapter = model.model if isinstance(model, AdapterChatModel) else None
        if isinstance(self._adapter, WhiteBox):
            self.read = self._adapter.read

    def answering(self, generate: Callable[[Request], Awaitable[Answer]]) -> Self:
        """A copy that answers by ``generate``, which knows the rest of one caller's input."""
        model = copy.copy(self)
        model._generate = generate
        return model

    async def prepare(self) -> None:
        await plugins.prepare(self._adapter)

    async def generate(self, request: Request) -> Answer:
        return await self._generate(request)

    _generate: Callable[[Request], Awaitable[Answer]]


def guard_for(policy: Guard | PolicyLike, model: Wrapped) -> Guard:
    """Refuse now, and not on the first request, a combination that cannot work."""
    return policy.using(model) if isinstance(policy, Guard) else Guard(policy, model=model)


async def decide(
    guard: Guard, model: Wrapped, request: Request, metadata: Mapping[str, Any]
) -> Ruling:
    """Run the guard quietly: a user's own paraphraser or detector may call LangChain too."""
    with quietly(detached()):
        return await guard.using(model).run(
            request, user=metadata.get("guardrail_user"), tags=metadata.get("guardrail_tags")
        )
