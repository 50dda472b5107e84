"""A whole GGUF model as transformers' config and tensors. An architecture is a row of `_MODELS`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fused_moe.checkpoints.gguf import loading
from fused_moe.checkpoints.gguf.parts import read_model
from fused_moe.checkpoints.gguf.stored import Stored
from fused_moe.checkpoints.layer import Request
from fused_moe.checkpoints.model import Experts, Lazy
from fused_moe.checkpoints.settings import Settings
from fused_moe.checks import require
from fused_moe.core.files import Source


@dataclass(frozen=True)
class _Model:
    model_type: str
    keys: Mapping[str, str] = field(default_factory=dict)  # transformers' -> the file's, beyond `_KEYS`
    values: Mapping[str, Any] = field(default_factory=dict)  # what llama.cpp assumes
    pairs: bool = False  # queries and keys rotate in neighbouring pairs of rows, and not in halves


_KEYS = {
    "num_hidden_layers": "block_count", "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length", "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count", "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon", "num_experts_per_tok": "expert_used_count",
}  # fmt: skip
_LOCAL, _COUNT = {"num_local_experts": "expert_count"}, {"num_experts": "expert_count"}
_GRANITE = {
    "attention_multiplier": "attention.scale", "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale", "logits_scaling": "logit_scale",
}  # fmt: skip
_MODELS = {
    "llama": _Model("mixtral", _LOCAL, pairs=True),
    "granitemoe": _Model("granitemoe", _LOCAL | _GRANITE, pairs=True),
    "olmoe": _Model("olmoe", _COUNT),
    "qwen2moe": _Model("qwen2_moe", _COUNT),
    "qwen3moe": _Model("qwen3_moe", _COUNT, {"norm_topk_prob": True}),
}
_NAMES = {
    "token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head",
    "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", "attn_output": "self_attn.o_proj",
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
}  # fmt: skip
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")
_IN_BLOCK = re.compile(r"blk\.\d+\.(ffn_(?!norm\.)|exp_)")


class GgufFiles:
    """Reads a GGUF model as `ModelFiles` reads a folder."""

    def __init__(self, source: Source) -> None:
        self._source, (self._metadata, self._stored) = source, read_model(source)
        name = self._metadata["general.architecture"]
        advice = f"whole models load from {', '.join(_MODELS)}, and fused_moe.load reads the layers of more"
        require(name in tuple(_MODELS), f"{source} has architecture {name!r}; {advice}")
        self._model, self._shape = _MODELS[name], loading.read_shape(source)
        own = {key.removeprefix(f"{name}."): value for key, value in self._metadata.values.items()}
        self._settings, self.quantized = Settings(str(source), own), bool(self._shape.format)

    def config(self) -> Any:
        """transformers' config, from the metadata."""
        from transformers import CONFIG_MAPPING

        settings, shape, given = self._settings, self._shape, self._settings.values
        scaling = given.get("rope.scaling.type", "none")
        require(
            scaling == "none",
            f"{settings.origin} scales its rotations by {scaling}; pass the model's config=",
        )
        values = {key: settings[own] for key, own in (_KEYS | dict(self._model.keys)).items()}
        for name in ("token_embd.weight", "blk.0.attn_q.weight"):
            require(name in self._stored, f"{settings.origin} lacks {name}")
        head = self._stored["blk.0.attn_q.weight"].shape[0] // settings.count("attention.head_count")
        require(
            given.get("rope.dimension_count", head) == head,
            f"{settings.origin} rotates only part of each head",
        )
        if self._model.model_type.startswith("qwen"):
            values |= {
                "moe_intermediate_size": shape.width,
                "shared_expert_intermediate_size": shape.shared_width,
            }
        values |= {
            f"{each}_token_id": given.get(f"tokenizer.ggml.{each}_token_id") for each in ("bos", "eos")
        }
        return CONFIG_MAPPING[self._model.model_type](
            **values, **self._model.values, head_dim=head, dtype=shape.dtype,
            pad_token_id=given.get("tokenizer.ggml.padding_token_id"),
            vocab_size=self._stored["token_embd.weight"].shape[0],
            tie_word_embeddings="output.weight" not in self._stored,
            rope_parameters={"rope_type": "default", "rope_theta": given.get("rope.freq_base", 1e4)},
        )  # fmt: skip

    def experts(self, layer: int, device: torch.device, dtype: torch.dtype) -> Experts:
        """The router and any shared expert come too."""
        return Experts(dict(loading.read(self._source, Request(layer, device, dtype, False, None)).tensors))

    def others(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Lazy]:
        """The tensors outside the MoE blocks, as floats. To skip one would change the result."""
        found = {}
        for name, stored in self._stored.items():
            if _IN_BLOCK.match(name):
                continue
            layer, step, kind = match.groups() if (match := _NAME.fullmatch(name)) else (None, "", "")
            key = f"{f'model.layers.{layer}.' if layer else ''}{_NAMES.get(step)}.{kind}"
            require(key in shapes, f"{self._source} holds {name}, which transformers' model has no place for")
            stored.check()
            heads = {"attn_q": "attention.head_count", "attn_k": "attention.head_count_kv"}.get(step)
            found[key] = Lazy(
                partial(_floats, stored, self._settings.count(heads) if heads and self._model.pairs else 0)
            )
        return found


def _floats(stored: Stored, heads: int) -> Tensor:
    """With `heads`, each one's rows go from pairs to halves."""
    floats = stored.floats(torch.device("cpu"))
    return floats.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2) if heads else floats
