"""What `fused-moe place` gains on routes that it did not see, as a Markdown table.

With a folder from `placement_routes.py` the routes are Granite's. Without one they are synthetic, at
DeepSeek-V3's size. Every figure is counted from routes; nothing runs on a GPU.
"""

import argparse
import time
from pathlib import Path

import torch

from fused_moe.parallel import Placement, Recording
from fused_moe.parallel.solver import place
from fused_moe.parallel.traffic import predict

# ranks, nodes, replicas, objective
GRANITE = [(4, 1, 0, "together"), (4, 1, 4, "together"), (8, 2, 8, "together"), (4, 1, 0, "successive")]
LARGE = [(32, 4, 0, "together"), (32, 4, 32, "together"), (32, 4, 0, "successive")]


def synthetic(
    layers: int = 58, experts: int = 256, top_k: int = 8, tokens: int = 8192
) -> dict[str, Recording]:
    """Random routers with uneven biases, on tokens that keep 16 features through the layers."""
    torch.manual_seed(0)
    features, routes = torch.randn(2 * tokens, 16), []
    for _ in range(layers):
        logits = features @ torch.randn(16, experts) / 4 + 0.4 * torch.randn(experts)
        routes.append((logits + 0.5 * torch.randn_like(logits)).topk(top_k).indices)
    halves = (Recording.from_routes(half, experts) for half in torch.stack(routes).chunk(2, 1))
    return dict(zip(("seen", "unseen"), halves, strict=True))


def cells(recording: Recording, placements: list[Placement], objective: str) -> list[str]:
    prediction = predict(recording, placements, objective)
    imbalance, steps = prediction.imbalance, len(prediction.sent) * recording.routes.shape[1]
    traffic = (prediction.between_ranks / steps, prediction.between_nodes / steps)
    return [f"{imbalance.mean():.3f}", f"{imbalance.max():.3f}", *(f"{each:.2f}" for each in traffic)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--time-limit", type=float, default=30.0, metavar="SECONDS", help="of each case")
    arguments = parser.parse_args()
    if folder := arguments.folder:
        texts = {
            name: Recording.load(folder / f"{name}.safetensors", 32) for name in ("seen", "unseen", "other")
        }
    else:
        texts = synthetic()
    seen = texts["seen"]
    print("| Ranks | Nodes | Replicas | Objective | Seconds | Text ", end="")
    print("| Imbalance | Worst layer | Between ranks | Between nodes |\n" + "|---" * 10 + "|")
    for ranks, nodes, replicas, objective in GRANITE if folder else LARGE:
        start = time.monotonic()
        solution = place(
            seen, ranks, nodes, replicas=replicas, objective=objective, seconds=arguments.time_limit
        )
        case = [ranks, nodes, replicas, f"`{objective}`", f"{time.monotonic() - start:.1f}"]
        contiguous = [Placement.contiguous(seen.experts, ranks, nodes)] * seen.layers
        for name, recording in texts.items():
            before, after = (cells(recording, each, objective) for each in (contiguous, solution.placements))
            changes = (f"{old} → {new}" for old, new in zip(before, after, strict=True))
            print("|", " | ".join(map(str, (*case, name, *changes))), "|", flush=True)
            case = [""] * len(case)


if __name__ == "__main__":
    main()
