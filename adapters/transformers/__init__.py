"""Local text and vision-language models, whose drafts carry the trace that EUQ reads."""

from .model import TransformersModel, from_spec

__all__ = ["TransformersModel", "from_spec"]
