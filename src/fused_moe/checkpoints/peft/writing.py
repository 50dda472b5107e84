"""Writes layers' factors as a PEFT adapter for the model's class in transformers 5."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fused_moe.checkpoints.families import FAMILIES
from fused_moe.checkpoints.family import Family
from fused_moe.checkpoints.layouts import is_per_expert
from fused_moe.checkpoints.peft.reading import is_flipped
from fused_moe.checkpoints.peft.settings import CONFIG, ROOT, VERSION, WEIGHTS
from fused_moe.checkpoints.safetensors.reader import open_file
from fused_moe.checks import require, require_choice
from fused_moe.core.factors import Factors, fuse, restack
from fused_moe.core.files import Source, local_path, read_as, replace_together, taking_turns
from fused_moe.core.origin import Origin
from fused_moe.core.roles import GATE_UP

_OF_THE_MODEL = ("base_model_name_or_path", "revision", "task_type")  # keys of a config that outlive a save


def write_adapter(layers: Iterable[tuple[Origin, dict[str, Factors]]], folder: Source) -> None:
    """It replaces only an adapter whose every tensor it writes again."""
    from safetensors.torch import save

    config: dict[str, Any] = dict(target_modules=[], target_parameters=[], rank_pattern={}, alpha_pattern={})
    tensors: dict[str, Tensor] = {}
    for origin, adapter in layers:
        require_choice("family", origin.family, tuple(FAMILIES))
        family, prefix = FAMILIES[str(origin.family)], f"{origin.prefix}.{origin.index}."
        for name, stem, rank, factors in _targets(family, prefix, dict(adapter)):
            require(factors.is_finite, f"the adapter of {name} holds NaN or infinity")
            config["target_modules" if name == stem else "target_parameters"].append(name)
            config["rank_pattern"][re.escape(name)] = rank
            config["alpha_pattern"][re.escape(name)] = factors.scale * rank
            for side, factor in zip("AB", factors[:2], strict=True):
                copy = factor.to("cpu", memory_format=torch.contiguous_format, copy=True)
                tensors[f"{ROOT}{stem}.lora_{side}.weight"] = copy.contiguous()
    config |= {"peft_type": "LORA", "peft_version": ".".join(map(str, VERSION))}
    config |= {"r": max(config["rank_pattern"].values()), "lora_alpha": max(config["alpha_pattern"].values())}

    target = local_path(folder).resolve()
    require(target.is_dir() or not target.exists(), f"{folder} is a file, and an adapter needs a folder")
    with taking_turns(target):
        before = _replaceable(target, tensors)
        config |= {key: before[key] for key in _OF_THE_MODEL if key in before}
        contents = {WEIGHTS: save(tensors, {"format": "pt"})}
        if config != before:
            contents[CONFIG] = (json.dumps(config, indent=2) + "\n").encode()
        replace_together(target, contents)


def _replaceable(folder: Path, tensors: Mapping[str, Tensor]) -> Mapping[str, Any]:
    """Refuse to destroy another adapter. Returns the config of an earlier version of this one."""
    lost = {path.name for path in folder.glob("adapter_model.bin")}  # which needs the old config
    if (folder / WEIGHTS).exists():
        lost |= set(open_file(folder / WEIGHTS).keys()) - tensors.keys()
    require(
        not lost, f"{folder} holds an adapter whose {min(lost, default='')} would be lost; name a new folder"
    )
    if not (folder / CONFIG).exists():
        return {}
    before = read_as(folder / CONFIG, dict[str, Any])
    require(
        before.get("peft_type") == "LORA", f"{folder / CONFIG} is not a LoRA's config; not overwriting it"
    )
    return before


def _targets(
    family: Family, prefix: str, adapter: dict[str, Factors]
) -> Iterator[tuple[str, str, int, Factors]]:
    """Each target's name, the stem of its tensors' names, its rank, and its factors as PEFT stores them."""
    layout, nesting = family.memory, ""
    require(
        not layout.padded, f"PEFT's stacks in a {family.block} have rows for experts that have no matrices"
    )
    names = layout.in_layer(family.beside)
    for role, name in reversed(names.items()):  # a module's last parameter has the outermost wrapper
        if (factors := _take(adapter, role, layout.interleaved)) is None:
            continue
        name, module = prefix + name, prefix + name.rpartition(".")[0]
        if is_per_expert(role):
            require(not layout.flat, f"PEFT cannot hold an adapter for each expert of a {family.block}")
            stored = factors.transposed() if is_flipped(family, role) else factors
            yield name, module + nesting, factors.rank, restack(stored)
            nesting += ".base_layer"
        else:  # a router is seldom a Linear
            yield name if role == "router" else module, module, factors.rank, factors
    require(not adapter, f"a {family.block} has no place for the adapter of {', '.join(adapter)}")


def _take(adapter: dict[str, Factors], role: str, interleaved: bool) -> Factors | None:
    if role not in GATE_UP:
        return adapter.pop(role, None)
    halves = [adapter.pop(name, None) for name in GATE_UP[role]]
    if (some := halves[0] or halves[1]) is None:
        return None
    gate, up = (half or some._replace(b=torch.zeros_like(some.b)) for half in halves)
    return fuse(gate, up, interleaved)
