"""Tokens per second of a whole transformers model at decode, stock against patched, under CUDA graphs.

The model has Qwen3-30B-A3B's sizes and random weights, so nothing is downloaded. All 48 layers take 61 GB.
"""

import argparse
import functools
import json

import torch
import transformers

import fused_moe
from fused_moe.bench import timing
from fused_moe.bench.presets import PRESETS
from fused_moe.core.files import Kind, local_path, read_as, replacing, require_writable

STOCK = ("grouped_mm", "batched_mm")  # transformers' expert implementations that a graph can capture
CONTEXT = 256  # tokens in the key-value cache
SPEEDS = Kind("whole model's speeds", lambda path: "tokens/s" in read_as(path, dict))
STEPS = 4  # in one graph, each with tokens of its own


def random_model(layers: int, tiny: bool = False) -> transformers.PreTrainedModel:
    """Made on the default device."""
    shape = PRESETS["tiny" if tiny else "qwen3-30b"]
    config = transformers.Qwen3MoeConfig(
        vocab_size=256 if tiny else 151936,
        num_hidden_layers=layers,
        head_dim=16 if tiny else 128,
        hidden_size=shape.hidden,
        moe_intermediate_size=shape.width,
        num_experts=shape.experts,
        num_experts_per_tok=shape.top_k,
        norm_topk_prob=True,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # With the stock scale attention drowns the tokens, and all of a batch would choose the same experts.
    model.get_input_embeddings().weight.data.normal_()
    return model.eval().requires_grad_(False)


def tokens_per_second(model: transformers.PreTrainedModel, batch: int) -> float:
    torch.manual_seed(batch)
    cache = transformers.StaticCache(model.config, CONTEXT)
    cache.early_initialization(
        batch, model.config.num_key_value_heads, model.config.head_dim, model.dtype, model.device
    )
    lengths = [layer.cumulative_length for layer in cache.layers]

    def step(ids: torch.Tensor) -> torch.Tensor:
        torch._foreach_zero_(lengths)  # or the replays would overrun the cache, which is read whole anyway
        return model(ids, past_key_values=cache).logits.argmax(-1)

    calls = [
        functools.partial(step, ids) for ids in torch.randint(model.config.vocab_size, (STEPS, batch, 1))
    ]
    return batch * 1e6 / timing.measure(calls, model.device, seconds=0.2).median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4, 16], metavar="N")
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--json", type=local_path, metavar="FILE")
    parser.add_argument("--tiny", action="store_true", help="a tiny model, which also runs with no GPU")
    arguments = parser.parse_args()
    gpu = torch.cuda.is_available()
    if not (gpu or arguments.tiny):
        parser.error("torch sees no GPU; --tiny runs without one")
    if arguments.json:
        try:
            require_writable(arguments.json, SPEEDS)
        except ValueError as error:
            parser.error(str(error))

    speeds = {}
    with torch.device("cuda" if gpu else "cpu"):
        model = random_model(arguments.layers, arguments.tiny)
        for name in (*STOCK, "fused_moe"):
            if name in STOCK:
                model.set_experts_implementation(name)
            else:
                fused_moe.patch(model)
            speeds[name] = {batch: round(tokens_per_second(model, batch), 1) for batch in arguments.batches}
            print(f"{name:12} tokens/s by batch size: {speeds[name]}", flush=True)
    if arguments.json:
        versions = {module.__name__: module.__version__ for module in (torch, transformers)}
        device = torch.cuda.get_device_name() if gpu else "cpu"
        record = {"device": device, "versions": versions, "layers": arguments.layers, "tokens/s": speeds}
        with replacing(arguments.json, SPEEDS) as draft:
            draft.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
