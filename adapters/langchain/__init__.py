"""Guards for LangChain's chains, chat models and agents."""

from typing import TYPE_CHECKING, Any

from guardrail.base.errors import needs_extra

from .chain import GuardedRunnable, guarded
from .chat_model import GuardedChatModel
from .model import AdapterChatModel
from .model import as_model as as_model
from .model import from_spec as from_spec

if TYPE_CHECKING:
    from .middleware import GuardMiddleware

__all__ = ["AdapterChatModel", "GuardMiddleware", "GuardedChatModel", "GuardedRunnable", "guarded"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name != "GuardMiddleware":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with needs_extra("langchain", name):
            from .middleware import GuardMiddleware
        return GuardMiddleware
