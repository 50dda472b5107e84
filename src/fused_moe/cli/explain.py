"""`fused-moe explain`: the backend and config that a call would use, and why."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from fused_moe import load
from fused_moe.checks import require
from fused_moe.cli.arguments import add_bucket_argument, add_shape_arguments, shapes_from
from fused_moe.config.config import CARDS
from fused_moe.core.options import Options
from fused_moe.core.shapes import plain_call
from fused_moe.core.spec import Shape, Tensors
from fused_moe.runtime.explain import buckets_of, explain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_arguments(parser)
    add_bucket_argument(parser)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--device", help="where the tensors are (default: cuda if there is one, or cpu)")
    where.add_argument("--card", type=str.lower, choices=CARDS, help="a card that need not be present")
    meaning = "load this decoder layer of the model, and explain it with its own types and options"
    parser.add_argument("--layer", type=int, help=meaning)
    parser.add_argument("--batch-invariant", action="store_true", help="as the layer's option of that name")


def run(arguments: argparse.Namespace) -> None:
    buckets = buckets_of(arguments.tokens, "--tokens")
    device = None if arguments.card else _device(arguments.device)
    reports = []
    for label, (options, tensors) in _calls(arguments):
        options = replace(options, batch_invariant=options.batch_invariant or arguments.batch_invariant)
        reports.append(explain(options, tensors, buckets, arguments.card, device, label))
    print("\n\n".join(reports))


def _calls(arguments: argparse.Namespace) -> Iterator[tuple[str, tuple[Options, Tensors]]]:
    """A call of each layer that the arguments name: the layer itself, or the plain one of a shape."""
    saved = [model for model in arguments.models if Path(model).suffix == ".safetensors"]
    if arguments.layer is None and not saved:
        for label, shape in shapes_from(arguments, default=["granite-1b"]).items():
            yield label, plain_call(shape, 1)
        return
    require(arguments.models, "--layer needs a model")
    given = [name for name in vars(Shape(1, 1, 1, 1)) if getattr(arguments, name) is not None]
    require(set(given) <= {"dtype"}, "a loaded layer has its own sizes and format; only --dtype applies")
    dtype = arguments.dtype and getattr(torch, arguments.dtype)
    for model in arguments.models:
        yield model, load(model, arguments.layer, dtype=dtype).example_calls(1)[0][:2]


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise ValueError(f"--device must be a torch device, such as cpu or cuda:1; got {name!r}") from None
    count = torch.cuda.device_count()
    absent = device.type == "cuda" and (device.index or 0) >= count
    require(not absent, f"there is no {device}: torch sees {count} GPUs. --card explains one that is absent")
    return device
