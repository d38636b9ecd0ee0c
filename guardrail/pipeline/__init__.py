"""Draft, measure and decide: everything before the audit log."""
