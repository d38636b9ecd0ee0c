"""Anthropic's Messages API, through the official SDK."""

from guardrail.base.errors import needs_extra

with needs_extra("anthropic", "the provider anthropic"):
    from .model import AnthropicModel, from_spec

__all__ = ["AnthropicModel", "from_spec"]
