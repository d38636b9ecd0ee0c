"""The hash chain that makes tampering evident, and its verification."""
