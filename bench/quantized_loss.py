"""Granite's loss with its experts in each format of `quantize`, or at average numbers of bits, as a table.

The text is Python's language reference, as the standard library ships it for `help()`. Calibration takes
other text: the first 512 tokens of the help on each of twelve modules.
"""

import argparse
import pydoc
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import fused_moe
from fused_moe.formats.rounding import FORMATS

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MODULES = (
    "argparse", "difflib", "doctest", "heapq", "http.server", "logging", "pickle", "statistics", "subprocess",
    "textwrap", "timeit", "unittest.mock",
)  # fmt: skip


def passages(count: int, length: int) -> Tensor:
    """[count, length] tokens, spread evenly over the text."""
    text = "\n".join(dict.fromkeys(topics.values()))
    tokenizer, step = AutoTokenizer.from_pretrained(GRANITE), len(text) // count
    pieces = [text[start * step : (start + 1) * step] for start in range(count)]
    return tokenizer(pieces, truncation=True, max_length=length, return_tensors="pt").input_ids


def calibrated(bits: float, device: str) -> nn.Module:
    texts = [pydoc.render_doc(name, renderer=pydoc.plaintext) for name in MODULES]
    ids = AutoTokenizer.from_pretrained(GRANITE)(texts, truncation=True, max_length=512, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(GRANITE).to(device)
    return fused_moe.quantize(model, bits=bits, calibration=ids.input_ids.split(1))


def with_layers(model: nn.Module, layers: list[fused_moe.MoE]) -> nn.Module:
    for decoder, layer in zip(model.model.layers, layers, strict=True):
        decoder.block_sparse_moe = layer
    return model


def predictions(model: nn.Module, ids: Tensor) -> Iterator[Tensor]:
    for passage in ids:
        yield model(passage[None], use_cache=False).logits[0, :-1]


def scores(logits: Tensor, original: Tensor, targets: Tensor) -> Tensor:
    """The loss, the divergence from the original predictions, and the share of equal best guesses."""
    ours, theirs = logits.float().log_softmax(-1), original.float().log_softmax(-1)
    divergence = F.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    agreement = (ours.argmax(-1) == theirs.argmax(-1)).float().mean()
    return torch.stack((F.nll_loss(ours, targets), divergence, agreement))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="*", choices=FORMATS, default=list(FORMATS), help="default: all")
    parser.add_argument("--bits", nargs="+", type=float, default=[], help="averages to calibrate for")
    parser.add_argument(
        "--passages", type=int, choices=range(2, 65), default=8, metavar="N", help="of 512 tokens"
    )
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, ids = AutoModelForCausalLM.from_pretrained(GRANITE), passages(arguments.passages, 512).to(device)
    floats = [fused_moe.load(GRANITE, layer=index, device=device) for index in range(len(model.model.layers))]
    original = list(predictions(with_layers(model.to(device), floats), ids))
    weights = sum(matrix.numel() for layer in floats for matrix in layer.matrices.values())

    print("| Format | Bits a weight | Loss | Change | KL divergence | Same best token |\n|---|" + "---:|" * 5)
    for format in (None, *arguments.formats, *arguments.bits):
        if isinstance(format, float):
            small = calibrated(format, device)
        else:
            small = with_layers(
                model, [fused_moe.quantize(each, format) if format else each for each in floats]
            )
        logits = predictions(small, ids) if format else original
        rows = torch.stack(list(map(scores, logits, original, ids[:, 1:])))
        if format is None:
            baseline = rows[:, 0]
        (loss, divergence, agreement), changes = rows.mean(0), rows[:, 0] - baseline
        planes = (each for each in small.state_dict().values() if not each.is_floating_point())
        bits = 8 * sum(each.nbytes for each in planes) / weights if format else 16
        change = f"{changes.mean():+.3f} ± {changes.std() / len(ids) ** 0.5:.3f}"
        cells = f"{bits:.2f} | {loss:.3f} | {change} | {divergence:.4f} | {agreement:.1%}"
        print(f"| `{format or 'bf16'}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
