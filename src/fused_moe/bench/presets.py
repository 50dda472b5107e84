"""Layer shapes by name."""

from dataclasses import replace

from fused_moe.checkpoints import read_shape
from fused_moe.checks import require, require_choice, require_count
from fused_moe.core.files import local_path
from fused_moe.core.options import MAX_TOP_K
from fused_moe.core.shapes import FORMATS
from fused_moe.core.spec import FLOAT_NAMES, MAX_EXPERTS, Shape

DTYPES = tuple(FLOAT_NAMES.values())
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


def validated(shape: Shape) -> Shape:
    """`shape`, unless no layer can have it."""
    for name in ("hidden", "width", "experts", "top_k"):
        require_count(name, getattr(shape, name))
    require(type(shape.shared_width) is int and shape.shared_width >= 0, "shared_width must be 0 or more")
    require_choice("dtype", shape.dtype, DTYPES)
    require_choice("format", shape.format, FORMATS.values())
    require(shape.experts <= MAX_EXPERTS, f"experts must be at most {MAX_EXPERTS}; got {shape.experts}")
    most = min(MAX_TOP_K, shape.experts)
    require(shape.top_k <= most, f"top_k must be at most {most}; got {shape.top_k}")
    return shape


def named(model: str) -> Shape:
    """The shape of a preset, with or without ":FORMAT", or of a model."""
    preset, colon, format = model.lower().partition(":")
    if preset in PRESETS:
        require_choice(f"the format of {model!r}", format if colon else "none", FORMATS)
        return replace(PRESETS[preset], format=FORMATS.get(format, ""))
    # A bare word is far more often a mistyped preset than a hub id, and the hub is slow to say so.
    known = "/" in model or local_path(model).exists()
    require(known, f"{model!r} is no file, folder, hub id (owner/name) or preset ({', '.join(PRESETS)})")
    return read_shape(model)
