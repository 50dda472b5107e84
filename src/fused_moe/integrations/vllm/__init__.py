"""The entry point that vLLM loads in every process. It changes nothing unless FUSED_MOE_VLLM is set."""

from fused_moe.integrations.serving.host import Host

VLLM = Host("vLLM", "0.36.0", "FUSED_MOE_VLLM", "vllm.plugins.fused_moe")


def register() -> None:
    """Install the plugin, if it is switched on."""
    VLLM.start("fused_moe.integrations.vllm.plugin")
