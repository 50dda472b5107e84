"""`fused-moe tune`: race configs around the heuristic, and keep those that clearly beat it."""
