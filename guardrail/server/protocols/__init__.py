"""One module for each wire protocol. Each is a body that a client sends, and writes its replies."""
