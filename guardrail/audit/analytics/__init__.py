"""Statistics, drift alarms and policy replays, computed from the log."""
