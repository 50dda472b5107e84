"""Race the torch fallback against transformers' own MoE block on a CPU. docs/fallback.md has the method."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import fused_moe

# hidden size, expert width, experts, experts per token
SHAPES = {"granite": (1024, 512, 32, 8), "qwen3-30b": (2048, 768, 128, 8)}
PEERS = ("eager", "grouped_mm")
OURS = "fused_moe"

Layer = Callable[[Tensor], Tensor]


def build(shape: str, dtype: torch.dtype) -> dict[str, Layer]:
    """Every contestant, on one set of weights."""
    hidden, width, experts, top_k = SHAPES[shape]
    config = Qwen3MoeConfig(
        hidden_size=hidden,
        moe_intermediate_size=width,
        num_experts=experts,
        num_experts_per_tok=top_k,
        norm_topk_prob=True,
    )
    with torch.device("meta"):
        block = Qwen3MoeSparseMoeBlock(config).to(dtype)
    for parameter in block.to_empty(device="cpu").parameters():
        parameter.uniform_(-0.04, 0.04)

    def stock(implementation: str, x: Tensor) -> Tensor:
        config._experts_implementation = implementation
        return block(x)

    gate, up = block.experts.gate_up_proj.chunk(2, dim=1)
    ours = fused_moe.MoE(block.gate.weight, gate, up, block.experts.down_proj, top_k)
    return {OURS: ours} | {name: functools.partial(stock, name) for name in PEERS}


def race(layers: dict[str, Layer], draw: Callable[[], Tensor], seconds: float) -> dict[str, list[float]]:
    """CPU seconds of each call. Contestants take turns, and each round brings new routes."""
    x = draw()
    outputs = {name: layer(x).float() for name, layer in layers.items()}
    for name in PEERS:
        # The median, because the peers round their logits and so route a few tokens differently.
        errors = (outputs[OURS] - outputs[name]).norm(dim=-1) / outputs[name].norm(dim=-1)
        if not errors.median() < 0.03:
            raise SystemExit(f"{OURS} and {name} disagree by {errors.median():.1%}")
    sweep = torch.zeros(1 << 25)
    times: dict[str, list[float]] = {name: [] for name in layers}
    order, end = list(layers), time.process_time() + seconds
    while len(times[OURS]) < 2 * len(layers) or time.process_time() < end:
        x, order = draw(), order[1:] + order[:1]
        for name in order:
            sweep.sum()  # evicts the weights that the last contestant read
            start = time.process_time()
            layers[name](x)
            times[name].append(time.process_time() - start)
    return times


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 16, 64, 256, 1024, 4096])
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--seconds", type=float, default=2.0, help="least CPU time for each line")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dtype = getattr(torch, args.dtype)
    print(f"{'shape':10} {'tokens':>6}", *(f"{name + ' ms':>14}" for name in (OURS, *PEERS)), " speed-up")
    for shape in args.shapes:
        layers = build(shape, dtype)
        for tokens in args.tokens:
            draw = functools.partial(torch.randn, 1, tokens, SHAPES[shape][0], dtype=dtype)
            times = race(layers, draw, args.seconds)
            medians = (f"{1e3 * statistics.median(values):14.2f}" for values in times.values())
            speedup = min(
                statistics.median(peer / ours for peer, ours in zip(times[name], times[OURS], strict=True))
                for name in PEERS
            )
            print(f"{shape:10} {tokens:6}", *medians, f"{speedup:9.2f}", flush=True)


if __name__ == "__main__":
    main()
