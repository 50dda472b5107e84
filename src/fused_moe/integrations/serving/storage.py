"""How a host's parameters encode its experts, in the terms of the checkpoint decoders."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fused_moe.checkpoints.safetensors.schemes import Scheme
from fused_moe.checks import require, require_choice


@dataclass(frozen=True)
class Storage:
    """Both hosts stack the experts' tensors as a checkpoint has them, under "w13" and "w2"."""

    scheme: Scheme | None = None  # None for floats
    transposed: bool = False
    unread: tuple[str, ...] = ()  # parts that the host allocates, but that say nothing

    def width(self, even_share: int) -> int:
        """Of a rank's slice. Both hosts cut MXFP4 between blocks, and fill the last slice with zeros."""
        return -(-even_share // 32) * 32 if self == MXFP4 else even_share


FLOAT = Storage()
MXFP4 = Storage(Scheme("mxfp4", "e2m1", 1, 32))
INT8 = Storage(Scheme("bytes", "int8", rows=1, asks_eight_bits=True))


def look_up(method: Any, home: str, rows: Mapping[str, Callable[[Any], Storage]]) -> Storage:
    """The storage of a host's quantisation method, if its class is from `home` and has a row."""
    kind = type(method)
    require(kind.__module__.startswith(home) and kind.__name__ in rows, f"its weights are {kind.__name__}'s")
    return rows[kind.__name__](method)


def nvfp4(group: int = 16) -> Storage:
    """ModelOpt's or compressed-tensors'. The name of the matrix's own scale tells which."""
    return Storage(Scheme("nvfp4", "e2m1", 1, group))


def fp8(block: Any = None) -> Storage:
    """With a scale for each block of (rows, columns), where 0 is a whole axis, or for each matrix."""
    rows, cols = block or (0, 0)
    return Storage(Scheme("bytes", "e4m3", rows, cols, asks_eight_bits=True))


def compressed_fp8(weights: Any) -> Storage:
    """From compressed-tensors' description of the weights."""
    blocks = {"tensor": None, "channel": (1, 0), "block": weights.block_structure}
    require_choice("its FP8 strategy", weights.strategy, tuple(blocks))
    return fp8(blocks[weights.strategy])


def words(bits: int, group: int | None, symmetric: bool = True) -> Storage:
    """compressed-tensors' packed integers. A group of -1 or None is a whole row."""
    require(bits in (4, 8), f"its codes have {bits} bits, not 4 or 8")
    code = "int8" if bits == 8 and symmetric else f"uint{bits}"
    return Storage(Scheme("words", code, 1, max(group or 0, 0), symmetric))


def gptq(config: Any) -> Storage:
    """The hosts run only symmetric GPTQ and never read its zeros, which leaves `words`, transposed."""
    require(config.is_sym and not config.desc_act, "its GPTQ is asymmetric or reorders the columns")
    packed = words(config.weight_bits, config.group_size)
    return replace(packed, transposed=True, unread=("zeros", "groups"))


def awq(config: Any) -> Storage:
    """AWQ's GEMM layout."""
    require(config.weight_bits == 4 and config.zero_point, "its AWQ is not 4 bits with zero points")
    return Storage(Scheme("awq_gemm", "uint4", 1, max(config.group_size, 0), False), transposed=True)
