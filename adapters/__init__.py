"""Bridges to other libraries, installed as `guardrail.adapters`."""
