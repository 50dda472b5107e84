"""PEFT's adapter_config.json: the variants that are plain LoRA, and each target's rank and scale."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from fused_moe.checks import blaming, require, require_choice, require_count
from fused_moe.core.files import convert, read_as

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
ROOT = "base_model.model."  # of every tensor's name
VERSION = (0, 19, 1)  # of PEFT, since which it has laid out a stack's factors as it does now

# The order of the columns in a stack's B: PEFT's, and that of Unsloth before September 2026.
RANK_MAJOR, GROUPED = B_LAYOUTS = ("rank_major", "grouped_by_expert")

# These describe the model or the training, or else the names of the tensors show what they did.
_HARMLESS = {
    "base_model_name_or_path", "revision", "task_type", "inference_mode", "runtime_config",
    "lora_dropout", "eva_config", "megatron_config", "megatron_core", "qalora_group_size", "fan_in_fan_out",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias",
    "trainable_token_indices", "ensure_weight_tying", "transformers_version",
    "unsloth_fixed", "unsloth_version", "unsloth_training_method", "unsloth_load_in_4bit",
}  # fmt: skip
_FULL_NAME = re.compile(r"(\w+\.)+\d+(\.\w+)+")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base weights too
_Alpha = Annotated[float, msgspec.Meta(gt=-1e38, lt=1e38)]  # a scale is held in fp32


class _Marker(msgspec.Struct):
    """Unsloth's record of how it laid out the stacks, with exceptions by parameter."""

    lora_A_layout: str = GROUPED
    lora_B_layout: str | None = None
    parameters: "dict[str, _Marker | None] | None" = None


class LoraConfig(msgspec.Struct):
    """The keys that bear on an adapter's values."""

    peft_type: Literal["LORA"]
    peft_version: Annotated[str, msgspec.Meta(pattern=r"\d\D+\d")] | None = None
    r: int | None = None
    lora_alpha: _Alpha | None = None
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    use_rslora: bool | None = None
    init_lora_weights: bool | str = True
    target_parameters: list[str] | None = None
    auto_mapping: dict[str, Any] | None = None
    lora_B_layout: str | None = None
    unsloth_fused_expert_lora: _Marker | None = None

    def __post_init__(self) -> None:
        start = self.init_lora_weights
        require(start in _PLAIN_STARTS, f"init_lora_weights is {start!r}, which needs other base weights")


class LoraSettings:
    """An adapter's config. `stated_layout` is the layout of B, where the user gives it."""

    def __init__(self, path: Path, stated_layout: str | None = None) -> None:
        values = read_as(path, dict[str, Any])
        with blaming(path):
            self.config = convert(values, LoraConfig)
        for key, value in values.items():
            require(
                not value or key in LoraConfig.__struct_fields__ or key in _HARMLESS,
                f"{path} sets {key} to {value!r:.80}; only plain LoRA and rsLoRA are supported. "
                "If that key has no bearing on the result, remove it",
            )
        self.version = tuple(map(int, re.findall(r"\d+", self.config.peft_version or "")[:3]))
        self._stated_layout = stated_layout
        self._by_unsloth = any(
            key.startswith("unsloth") for key in (*values, *(self.config.auto_mapping or ()))
        )
        self._ranks = _Patterns("rank_pattern", self.config.rank_pattern or {}, self.config.r)
        self._alphas = _Patterns("alpha_pattern", self.config.alpha_pattern or {}, self.config.lora_alpha)

    def targets_parameter(self, name: str) -> bool:
        """Whether `target_parameters` covers this full name."""
        return any(_ends_with(name, target) for target in self.config.target_parameters or ())

    def b_layout(self, name: str) -> str:
        """Of a stack, by its full name. Both layouts have the same shape."""
        record = self.config.unsloth_fused_expert_lora or _Marker()
        own = [each for key, each in (record.parameters or {}).items() if each and _ends_with(name, key)]
        markers = *own, record, _Marker(lora_B_layout=self.config.lora_B_layout)
        for marker in markers:
            require_choice(f"lora_A_layout in {CONFIG}", marker.lora_A_layout, (GROUPED,))
        stated = self._stated_layout
        if (marked := next((each.lora_B_layout for each in markers if each.lora_B_layout), None)) is not None:
            require_choice(f"lora_B_layout in {CONFIG}", marked, B_LAYOUTS)
            require(stated in (None, marked), f"lora_B_layout in {CONFIG} is {marked!r}, not {stated!r}")
            return marked
        require(
            stated or not self._by_unsloth,
            f"Unsloth wrote it, and its config has no lora_B_layout. Pass lora_b_layout={GROUPED!r} if it "
            f"was trained by Unsloth's own MoE forward before unsloth_zoo 2026.9.6, or else {RANK_MAJOR!r}",
        )
        return stated or RANK_MAJOR

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        """For a module or a parameter, by its full name."""
        rank, alpha = self._ranks[name], self._alphas[name]
        require_count(f"the rank of {name} in {CONFIG}", rank)
        require(alpha is not None, f"{CONFIG} has no lora_alpha")
        return rank, alpha / (math.sqrt(rank) if self.config.use_rslora else rank)


class _Patterns:
    """Values by the first pattern that matches a name.

    A tool that chooses ranks lists every matrix of every expert, which is too many to try one by one. So the
    patterns that are just a module's name are looked up, and only the others are all tried.
    """

    def __init__(self, key: str, values: dict[str, Any], default: Any) -> None:
        self.key, self.values, self.default = key, values, default
        self.places = {pattern: place for place, pattern in enumerate(values)}
        self.general = [pattern for pattern in values if not _FULL_NAME.fullmatch(pattern)]

    def __getitem__(self, name: str) -> Any:
        parts = name.split(".")
        endings = {".".join(parts[start:]) for start in range(len(parts))} & self.places.keys()
        for pattern in sorted({*self.general, *endings}, key=self.places.__getitem__):
            try:
                if re.match(rf"(.*\.)?({pattern})$", name):
                    return self.values[pattern]
            except re.error as error:
                raise ValueError(f"{self.key} in {CONFIG} has {pattern!r}: {error}") from None
        return self.default


def _ends_with(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")
