"""The earlier name of `call`."""

from fused_moe.core.call import Matrix, by_token, example_inputs, flatten, implied_dtype  # noqa: F401
