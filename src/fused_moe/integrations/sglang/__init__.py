"""The entry point that SGLang loads in every process. It changes nothing unless FUSED_MOE_SGLANG is set."""

from fused_moe.integrations.serving.host import Host

SGLANG = Host("SGLang", "1.0.1", "FUSED_MOE_SGLANG", "sglang.plugins.fused_moe")


def register() -> None:
    """Install the plugin, if it is switched on."""
    try:
        SGLANG.start("fused_moe.integrations.sglang.plugin")
    except (ValueError, RuntimeError) as error:
        raise SystemExit(str(error)) from error  # SGLang would log any other exception, and serve without us
