"""Compute an evaluation's metrics and their confidence intervals."""
