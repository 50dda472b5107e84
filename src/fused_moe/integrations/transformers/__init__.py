"""Runs the MoE blocks of transformers models."""

from types import ModuleType

from fused_moe.core.imports import when_imported


def register() -> None:
    """Add `experts_implementation="fused_moe"`. transformers has no plugins, so this awaits its import."""
    when_imported("transformers.integrations.moe", _register_in)


def _register_in(registry: ModuleType) -> None:
    from fused_moe.integrations.transformers.implementation import experts_forward

    # A version of transformers without this registry must still import.
    if (interface := getattr(registry, "ExpertsInterface", None)) is not None:
        interface.register("fused_moe", experts_forward)
