"""One row for each of SGLang's quantisation methods: how its parameters are stored until it repacks them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fused_moe.checks import require
from fused_moe.integrations.serving import storage
from fused_moe.integrations.serving.storage import Storage

# These leave everything to the layer's scheme, which then has the row.
_DELEGATING = ("CompressedTensorsFusedMoEMethod", "GPTQMarlinMoEMethod", "AWQMoEMethod")


def _fp8(method: Any) -> Storage:
    require(method.quant_config.is_checkpoint_fp8_serialized, "its weights are quantised as they load")
    blocks = method.weight_block_size
    require(list(method.w2_weight_block_size or blocks or ()) == list(blocks or ()), "its FP8 blocks differ")
    return storage.fp8(blocks)


def _words(scheme: Any) -> Storage:
    require(scheme.actorder in (None, "static"), "its columns are reordered")
    require(scheme.sym, "SGLang reads its zero points in another order than compressed-tensors writes them")
    packed = storage.words(scheme.num_bits, scheme.group_size)
    return replace(packed, transposed=True, unread=("groups",))


_METHODS: dict[str, Callable[[Any], Storage]] = {
    "UnquantizedFusedMoEMethod": lambda _: storage.FLOAT,
    "Fp8MoEMethod": _fp8,
    "ModelOptFp8MoEMethod": lambda _: storage.fp8(),
    "CompressedTensorsW8A8Fp8MoE": lambda scheme: storage.compressed_fp8(scheme.weight_quant),
    "W8A8Int8MoEMethod": lambda _: storage.INT8,
    "CompressedTensorsWNA16MoE": _words,
    "CompressedTensorsWNA16TritonMoE": _words,
    "GPTQMarlinMoEScheme": lambda scheme: storage.gptq(scheme.quant_config),
    "AWQMoEScheme": lambda scheme: storage.awq(scheme.quant_config),
    "Mxfp4MoEMethod": lambda _: storage.MXFP4,
    "CompressedTensorsW4A16Mxfp4MoE": lambda _: storage.MXFP4,
    "ModelOptNvFp4FusedMoEMethod": lambda method: storage.nvfp4(method.quant_config.group_size),
    "CompressedTensorsW4A16Nvfp4MoE": lambda scheme: storage.nvfp4(scheme.group_size),
}


def owner_of(layer: Any) -> Any:
    """The method or scheme that made a layer's parameters."""
    return layer.scheme if type(layer.quant_method).__name__ in _DELEGATING else layer.quant_method


def storage_of(owner: Any) -> Storage:
    """Raises a ValueError for any other method or scheme, or a subclass of one."""
    return storage.look_up(owner, "sglang.srt.layers.quantization.", _METHODS)
