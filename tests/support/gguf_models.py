"""Writes a whole transformers model as GGUF. llama.cpp's packages have no converter."""

import torch

from tests.support.gguf_files import Type, encode, finish, gguf

_KEYS = {
    "block_count": "num_hidden_layers", "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size", "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads", "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps", "expert_used_count": "num_experts_per_tok",
    "expert_count": "num_local_experts", "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier", "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}  # fmt: skip


def write_model(path, model, architecture, kind="F32", describe=lambda writer: None):
    """`kind` is the type of the matrices. `describe` adds metadata. The names are the `gguf` package's."""
    config, writer = model.config, gguf.GGUFWriter(path, architecture)
    values = {"expert_count": getattr(config, "num_experts", None)}
    values |= {key: getattr(config, name) for key, name in _KEYS.items() if hasattr(config, name)}
    for key, value in (values | {"rope.freq_base": config.rope_parameters["rope_theta"]}).items():
        whole = key.endswith(("count", "count_kv", "length"))
        (writer.add_uint32 if whole else writer.add_float32)(f"{architecture}.{key}", value)
    describe(writer)
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        tensor, layer = tensor.detach(), name.split(".")[2] if ".layers." in name else None
        if name.endswith("experts.gate_up_proj"):
            parts = dict(zip(("ffn_gate_exps", "ffn_up_exps"), tensor.chunk(2, 1), strict=True))
        elif name.endswith(("experts.down_proj", "router.weight", "mlp.gate.weight")):
            parts = {"ffn_down_exps" if tensor.ndim == 3 else "ffn_gate_inp": tensor}
        else:
            parts = {}
        named = {f"blk.{layer}.{step}.weight": part for step, part in parts.items()}
        for key, part in (named or {names.get_name(name, (".weight", ".bias")): tensor}).items():
            if architecture in ("llama", "granitemoe") and key.endswith(("attn_q.weight", "attn_k.weight")):
                halves = part.view(
                    -1, 2, config.hidden_size // config.num_attention_heads // 2, part.shape[1]
                )
                part = torch.stack(halves.unbind(1), 2).reshape(part.shape)
            own = "F32" if part.ndim == 1 or "gate_inp" in key else kind
            if own == "BF16":
                data, stored = part.contiguous().view(torch.uint8).numpy(), Type.BF16
            else:
                data, stored = encode(part.float(), own)
            writer.add_tensor(key, data, raw_dtype=stored)
    finish(writer)
    return path
