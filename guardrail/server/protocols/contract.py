"""What the gateway needs of a wire protocol."""

from abc import abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import ClassVar, TypeAlias

from guardrail.guard import GuardResult
from guardrail.server.bodies import QuestionBody
from guardrail.server.errors import Rejected
from guardrail.server.replies import Json, Presenter, ReplyHead
from guardrail.values.answer import Piece
from guardrail.values.request import Request

Pieces: TypeAlias = AsyncIterator[Piece | GuardResult | Rejected]
"""The pieces of the reply that may be sent early, followed by the result or a failure."""


class Conversation(QuestionBody):
    """A request for an answer. The reply is made from the presenter's completion alone."""

    route: ClassVar[str]
    """Its path after `/v1/`."""
    stream: bool | None = None

    def fitted(
        self, request: Request, routes: Sequence[str], headers: Mapping[str, str]
    ) -> Request:
        """Fit the request to an upstream that has these routes, or raise `InputError`."""
        return request

    def places(self) -> list[Json] | None:
        """Where each chat message stands in this body, if it is not at the same index."""
        return None

    @abstractmethod
    def whole(self, completion: Json) -> Json:
        """The body of a reply that is not streamed."""

    @abstractmethod
    def events(self, head: ReplyHead, pieces: Pieces, presenter: Presenter) -> AsyncIterator[bytes]:
        """The server-sent events of a streamed reply. Text not yet sent as a piece comes last."""
