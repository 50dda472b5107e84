"""`fused-moe explain`: the backend and config that a call would use, and why."""

import argparse
import importlib.util
import itertools
import os
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fused_moe.bench.presets import (
    add_bucket_argument,
    add_shape_arguments,
    buckets_of,
    plain_call,
    shapes_from,
    summary,
)
from fused_moe.checkpoints import load
from fused_moe.checks import require, require_choice
from fused_moe.config import tables
from fused_moe.config.config import BUCKETS, CARDS, Card, Tile
from fused_moe.core.options import Options
from fused_moe.core.spec import Shape, Spec, Tensors, describe
from fused_moe.nn.moe import MoE
from fused_moe.runtime import registry
from fused_moe.runtime.registry import Choice

Where = Card | torch.device


class Outcome(NamedTuple):
    choice: Choice  # with the config that runs
    changes: dict[str, str]  # each field that is not as its origin has it -> why


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_arguments(parser)
    add_bucket_argument(parser)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--device", help="where the tensors are (default: cuda if there is one, or cpu)")
    where.add_argument("--card", type=str.lower, choices=CARDS, help="a card that need not be present")
    meaning = "load this decoder layer of the model, and explain it with its own types and options"
    parser.add_argument("--layer", type=int, help=meaning)
    parser.add_argument("--batch-invariant", action="store_true", help="as the layer's option of that name")


def run(arguments: argparse.Namespace) -> None:
    buckets = buckets_of(arguments.tokens, "--tokens")
    where = CARDS[arguments.card] if arguments.card else _device(arguments.device)
    reports = []
    for label, (options, tensors) in _calls(arguments):
        options = replace(options, batch_invariant=options.batch_invariant or arguments.batch_invariant)
        reports.append(explain(options, tensors, buckets, where, label))
    print("\n\n".join(reports))


def explain_layer(layer: MoE, tokens: Sequence[int], card: str | None) -> str:
    """As `MoE.explain`."""
    require_choice("card", card, (None, *CARDS))
    options, tensors = _call_of(layer)
    where = CARDS[card] if card else tensors["x"].device
    return explain(options, tensors, buckets_of(tokens or BUCKETS, "tokens"), where, "layer")


def _calls(arguments: argparse.Namespace) -> Iterator[tuple[str, tuple[Options, Tensors]]]:
    """A call of each layer that the arguments name: the layer itself, or the plain one of a shape."""
    saved = [model for model in arguments.models if Path(model).suffix == ".safetensors"]
    if arguments.layer is None and not saved:
        for label, shape in shapes_from(arguments, default=["granite-1b"]).items():
            yield label, plain_call(shape, 1)
        return
    require(arguments.models, "--layer needs a model")
    given = [name for name in vars(Shape(1, 1, 1, 1)) if getattr(arguments, name) is not None]
    require(set(given) <= {"dtype"}, "a loaded layer has its own sizes and format; only --dtype applies")
    dtype = arguments.dtype and getattr(torch, arguments.dtype)
    for model in arguments.models:
        yield model, _call_of(load(model, arguments.layer, dtype=dtype))


def _call_of(layer: MoE) -> tuple[Options, Tensors]:
    return layer.example_calls(1)[0][:2]


def explain(options: Options, tensors: Tensors, buckets: Sequence[int], where: Where, label: str) -> str:
    spec = describe(options, tensors, ("y",))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")  # the report gives the reason for a fallback itself
        warnings.simplefilter("always", tables.TableWarning)
        outcomes = {tokens: _outcome(spec, tensors, tokens, where) for tokens in buckets}
    shape, first = spec.shape, outcomes[buckets[0]].choice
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
        lines += _config_lines(outcomes)
    return "\n".join(lines)


def settings(values: Mapping[str, Any]) -> str:
    """Fields of a config on one line, with a tile as n x k / stages."""

    def text(value: Any) -> str:
        return f"{value.n}x{value.k}/{value.stages}" if isinstance(value, Tile) else str(value).lower()

    return " ".join(f"{name}={text(value)}" for name, value in values.items())


def _config_lines(outcomes: Mapping[int, Outcome]) -> Iterator[str]:
    """One entry for each run of neighbouring buckets that share an outcome."""

    def key(item: tuple[int, int]) -> tuple[Outcome, int]:
        index, tokens = item
        return outcomes[tokens], BUCKETS.index(tokens) - index  # constant while no bucket is left out

    for ((choice, changes), _), run in itertools.groupby(enumerate(outcomes), key):
        buckets = [tokens for _, tokens in run]
        low, high = buckets[0] // 2 + 1, buckets[-1]
        span = f"{low} and up" if high == BUCKETS[-1] else f"{low}-{high}" if low < high else low
        yield f"tokens {span}: from {'the ' * (choice.origin == 'heuristic')}{choice.origin}"
        yield from textwrap.wrap(
            settings(vars(choice.config)), 100, initial_indent="  ", subsequent_indent="  "
        )
        for change, reason in changes.items():
            yield f"  not {change}, because {reason}"


def _outcome(spec: Spec, tensors: Tensors, tokens: int, where: Where) -> Outcome:
    def choose(invariant: bool) -> Choice:
        if isinstance(where, Card):
            picked = registry.pick_config(where, spec.shape, tokens, invariant, spec.routed)
            return Choice("triton", {}, where, *picked)
        return registry.choose(spec.shape, tokens, where, invariant, spec.routed)

    choice, free = choose(spec.options.batch_invariant), choose(False).config
    if choice.config is None:
        return Outcome(choice, {})
    config, reasons = choice.config, dict[str, str]()
    if importlib.util.find_spec("triton"):  # without it nothing runs, and --card shows only what is chosen
        from fused_moe.runtime.arguments import usable

        config, reasons = usable(spec, tensors, config)
    changed: dict[str, dict[str, Any]] = {}
    for name, value in vars(free).items():
        if getattr(config, name) != value:
            changed.setdefault(reasons.get(name, "the layer is batch_invariant"), {})[name] = value
    return Outcome(replace(choice, config=config), {settings(each): why for why, each in changed.items()})


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise ValueError(f"--device must be a torch device, such as cpu or cuda:1; got {name!r}") from None
    count = torch.cuda.device_count()
    absent = device.type == "cuda" and (device.index or 0) >= count
    require(not absent, f"there is no {device}: torch sees {count} GPUs. --card explains one that is absent")
    return device
