"""Trains a small MoE three times on a CPU, and plots the experts' load under each balancing loss.

    python examples/train.py [--plot load.png]

As in real data, each micro-batch comes from one domain. With no loss the load is uneven. The
micro-batch loss spreads every domain over all the experts. The global-batch loss evens out only the total,
and so leaves the experts free to specialise.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

import fused_moe

HIDDEN, WIDTH, EXPERTS, TOP_K = 32, 16, 8, 2
DOMAINS, TOKENS = 4, 128  # a step has one micro-batch of each domain
LOSSES = {
    "no loss": lambda: lambda logits, ids: 0.0,
    "micro-batch loss": lambda: fused_moe.balance_loss,
    "global-batch loss": lambda: fused_moe.GlobalBalance(steps=DOMAINS),
}


class Data:
    """Each domain has its own cluster of inputs, and its own function to learn."""

    def __init__(self) -> None:
        self.centres = 0.6 * torch.randn(DOMAINS, HIDDEN) + 0.6 * torch.randn(HIDDEN)
        self.first = torch.randn(DOMAINS, HIDDEN, WIDTH) / HIDDEN**0.5
        self.second = torch.randn(DOMAINS, WIDTH, HIDDEN) / WIDTH**0.5

    def batch(self, domain: int, tokens: int) -> tuple[Tensor, Tensor]:
        spread = torch.randn(tokens, HIDDEN)
        return self.centres[domain] + spread, F.silu(spread @ self.first[domain]) @ self.second[domain]


def train(name: str, steps: int, coefficient: float) -> tuple[float, Tensor]:
    """The error on fresh data, and the share of each domain's pairs that each expert gets."""
    torch.manual_seed(0)
    data, balance = Data(), LOSSES[name]()
    sizes = (EXPERTS, HIDDEN), (EXPERTS, WIDTH, HIDDEN), (EXPERTS, WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)
    layer = fused_moe.MoE(*(nn.Parameter(torch.randn(size) / size[-1] ** 0.5) for size in sizes), TOP_K)
    optimizer = torch.optim.Adam(layer.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        for domain in torch.randperm(DOMAINS).tolist():
            x, target = data.batch(domain, TOKENS)
            y, logits, ids = layer(x, outputs=["logits", "ids"])
            (F.mse_loss(y, target) + coefficient * balance(logits, ids)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    x, target = map(torch.stack, zip(*(data.batch(domain, 2048) for domain in range(DOMAINS)), strict=True))
    with torch.no_grad():
        y, ids = layer(x, outputs=["ids"])
    return F.mse_loss(y, target).item(), F.one_hot(ids.long(), EXPERTS).float().mean((1, 2))


def plot(results: dict[str, tuple[float, Tensor]], path: Path) -> None:
    figure = Figure(figsize=(11, 3.4), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True)
    for axes, (name, (error, shares)) in zip(panels, results.items(), strict=True):
        loads = shares * EXPERTS / DOMAINS
        for domain, load in enumerate(loads):
            axes.bar(range(EXPERTS), load, bottom=loads[:domain].sum(0), label=f"domain {domain}")
        axes.axhline(1, color="black", linestyle=":", linewidth=1)
        axes.set(title=f"{name}: error {error:.3f}", xlabel="expert", xticks=range(EXPERTS))
    panels[0].set_ylabel("load / mean load")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--coefficient", type=float, default=0.04, help="of the balancing loss")
    parser.add_argument("--plot", type=Path, default=Path("load.png"))
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # the tensors are too small to share out
    results = {}
    for name in LOSSES:
        error, shares = results[name] = train(name, arguments.steps, arguments.coefficient)
        overall, within = EXPERTS * shares.mean(0).max(), EXPERTS * shares.amax(1).mean()
        busiest = f"{overall:.2f}x the mean, {within:.2f}x within a domain"
        print(f"{name:<18} error {error:.3f}   busiest expert {busiest}")
    plot(results, arguments.plot)
    print(f"wrote {arguments.plot}")


if __name__ == "__main__":
    main()
