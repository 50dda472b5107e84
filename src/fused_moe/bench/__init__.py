"""`fused-moe bench`: checks and times this package and its peers on random layers."""
