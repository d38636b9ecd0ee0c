"""Reviews and labels by people, and the webhooks that report their outcomes."""
