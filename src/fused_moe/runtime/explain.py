"""Describes the backend and the config that a call would use, and why."""

import itertools
import os
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from fused_moe.checks import require, require_choice
from fused_moe.config import tables
from fused_moe.config.config import BUCKETS, CARDS, Card, Tile, bucket
from fused_moe.config.resolve import choose, resolve
from fused_moe.core.options import Options
from fused_moe.core.shapes import summary
from fused_moe.core.spec import MAX_TOKENS, Spec, Tensors, describe
from fused_moe.runtime import registry


def explain(
    options: Options,
    tensors: Tensors,
    counts: Sequence[int] = (),
    card_name: str | None = None,
    device: torch.device | None = None,
    label: str = "layer",
) -> str:
    """A report on calls like this one at the token counts `counts`, by default at every bucket.

    It is for the card of that name, or else for `device`, or else for the device of the tensors.
    """
    require_choice("card", card_name, (None, *CARDS))
    spec, buckets = describe(options, tensors, ("y",)), buckets_of(counts or BUCKETS, "tokens")
    lines = [f"{label}: {summary(spec.shape)}"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")  # the report gives the reason for a fallback itself
        warnings.simplefilter("always", tables.TableWarning)
        if card_name:
            choice = registry.Choice("triton", {}, CARDS[card_name])
        else:
            device = device or tensors["x"].device
            choice = registry.choose(spec.shape, buckets[0], device)
            lines.append(f"device: {device}")
        card = choice.card
        entries = {tokens: _entry(spec, tensors, tokens, card) for tokens in buckets if card}
    if card:
        lines.append(
            f"card: {card.name}, sm_{card.capability}, {card.sms} SMs, {card.shared} B of shared memory"
        )
    lines.append(f"backend: {choice.backend}")
    lines += [f"declined: {name}, because {reason}" for name, reason in choice.declined.items()]
    if card is None:
        return "\n".join([*lines, "config: the torch backend has none; --card shows the kernel's for a GPU"])
    for path in tables.search_paths(card, spec.shape):
        lines.append(f"{'table' if os.path.exists(path) else 'no table'}: {path}")
    lines += dict.fromkeys(f"warning: {warning.message}" for warning in caught)
    return "\n".join([*lines, *_merged(entries)])


def buckets_of(counts: Sequence[int], name: str) -> list[int]:
    """The buckets of these token counts. An error calls them `name`."""
    for tokens in counts:
        fits = type(tokens) is int and 1 <= tokens <= MAX_TOKENS
        require(fits, f"{name} must be from 1 to {MAX_TOKENS}; got {tokens!r}")
    return sorted(set(map(bucket, counts)))


def settings(values: Mapping[str, Any]) -> str:
    """Fields of a config on one line, with a tile as n x k / stages."""

    def text(value: Any) -> str:
        return f"{value.n}x{value.k}/{value.stages}" if isinstance(value, Tile) else str(value).lower()

    return " ".join(f"{name}={text(value)}" for name, value in values.items())


def _entry(spec: Spec, tensors: Tensors, tokens: int, card: Card) -> str:
    """One bucket's config, its origin, and what the layer cannot use of the config that was chosen."""
    forced = registry.OVERRIDE.get().config
    resolved = resolve(spec, tensors, tokens, card, forced)
    chosen, _ = choose(card, spec.shape, tokens, routed=spec.routed, forced=forced)
    dropped: dict[str, dict[str, Any]] = {}
    for name, value in vars(chosen).items():
        if getattr(resolved.config, name) != value:
            dropped.setdefault(resolved.reasons.get(name, "the layer is batch_invariant"), {})[name] = value
    lines = textwrap.wrap(settings(vars(resolved.config)), 98)
    lines += [f"not {settings(values)}, because {reason}" for reason, values in dropped.items()]
    return "\n  ".join([f"from {'the ' * (resolved.origin == 'heuristic')}{resolved.origin}", *lines])


def _merged(entries: Mapping[int, str]) -> Iterator[str]:
    """One paragraph for each run of neighbouring buckets that have the same entry."""
    for entry, run in itertools.groupby(BUCKETS, entries.get):
        buckets = list(run)
        low, high = buckets[0] // 2 + 1, buckets[-1]
        span = f"{low} and up" if high == BUCKETS[-1] else f"{low}-{high}" if low < high else low
        if entry is not None:
            yield f"tokens {span}: {entry}"
