"""A gateway for OpenAI's and Anthropic's APIs: change an application's base URL to guard it."""

from guardrail.base.errors import needs_extra

with needs_extra("server", "the gateway"):
    from guardrail.server.app import create_app

__all__ = ["create_app"]
