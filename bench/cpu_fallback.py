"""Time the torch fallback on a CPU, against transformers' own MoE block. docs/fallback.md has the method."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from transformers import Qwen2MoeConfig, Qwen3MoeConfig
from transformers.models.qwen2_moe.modeling_qwen2_moe import Qwen2MoeSparseMoeBlock
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import fused_moe
from fused_moe.checkpoints.gguf.blocks import BLOCK_TYPES
from fused_moe.formats.packed import Packed, pack
from fused_moe.formats.rounding import FORMATS

# hidden size, intermediate size, experts, experts per token, the shared expert's intermediate size
SHAPES = {
    "granite": (1024, 512, 32, 8, 0),
    "qwen3-30b": (2048, 768, 128, 8, 0),
    "narrow": (1024, 256, 256, 8, 0),
    "shared": (1280, 896, 64, 6, 1792),
}
PEERS = ("eager", "grouped_mm")
OURS = "fused_moe"

Layer = Callable[[Tensor], Tensor]


def stock_block(shape: str, dtype: torch.dtype) -> torch.nn.Module:
    """transformers' block with random weights."""
    hidden, intermediate, experts, top_k, shared = SHAPES[shape]
    config = (Qwen2MoeConfig if shared else Qwen3MoeConfig)(
        hidden_size=hidden,
        moe_intermediate_size=intermediate,
        shared_expert_intermediate_size=shared,
        num_experts=experts,
        num_experts_per_tok=top_k,
        norm_topk_prob=True,
    )
    with torch.device("meta"):
        block = (Qwen2MoeSparseMoeBlock if shared else Qwen3MoeSparseMoeBlock)(config).to(dtype)
    for parameter in block.to_empty(device="cpu").parameters():
        # The experts have equal values, since drawing them all would take longer than the benchmark.
        parameter.copy_(torch.empty(parameter.shape[-2:]).uniform_(-0.04, 0.04))
    return block


def run_stock(block: torch.nn.Module, implementation: str, x: Tensor) -> Tensor:
    block.experts.config._experts_implementation = implementation
    return block(x)


def our_layer(block: torch.nn.Module, convert: Callable[[Tensor], Tensor | Packed]) -> fused_moe.MoE:
    """The block's layer, with `convert` applied to each expert matrix."""
    matrices = (*block.experts.gate_up_proj.chunk(2, dim=1), block.experts.down_proj)
    router, shared = block.gate.weight, None
    if mlp := getattr(block, "shared_expert", None):
        parts = (mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight)
        shared = fused_moe.Shared(*map(convert, parts), router=block.shared_expert_gate.weight)
    return fused_moe.MoE(router, *map(convert, matrices), block.gate.top_k, shared=shared, dtype=router.dtype)


def quantized(format: str, matrices: Tensor) -> Packed:
    """Matrices of this size in one of `quantize`'s formats, or random blocks of a GGUF type."""
    *lead, n, k = matrices.shape
    if format in FORMATS:
        one = FORMATS[format](matrices.flatten(0, -2)[:n], False)
    else:
        kind = BLOCK_TYPES[format]
        if k % kind.values:
            raise SystemExit(f"{format} needs rows of a multiple of {kind.values} weights; got {k}")
        one = kind.decode(torch.randint(256, (n, k // kind.values * kind.nbytes), dtype=torch.uint8))
        halves = {name: grid for name, grid in one.grids.items() if grid.values.dtype == torch.float16}
        tame = {name: replace(g, values=torch.full_like(g.values, 1e-4)) for name, g in halves.items()}
        one = replace(one, **tame)
    packed = pack(one)
    return Packed(packed.format, {name: plane.repeat(*lead, 1, 1) for name, plane in packed.planes.items()})


def check(layers: dict[str, Layer], x: Tensor) -> None:
    ours = layers[OURS](x).float()
    for name in PEERS:
        theirs = layers[name](x).float()
        # The median, because the peers round their logits and so route a few tokens differently.
        error = ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median()
        if not error < 0.03:
            raise SystemExit(f"{OURS} and {name} disagree by {error:.1%}")


def measure(layers: dict[str, Layer], draw: Callable[[], Tensor], seconds: float) -> dict[str, list[float]]:
    """CPU seconds of each call. The layers take turns, and each round brings new routes."""
    evictor = torch.ones(1 << 24)
    times: dict[str, list[float]] = {name: [] for name in layers}
    order, end = list(layers), time.process_time() + seconds
    while len(times[OURS]) < 3 or time.process_time() < end:
        x, order = draw(), order[1:] + order[:1]
        for name in order:
            evictor.sum()  # pushes the weights that the last layer read out of the cache
            start = time.process_time()
            layers[name](x)
            times[name].append(time.process_time() - start)
    return times


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 16, 64, 256, 2048])
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument(
        "--formats", nargs="+", choices=[*FORMATS, *BLOCK_TYPES], help="time these in place of transformers"
    )
    parser.add_argument("--seconds", type=float, default=1.0, help="least CPU time for each line")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dtype = getattr(torch, args.dtype)
    print(f"Milliseconds, and each time over {OURS}'s in {args.dtype}")
    print(f"{'shape':10} {'tokens':>6}", *(f"{name:>15}" for name in (OURS, *(args.formats or PEERS))))
    for shape in args.shapes:
        block, hidden = stock_block(shape, dtype), SHAPES[shape][0]
        layers: dict[str, Layer] = {OURS: our_layer(block, lambda matrices: matrices)}
        if args.formats:
            layers |= {name: our_layer(block, functools.partial(quantized, name)) for name in args.formats}
        else:
            layers |= {name: functools.partial(run_stock, block, name) for name in PEERS}
            check(layers, torch.randn(1, 9, hidden, dtype=dtype))
        for layer in layers.values():  # the first call plans, and allocates the workspace
            layer(torch.randn(1, 1, hidden, dtype=dtype))
        for tokens in args.tokens:
            times = measure(
                layers, functools.partial(torch.randn, 1, tokens, hidden, dtype=dtype), args.seconds
            )
            cells = []
            for values in times.values():
                ratio = statistics.median(each / ours for each, ours in zip(values, times[OURS], strict=True))
                cells.append(f"{1e3 * statistics.median(values):9.2f} {ratio:5.2f}")
            print(f"{shape:10} {tokens:6}", *cells, flush=True)
        del block, layers  # before the next shape's weights are made


if __name__ == "__main__":
    main()
