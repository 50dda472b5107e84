"""`fused-moe explain`: the backend and config that a call would use, and why."""

import argparse
import itertools
import os
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from fused_moe import registry, tables
from fused_moe.config import BUCKETS, CARDS, Card, Tile
from fused_moe.options import require
from fused_moe.registry import Choice
from fused_moe.shapes import add_bucket_argument, add_shape_arguments, buckets_from, shapes_from, summary
from fused_moe.spec import Shape


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_arguments(parser)
    add_bucket_argument(parser)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--device", help="where the tensors are (default: cuda if there is one, or cpu)")
    where.add_argument("--card", type=str.lower, choices=CARDS, help="a card that need not be present")


def run(arguments: argparse.Namespace) -> None:
    shapes, buckets = shapes_from(arguments, default=["granite-1b"]), buckets_from(arguments)
    where = CARDS[arguments.card] if arguments.card else _device(arguments.device)
    reports = [explain(shape, buckets, where, label) for label, shape in shapes.items()]
    print("\n\n".join(reports))


def explain(shape: Shape, buckets: Sequence[int], where: Card | torch.device, label: str = "shape") -> str:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")  # the report gives the reason for a fallback itself
        warnings.simplefilter("always", tables.TableWarning)
        choices = {tokens: _choose(shape, tokens, where) for tokens in buckets}
    first = choices[buckets[0]]
    lines = [f"{label}: {summary(shape)}"]
    if isinstance(where, torch.device):
        lines.append(f"device: {where}")
    if first.card is not None:
        card = first.card
        lines.append(
            f"card: {card.name}, sm_{card.capability}, {card.sms} SMs, {card.shared} B of shared memory"
        )
    lines.append(f"backend: {first.backend}")
    lines += [f"declined: {name}, because {reason}" for name, reason in first.declined.items()]
    if first.card is None:
        lines.append("config: the torch backend has none; --card shows the kernel's for a GPU")
    else:
        for path in tables.search_paths(first.card, shape):
            lines.append(f"{'table' if os.path.exists(path) else 'no table'}: {path}")
        lines += dict.fromkeys(f"warning: {warning.message}" for warning in caught)
        lines += _config_lines(choices)
    return "\n".join(lines)


def settings(values: Mapping[str, Any]) -> str:
    """Fields of a config on one line, with a tile as n x k / stages."""

    def text(value: Any) -> str:
        return f"{value.n}x{value.k}/{value.stages}" if isinstance(value, Tile) else str(value).lower()

    return " ".join(f"{name}={text(value)}" for name, value in values.items())


def _config_lines(choices: Mapping[int, Choice]) -> Iterator[str]:
    """One entry for each run of neighbouring buckets that share a choice."""

    def key(item: tuple[int, int]) -> tuple[Choice, int]:
        index, tokens = item
        return choices[tokens], BUCKETS.index(tokens) - index  # constant while no bucket is left out

    for (choice, _), run in itertools.groupby(enumerate(choices), key):
        buckets = [tokens for _, tokens in run]
        low, high = buckets[0] // 2 + 1, buckets[-1]
        span = f"{low} and up" if high == BUCKETS[-1] else f"{low}-{high}" if low < high else low
        yield f"tokens {span}: from {'the ' * (choice.origin == 'heuristic')}{choice.origin}"
        yield from textwrap.wrap(
            settings(vars(choice.config)), 100, initial_indent="  ", subsequent_indent="  "
        )


def _choose(shape: Shape, tokens: int, where: Card | torch.device) -> Choice:
    if isinstance(where, Card):
        return Choice("triton", {}, where, *registry.pick_config(where, shape, tokens))
    return registry.choose(shape, tokens, where)


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise ValueError(f"--device must be a torch device, such as cpu or cuda:1; got {name!r}") from None
    count = torch.cuda.device_count()
    absent = device.type == "cuda" and (device.index or 0) >= count
    require(not absent, f"there is no {device}: torch sees {count} GPUs. --card explains one that is absent")
    return device
