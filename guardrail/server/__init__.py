"""An OpenAI-compatible gateway: an application is guarded by changing its base URL."""

from guardrail.base.errors import needs_extra

with needs_extra("server", "the gateway"):
    from guardrail.server.app import create_app

__all__ = ["create_app"]
