"""Granite's loss against the share of its experts' work that pruning saves, as a Markdown table.

It uses the text and the scores of quantized_loss.py. For comparison, the last rows lower top_k instead.
"""

import argparse
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from fused_moe import MoE, load
from fused_moe.parallel import Recorder
from quantized_loss import GRANITE, passages, predictions, scores

LENGTH = 512
# Options of the layers. `protected` counts the tokens at the start of a passage that keep all their experts.
SETTINGS: list[dict[str, Any]] = [
    *({"prune_below": ratio} for ratio in (0.1, 0.2, 0.3, 0.4)),
    {"prune_below": 0.4, "protected": 10},
    {"prune_below": 0.4, "prune_renormalize": True},
    *({"top_k": top_k} for top_k in (7, 6, 5)),
]


def changed(layer: MoE, protected: int = 0, **options: Any) -> MoE:
    layer = MoE.from_tensors(replace(layer.options, **options), layer.tensors)
    protect = torch.arange(LENGTH, device=layer.tensors["up"].device)[None] < protected
    layer.register_forward_pre_hook(lambda _, args, __: (args, {"protect": protect}), with_kwargs=True)
    return layer


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passages", type=int, choices=range(2, 65), default=8, metavar="N")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ids = passages(parser.parse_args().passages, LENGTH).to(device)
    model = AutoModelForCausalLM.from_pretrained(GRANITE).to(device)
    whole = [load(GRANITE, layer=index, device=device) for index in range(len(model.model.layers))]
    original = list(predictions(model, whole, ids))
    baseline = torch.stack(list(map(scores, original, original, ids[:, 1:])))[:, 0]

    print("| Setting | Work saved | Loss | Change | Same best token |\n|---|" + "---:|" * 4)
    print(f"| None | | {baseline.mean():.3f} | | |")
    for setting in SETTINGS:
        layers = [changed(layer, **setting) for layer in whole]
        with Recorder(torch.nn.ModuleList(layers)) as recorder:
            rows = torch.stack(list(map(scores, predictions(model, layers, ids), original, ids[:, 1:])))
        saved = 1 - recorder.recording().counts.sum() / (len(whole) * ids.numel() * whole[0].options.top_k)
        (loss, _, agreement), changes = rows.mean(0), rows[:, 0] - baseline
        label = ", ".join(f"{name}={value}" for name, value in setting.items())
        change = f"{changes.mean():+.3f} ± {changes.std() / len(ids) ** 0.5:.3f}"
        print(f"| `{label}` | {saved:.1%} | {loss:.3f} | {change} | {agreement:.1%} |", flush=True)


if __name__ == "__main__":
    main()
