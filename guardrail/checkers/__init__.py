"""Checkers compare the parts of a draft with a text: a probe's answer, or the context."""
