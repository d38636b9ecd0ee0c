"""The tables, and how decisions are written to them, read back and searched."""
