"""The contenders: this package, and whole layers made of other packages' own functions."""

import json
import logging
import math
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from fused_moe.bench import peer_weights
from fused_moe.bench.peer_weights import BLOCK
from fused_moe.bench.weights import Weights
from fused_moe.bench.workload import Layer
from fused_moe.checks import require
from fused_moe.core.spec import Shape

# A peer's settings, as JSON. Empty leaves every choice to the peer.
Setting = dict[str, Any]
_VLLM = "vllm.model_executor.layers.fused_moe"


class Contender:
    """Something to time. The base class is this package; the peers override it."""

    name = package = "fused_moe"
    compiles = True  # whether its first calls compile Triton kernels
    coarse = False  # whether it always quantises its activations
    formats: tuple[str, ...] = ("",)  # the values of `Shape.format` that a peer takes

    def version(self, device: torch.device) -> str:
        """Import what it needs. Raises if it cannot run here."""
        return getattr(import_module(self.package), "__version__", "")

    def admit(self, shape: Shape, tokens: int, device: torch.device) -> None:
        """Raise a ValueError if it cannot take this call."""

    def build(self, weights: Weights, shape: Shape) -> Layer:
        """Its layer on these weights."""
        return weights.layer(shape.top_k)

    def settings(self, shape: Shape, tokens: int, limit: int) -> list[Setting]:
        """Its own choice, then others that are worth a try."""
        return [{}]

    def using(self, setting: Setting) -> AbstractContextManager[object]:
        """Applies to the calls and graph captures inside it."""
        return nullcontext()


class _Peer(Contender):
    modules: tuple[str, ...]

    def version(self, device: torch.device) -> str:
        require(device.type == "cuda" or not self.compiles, "it needs a CUDA GPU")
        for module in (self.package, *self.modules):
            import_module(module)
        return super().version(device)

    def admit(self, shape: Shape, tokens: int, device: torch.device) -> None:
        require(not shape.shared_width, "its adapter has no shared expert; pass --shared-width 0")
        require(shape.format in self.formats, "it does not run this --format")
        whole = not shape.format or shape.hidden % BLOCK == shape.width % BLOCK == 0
        require(whole, f"its adapter needs a hidden size and a width that are multiples of {BLOCK}")


class Transformers(_Peer):
    """The block of Qwen3-MoE, whose router is the benchmark's."""

    package, compiles = "transformers", False
    modules = ("transformers.models.qwen3_moe.modeling_qwen3_moe", "transformers.integrations.moe")

    def __init__(self, implementation: str) -> None:
        self.name, self._implementation = f"hf-{implementation}", implementation

    def admit(self, shape: Shape, tokens: int, device: torch.device) -> None:
        super().admit(shape, tokens, device)
        if self._implementation == "batched_mm":
            room = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else 1 << 29
            copied = (
                3 * tokens * shape.top_k * shape.hidden * shape.width * getattr(torch, shape.dtype).itemsize
            )
            require(
                copied <= room, "it copies an expert for each token's choice, which takes too much memory"
            )

    def build(self, weights: Weights, shape: Shape) -> Layer:
        block = qwen3_block(weights, shape, self._implementation)
        return lambda x: block(x[None])[0]


def qwen3_block(weights: Weights, shape: Shape, implementation: str, liger: bool = False) -> nn.Module:
    """transformers' block on these weights, frozen. With `liger`, it has that package's experts."""
    model = import_module(Transformers.modules[0])
    config = model.Qwen3MoeConfig(
        hidden_size=shape.hidden,
        moe_intermediate_size=shape.width,
        num_experts=shape.experts,
        num_experts_per_tok=shape.top_k,
        norm_topk_prob=True,
        experts_implementation=implementation,
    )
    with torch.device("meta"):
        block = model.Qwen3MoeSparseMoeBlock(config)
        if liger:
            block.experts = import_module("liger_kernel.transformers.swiglu").LigerExperts(config)
    block.gate.weight, block.experts.gate_up_proj, block.experts.down_proj = (
        nn.Parameter(tensor, requires_grad=False)
        for tensor in (weights.router, *peer_weights.floats(weights))
    )
    return block


class _Tiled(_Peer):
    """A peer whose first module holds its tuned files and its `override_config`."""

    suffix = ""  # a pattern for the end of those files' names

    def _shipped(self, shape: Shape, tokens: int, limit: int) -> list[Setting]:
        """Distinct tiles from its files for this format and card or a sibling, nearest (E, I) first."""
        name = torch.cuda.get_device_name().replace(" ", "_")
        card = "NVIDIA_H[12]00(?:_80GB_HBM3)?" if re.match("NVIDIA_H[12]00", name) else re.escape(name)
        files = []
        for path in Path(import_module(self.modules[0]).__path__[0], "configs").rglob("*.json"):
            if match := re.fullmatch(rf"E=(\d+),N=(\d+),device_name={card}{self.suffix}", path.stem):
                experts, width = map(int, match.groups())
                distance = abs(math.log(experts / shape.experts)) + abs(math.log(width / shape.width))
                files.append((distance, path, tokens * experts / shape.experts))  # the same tokens per expert
        found: list[Setting] = []
        for _, path, batch in sorted(files):
            setting = {"tiles": _nearest_entry(path, batch)}
            if (down := path.with_stem(f"{path.stem}_down")).exists():
                rows = {"BLOCK_SIZE_M": setting["tiles"]["BLOCK_SIZE_M"]}  # both products share one sort
                setting["down"] = _nearest_entry(down, batch) | rows
            if setting not in found:
                found.append(setting)
        return found[:limit]

    def settings(self, shape: Shape, tokens: int, limit: int) -> list[Setting]:
        return [{}, *self._shipped(shape, tokens, limit)]

    @contextmanager
    def using(self, setting: Setting) -> Iterator[None]:
        tiles = [dict(setting[key]) for key in ("tiles", "down") if key in setting]
        context = import_module(self.modules[0]).override_config(*tiles) if tiles else nullcontext()
        context.__enter__()
        level = logging.root.manager.disable
        logging.disable(logging.WARNING)  # that no file fits the shape, which is why others are tried
        try:
            yield
        finally:  # not `with`: vLLM's context keeps the override after an exception
            context.__exit__(None, None, None)
            logging.disable(level)


def _nearest_entry(path: Path, batch: float) -> dict[str, Any]:
    table = json.loads(path.read_bytes())
    return table[min(filter(str.isdigit, table), key=lambda key: abs(math.log(int(key) / batch)))]


class Vllm(_Tiled):
    """vLLM's top-k and Triton kernels."""

    name = package = "vllm"
    modules: tuple[str, ...] = (_VLLM, f"{_VLLM}.fused_moe", f"{_VLLM}.router.fused_topk_router")

    def build(self, weights: Weights, shape: Shape) -> Layer:
        router, experts = import_module(self.modules[2]), self._experts(weights)

        def layer(x: Tensor) -> Tensor:
            shares, ids, _ = router.fused_topk(x, linear(x, weights.router), shape.top_k, renormalize=True)
            return experts(x, topk_weights=shares, topk_ids=ids)

        return layer

    def _experts(self, weights: Weights) -> Callable[..., Tensor]:
        gate_up, down = peer_weights.floats(weights)
        return partial(import_module(self.modules[1]).fused_experts, w1=gate_up, w2=down)


class _BlockFp8(_Tiled):
    formats, coarse = ("e4m3", "e4m3-a8"), True
    suffix = rf",dtype=fp8_w8a8,block_shape=\[{BLOCK}, ?{BLOCK}\]"


class VllmFp8(_BlockFp8, Vllm):
    """The same on block FP8."""

    name = "vllm-fp8"

    def _experts(self, weights: Weights) -> Callable[..., Tensor]:
        gate_up, down = peer_weights.fp8(weights)
        describe = import_module(f"{_VLLM}.config").fp8_w8a8_moe_quant_config
        config = describe(gate_up.scales, down.scales, block_shape=[BLOCK, BLOCK])
        experts = import_module(self.modules[1]).fused_experts
        return partial(experts, w1=gate_up.codes, w2=down.codes, quant_config=config)


class VllmMarlin(Vllm):
    """vLLM's CUDA kernel for INT4."""

    name, formats = "vllm-marlin", ("uint4",)
    modules = (*Vllm.modules, peer_weights.MARLIN_LAYOUT, f"{_VLLM}.experts.marlin_moe")

    def settings(self, shape: Shape, tokens: int, limit: int) -> list[Setting]:
        return [{}]  # its CUDA code picks the tiles

    def _experts(self, weights: Weights) -> Callable[..., Tensor]:
        marlin, (gate_up, down) = import_module(self.modules[-1]), peer_weights.marlin(weights)
        sms = torch.cuda.get_device_properties(weights.router.device).multi_processor_count

        def add_up(choices: Tensor, y: Tensor, *_: object) -> Tensor:
            marlin.ops.moe_sum(choices, y)  # as its server does; the default is torch.sum
            return y

        return partial(
            marlin.fused_marlin_moe,
            w1=gate_up.codes, w1_scale=gate_up.scales, bias1=None,
            w2=down.codes, w2_scale=down.scales, bias2=None,
            quant_type_id=marlin.scalar_types.uint4b8.id,
            workspace=down.codes.new_zeros(4 * sms),  # a lock for each block that can be resident
            moe_sum=add_up,
        )  # fmt: skip


class Sglang(_Tiled):
    """SGLang's top-k and Triton kernels."""

    name = package = "sglang"
    modules = (
        "sglang.srt.layers.moe.moe_runner.triton_utils",
        "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe",
        "sglang.kernels.ops.moe.moe_fused_gate",
        "sglang.srt.runtime_context",
    )

    def build(self, weights: Weights, shape: Shape) -> Layer:
        _, moe, gate, _ = map(import_module, self.modules)
        runner = moe.MoeRunnerConfig(shape.experts, num_local_experts=shape.experts, inplace=False)
        gate_up, down, options = self._operands(weights)

        def layer(x: Tensor) -> Tensor:
            logits = linear(x, weights.router)
            routes = gate.moe_fused_gate(logits, None, shape.top_k, scoring_func="softmax", renormalize=True)
            return moe.fused_experts(x, gate_up, down, (*routes, None), runner, **options)

        return layer

    def _operands(self, weights: Weights) -> tuple[Tensor, Tensor, dict[str, Any]]:
        gate_up, down = peer_weights.floats(weights)
        fused = down.dtype == torch.bfloat16
        if fused:  # its SwiGLU epilogue wants the rows as gate 0, up 0, gate 1, up 1, ...
            gate_up = torch.stack(gate_up.chunk(2, 1), 2).flatten(1, 2)
        return gate_up, down, {"fuse_swiglu_interleaved": fused}

    def settings(self, shape: Shape, tokens: int, limit: int) -> list[Setting]:
        """Each also with the sum over experts done by atomics, which it offers from top_k 3."""
        plain = super().settings(shape, tokens, limit)
        return plain + [setting | {"atomic": True} for setting in plain if shape.top_k > 2]

    @contextmanager
    def using(self, setting: Setting) -> Iterator[None]:
        runtime = import_module(self.modules[-1])
        with (
            runtime.get_context().override_server_args(enable_fused_moe_sum_all_reduce="atomic" in setting),
            runtime.get_parallel().override(tp_group=None),
            super().using(setting),
        ):
            yield


class SglangFp8(_BlockFp8, Sglang):
    """The same on block FP8."""

    name = "sglang-fp8"

    def _operands(self, weights: Weights) -> tuple[Tensor, Tensor, dict[str, Any]]:
        gate_up, down = peer_weights.fp8(weights)
        scales = {"w1_scale": gate_up.scales, "w2_scale": down.scales, "block_shape": [BLOCK, BLOCK]}
        return gate_up.codes, down.codes, {"use_fp8_w8a8": True, **scales}


OURS = Contender()
_FLOAT_PEERS = (Vllm(), Sglang(), *map(Transformers, ("grouped_mm", "batched_mm", "eager")))
PEERS: dict[str, Contender] = {
    peer.name: peer for peer in (*_FLOAT_PEERS, VllmFp8(), SglangFp8(), VllmMarlin())
}


def contender(name: str) -> Contender:
    """This package or a peer, by its name in the results."""
    return OURS if name == OURS.name else PEERS[name]
