"""The passages that an answer is checked against."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from guardrail.base.errors import InputError
from guardrail.text.unicode import well_formed

MOST_PASSAGES = 1000


class Document(Protocol):
    """As LangChain's."""

    page_content: str


Context: TypeAlias = str | Document | Sequence[str | Document]


def passages_of(context: Context) -> tuple[str, ...]:
    """The text of each passage. One may stand by itself, and none is an empty search."""
    listed = context if isinstance(context, list | tuple) else [context]
    texts: list[Any] = [getattr(each, "page_content", each) for each in listed]
    for text in texts:
        if not isinstance(text, str):
            raise InputError(
                f"a passage of the context is text or a LangChain document, not "
                f"{type(text).__name__}. Give structured data as JSON text."
            )
    if len(texts) > MOST_PASSAGES:
        raise InputError(
            f"the context has {len(texts):,} passages, over the limit of {MOST_PASSAGES:,}"
        )
    return tuple(map(well_formed, texts))
