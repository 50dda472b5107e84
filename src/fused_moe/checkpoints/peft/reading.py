"""Finds one layer's factors in a PEFT adapter, and checks them against the layer's sizes."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_moe.checkpoints.families import FAMILIES
from fused_moe.checkpoints.family import Family
from fused_moe.checkpoints.layer import LAYER
from fused_moe.checkpoints.layouts import Layout, is_matrix, is_per_expert, stored_names
from fused_moe.checkpoints.peft.settings import (
    B_LAYOUTS,
    CONFIG,
    GROUPED,
    ROOT,
    VERSION,
    WEIGHTS,
    LoraSettings,
)
from fused_moe.checkpoints.safetensors.reader import open_file
from fused_moe.checkpoints.sources import Checkpoint
from fused_moe.checks import blaming, require, require_choice
from fused_moe.core.factors import Factors, by_matrix, split_rows, unshared, unstack
from fused_moe.core.files import Source, local_path
from fused_moe.core.origin import Origin, matrix_sizes
from fused_moe.core.spec import Spec

Sizes = Mapping[str, tuple[int, ...]]

_FACTOR = re.compile(r"(?P<module>.+?)(?P<nesting>(?:\.base_layer)*)\.lora_[AB]\.weight")
_ATTEMPTS = 10  # to read an adapter between two saves


class Target(NamedTuple):
    """A pair of stored factors, and the matrix that they update."""

    stem: str  # their names, less ".lora_A.weight" or ".lora_B.weight"
    name: str  # of the module or parameter, which the config's patterns match
    role: str
    expert: int | None  # None for a stack, and where there are no experts


class Reading(NamedTuple):
    """One way to understand an adapter's tensors. The file does not say which layout its model had."""

    targets: tuple[Target, ...]
    interleaved: bool
    flat: bool
    flipped: frozenset[str]  # the roles whose A has a column for each output, and B a row for each input


def read_adapter(
    source: Source,
    revision: str | None,
    spec: Spec,
    expert_map: Tensor | None,
    origin: Origin,
    layer: int | None,
    family: str | None,
    b_layout: str | None,
) -> dict[str, Factors]:
    """The factors of each matrix that the adapter updates in this layer."""
    index, family = origin.index if layer is None else layer, family or origin.family
    require(type(index) is int, f"pass layer=N, the index of this layer in its model; got {index!r}")
    require_choice("family", family, (None, *FAMILIES))
    require_choice("lora_b_layout", b_layout, (None, *B_LAYOUTS))
    other = (path := local_path(source)).is_file() and path.name not in (CONFIG, WEIGHTS)
    require(not other, f"{source} is not named {WEIGHTS}; pass the folder that holds that and {CONFIG}")
    checkpoint = Checkpoint(source, revision)
    settings, file = _open(checkpoint, b_layout)
    families = [FAMILIES[family]] if family else [each for each in FAMILIES.values() if _may_be(each, spec)]
    layers = _by_layer(file.keys(), families, spec)
    if layers and index not in layers and layer is None:
        return {}  # an adapter may leave some layers alone, but an index that the caller typed may be wrong
    if index is None or index not in layers:
        kind = family or "any known family"
        raise ValueError(f"{checkpoint.name} adapts no MoE block in layer {index}, of {kind}")
    whole = matrix_sizes(spec, spec.real)
    with blaming(f"cannot load {checkpoint.name}"):
        adapter = _LayerAdapter(file, settings, layers[index], whole, spec.real).factors(families)
    if expert_map is None:
        return adapter
    places = {place: expert for expert, place in enumerate(expert_map.tolist())}
    held = [places.get(place, 0) for place in range(spec.shape.experts)]
    return adapter | {
        name: Factors(a[held], b[held], s) for name, (a, b, s) in adapter.items() if a.ndim == 3
    }


def _open(checkpoint: Checkpoint, b_layout: str | None) -> tuple[LoraSettings, Any]:
    """The config and the weights of one save, even while a trainer keeps saving."""
    for _ in range(_ATTEMPTS if checkpoint.is_local else 0):
        with contextlib.suppress(OSError, RuntimeError, ValueError):  # a lasting fault is raised below
            return _open_once(checkpoint, b_layout)
    return _open_once(checkpoint, b_layout)


def _open_once(checkpoint: Checkpoint, b_layout: str | None) -> tuple[LoraSettings, Any]:
    before = _stamps(config := checkpoint.path(CONFIG))
    settings = LoraSettings(config, b_layout)
    try:
        before += _stamps(weights := checkpoint.path(WEIGHTS))
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{error}; pickled weights are never read") from None
    file = open_file(weights)
    require(_stamps(config, weights) == before, f"{checkpoint.name} kept changing while it was read")
    return settings, file


def _stamps(*paths: Path) -> list[tuple[int, ...]]:
    return [(each.st_ino, each.st_size, each.st_mtime_ns) for each in map(Path.stat, paths)]


def _may_be(family: Family, spec: Spec) -> bool:
    """Whether a layer of unknown origin could be of this family."""
    return "down_bias" in spec.names or "down_bias" not in family.memory.names


def _by_layer(keys: list[str], families: list[Family], spec: Spec) -> dict[int, dict[str, str]]:
    """By decoder layer: the tensors that belong to its MoE block, and the prefix of each."""
    names = (layout.in_layer(each.beside) for each in families for layout in (each.memory, each.disk))
    parts = {name.split(".")[0] for each in names for name in each.values()}
    if "norm_weight" in spec.names:
        parts |= {family.norm.name.removesuffix(".weight") for family in families if family.norm}
    starts, layers = tuple(f"{part}." for part in parts), dict[int, dict[str, str]]()
    for key in keys:
        if (match := LAYER.match(key.removeprefix(ROOT))) and match.string.startswith(starts, match.end()):
            layers.setdefault(int(match[1]), {})[key] = match[0]
    return layers


def _unsloth_layouts(layout: Layout) -> Iterator[Layout]:
    """For 4 bits Unsloth makes each stack a list of Linears, and may move the router into a Linear too."""
    stacks = [role for role in layout.names if is_per_expert(role) and is_matrix(role)]
    listed = replace(layout, transposed=()).but(
        **{role: layout.names[role] + "s.{}.weight" for role in stacks}
    )
    yield listed
    yield listed.but(router=layout.names["router"].removesuffix("weight") + "linear.weight")


def is_flipped(family: Family, role: str, version: tuple[int, ...] = VERSION) -> bool:
    """Whether PEFT gives a stack's A its outputs. The shapes of a square matrix do not show it."""
    # Before 0.19 it took every stack for [experts, inputs, outputs]. 0.19.0 read `is_transposed` backwards.
    outputs_first = version >= (0, 19) and family.declares_transposed != (version >= VERSION)
    return (role in family.memory.transposed) == (outputs_first or family.memory.flat)


@dataclass
class _LayerAdapter:
    """One layer's part of a file."""

    file: Any
    settings: LoraSettings
    prefixes: Mapping[str, str]  # of the decoder layer, by tensor
    sizes: Sizes
    experts: int

    def factors(self, families: list[Family]) -> dict[str, Factors]:
        """By the only candidate that fits."""
        modules = self._modules()
        stems, failures = {stem for each in modules.values() for stem in each}, []
        results: dict[Reading, dict[str, Factors] | None] = {}
        for family in families:
            for candidate in self._candidates(family, modules):
                if missed := stems - {target.stem for target in candidate.targets}:
                    failures.append((len(missed), f"{min(missed)} is no matrix that takes an adapter"))
                    continue
                try:
                    if candidate not in results:
                        results[candidate] = None
                        results[candidate] = self._read(candidate)
                except ValueError as error:
                    failures.append((0, str(error)))
                if results[candidate] is not None:
                    break
        fitting = [result for result in results.values() if result is not None]
        if not fitting:
            raise ValueError(min(failures, key=lambda failure: failure[0])[1])
        require(
            len(fitting) == 1, "families with these names differ in their layouts; pass family=model_type"
        )
        return fitting[0]

    def _candidates(self, family: Family, modules: Mapping[str, list[str]]) -> Iterator[Reading]:
        """The likelier first. Where the shapes show how a stack is turned, they overrule PEFT's version."""
        for layout in (family.memory, family.disk, family.memory.unfused(), *_unsloth_layouts(family.memory)):
            targets = tuple(sorted(self._targets(family, layout, modules)))
            stacks = frozenset(t.role for t in targets if t.expert is None and is_per_expert(t.role))
            flipped = frozenset(role for role in stacks if is_flipped(family, role, self.settings.version))
            for turned in (flipped, stacks - flipped):
                yield Reading(targets, layout.interleaved, layout.flat, turned)

    def _modules(self) -> dict[str, list[str]]:
        """The stems of each wrapped module's factors, innermost first."""
        modules: dict[str, set[str]] = {}
        for key in self.prefixes:
            if (match := _FACTOR.fullmatch(key)) is None:
                raise ValueError(
                    f"{key} is no LoRA factor; saved modules, biases and variants are not supported"
                )
            module = match["module"]
            modules.setdefault(module.removeprefix(ROOT), set()).add(module + match["nesting"])
        require(len(set(self.prefixes.values())) == 1, "it has this layer more than once")
        return {module: sorted(stems, reverse=True) for module, stems in modules.items()}

    def _targets(self, family: Family, layout: Layout, modules: Mapping[str, list[str]]) -> Iterator[Target]:
        """A stem names only a module, with a wrapper for each parameter that the config targets, in order."""
        prefix = next(iter(self.prefixes.values()))
        wrapped: dict[str, list[tuple[str, str, int | None]]] = {}
        for role, template in layout.in_layer(family.beside).items():
            for expert, name in enumerate(stored_names(prefix + template, self.experts)):
                module, _, parameter = name.rpartition(".")
                if module not in modules:
                    continue
                if (direct := self.settings.targets_parameter(name)) or parameter == "weight":
                    entry = name if direct else module, role, expert if "{}" in template else None
                    wrapped.setdefault(module, []).append(entry)
        for module, entries in wrapped.items():
            if len(entries) == len(modules[module]):
                for stem, entry in zip(modules[module], entries, strict=True):
                    if is_matrix(entry[1]):
                        yield Target(stem, *entry)

    def _read(self, candidate: Reading) -> dict[str, Factors]:
        found: dict[str, dict[int | None, Factors]] = {}
        for target in candidate.targets:
            pair = self._pair(target, candidate)
            for name, factors in unshared(by_matrix(target.role, pair, candidate.interleaved)).items():
                require(name in self.sizes, f"{target.stem} adapts {name}, which this layer does not have")
                size = self.sizes[name][target.expert is not None :]
                require(
                    factors.shape == size,
                    f"{target.stem} is for a {name} of {list(factors.shape)}, not {list(size)}",
                )
                found.setdefault(name, {})[target.expert] = factors
        return {name: each[None] if None in each else self._stack(each) for name, each in found.items()}

    def _pair(self, target: Target, candidate: Reading) -> Factors:
        keys = [f"{target.stem}.lora_{side}.weight" for side in "AB"]
        for key in keys:
            require(key in self.prefixes, f"it lacks {key}")
        with torch.device("cpu"):
            a, b = map(self.file.get_tensor, keys)
        rank, scale = self.settings.rank_and_scale(target.name)
        stack = target.expert is None and is_per_expert(target.role)
        count = self.experts if stack and not candidate.flat else 1
        fits = a.ndim == b.ndim == 2 and len(a) == b.shape[1] == rank * count
        what = f"rank {rank}" + f" and {count} experts" * (count > 1)
        require(
            fits, f"{target.stem} has factors {list(a.shape)} and {list(b.shape)}, which do not fit {what}"
        )
        require(a.is_floating_point() and b.is_floating_point(), f"{target.stem} must hold floats")
        factors = Factors(a, b, scale)
        if stack and candidate.flat:
            require(len(b) % self.experts == 0, f"{keys[1]} does not fit {self.experts} experts")
            factors = split_rows(factors, self.experts)
        elif stack:
            grouped = min(rank, self.experts) > 1 and self.settings.b_layout(target.name) == GROUPED
            factors = unstack(factors, self.experts, grouped)
        return factors.transposed() if target.role in candidate.flipped else factors

    def _stack(self, each: Mapping[int | None, Factors]) -> Factors:
        """Experts may have ranks and scales of their own, or no adapter."""
        rank = max(one.rank for one in each.values())
        scale = max((one.scale for one in each.values()), key=abs)
        padded = {expert: one.rescaled(scale).padded(rank) for expert, one in each.items()}
        some = next(iter(padded.values()))
        none = Factors(torch.zeros_like(some.a), torch.zeros_like(some.b), scale)
        a, b, _ = zip(*(padded.get(expert, none) for expert in range(self.experts)), strict=True)
        return Factors(torch.stack(a), torch.stack(b), scale)
