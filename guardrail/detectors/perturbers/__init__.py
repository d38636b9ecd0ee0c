"""Perturbers put a question in other words."""
