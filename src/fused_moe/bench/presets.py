"""Layer shapes by name, and the command-line arguments that choose them."""

import argparse
from collections.abc import Sequence
from dataclasses import astuple, replace
from pathlib import Path

import torch
from torch import Tensor

from fused_moe.checks import require, require_choice, require_count
from fused_moe.config.config import BUCKETS, bucket
from fused_moe.core.calls import flatten
from fused_moe.core.options import MAX_TOP_K, Options
from fused_moe.core.spec import EIGHT_BIT, FLOATS, MATRICES, MAX_EXPERTS, MAX_TOKENS, Shape
from fused_moe.nn.quantization import TYPICAL, outline

DTYPES = tuple(str(dtype).removeprefix("torch.") for dtype in FLOATS)
# What --format takes -> `Shape.format`.
FORMATS = {"none": ""} | {name: code for code, name in TYPICAL.items()}
FORMATS |= {f"{TYPICAL[code]}-a8": f"{code}-a8" for code in EIGHT_BIT}

PRESETS = {
    "granite-1b": Shape(1024, 512, 32, 8),
    "qwen3.5-35b": Shape(2048, 512, 256, 8),
    "qwen3-30b": Shape(2048, 768, 128, 8),
    "olmoe": Shape(2048, 1024, 64, 8),
    "mixtral": Shape(4096, 14336, 8, 2),
    "qwen3-next-tp4": Shape(2048, 128, 512, 10),  # one rank's slice of four
    "deepseek-v3-tp8": Shape(7168, 256, 256, 8),
    "gpt-oss-20b": Shape(2880, 2880, 32, 4),
    "tiny": Shape(64, 32, 4, 2),  # small enough for Triton's interpreter
}

_SIZES = {
    "hidden": "hidden size",
    "width": "an expert's intermediate size",
    "experts": "number of experts",
    "top_k": "experts per token",
}


def add_shape_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("shape", "Name models, or give all four sizes.")
    group.add_argument(
        "models",
        nargs="*",
        metavar="MODEL",
        help=f"a hub id, a folder, a config.json, or a preset, with or without :FORMAT: {', '.join(PRESETS)}",
    )
    for name, meaning in _SIZES.items():
        group.add_argument(_flag(name), type=int, help=meaning)
    group.add_argument("--shared-width", type=int, help="the shared expert's intermediate size; 0 for none")
    group.add_argument("--dtype", choices=DTYPES, help="default: the model's own, or bfloat16")
    meaning = "of the experts; -a8 quantises activations too (default: the model's own, or none)"
    group.add_argument("--format", choices=FORMATS, help=meaning)


def shapes_from(arguments: argparse.Namespace, default: Sequence[str] = ()) -> dict[str, Shape]:
    """The shapes that the arguments name, by label. Where they name none, the presets in `default`."""
    sizes = {name: getattr(arguments, name) for name in _SIZES}
    missing = [_flag(name) for name, size in sizes.items() if size is None]
    if len(missing) < len(sizes):
        require(not arguments.models, "give models or sizes, not both")
        require(not missing, f"explicit sizes also need {', '.join(missing)}")
        shapes = {"x".join(map(str, sizes.values())): Shape(**sizes)}
    else:
        shapes = {model: named(model) for model in arguments.models or default}
    require(shapes, f"name a model or a preset ({', '.join(PRESETS)}), or give {', '.join(missing)}")
    changes = {name: getattr(arguments, name) for name in ("dtype", "shared_width")}
    changes["format"] = FORMATS.get(arguments.format)
    changes = {name: value for name, value in changes.items() if value is not None}
    return {label: validated(replace(shape, **changes)) for label, shape in shapes.items()}


def add_bucket_argument(parser: argparse.ArgumentParser) -> None:
    meaning = f"token counts, each standing for its bucket (default: every bucket, 1 to {BUCKETS[-1]})"
    parser.add_argument("--tokens", type=int, nargs="+", default=BUCKETS, metavar="T", help=meaning)


def buckets_from(arguments: argparse.Namespace) -> list[int]:
    return buckets_of(arguments.tokens, "--tokens")


def buckets_of(counts: Sequence[int], name: str) -> list[int]:
    for tokens in counts:
        fits = type(tokens) is int and 1 <= tokens <= MAX_TOKENS
        require(fits, f"{name} must be from 1 to {MAX_TOKENS}; got {tokens!r}")
    return sorted(set(map(bucket, counts)))


def validated(shape: Shape) -> Shape:
    """`shape`, unless no layer can have it."""
    for name in _SIZES:
        require_count(name, getattr(shape, name))
    require(type(shape.shared_width) is int and shape.shared_width >= 0, "shared_width must be 0 or more")
    require_choice("dtype", shape.dtype, DTYPES)
    require_choice("format", shape.format, FORMATS.values())
    require(shape.experts <= MAX_EXPERTS, f"experts must be at most {MAX_EXPERTS}; got {shape.experts}")
    most = min(MAX_TOP_K, shape.experts)
    require(shape.top_k <= most, f"top_k must be at most {most}; got {shape.top_k}")
    return shape


def plain_call(shape: Shape, tokens: int) -> tuple[Options, dict[str, Tensor]]:
    """An ordinary call, with no memory behind its tensors. Quantised matrices are those of `quantize`."""
    tensors = _float_tensors(shape, tokens)
    x, code = tensors.pop("x"), shape.format.removesuffix("-a8")
    options = Options(shape.top_k, quantize_activations=code != shape.format)
    names = tensors.keys() & MATRICES if code else ()
    packed = {name: outline(tensors[name].shape, TYPICAL[code], x.dtype) for name in names}
    options, flat = flatten(options, {**tensors, **packed})
    return options, {"x": x, **flat}


def _float_tensors(shape: Shape, tokens: int) -> dict[str, Tensor]:
    def empty(*size: int) -> Tensor:
        return torch.empty(size, dtype=getattr(torch, shape.dtype), device="meta")

    tensors = {"x": empty(tokens, shape.hidden), "router": empty(shape.experts, shape.hidden)}
    for prefix, lead, width in (("", (shape.experts,), shape.width), ("shared_", (), shape.shared_width)):
        if width:
            tensors[prefix + "gate"], tensors[prefix + "up"] = empty(*lead, 2 * width, shape.hidden).chunk(
                2, -2
            )
            tensors[prefix + "down"] = empty(*lead, shape.hidden, width)
    return tensors


def format_name(shape: Shape) -> str:
    """What --format calls the shape's format."""
    return next(name for name, format in FORMATS.items() if format == shape.format)


def summary(shape: Shape) -> str:
    text = "H={} I={} E={} k={} {}".format(*astuple(shape))
    if shape.format:
        text += f" {format_name(shape)}"
    return f"{text} shared={shape.shared_width}" if shape.shared_width else text


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def named(model: str) -> Shape:
    preset, colon, format = model.lower().partition(":")
    if preset in PRESETS:
        require_choice(f"the format of {model!r}", format if colon else "none", FORMATS)
        return replace(PRESETS[preset], format=FORMATS.get(format, ""))
    # A bare word is far more often a mistyped preset than a hub id, and the hub is slow to say so.
    known = "/" in model or Path(model).exists()
    require(known, f"{model!r} is no file, folder, hub id (owner/name) or preset ({', '.join(PRESETS)})")
    from fused_moe.checkpoints import read_shape

    return read_shape(model)
