"""Adds the files that a release writes, and its results with them, to `released/`.

Run it with that release on the path, and never replace a file that is there:
    PYTHONPATH=<release>/src python tests/data/make_released_layers.py <commit>
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

import fused_moe
from fused_moe import Activation, Biases, Groups, MoE, Norm, Shared

H, W, E = 32, 8, 4


def draw(*size):
    return torch.randn(size) / 2


def main(folder):
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    x = draw(5, H)
    layer = MoE(
        draw(E, H), draw(E, W, H), draw(E, W, H), draw(E, H, W), 2,
        score="sigmoid", select_bias=draw(E), scale=2.5, groups=Groups(2, 1, 2), residual=1,
        activation=Activation(alpha=1.7, limit=7, up_offset=1), norm=Norm(draw(H)),
        biases=Biases(draw(E), draw(E, W), draw(E, W), draw(E, H)),
        shared=Shared(draw(W, H), draw(W, H), draw(H, W), draw(1, H)),
    )  # fmt: skip
    layers = {"float": layer}
    if hasattr(fused_moe, "quantize"):
        layers |= {format: fused_moe.quantize(layer, format) for format in ("int4", "mxfp4", "fp8")}
    results = {"x": x}
    for name, each in layers.items():
        fused_moe.save(each, folder / f"{name}.safetensors")
        results[name] = each(x)
    if hasattr(fused_moe, "save_lora"):
        for parameter in layer.add_lora(2, 4, ["gate", "up", "down", "shared_up", "router"]):
            parameter.data.normal_(std=0.2)
        fused_moe.save_lora({3: layer}, folder / "adapter", family="qwen2_moe")
        (folder / "adapter/.lock").unlink(missing_ok=True)
        results["adapter"] = layer(x).detach()
    save_file(results, folder / "results.safetensors")


if __name__ == "__main__":
    main(Path(__file__).parent / "released" / sys.argv[1])
