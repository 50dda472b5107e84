"""Hooks into SGLang: a model's MoE layers are taken once it is built, before its weights load."""

import functools
import pkgutil
from typing import Any

from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import nn

from fused_moe.integrations.serving.host import Outcome
from fused_moe.integrations.serving.known import require_overrides, require_parameters
from fused_moe.integrations.sglang import SGLANG
from fused_moe.integrations.sglang.method import FusedMethod
from fused_moe.integrations.sglang.settings import LOAD_FORMATS

_LAYER = "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE"
_LOADER = ("self", "param", "loaded_weight", "weight_name", "shard_id")


@functools.cache
def install() -> None:
    """Check every hook, then set them. SGLang itself only logs a hook that it cannot apply."""
    require_overrides(FusedMethod, FusedMoEMethodBase)
    hooks = {
        "sglang.srt.model_loader.loader._initialize_model": (
            _take_layers, HookType.AFTER, ("model_config", "load_config", "quant_config"),
        ),
        f"{_LAYER}.weight_loader": (_note_load, HookType.BEFORE, (*_LOADER, "expert_id")),
        f"{_LAYER}.weight_loader_fused": (_note_load, HookType.BEFORE, _LOADER),
    }  # fmt: skip
    for target, (_, _, parameters) in hooks.items():
        require_parameters(pkgutil.resolve_name(target), *parameters)
    for target, (hook, kind, _) in hooks.items():
        HookRegistry.register(target, hook, kind)


def _take_layers(model: nn.Module, model_config: Any, load_config: Any, quant_config: Any = None) -> None:
    layers = {
        layer: block for block in model.modules() for layer in block.children() if isinstance(layer, FusedMoE)
    }
    source = getattr(load_config.load_format, "value", load_config.load_format)
    if source in LOAD_FORMATS:
        SGLANG.report([Outcome.of(functools.partial(_take, model, layers[each], each)) for each in layers])
    else:
        SGLANG.report([Outcome(False, f"its load format is {source}")] * len(layers))


def _take(model: nn.Module, block: nn.Module, layer: Any) -> str:
    layer.quant_method = method = FusedMethod.replacing(model, block, layer)
    return "top-k + experts" if method.routing else "experts"


def _note_load(
    layer: Any, param: Any, loaded_weight: Any, weight_name: str, shard_id: Any, expert_id: Any = None
) -> None:
    if isinstance(getattr(layer, "quant_method", None), FusedMethod):  # other modules borrow these loaders
        layer.quant_method.reloads.note(param, shard_id, expert_id)
