"""Draft, split into parts, check and decide: every step before the audit log."""
