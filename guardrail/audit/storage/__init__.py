"""The tables and their hash chain: how decisions are written, read back, searched and verified."""
