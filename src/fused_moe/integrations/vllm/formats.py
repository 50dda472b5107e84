"""One row for each of vLLM's quantisation methods: how its parameters are stored until it repacks them."""

from collections.abc import Callable
from typing import Any

from fused_moe.integrations.serving import storage
from fused_moe.integrations.serving.storage import Storage

_METHODS: dict[str, Callable[[Any], Storage]] = {
    "UnquantizedFusedMoEMethod": lambda _: storage.FLOAT,
    # Where a tensor-parallel slice cuts through the checkpoint's blocks, this one loads smaller blocks.
    "Fp8MoEMethod": lambda method: storage.fp8(method.scale_block_size),
    "ModelOptFp8MoEMethod": lambda _: storage.fp8(),
    "CompressedTensorsW8A8Fp8MoEMethod": lambda method: storage.compressed_fp8(method.weight_quant),
    "CompressedTensorsW8A8Int8MoEMethod": lambda _: storage.INT8,
    "CompressedTensorsWNA16MoEMethod": lambda each: storage.words(
        each.num_bits, each.group_size, each.symmetric
    ),
    "AutoGPTQMoEMethod": lambda method: storage.gptq(method.quant_config),
    "AutoAWQMoEMethod": lambda method: storage.awq(method.quant_config),
    "GptOssMxfp4MoEMethod": lambda _: storage.MXFP4,
    "Mxfp4MoEMethod": lambda _: storage.MXFP4,
    "PackedMxfp4MoEMethod": lambda _: storage.MXFP4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": lambda _: storage.MXFP4,
    "CompressedTensorsW4A8Mxfp4MoEMethod": lambda _: storage.MXFP4,
    "ModelOptNvFp4FusedMoE": lambda method: storage.nvfp4(method.quant_config.group_size),
    "CompressedTensorsW4A4Nvfp4MoEMethod": lambda method: storage.nvfp4(method.group_size),
}


def storage_of(method: Any) -> Storage:
    """Raises a ValueError for any other method, or a subclass of one."""
    return storage.look_up(method, "vllm.model_executor.layers.", _METHODS)
