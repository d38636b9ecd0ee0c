"""The iterators of text that `Guard.stream` and `Guard.astream` return."""

from collections.abc import AsyncGenerator
from typing import Self

from guardrail.base.concurrency import iterate_sync
from guardrail.pipeline.record import GuardResult
from guardrail.values.answer import Piece
from guardrail.values.decision import Decision


class _Texts:
    decision: Decision | None = None
    """The decision, once the stream has ended. Its `text` is all the texts together."""

    def __init__(self) -> None:
        self._given: list[str] = []

    def _text(self, item: Piece | GuardResult) -> str:
        if isinstance(item, Piece):
            self._given.append(item.text)
            return item.text
        self.decision = item.decision
        text, given = item.decision.text, "".join(self._given)
        return text[len(given) :] if text.startswith(given) else ""


class Stream(_Texts):
    """An iterator and context manager of the texts to show. `Guard.stream` makes it.

    Attributes:
        decision: None until the stream has ended. Its `text` is all the texts together.
    """

    def __init__(self, items: AsyncGenerator[Piece | GuardResult, None]) -> None:
        super().__init__()
        self._items = iterate_sync(items)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while not (text := self._text(next(self._items))):
            pass
        return text

    def close(self) -> None:
        """Cancel the call to the model. The request is logged as `unchecked: cancelled`."""
        self._items.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class AsyncStream(_Texts):
    """A `Stream` for `async for` and `async with`."""

    def __init__(self, items: AsyncGenerator[Piece | GuardResult, None]) -> None:
        super().__init__()
        self._items = items

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        while not (text := self._text(await anext(self._items))):
            pass
        return text

    async def aclose(self) -> None:
        """Cancel the call to the model. The request is logged as `unchecked: cancelled`."""
        await self._items.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()
