"""Read questions and answers as text, with no model."""
