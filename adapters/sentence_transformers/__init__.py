"""Neural similarities, and the checker `entailment`, on sentence-transformers models."""

from .similarities import Embedding, Entailment

__all__ = ["Embedding", "Entailment"]
