"""Any OpenAI-compatible API, through the official SDK."""

from .model import OpenAIModel, from_spec

__all__ = ["OpenAIModel", "from_spec"]
