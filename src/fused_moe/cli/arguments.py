"""The arguments that several commands take."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

from fused_moe.bench.presets import DTYPES, PRESETS, named, validated
from fused_moe.checks import require
from fused_moe.config.config import BUCKETS
from fused_moe.core.shapes import FORMATS
from fused_moe.core.spec import Shape

_SIZES = {
    "hidden": "hidden size",
    "width": "an expert's intermediate size",
    "experts": "number of experts",
    "top_k": "experts per token",
}


def add_shape_arguments(parser: argparse.ArgumentParser) -> None:
    """Add what `shapes_from` reads."""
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
    """Add --tokens, for a command that works bucket by bucket."""
    meaning = f"token counts, each standing for its bucket (default: every bucket, 1 to {BUCKETS[-1]})"
    parser.add_argument("--tokens", type=int, nargs="+", default=BUCKETS, metavar="T", help=meaning)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
