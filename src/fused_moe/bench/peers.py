"""The contenders: this package, and whole layers made of other packages' own functions."""

import json
import logging
import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from fused_moe.bench.workload import Layer, Weights
from fused_moe.options import require
from fused_moe.spec import Shape

# A peer's settings, as JSON. Empty leaves every choice to the peer.
Setting = dict[str, Any]


class Contender:
    name = package = "fused_moe"
    compiles = True  # whether its first calls compile Triton kernels

    def version(self, device: torch.device) -> str:
        """Import what it needs. Raises if it cannot run here."""
        return getattr(import_module(self.package), "__version__", "")

    def admit(self, shape: Shape, tokens: int, device: torch.device) -> None:
        """Raise a ValueError if it cannot take this call."""

    def build(self, weights: Weights, shape: Shape) -> Layer:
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
        model = import_module(self.modules[0])
        config = model.Qwen3MoeConfig(
            hidden_size=shape.hidden,
            moe_intermediate_size=shape.width,
            num_experts=shape.experts,
            num_experts_per_tok=shape.top_k,
            norm_topk_prob=True,
            experts_implementation=self._implementation,
        )
        with torch.device("meta"):
            block = model.Qwen3MoeSparseMoeBlock(config)
        block.gate.weight, block.experts.gate_up_proj, block.experts.down_proj = (
            nn.Parameter(tensor, requires_grad=False) for tensor in weights[:3]
        )
        return lambda x: block(x[None])[0]


class _Tiled(_Peer):
    """A peer whose first module holds its tuned files and its `override_config`."""

    def _shipped(self, shape: Shape, tokens: int, limit: int) -> list[Setting]:
        """Distinct tiles from its unquantised files for this card or a sibling, nearest (E, I) first."""
        name = torch.cuda.get_device_name().replace(" ", "_")
        card = "NVIDIA_H[12]00(?:_80GB_HBM3)?" if re.match("NVIDIA_H[12]00", name) else re.escape(name)
        files = []
        for path in Path(import_module(self.modules[0]).__path__[0], "configs").rglob("*.json"):
            if match := re.fullmatch(rf"E=(\d+),N=(\d+),device_name={card}", path.stem):
                experts, width = map(int, match.groups())
                distance = abs(math.log(experts / shape.experts)) + abs(math.log(width / shape.width))
                files.append((distance, path, tokens * experts / shape.experts))  # as many for each expert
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
    name = package = "vllm"
    modules = tuple(
        f"vllm.model_executor.layers.fused_moe{part}"
        for part in ("", ".fused_moe", ".router.fused_topk_router")
    )

    def build(self, weights: Weights, shape: Shape) -> Layer:
        _, moe, router = map(import_module, self.modules)

        def layer(x: Tensor) -> Tensor:
            shares, ids, _ = router.fused_topk(x, linear(x, weights.router), shape.top_k, renormalize=True)
            return moe.fused_experts(x, weights.gate_up, weights.down, shares, ids)

        return layer


class Sglang(_Tiled):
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
        fused, gate_up = shape.dtype == "bfloat16", weights.gate_up
        if fused:  # its SwiGLU epilogue wants the rows as gate 0, up 0, gate 1, up 1, ...
            gate_up = torch.stack(gate_up.chunk(2, 1), 2).flatten(1, 2)

        def layer(x: Tensor) -> Tensor:
            logits = linear(x, weights.router)
            routes = gate.moe_fused_gate(logits, None, shape.top_k, scoring_func="softmax", renormalize=True)
            return moe.fused_experts(
                x, gate_up, weights.down, (*routes, None), runner, fuse_swiglu_interleaved=fused
            )

        return layer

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


OURS = Contender()
PEERS: dict[str, Contender] = {
    peer.name: peer for peer in (Vllm(), Sglang(), *map(Transformers, ("grouped_mm", "batched_mm", "eager")))
}


def contender(name: str) -> Contender:
    return OURS if name == OURS.name else PEERS[name]
