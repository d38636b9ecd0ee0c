"""Measure a policy on your own data."""
