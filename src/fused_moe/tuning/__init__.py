"""`fused-moe tune`: time configs around the heuristic's, and keep those that clearly beat it."""
