"""`fused-moe quantize`."""

import argparse
from collections.abc import Iterator

import torch

from fused_moe.checkpoints.gguf.parts import is_gguf
from fused_moe.checkpoints.model import Experts, ModelFiles
from fused_moe.checkpoints.rewriting import require_vacant, rewrite
from fused_moe.checkpoints.sources import Checkpoint
from fused_moe.checks import require
from fused_moe.formats.rounding import FORMATS
from fused_moe.integrations.transformers.quantization import progress
from fused_moe.nn.io import usable_device
from fused_moe.nn.quantization import check_format, round_experts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id, or a folder of safetensors")
    parser.add_argument("--format", required=True, choices=tuple(FORMATS), help="of the routed experts")
    parser.add_argument("--out", required=True, metavar="FOLDER", help="a new or empty folder")
    parser.add_argument(
        "--quantize-activations", action="store_true", help="round the inputs of FP8 or INT8 experts too"
    )
    parser.add_argument("--device", help="where to round (default: cuda if there is one, else cpu)")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")


def run(arguments: argparse.Namespace) -> None:
    format, eight_bit = arguments.format, arguments.quantize_activations
    check_format(format, eight_bit)
    require_vacant(arguments.out)
    require(not is_gguf(arguments.model), f"{arguments.model} is GGUF; quantise the safetensors model")
    device = usable_device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    files = ModelFiles(Checkpoint(arguments.model, arguments.revision))
    require(not files.quantized, f"{arguments.model} is quantised already")

    def rounded(index: int) -> Experts:
        floats = files.experts(index, device, None).tensors
        return Experts(floats | round_experts(floats, format), eight_bit)

    def layers() -> Iterator[tuple[int, Experts]]:
        return ((index, rounded(index)) for index in progress(files.layers(), f"Quantising to {format}"))

    size = rewrite(files, layers(), arguments.out)
    print(f"wrote {arguments.out}: {len(files.layers())} MoE layers in {format}, {size / 1e6:,.1f} MB in all")
