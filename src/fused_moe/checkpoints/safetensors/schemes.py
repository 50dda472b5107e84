"""One row per quantisation method: from its config to the ways in which a matrix may be stored."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from fused_moe.checkpoints.settings import Count, Settings, read_settings
from fused_moe.checkpoints.sources import Checkpoint
from fused_moe.checks import require, require_choice
from fused_moe.core.spec import EIGHT_BIT
from fused_moe.formats.plain import WIDTHS

_MODELOPT_CONFIG = "hf_quant_config.json"


@dataclass(frozen=True)
class Scheme:
    """A config may hold several, for different modules. A matrix has the first one that its tensors fit."""

    encoding: str  # a row of `ENCODINGS`, or what the config calls a type that has none
    code: str = ""
    rows: int = 0  # of the block that shares a scale; 0 for the whole axis
    cols: int = 0
    symmetric: bool = True
    asks_eight_bits: bool = False  # of its activations
    act_order: bool = True  # a tensor that gives each column's group is believed
    # What the tensors of all the experts show: whether any has reordered columns, and the widths among them.
    reordered: bool = False
    widths: tuple[int, ...] = ()

    @property
    def quantizes_activations(self) -> bool:
        """Whether it asks for that, and its code allows it."""
        return self.asks_eight_bits and self.code in EIGHT_BIT


def read_schemes(checkpoint: Checkpoint, settings: Settings) -> list[Scheme]:
    """The routed experts' scheme comes first. An unquantised model has none."""
    config = settings.within("quantization_config")
    # ModelOpt has a file of its own, and older releases put little or nothing in config.json.
    mixed = config.values.get("quant_algo") == "MIXED_PRECISION"
    incomplete = not config.values or (mixed and not config.section("quantized_layers"))
    if incomplete and (path := checkpoint.optional(_MODELOPT_CONFIG)):
        own = read_settings(path)
        config = own.within("quantization") if "quantization" in own.values else own
    if not config.values:
        return []
    method = "modelopt" if "quant_algo" in config.values else config.values.get("quant_method")
    method = _ALIASES.get(label := str(method).lower(), label) if isinstance(method, str) else method
    if "expert_dtype" in settings.values:  # DeepSeek-V4 has it outside
        config = replace(config, values={"expert_dtype": settings["expert_dtype"], **config.values})
    require_choice(f"quant_method in {config.origin}", method, tuple(METHODS))
    return list(dict.fromkeys(METHODS[str(method)](config)))


def _fp8(config: Settings) -> Iterator[Scheme]:
    scheme = Scheme("bytes", "e4m3", asks_eight_bits=config.values.get("activation_scheme") != "none")
    if "fp4" in str(config.values.get("store_dtype") or config.values.get("expert_dtype")):
        yield _MXFP4  # for the routed experts
    if config.values.get("weight_block_size"):
        yield replace(scheme, **_block(config, "weight_block_size"))
    else:
        yield from (scheme, replace(scheme, rows=1))


def _gptq(config: Settings) -> Iterator[Scheme]:
    version = config.values.get("checkpoint_format") or config.values.get("format") or "gptq"
    for each in _overridden(config, "dynamic"):
        scheme = _grouped(str(version).lower(), each, symmetric=each.values.get("sym") is True)
        yield replace(scheme, act_order=each.values.get("desc_act") is not False)


def _overridden(config: Settings, key: str) -> Iterator[Settings]:
    """The model's settings, then those of each module that has its own. A skipped one has an empty object."""
    overrides = config.within(key)
    yield config
    for name in overrides.values:
        yield replace(config, values={**config.values, **overrides.section(name)})


def _awq(config: Settings) -> Iterator[Scheme]:
    version = config.values.get("version") or config.values.get("format") or "gemm"
    early = {new: config[old] for old, new in _EARLY_AWQ.items() if old in config.values}
    yield _grouped(f"awq_{version}".lower(), replace(config, values={**config.values, **early}), False)


def _auto_round(config: Settings) -> Iterator[Scheme]:
    """AutoRound writes the tensors of other libraries."""
    packing = str(config.values.get("packing_format") or "auto_round:auto_gptq")
    for each in _overridden(config, "extra_config"):
        kind, bits = str(each.values.get("data_type", "int")), each.count("bits")
        if kind == "int":
            encoding = _PACKINGS.get(packing, packing)
            yield _grouped(encoding, each, encoding != "awq_gemm" and each.values.get("sym") is not False)
        elif (kind[:5], bits) in _SMALL_FLOATS:
            yield _SMALL_FLOATS[kind[:5], bits]
        elif kind in ("fp", "fp8") and bits == 8:
            block = size if isinstance(size := each["group_size"], list) else None
            yield from _fp8(replace(each, values={**each.values, "weight_block_size": block}))
        else:
            yield Scheme(f"AutoRound's {bits}-bit {kind}")


def _bitsandbytes(config: Settings) -> Iterator[Scheme]:
    wide = config.values.get("load_in_8bit") or config.values.get("_load_in_8bit")
    yield Scheme("LLM.int8") if wide else Scheme("bitsandbytes", "lut4", 1)


def _exl2(config: Settings) -> Iterator[Scheme]:
    """The config has only the average width. Each matrix has its own."""
    average = config.number("bits") if "bits" in config.values else 4
    yield Scheme("exl2", f"uint{next((width for width in WIDTHS if width >= average), 8)}", 1)


def _grouped(encoding: str, config: Settings, symmetric: bool) -> Scheme:
    cols = 0 if config["group_size"] == -1 else config.count("group_size")
    return _integers(encoding, config.count("bits"), symmetric, rows=1, cols=cols)


def _integers(encoding: str, bits: int, symmetric: bool, **block: Any) -> Scheme:
    if bits not in {"awq": (4,), "bytes": (8,)}.get(encoding.partition("_")[0], WIDTHS):
        return Scheme(f"{bits}-bit {encoding}")
    code = "int8" if bits == 8 and symmetric else f"uint{bits}"
    return Scheme(encoding, code, symmetric=symmetric, **block)


def _compressed_tensors(config: Settings) -> Iterator[Scheme]:
    transforms = str(config.section("transform_config"))
    rotates = re.search(r"'location': '(in|out)put'", transforms)
    require(not rotates, f"{config.origin} rotates activations at run time, which fused_moe does not do")
    groups = config.within("config_groups")
    for group in sorted(
        map(groups.within, groups.values), key=lambda g: _remoteness(g.values.get("targets"))
    ):
        if group.section("weights"):
            scheme = _compressed_group(group, group.values.get("format") or config.values.get("format"))
            yield replace(
                scheme,
                asks_eight_bits=group.section("input_activations").get("num_bits") == 8,
                act_order=group.section("weights").get("actorder", True) in (True, "group", "dynamic"),
            )


def _compressed_group(group: Settings, format: object) -> Scheme:
    weights = group.within("weights")
    kind, bits = weights.values.get("type", "int"), weights.count("num_bits")
    symmetric, strategy = weights.values.get("symmetric") is not False, weights["strategy"]
    if strategy in ("group", "tensor_group"):
        block: dict[str, Any] = {"rows": 1, "cols": weights.count("group_size")}
    elif strategy == "block":
        block = _block(weights, "block_structure")
    else:
        block = {"rows": int(weights.choice("strategy", ("tensor", "channel")) == "channel")}
    if kind == "int":
        # Where only the whole model has a format, weights are packed unless activations are quantised too.
        unpacked = format in ("int-quantized", "naive-quantized")
        if unpacked or (format == "mixed-precision" and group.section("input_activations")):
            return _integers("bytes", max(bits, 8), symmetric, **block)
        return _integers("words", bits, symmetric, **block)
    if (kind, bits) == ("float", 4):
        return Scheme("nvfp4" if strategy == "tensor_group" else "mxfp4", "e2m1", **block)
    return Scheme("bytes", "e4m3", **block) if (kind, bits) == ("float", 8) else Scheme(f"{bits}-bit {kind}")


_NVFP4 = Scheme("nvfp4", "e2m1", 1, 16)
_MXFP4 = Scheme("mxfp4", "e2m1", 1, 32)
_MXFP8 = Scheme("bytes", "e4m3", 1, 32)
_EARLY_AWQ = {"w_bit": "bits", "q_group_size": "group_size"}
# AutoRound's names for encodings, and for small floats with their bits.
_PACKINGS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "awq_gemm",
}
_SMALL_FLOATS = {("mx_fp", 4): _MXFP4, ("mx_fp", 8): _MXFP8, ("nv_fp", 4): _NVFP4}
_MODELOPT = {
    "FP8": Scheme("bytes", "e4m3", asks_eight_bits=True),
    "W8A16_FP8": Scheme("bytes", "e4m3"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("bytes", "e4m3", 1, asks_eight_bits=True),
    "FP8_PB_WO": Scheme("bytes", "e4m3", 128, 128),
    "MXFP8": _MXFP8,
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}


def _modelopt(config: Settings) -> Iterator[Scheme]:
    layers = config.within("quantized_layers")
    for each in [layers.within(name) for name in sorted(layers.values, key=_remoteness)] or [config]:
        algorithm = str(each["quant_algo"]).upper()
        yield _MODELOPT.get(algorithm, Scheme(f"ModelOpt's {algorithm}"))


def _remoteness(targets: object) -> int:
    """How little these patterns of module names have to do with the routed experts."""
    words = (r"(?<!shared_)experts", r"moe|mlp|feed_forward", "Linear", "")
    return next(place for place, word in enumerate(words) if re.search(word, str(targets)))


def _block(config: Settings, key: str) -> dict[str, Any]:
    return dict(zip(("rows", "cols"), config.typed(key, tuple[Count, Count]), strict=True))


# By the `quant_method` of `quantization_config`.
METHODS: dict[str, Callable[[Settings], Iterator[Scheme]]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
    "bitsandbytes": _bitsandbytes,
    "exl2": _exl2,
    "mxfp4": lambda _: iter([replace(_MXFP4, encoding="gpt_oss"), _MXFP4]),
    "mxfp8": lambda _: iter([_MXFP8]),
}
# Other labels for the same tensors.
_ALIASES = {
    **dict.fromkeys(("fbgemm_fp8", "deepseek_v4_fp8"), "fp8"),
    **dict.fromkeys(("auto_gptq", "gptq_marlin"), "gptq"),
    **dict.fromkeys(("auto_awq", "awq_marlin"), "awq"),
    **dict.fromkeys(("auto_round", "intel/auto-round", "inc"), "auto-round"),
    "compressed_tensors": "compressed-tensors",
    "gpt_oss_mxfp4": "mxfp4",
}
