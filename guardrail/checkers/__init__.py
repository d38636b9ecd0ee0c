"""Checkers compare each part of a draft with its sources, or with the answers to probes.

The names here are all that a checker of your own needs.
"""

from guardrail.checkers.protocol import Check, Checker, Finding
from guardrail.text.parts import Part
from guardrail.values.sources import Source

__all__ = ["Check", "Checker", "Finding", "Part", "Source"]
