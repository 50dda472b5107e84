"""Which tiles the kernel uses for a call: from a tuned table, or else from the heuristic."""

from fused_moe.config.config import Config

__all__ = ["Config"]
