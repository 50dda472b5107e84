"""The entry point that vLLM loads in every process. It changes nothing unless FUSED_MOE_VLLM=1."""

import os

from fused_moe.checks import require_choice

SWITCH = "FUSED_MOE_VLLM"


def register() -> None:
    setting = os.environ.get(SWITCH) or "0"
    require_choice(SWITCH, setting, ("0", "1"))
    if setting == "1":
        # Importing it registers the runner, and so does that only once.
        import fused_moe.integrations.vllm.runner  # noqa: F401
