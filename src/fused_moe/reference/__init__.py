"""The layer in plain torch. It runs wherever the kernel cannot."""
