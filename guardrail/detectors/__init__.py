"""Detectors turn a draft, and probes of the model, into signals."""
