"""Modelled times of a training step's two launches, from the tests' simulator. It needs g++ and no GPU.

    python bench/modelled_backward.py qwen3-30b --tokens 1024 8192
    python bench/modelled_backward.py qwen3-30b:int4 --tokens 1024 --lora 16

Every float matrix trains or, with --lora, only adapters. The experts' arithmetic is skipped, and the router's
torch ops are not modelled. No time here is a measurement. The peak is what the step really allocates.
"""

import argparse
import sys
from pathlib import Path

import torch
import triton

from fused_moe.bench.training import peak_bytes
from fused_moe.cli.arguments import add_shape_arguments, shapes_from
from fused_moe.core.shapes import summary

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.gpusim import CARDS, simulated
from tests.gpusim.layers import Layer

HEADING = "tokens  inference µs  forward µs  backward µs  step µs  TFLOP/s  step / inference  peak MiB"


def model(layer: Layer, tokens: int, card: str, products: int) -> str:
    """One row."""
    shape, module, x = layer.shape, layer.module, layer.tokens(tokens)
    # Enough for the router, whose results decide what the experts do.
    budget, seed = 3 * max(tokens, 128) * shape.hidden * max(shape.experts, 128), torch.ones_like(x)
    with simulated(card, graph=True, flop_budget=budget) as gpu:
        with torch.no_grad():
            module(x)
        peak = peak_bytes(lambda: module(x.requires_grad_()).backward(seed), x.device)
    module.zero_grad()
    inference, forward, backward = (run.ns / 1e3 for run in gpu.runs)
    step, weights = forward + backward, shape.hidden * (shape.top_k * shape.width + shape.shared_width)
    rate = 2 * products * tokens * weights / step / 1e6
    times = f"{inference:13.0f} {forward:11.0f} {backward:12.0f} {step:8.0f}"
    return f"{tokens:6} {times} {rate:8.0f} {step / inference:17.2f} {peak / 2**20:9.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_shape_arguments(parser)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024], metavar="T")
    parser.add_argument("--card", type=str.lower, default="h200", choices=CARDS)
    parser.add_argument("--lora", type=int, metavar="RANK", help="train adapters on every expert matrix")
    arguments = parser.parse_args()
    try:
        for shape in shapes_from(arguments).values():
            layer = Layer(shape)
            if arguments.lora:
                layer.module.add_lora(arguments.lora)
            else:
                layer.module.requires_grad_()
            print(
                f"{summary(shape)}: a model of {arguments.card}, with Triton {triton.__version__}\n{HEADING}"
            )
            for tokens in arguments.tokens:
                print(
                    model(layer, tokens, arguments.card, 6 if arguments.lora or shape.format else 9),
                    flush=True,
                )
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
