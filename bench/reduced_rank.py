"""What rank reduction saves and loses in one of Granite's layers, as a Markdown table."""

import argparse

import torch
from transformers import AutoModelForCausalLM

import fused_moe
from quantized_loss import GRANITE, passages


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layer", type=int, default=12)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 128, 256, 320])
    arguments = parser.parse_args()
    layer, model = fused_moe.load(GRANITE, arguments.layer), AutoModelForCausalLM.from_pretrained(GRANITE)
    block, inputs = model.model.layers[arguments.layer].block_sparse_moe, []
    block.register_forward_pre_hook(lambda _, given: inputs.extend(given))
    model(passages(2, 512), use_cache=False)
    y = layer(inputs[0]).float()

    print("| Rank | MB | Saved | Error of gate | up | down | Error of the output |\n|" + "---:|" * 7)
    for rank in arguments.ranks:
        reduced, report = fused_moe.reduce_rank(layer, rank)
        output = ((reduced(inputs[0]) - y).norm(dim=-1) / y.norm(dim=-1)).median().item()
        errors = " | ".join(f"{error:.2f}" for error in (*report.errors.values(), output))
        saved = report.bytes_saved / report.bytes_before
        print(f"| {rank} | {report.bytes_after / 1e6:.1f} | {saved:.0%} | {errors} |", flush=True)


if __name__ == "__main__":
    main()
