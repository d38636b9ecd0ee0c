"""The wire protocols. Each has a request body class that also formats its replies."""
