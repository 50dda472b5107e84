"""Generates with vLLM's engine on a CPU, in a process of its own: MODEL PROMPT_IDS TOKENS RESULT_FILE.

PyPI's wheel lacks the C++ ops of vLLM's CPU backend. So the CPU worker runs vLLM's GPU model runner, and that
runner's Triton kernels, attention among them, run in the interpreter as ours does.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import torch
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform


class Interpreted(CpuPlatform):
    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"

    @classmethod
    def import_kernels(cls):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None

    @classmethod
    def register_triton_kernel_overrides(cls):
        """These would be C++ too."""


def main(model, prompt, tokens, result):
    vllm.platforms.current_platform = Interpreted()
    import fused_moe
    from fused_moe.config.config import Card, Config, Tile
    from fused_moe.runtime.registry import override
    from tests.support.served import launches
    from tests.support.vllm_host import FUSED

    # The interpreter's time goes by the number of tiles, not by their size.
    tiles = Tile(256, 256, 1), Tile(256, 256, 1), Tile(32, 256, 1)
    unquantized = f"{FUSED}.unquantized_fused_moe_method"
    with (
        mock.patch(f"{unquantized}.select_unquantized_moe_backend", return_value=(None, None)),
        mock.patch("vllm.model_executor.layers.utils.check_cpu_sgl_kernel", return_value=False),
        fused_moe.backend("triton"),
        mock.patch("fused_moe.runtime.registry.INTERPRETER", Card("Roomy interpreter", 80, 2, 1 << 20)),
        mock.patch(f"{FUSED}.router.router_factory.current_platform", **{"is_cpu.return_value": False}),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        override(config=Config(False, 16, *tiles)),
        launches() as seen,
    ):
        engine = vllm.LLM(
            model, dtype="float32", enforce_eager=True, max_model_len=32, max_num_seqs=1, block_size=32,
            kv_cache_memory_bytes=1 << 24, skip_tokenizer_init=True,
            kernel_config={"enable_jit_warmup": False}, compilation_config={"custom_ops": ["none"]},
        )  # fmt: skip
        sampling = vllm.SamplingParams(
            temperature=0, max_tokens=int(tokens), detokenize=False, ignore_eos=True
        )
        (request,) = engine.generate({"prompt_token_ids": json.loads(prompt)}, sampling)
    report = {"tokens": list(request.outputs[0].token_ids), "launches": [len(call["x"]) for _, call in seen]}
    Path(result).write_text(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
