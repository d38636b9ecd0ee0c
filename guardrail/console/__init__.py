"""The web console, where people watch the guard and review its drafts."""

from guardrail.base.errors import needs_extra

with needs_extra("server", "the console"):
    from guardrail.console.app import create_console

__all__ = ["create_console"]
