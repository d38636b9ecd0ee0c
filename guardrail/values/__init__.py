"""What the layers hand to each other: a request, an answer and a decision."""
