"""Forward plus backward of one Qwen3 MoE block, against transformers' grouped_mm: time and peak memory.

    python bench/backward.py [MODEL] [--tokens 512 4096] [--frozen] [--json FILE]

It runs on a GPU if there is one. The peak is what a step allocates, its gradients included. The error is the
worst of the gradients', relative to the norm of transformers'. In 16 bits a few tokens' routes differ.
"""

import argparse
import copy
import json
import time
import timeit
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeSparseMoeBlock

import fused_moe
from fused_moe.bench import timing
from fused_moe.bench.presets import add_shape_arguments, shapes_from
from fused_moe.core.spec import Shape

PEER = "grouped_mm"
_TURNS = 3  # the contenders take turns, and each keeps its best, in case a neighbour is busy


def contenders(shape: Shape, device: torch.device) -> dict[str, nn.Module]:
    sizes = {"hidden_size": shape.hidden, "moe_intermediate_size": shape.width, "num_experts": shape.experts}
    config = Qwen3MoeConfig(
        **sizes, num_experts_per_tok=shape.top_k, norm_topk_prob=True, experts_implementation=PEER
    )
    with torch.device("meta"):
        stock = Qwen3MoeSparseMoeBlock(config).to(getattr(torch, shape.dtype))
    for parameter in stock.to_empty(device=device).parameters():
        nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    patched = copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()})
    fused_moe.patch(patched)
    gate, up = (half.contiguous() for half in stock.experts.gate_up_proj.detach().chunk(2, dim=1))
    layer = fused_moe.MoE(stock.gate.weight, gate, up, stock.experts.down_proj, shape.top_k)
    return {PEER: stock, "patched": patched, "MoE": layer.requires_grad_()}


def step(module: nn.Module, x: Tensor, seed: Tensor) -> list[Tensor]:
    leaves = [x, *(parameter for parameter in module.parameters() if parameter.requires_grad)]
    for leaf in leaves:
        leaf.grad = None
    module(x).backward(seed)
    gradients = [leaf.grad for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    return gradients


def milliseconds(call: Callable[[], object], device: torch.device) -> float:
    if device.type == "cuda" or torch.get_num_threads() > 1:
        return timing.eager([call], device).median / 1e3
    # One thread's own time does not count what else the machine is running.
    return 1e3 * min(timeit.repeat(call, timer=time.process_time, repeat=3, number=1))


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def worst_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    pairs = zip(actual, expected, strict=True)
    return max(float((ours - theirs).float().norm() / theirs.float().norm()) for ours, theirs in pairs)


def race(modules: dict[str, nn.Module], x: Tensor) -> dict[str, Any]:
    seed = torch.randn_like(x)
    calls = {name: partial(step, module, x, seed) for name, module in modules.items()}
    error = worst_error(calls["patched"](), calls[PEER]())
    turns = [{name: milliseconds(call, x.device) for name, call in calls.items()} for _ in range(_TURNS)]
    return {
        "ms": {name: min(turn[name] for turn in turns) for name in calls},
        "peak_mib": {name: peak_bytes(call, x.device) / 2**20 for name, call in calls.items()},
        "error": error,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_shape_arguments(parser)
    parser.add_argument("--tokens", type=int, nargs="+", help="default: 1024 8192 on a GPU, else 16 256 2048")
    parser.add_argument("--frozen", action="store_true", help="take the input's gradient alone")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    arguments = parser.parse_args()
    gpu = torch.cuda.is_available()
    device = torch.device("cuda" if gpu else "cpu")
    results: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if gpu else f"CPU, {torch.get_num_threads()} threads",
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "frozen": arguments.frozen,
        "cases": [],
    }
    print(results["device"])
    for label, shape in shapes_from(arguments, ["qwen3-30b" if gpu else "granite-1b"]).items():
        if shape.format or shape.shared_width:
            parser.error(f"{label}: a Qwen3 block has float experts, and no shared one")
        torch.manual_seed(0)
        modules = contenders(shape, device)
        for module in modules.values():
            module.requires_grad_(not arguments.frozen)
        for tokens in arguments.tokens or ([1024, 8192] if gpu else [16, 256, 2048]):
            x = torch.randn(1, tokens, shape.hidden, dtype=getattr(torch, shape.dtype), device=device)
            case = {"model": label, "dtype": shape.dtype, "tokens": tokens} | race(
                modules, x.requires_grad_()
            )
            cells = (
                f"{name} {ms:8.2f} ms {case['peak_mib'][name]:6.0f} MiB" for name, ms in case["ms"].items()
            )
            print(f"{label} {tokens:6}", *cells, f"error {case['error']:.1e}", sep="   ", flush=True)
            results["cases"].append(case)
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
