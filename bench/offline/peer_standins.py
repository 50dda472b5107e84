"""Stands in for every vLLM and SGLang module that pack_peers.py leaves out."""

import functools
import importlib
import logging
import sys
from collections.abc import Callable
from contextlib import nullcontext
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import torch
import triton
import triton.language as tl
from torch import Tensor

HERE = Path(__file__).parent


class Missing:
    """Can be imported, subclassed and named in annotations. Any other use raises."""

    def __init__(self, name: str, **known: object) -> None:
        vars(self).update(known, _name=name)

    def __getattr__(self, attr: str) -> "Missing":
        if attr.startswith("__"):
            raise AttributeError(attr)
        return Missing(f"{self._name}.{attr}")

    def _fail(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"{self._name} was left out of the packed peers")

    __call__ = __bool__ = __eq__ = __iter__ = __getitem__ = _fail
    __hash__ = object.__hash__
    __or__ = __ror__ = lambda self, other: self

    def __mro_entries__(self, bases: tuple[object, ...]) -> tuple[()]:
        return ()


@triton.jit
def _silu_and_mul(x: tl.tensor, out: tl.tensor, size: tl.int64, WIDTH: tl.constexpr) -> None:
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
    i = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
    row = x + i // WIDTH * WIDTH
    gate = tl.load(row + i, i < size).to(tl.float32)
    up = tl.load(row + i + WIDTH, i < size).to(tl.float32)
    tl.store(out + i, gate * tl.sigmoid(gate) * up, i < size)


def silu_and_mul(x: Tensor, out: Tensor, **row_filter: object) -> None:
    assert x.is_contiguous() and out.is_contiguous()
    grid = (triton.cdiv(out.numel(), 1024),)
    _silu_and_mul[grid](x, out, out.numel(), out.shape[-1], launch_pdl=True)


@triton.jit
def _to_fp8(x: tl.tensor, codes: tl.tensor, scales: tl.tensor, count: tl.int64, GROUP: tl.constexpr) -> None:
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
    groups = tl.program_id(0).to(tl.int64) * 8 + tl.arange(0, 8)
    places, inside = groups[:, None] * GROUP + tl.arange(0, GROUP), groups < count
    tile = tl.load(x + places, inside[:, None]).to(tl.float32)
    steps = tl.maximum(tl.max(tl.abs(tile), 1), 1e-10) / 448
    tl.store(scales + groups, steps, inside)
    tl.store(codes + places, tile / steps[:, None], inside[:, None])


def to_fp8(x: Tensor, group_size: int, **options: object) -> tuple[Tensor, Tensor]:
    """Each token's groups of columns as FP8, and their scales."""
    assert x.is_contiguous() and x.shape[1] % group_size == 0 and not options.get("column_major_scales")
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), x.shape[1] // group_size, dtype=torch.float32)
    _to_fp8[(triton.cdiv(scales.numel(), 8),)](x, codes, scales, scales.numel(), group_size, launch_pdl=True)
    return codes, scales


def import_vllm_kernels() -> None:
    torch.ops.load_library(HERE / "vllm" / "_moe_C_stable_libtorch.abi3.so")
    torch.library.define("_C::silu_and_mul", "(Tensor(a!) out, Tensor x) -> ()")
    torch.library.impl("_C::silu_and_mul", "default", lambda out, x: silu_and_mul(x, out))


def sglang_align(ids: Tensor, buckets: int, block: int, *rest: Any) -> None:
    """vLLM's op in place of SGLang's, which counts one extra bucket for dropped routes."""
    importlib.import_module("vllm._custom_ops").moe_align_block_size(ids, buckets - 1, block, *rest[:3])


def sglang_sum(x: Tensor, out: Tensor, scale: float) -> None:
    sys.modules["sglang.kernels.ops.moe.fused_moe_triton_kernels"].moe_sum_reduce_triton(x, out, scale)


def vllm_logger(name: str) -> Missing:
    log = logging.getLogger(name)
    once = functools.cache(lambda level, *args: log.log(level, *args))
    return Missing(
        name,
        info_once=lambda *args, scope=None: once(logging.INFO, *args),
        warning_once=lambda *args, scope=None: once(logging.WARNING, *args),
    )


def always(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


YES, NO = always(True), always(False)
if torch.cuda.get_device_capability() != (9, 0):
    raise ImportError("the packed peers describe their platform as Hopper (H100 or H200)")
PLATFORM = Missing(
    "vllm.platforms.current_platform",
    **dict.fromkeys(("is_cuda", "is_cuda_alike"), YES),
    **dict.fromkeys(("is_rocm", "is_xpu", "is_cpu", "is_integrated_gpu"), NO),
    is_device_capability=lambda capability: capability == 90,
    is_device_capability_family=lambda capability: capability == 90,
    get_device_name=torch.cuda.get_device_name,
    fp8_dtype=always(torch.float8_e4m3fn),
    import_kernels=import_vllm_kernels,
    dispatch_key="CompositeExplicitAutograd",
    is_pin_memory_available=YES,
    simple_compile_backend="inductor",
)
SERVER_ARGS = Missing(
    "get_exec()",
    moe=Missing("get_exec().moe"),
    deterministic=Missing("get_exec().deterministic", enable_deterministic_inference=False),
)


def override_server_args(enable_fused_moe_sum_all_reduce: bool) -> nullcontext[None]:
    SERVER_ARGS.moe.enable_fused_moe_sum_all_reduce = enable_fused_moe_sum_all_reduce
    return nullcontext()


# The names that have a real value: one Hopper GPU, no parallelism, otherwise the peers' defaults.
KNOWN: dict[str, dict[str, object]] = {
    "vllm.platforms": {"current_platform": PLATFORM},
    "vllm.logger": {"init_logger": vllm_logger},
    "vllm.triton_utils": {"triton": triton, "tl": tl, "HAS_TRITON": True},
    "vllm.forward_context": {"is_forward_context_available": NO},
    "vllm._aiter_ops": {"rocm_aiter_ops": Missing("rocm_aiter_ops", is_fused_moe_enabled=NO)},
    "vllm.utils.import_utils": {"get_triton_kernels_version": always(None)},
    "vllm.model_executor.layers.quantization.utils.fp8_utils": {"per_token_group_quant_fp8": to_fp8},
    "sgl_kernel": {"moe_sum_reduce": sglang_sum},
    "sglang.kernels.arch": {"current_arch": always(Missing("current_arch()"))},
    "sglang.kernels.jit.utils": {"is_arch_support_pdl": YES},
    "sglang.kernels.kernel_api_logging": {"debug_kernel_api": lambda function: function},
    "sglang.kernels.ops.activation.activation": {"silu_and_mul": silu_and_mul},
    "sglang.kernels.ops.moe": {"moe_align_block_size": sglang_align},
    "sglang.kernels.ops.moe.moe_align": {"select_single_cta_threads": always(None)},
    "sglang.kernels.ops.moe.moe_route_warp": {"covered": NO},
    "sglang.kernels.ops.quantization.fp8_kernel": {"sglang_per_token_group_quant_fp8": to_fp8},
    "sglang.kernels.ops.quantization.per_token_group_quant": {"per_token_group_quant": to_fp8},
    "sglang.srt.batch_invariant_ops": {"is_batch_invariant_mode_enabled": NO},
    "sglang.srt.distributed.device_communicators.pynccl_allocator": {
        "use_symmetric_memory": always(nullcontext())
    },
    "sglang.srt.layers.dp_attention": {"is_allocation_symmetric": NO},
    "sglang.srt.layers.moe.utils": {"get_moe_padding_size": always(0)},
    "sglang.srt.runtime_context": {
        "get_exec": always(SERVER_ARGS),
        "get_context": always(Missing("get_context()", override_server_args=override_server_args)),
        "get_parallel": always(Missing("get_parallel()", override=always(nullcontext()))),
    },
    "sglang.srt.utils": {
        **dict.fromkeys(("is_cuda", "is_sm90_supported"), YES),
        **dict.fromkeys(("is_hip", "is_xpu", "is_musa", "is_cpu", "cpu_has_amx_support"), NO),
        "get_device_name": torch.cuda.get_device_name,
    },
    "sglang.srt.utils.aiter": {"use_aiter": NO},
    "sglang.srt.utils.custom_op": {"register_custom_op": always(lambda function: function)},
}


def is_packed(module: str) -> bool:
    path = HERE.joinpath(*module.split("."))
    return path.with_suffix(".py").exists() or (path / "__init__.py").exists()


def stand_in(module: str) -> Callable[[str], object]:
    """Return the module-level __getattr__ of a module that was left out."""

    def lookup(attr: str) -> object:
        name = f"{module}.{attr}"
        if attr.startswith("__"):
            raise AttributeError(name)
        if is_packed(name) or name in KNOWN:
            return importlib.import_module(name)
        return KNOWN.get(module, {}).get(attr, Missing(name))

    return lookup


class Importer:
    """Imports every module that was left out as a package of stand-ins."""

    def find_spec(self, name: str, *args: object) -> ModuleSpec | None:
        if name.startswith(("vllm.", "sglang.")) and not is_packed(name):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        module.__path__ = [str(HERE.joinpath(*module.__name__.split(".")))]
        module.__getattr__ = stand_in(module.__name__)


sys.meta_path.insert(0, Importer())
