"""`from_pretrained`: a patched transformers model, whose experts stay packed or are rounded as they come."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fused_moe.checkpoints.gguf.parts import is_gguf
from fused_moe.checkpoints.layouts import is_per_expert
from fused_moe.checkpoints.model import Experts, ModelFiles
from fused_moe.checkpoints.settings import read_settings
from fused_moe.checkpoints.sources import CONFIG, Checkpoint
from fused_moe.checks import require, require_choice
from fused_moe.core.files import Source, local_path
from fused_moe.core.roles import ROLES, halves_of
from fused_moe.core.spec import FLOATS
from fused_moe.formats.packed import Packed
from fused_moe.integrations.transformers import packed
from fused_moe.integrations.transformers.gguf import GgufFiles
from fused_moe.integrations.transformers.patch import patch
from fused_moe.integrations.transformers.quantization import patched, progress
from fused_moe.nn.quantization import check_format, decode_into, round_experts

_HUB = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "force_download", "proxies")
_UNSUPPORTED = ("quantization_config", "state_dict", "variant", "distributed_config", "tp_plan", "tp_size")
_INDEX = "model.safetensors.index.json"


def from_pretrained(
    source: Source, *, quantize: str | None = None, quantize_activations: bool | None = None, **keywords: Any
) -> Any:
    """Load a patched transformers model from a hub id, a folder or a GGUF file. Packed experts stay packed.

    quantize              round float experts to this format, a layer at a time
    quantize_activations  as in `MoE`; by default what the checkpoint asks for

    The other keywords are transformers' own, such as `dtype`, `device_map`, `revision` and `gguf_file`.
    """
    import transformers

    require_choice("quantize_activations", quantize_activations, (None, True, False))
    if quantize is not None:
        check_format(quantize, bool(quantize_activations))
    require(
        not keywords.pop("trust_remote_code", False),
        "fused_moe runs transformers' own models, and no remote code",
    )
    hub = {key: keywords.pop(key) for key in _HUB if key in keywords}
    local = local_path(source)
    name = str(local) if local.exists() else Checkpoint(source).name
    dtype, config = _dtype(keywords), keywords.pop("config", None)
    if isinstance(config, str | os.PathLike):
        config = transformers.AutoConfig.from_pretrained(config, trust_remote_code=False)
    files: GgufFiles | ModelFiles
    if (gguf := keywords.pop("gguf_file", None)) or is_gguf(name):
        files, folder = GgufFiles(_fetch(name, gguf, hub) if gguf else name), None
        settings = (files.config() if config is None else config).to_dict()
    else:
        folder = _download(name, hub)
        files = ModelFiles(Checkpoint(folder))
        settings = (
            transformers.PreTrainedConfig.get_config_dict(folder)[0] if config is None else config.to_dict()
        )
    for section in (settings, settings.get("text_config") or {}):
        section.pop("quantization_config", None)
    known = config is not None or settings["model_type"] in transformers.CONFIG_MAPPING
    require(known, f"this version of transformers has no model_type {settings.get('model_type')!r}")
    kind = type(config) if config is not None else transformers.CONFIG_MAPPING[settings["model_type"]]
    config, keywords = kind.from_dict(settings, return_unused_kwargs=True, **keywords)
    require(not (quantize and files.quantized), f"{name} is quantised already; leave out quantize")
    if folder is not None and not (quantize or files.quantized):
        require(not quantize_activations, "quantize_activations needs FP8 or INT8 experts")
        loaded = _class(config).from_pretrained(folder, config=config, dtype=dtype or "auto", **keywords)
        model, report = loaded if isinstance(loaded, tuple) else (loaded, None)
    else:
        if folder is not None and (folder / "generation_config.json").is_file():
            keywords.setdefault("generation_config", transformers.GenerationConfig.from_pretrained(folder))
        dtype = dtype or config.dtype or config.get_text_config().dtype or torch.bfloat16
        model, report = _load(files, config, dtype, quantize, quantize_activations, keywords)
    model.name_or_path = model.config.name_or_path = name
    patch(model)
    return model if report is None else (model, report)


def _load(
    files: GgufFiles | ModelFiles,
    config: Any,
    dtype: torch.dtype,
    format: str | None,
    eight_bit: bool | None,
    keywords: dict[str, Any],
) -> tuple[Any, Any]:
    """We read the experts, and transformers takes them with the other tensors as if from one state dict."""
    from fused_moe.integrations.transformers.quantizer import PackedConfig, layer_index, released_names

    for key in _UNSUPPORTED:
        require(keywords.get(key) is None, f"{key} cannot go with packed experts")
    with torch.device("meta"):
        skeleton = _class(config)._from_config(copy.deepcopy(config), dtype=dtype)
    blocks, floats = patched(skeleton), skeleton.state_dict()  # a refusal comes before the work
    routed = {
        f"{name}.{key}"
        for name, block in blocks.items()
        for role, key in packed.layout_of(block).names.items()
        if is_per_expert(role)
    }
    others = {name: tensor for name, tensor in floats.items() if name not in routed}
    shapes = {
        name: tensor.shape for name, tensor in (others | released_names(skeleton, dict(others))).items()
    }
    state: dict[str, Any] = dict(files.others(shapes))
    worker, home = _devices(keywords.get("device_map"))
    outlines = {}
    for name, block in progress(blocks.items(), f"Quantising to {format}" if format else "Reading experts"):
        experts = files.experts(layer_index(name), worker, dtype)
        tensors = experts.tensors | (round_experts(experts.tensors, format) if format else {})
        asked = experts.quantize_activations if eight_bit is None else eight_bit
        experts = Experts({key: each.to(home) for key, each in tensors.items()}, asked)
        del tensors
        state |= {f"{name}.{key}": each for key, each in _block_state(block, experts, dtype).items()}
        if packed.packing_of(block):
            outlines[name] = (
                packed.layout_of(block),
                Experts({key: each.to("meta") for key, each in experts.tensors.items()}, asked),
            )
    wanted = keywords.pop("output_loading_info", False)
    model, report = type(skeleton).from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True,
        quantization_config=PackedConfig(outlines) if outlines else None, **keywords,
    )  # fmt: skip
    # transformers would fill them with random numbers.
    lacking = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
    require(not lacking, f"the checkpoint has no tensor that fits {', '.join(lacking[:3])}")
    return model, report if wanted else None


def _block_state(block: Any, experts: Experts, dtype: torch.dtype) -> dict[str, Tensor]:
    """The block's parameters that `experts` fills, by name. Routed matrices stay packed if they all are."""
    layout, state, given = packed.layout_of(block), {}, experts.tensors
    roles = {role: name for role, name in layout.names.items() if halves_of(role)[0] in given}
    if all(
        isinstance(each, Packed)
        for name, each in given.items()
        if is_per_expert(name) and ROLES[name].quantizable
    ):
        packed.install(
            block, layout, Experts({name: each for name, each in given.items() if is_per_expert(name)})
        )
        packing: Any = packed.packing_of(block)
        for attribute, held in packed.parameters_of(block, packing).items():
            if attribute in packing.shapes:
                state[packing.path(attribute)] = torch.zeros(held.shape, dtype=dtype, device="cpu")
            elif held is not None and not held.is_meta:
                state[packing.path(attribute)] = held.detach()
    for role, name in roles.items():
        if name not in state:
            own = getattr(given[halves_of(role)[0]], "dtype", dtype)
            state[name] = torch.zeros(block.state_dict()[name].shape, dtype=own, device="cpu")
            for half, view in layout.views({role: state[name]}, given["up"].shape[0]).items():
                decode_into(given[half], view)
    return state


def _devices(device_map: Any) -> tuple[torch.device, torch.device]:
    """Where experts are rounded and packed, and where they wait for the rest of the model."""
    cpu = torch.device("cpu")
    places = set(device_map.values()) if isinstance(device_map, Mapping) else {device_map}
    if not torch.cuda.is_available() or places <= {None, "cpu", "disk", cpu}:
        return cpu, cpu
    place = places.pop()
    if places or place in ("auto", "balanced", "balanced_low_0", "sequential"):
        return torch.device("cuda"), cpu
    return torch.device(place), torch.device(place)


def _dtype(keywords: dict[str, Any]) -> torch.dtype | None:
    given = keywords.pop("dtype", keywords.pop("torch_dtype", None))
    dtype: Any = (
        None if given == "auto" else getattr(torch, given, given) if isinstance(given, str) else given
    )
    require_choice("dtype", dtype, (None, *FLOATS))
    return dtype


def _class(config: Any) -> Any:
    """The class that wrote the checkpoint, or else the family's language model."""
    import transformers

    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if getattr(found, "config_class", None) is type(config) and hasattr(found, "_from_config"):
            return found
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return (causal if type(config) in causal else transformers.MODEL_MAPPING)[type(config)]


def _fetch(name: str, file: str, hub: Mapping[str, Any]) -> Path:
    from transformers.utils import cached_file

    return Path(cached_file(name, file, **hub))


def _download(name: str, hub: Mapping[str, Any]) -> Path:
    """A folder with the model's files. A family that is not known fails before its weights are fetched."""
    from transformers.utils import cached_file

    folder = _fetch(name, CONFIG, hub).parent
    if Path(name).exists():
        return folder
    commit = folder.parts[folder.parts.index("snapshots") + 1] if "snapshots" in folder.parts else None
    pinned = {**hub, "revision": commit or hub.get("revision")}  # so that a push cannot mix two versions

    def optional(file: str) -> Any:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **pinned)

    for file in ("generation_config.json", "hf_quant_config.json"):
        optional(file)
    ModelFiles(Checkpoint(folder))
    if not optional("model.safetensors") and optional(_INDEX):
        for file in set(read_settings(folder / _INDEX).typed("weight_map", dict[str, str]).values()):
            _fetch(name, file, pinned)
    return folder
