"""Writes GGUF files with the `gguf` package, which is also the oracle for their values."""

import numpy as np
import pytest
import torch

from fused_moe.formats.packed import Packed, unpack

gguf = pytest.importorskip("gguf")

Type = gguf.GGMLQuantizationType
# Where a block has its fp16 factors, unless the first two bytes are the only one.
_HALVES = {
    "Q1_0": (0,),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "IQ1_M": (),
    "NVFP4": (),
}
ROUTER, GATE, UP, DOWN = (
    f"blk.1.ffn_{name}.weight" for name in ("gate_inp", "gate_exps", "up_exps", "down_exps")
)


def encode(values, kind="F32"):
    """A tensor as the writer takes it: its data and its type."""
    return gguf.quantize(np.ascontiguousarray(values), Type[kind]), Type[kind]


def noise(kind, *shape):
    """Random blocks with modest scales, also for the types that the package cannot quantise."""
    if kind not in _HALVES and not kind.startswith("IQ"):
        return encode(0.1 * torch.randn(shape, device="cpu").numpy(), kind)
    values, nbytes = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = torch.randint(256, (*shape[:-1], shape[-1] // values, nbytes), dtype=torch.uint8, device="cpu")
    if kind == "IQ1_M":  # these bits are the top of its fp16
        blocks[..., 55] &= 0x8F
    if kind == "NVFP4":
        blocks[..., :4] &= 15
    for start in _HALVES.get(kind, (0,)):
        scales = (2e-4 * torch.randn(*blocks.shape[:-1], 1, device="cpu")).half()
        blocks[..., start : start + 2] = scales.view(torch.uint8)
    return blocks.flatten(-2).numpy(), Type[kind]


def _q1_0(data, _):
    """The gguf package has no decoder for it. A bit is the sign of its block's scale."""
    blocks = data.reshape(-1, 18)
    signs = np.unpackbits(blocks[:, 2:], 1, bitorder="little") * np.float32(2) - 1
    return (signs * blocks[:, :2].view(np.float16)).reshape(*data.shape[:-1], -1)


def decode(tensor):
    return torch.from_numpy((_q1_0 if tensor[1].name == "Q1_0" else gguf.dequantize)(*tensor).copy())


def weights(layer, name):
    matrix = layer.matrices[name]
    return (unpack(matrix).dequantize() if isinstance(matrix, Packed) else matrix.float()).cpu()


def write(path, architecture, metadata, tensors, **options):
    """`metadata` lacks the architecture's prefix. `options` go to `GGUFWriter`."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_token_list(["a", "bc", "é"])
    writer.add_token_types([1, 1, 3])
    for key, value in metadata.items():
        value = list(value) if isinstance(value, tuple) else value
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture}.{key}", value, kind)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    finish(writer)
    return path


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def tensors_of(kinds=("Q8_0",) * 3, experts=4, hidden=64, width=32, router="F32"):
    """A dense layer 0 and an MoE layer 1."""
    return {
        "blk.0.ffn_up.weight": noise("F32", 8, hidden),
        "blk.1.ffn_norm.weight": noise("F32", hidden),
        ROUTER: noise(router, experts, hidden),
        GATE: noise(kinds[0], experts, width, hidden),
        UP: noise(kinds[1], experts, width, hidden),
        DOWN: noise(kinds[2], experts, hidden, width),
    }
