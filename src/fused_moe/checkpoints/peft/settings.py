"""PEFT's adapter_config.json: the variants that are plain LoRA, and each target's rank and scale."""

import functools
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fused_moe.checkpoints.settings import Settings
from fused_moe.checks import require, require_choice, require_count
from fused_moe.core.files import read_json

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
ROOT = "base_model.model."  # of every tensor's name
VERSION = (0, 19, 1)  # of PEFT, since which it has laid out a stack's factors as it does now

# The order of the columns in a stack's B: PEFT's, and that of Unsloth before September 2026.
RANK_MAJOR, GROUPED = B_LAYOUTS = ("rank_major", "grouped_by_expert")

_B_LAYOUT, _UNSLOTH = "lora_B_layout", "unsloth_fused_expert_lora"
_OBEYED = {
    "peft_type", "peft_version", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora",
    "init_lora_weights", "target_parameters", _B_LAYOUT, _UNSLOTH,
}  # fmt: skip
# These describe the model or the training, or else the names of the tensors show what they did.
_HARMLESS = {
    "auto_mapping", "base_model_name_or_path", "revision", "task_type", "inference_mode", "runtime_config",
    "lora_dropout", "eva_config", "megatron_config", "megatron_core", "qalora_group_size", "fan_in_fan_out",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias",
    "trainable_token_indices", "ensure_weight_tying", "transformers_version",
    "unsloth_fixed", "unsloth_version", "unsloth_training_method", "unsloth_load_in_4bit",
}  # fmt: skip
_FULL_NAME = re.compile(r"(\w+\.)+\d+(\.\w+)+")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base weights too


def read_config(path: Path) -> Settings:
    try:
        values = read_json(path)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    require(isinstance(values, dict), f"{path} must hold a JSON object")
    return Settings(str(path), values)


@dataclass(frozen=True)
class LoraSettings:
    file: Settings
    stated_layout: str | None = None  # of B, by the user

    def __post_init__(self) -> None:
        values, origin = self.file.values, self.file.origin
        require_choice(f"peft_type in {origin}", values.get("peft_type"), ("LORA",))
        for key, value in values.items():
            require(
                not value or key in _OBEYED or key in _HARMLESS,
                f"{origin} sets {key} to {value!r:.80}; only plain LoRA and rsLoRA are supported. "
                "If that key has no bearing on the result, remove it",
            )
        # PEFT would take the text "false" for true.
        require_choice(f"use_rslora in {origin}", values.get("use_rslora") or False, (True, False))
        targets = values.get("target_parameters") or []
        listed = isinstance(targets, list) and all(isinstance(target, str) for target in targets)
        require(listed, f"target_parameters in {origin} must be a list of names; got {targets!r}")
        version = values.get("peft_version")
        dotted = version is None or (isinstance(version, str) and len(self.version) > 1)
        require(dotted, f"peft_version in {origin} must be a text such as '0.19.1'; got {version!r}")
        start = values.get("init_lora_weights", True)
        require(
            start in _PLAIN_STARTS,
            f"{origin} sets init_lora_weights to {start!r}, which needs other base weights",
        )

    @property
    def version(self) -> tuple[int, ...]:
        numbers = re.findall(r"\d+", str(self.file.values.get("peft_version")))[:3]
        return tuple(map(int, numbers))

    def targets_parameter(self, name: str) -> bool:
        return any(
            f".{name}".endswith(f".{target}") for target in self.file.values.get("target_parameters") or ()
        )

    def b_layout(self, name: str) -> str:
        """Of a stack, by its full name. Both layouts have the same shape."""
        record = self.file.within(_UNSLOTH)
        each = record.within("parameters")
        own = [each.within(key) for key in each.values if f".{name}".endswith(f".{key}")]
        for section in (*own, record, self.file):
            rows = section.values.get("lora_A_layout", GROUPED)
            require_choice(f"lora_A_layout in {section.origin}", rows, (GROUPED,))
        for section in (*own, record, self.file):
            if (marked := section.values.get(_B_LAYOUT)) is not None:
                require_choice(f"{_B_LAYOUT} in {section.origin}", marked, B_LAYOUTS)
                agreed = self.stated_layout in (None, marked)
                require(agreed, f"{_B_LAYOUT} in {section.origin} is {marked!r}, not {self.stated_layout!r}")
                return str(marked)
        keys = [*self.file.values, *self.file.section("auto_mapping")]
        require(
            self.stated_layout or not any(key.startswith("unsloth") for key in keys),
            f"Unsloth wrote it, and its config has no {_B_LAYOUT}. Pass lora_b_layout={GROUPED!r} if it was "
            f"trained by Unsloth's own MoE forward before unsloth_zoo 2026.9.6, or else {RANK_MAJOR!r}",
        )
        return self.stated_layout or RANK_MAJOR

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        """For a module or a parameter, by its full name."""
        rank, alpha = (
            self._lookup("rank_pattern", "r", name),
            self._lookup("alpha_pattern", "lora_alpha", name),
        )
        require_count(f"the rank of {name} in {self.file.origin}", rank)
        number = type(alpha) in (int, float) and abs(alpha) < 1e38  # a scale is held in fp32
        require(number, f"the alpha of {name} in {self.file.origin} must be a number; got {alpha!r}")
        return rank, alpha / (math.sqrt(rank) if self.file.values.get("use_rslora") else rank)

    def _lookup(self, key: str, default: str, name: str) -> Any:
        """By the first pattern that matches."""
        full, others = self._patterns[key]
        parts = name.split(".")
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        for _, pattern in sorted([*others, *((full[each], each) for each in endings if each in full)]):
            try:
                if re.match(rf"(.*\.)?({pattern})$", name):
                    return self.file.section(key)[pattern]
            except re.error as error:
                raise ValueError(f"{key} in {self.file.origin} has {pattern!r}: {error}") from None
        return self.file[default]

    @functools.cached_property
    def _patterns(self) -> dict[str, tuple[dict[str, int], list[tuple[int, str]]]]:
        """The places of the patterns that are just a module's name, and of the others.

        A tool that chooses ranks lists every matrix of every expert, which is too many to try one by one.
        """
        found = {}
        for key in ("rank_pattern", "alpha_pattern"):
            listed = list(enumerate(self.file.section(key)))
            full = {pattern: place for place, pattern in listed if _FULL_NAME.fullmatch(pattern)}
            found[key] = full, [each for each in listed if each[1] not in full]
        return found
