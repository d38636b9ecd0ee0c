"""Read a context, and measure how each part of an answer stands to it."""
