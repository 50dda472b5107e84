"""Beneath vLLM's all-to-all backends and its load balancer, and with its LoRA layers."""

import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import fused_moe
from fused_moe.config.config import BUCKETS
from tests.support.served import Experts, draw_experts, launches, planned
from tests.support.vllm_host import (  # noqa: F401
    FUSED,
    build,
    engine,
    load,
    quantization,
    run,
    started,
    vllm_started,
)

pytestmark = [pytest.mark.slow, pytest.mark.interpreter, pytest.mark.usefixtures("kernel")]
E, H, WIDTH, RANK = 4, 128, 64, 8


def layer_of(format, rank=0, width=WIDTH, **arguments):
    arguments = {"quant_config": quantization(format), "params_dtype": torch.float16} | arguments
    return build(E, 2, H, width, rank, **arguments)


def inputs(tokens=5):
    return torch.randn(tokens, H).half(), torch.randn(tokens, E).half()


def lora_config(**settings):
    from vllm.config import LoRAConfig

    return LoRAConfig(max_loras=3, max_lora_rank=16, lora_dtype=torch.float16, **settings)


def draw_adapter(width=WIDTH, together=False, shared=False):
    """(A, B) of gate, up and down."""
    sizes = ((width, H), (width, H), (H, width))
    factors = [[torch.randn(E, RANK, k).half() / 8, torch.randn(E, n, RANK).half() / 4] for n, k in sizes]
    if together:
        factors[1][0] = factors[0][0]
    if shared:  # the factors on the side of the hidden state
        for matrix, side in ((0, 0), (1, 0), (2, 1)):
            factors[matrix][side] = factors[matrix][side][:1].expand(E, -1, -1)
    return factors


def adapted(config, runner, adapters, slots, together=False, experts=slice(None)):
    """vLLM's LoRA layer around a runner, with these adapters by slot, and each token's slot."""
    from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA, LoRAMapping
    from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU

    layer = (FusedMoE3DWithLoRA if together else FusedMoEWithLoRA)(runner)
    layer.create_lora_weights(3, config.lora_config, SimpleNamespace(architectures=["Qwen3VLMoe"]))
    punica = PunicaWrapperGPU(16, 16, "cpu", lora_config=config.lora_config)
    layer.set_mapping(punica)
    for slot, (gate, up, down) in adapters.items():
        stacks = [(gate[0], torch.cat([gate[1], up[1]], 1)), down] if together else [gate, down, up]
        layer.set_lora(slot, *([stack[side][experts] for stack in stacks] for side in range(2)))
    ids = [slot + 1 for slot in slots]  # an id of 0 is no adapter
    punica.update_metadata(LoRAMapping(ids, ids), [1, 2, 3], 3, 100)
    return layer


def adapted_error(y, x, logits, experts, adapters, slots):
    def worth(slot):
        updates = [b.float() @ a.float() for a, b in adapters[slot]] if slot in adapters else [0] * 3
        return Experts({}, [weights + update for weights, update in zip(experts.worth, updates, strict=True)])

    return max(worth(slot).error(y[[t]], x[[t]], logits=logits[[t]]) for t, slot in enumerate(slots))


@pytest.mark.parametrize(
    ("format", "kind"), [("float", "apart"), ("float", "together"), ("float", "shared"), ("gptq", "apart")]
)
def test_each_token_gets_its_adapter_in_the_launch(format, kind):
    experts, (x, logits), slots, total = draw_experts(format, E, H, 128), inputs(), [0, 2, -1, 1, 2], 0
    adapters = {slot: draw_adapter(128, kind == "together", kind == "shared") for slot in (0, 2)}
    for rank in range(2):
        with engine(lora=lora_config(enable_moe_shared_loras=kind == "shared")) as config, planned() as calls:
            runner = load(layer_of(format, rank, 128, tp_size=2, reduce_results=False), experts.tensors)
            layer = adapted(config, runner, adapters, slots, kind == "together")
            total += run(config, layer, x, logits, source="ids").float()
    assert adapted_error(total, x, logits, experts, adapters, slots) < 5e-3
    assert {tokens for tokens, layout in calls[:-1] if layout == calls[-1][1]} == set(BUCKETS) - {1}


def test_fully_sharded_adapters_stay_with_vllm():
    with engine(lora=lora_config(fully_sharded_loras=True)):
        assert "fully sharded" in layer_of("float", tp_size=2).outcome.detail


@pytest.mark.parametrize("format", ["float", "modelopt nvfp4"])
def test_the_load_balancer_can_move_and_copy_experts(format, monkeypatch):
    def to_physical(topk_ids, logical_to_physical_map, logical_replica_count, **_):  # vLLM's needs a GPU
        replicas = torch.arange(len(topk_ids))[:, None] % logical_replica_count[topk_ids]
        return logical_to_physical_map[topk_ids, replicas]

    monkeypatch.setattr(f"{FUSED}.router.base_router.eplb_map_to_physical_and_record", to_physical)
    experts, (x, logits) = draw_experts(format, E, H, WIDTH), inputs()
    with engine(parallel__enable_eplb=True) as config:
        runner = load(layer_of(format, enable_eplb=True, num_redundant_experts=2), experts.tensors)
        for weights in runner.get_expert_weights():  # from experts 0, 1, 2, 3, 0, 1
            weights.copy_(weights[[3, 2, 2, 1, 4, 3]])
        places, counts = torch.tensor([[4, -1], [3, -1], [1, 2], [0, 5]]), torch.tensor([1, 1, 2, 2])
        runner.set_eplb_state(0, torch.zeros(1, 6), places[None], counts[None])
        runner.eplb_state.should_record_tensor = torch.tensor(True)
        runner.eplb_state.num_unpadded_tokens_tensors = [torch.tensor(len(x))]
        y = run(config, runner, x, logits, source="ids")
    assert experts.error(y, x, logits=logits) < 5e-3


class DeepEP:
    """A stand-in for DeepEP's buffer, between the second of two ranks and itself."""

    FIRST, ROOM = E // 2, 32

    def __init__(self):
        self.event = SimpleNamespace(event=None)

    def low_latency_dispatch(self, x, ids, room, experts, **_):
        senders = [(ids == expert).any(1) for expert in range(self.FIRST, E)]
        received = x.new_full((len(senders), 2 * room, x.shape[1]), torch.nan)
        for rows, chosen in zip(received, senders, strict=True):
            rows[: chosen.sum()] = x[chosen]
        return received, torch.stack(senders).sum(1).int(), senders, None, lambda: None

    def low_latency_combine(self, results, ids, weights, senders, out, **_):
        out.zero_()
        for expert, (rows, chosen) in enumerate(zip(results, senders, strict=True), self.FIRST):
            out[chosen] += rows[: chosen.sum()] * weights[ids == expert][:, None]
        return None, None, lambda: None

    def capture(self):
        return None

    def get_dispatch_layout(self, **_):
        return None, None, None, None, self.event

    def dispatch(self, x, topk_idx, topk_weights, **_):
        local = torch.where(topk_idx >= self.FIRST, topk_idx - self.FIRST, -1)
        sent, counts = (local >= 0).any(1), local[local >= 0].bincount(minlength=E - self.FIRST).tolist()
        return x[sent], local[sent], topk_weights[sent], counts, sent, self.event

    def combine(self, x, handle, **_):
        return x.new_zeros(len(handle), x.shape[1]).index_put_((handle,), x), None, self.event


@pytest.mark.parametrize("backend", ["deepep_low_latency", "deepep_high_throughput"])
def test_beneath_vllms_deepep_classes(backend, monkeypatch):
    """They pad the hidden size, and the low-latency one brings each expert's tokens in a batch of its own."""
    from vllm.model_executor.layers.fused_moe import all2all_utils

    monkeypatch.setitem(sys.modules, "deep_ep", mock.MagicMock())
    for name in ("ht", "ll"):
        module = importlib.import_module(f"{FUSED}.prepare_finalize.deepep_{name}")
        for member in (f"DeepEP{name.upper()}PrepareAndFinalize", "DEEPEP_QUANT_BLOCK_SHAPE"):
            monkeypatch.setattr(all2all_utils, member, getattr(module, member, None), raising=False)
    manager = SimpleNamespace(world_size=2, dp_world_size=2, rank=1, get_handle=lambda _: DeepEP())
    monkeypatch.setattr(all2all_utils, "get_ep_all2all_manager", lambda: manager)
    monkeypatch.setattr(f"{FUSED}.config.get_dp_group", lambda: SimpleNamespace(rank_in_group=1))
    experts, (x, logits) = draw_experts("awq", E, H, WIDTH), inputs()
    if backend == "deepep_high_throughput":  # it combines only bfloat16, which the interpreter lacks
        monkeypatch.setattr(torch, "bfloat16", torch.float16)
    settings = {"parallel__enable_expert_parallel": True, "parallel__all2all_backend": backend}
    ranks = SimpleNamespace(num_tokens_across_dp_cpu=torch.tensor([2, 5]), sp_local_sizes=mock.MagicMock())
    settings["scheduler__max_num_batched_tokens"] = DeepEP.ROOM
    with engine(**settings) as config, planned() as calls, launches() as seen:
        runner = load(layer_of("awq", dp_size=2), experts.tensors)
        y = run(config, lambda *given: with_ranks(ranks, runner, *given), x, logits, source="ids")
    assert runner.moe_config.hidden_dim > H
    assert experts.error(y, x, logits=logits, expert_map=torch.tensor([-1, -1, 2, 3])) < 5e-3
    assert len(seen[0][1]["x"]) <= 2 * 5 * 2  # ranks, tokens and choices; the room is 128 rows
    assert {tokens for tokens, layout in calls[:-1] if layout == calls[-1][1]} == set(BUCKETS)


def with_ranks(ranks, module, *given):
    from vllm.forward_context import get_forward_context

    get_forward_context().dp_metadata = ranks
    return module(*given)


def data_parallel_rank(rank, store):
    torch.manual_seed(0)
    counts, slots = [3, 5], [0, -1, 2, 2, 2, 0, -1, 1]
    experts, (x, logits) = draw_experts("ct int4", E, H, 2 * WIDTH), inputs(8)
    adapters = {slot: draw_adapter(2 * WIDTH) for slot in (0, 2)}
    mine, held = (slice(3), slice(3, 8))[rank], slice(2 * rank, 2 * rank + 2)
    ranks = {"parallel__data_parallel_size": 2, "parallel__data_parallel_rank": rank}
    ranks |= {"parallel__all2all_backend": "allgather_reducescatter", "parallel__is_moe_model": True}
    with started(store, rank, 2, **ranks), fused_moe.backend("triton"):
        context = {"num_tokens": counts[rank], "num_tokens_across_dp": torch.tensor(counts), "source": "ids"}
        for by_expert, lora in ((True, None), (False, None), (True, lora_config())):
            with engine(**ranks, parallel__enable_expert_parallel=by_expert, lora=lora) as config:
                layer = load(layer_of("ct int4", width=2 * WIDTH), experts.tensors)
                assert layer.routed_experts.w2_weight_packed.nbytes == E * H * WIDTH // 2
                layer = adapted(config, layer, adapters, slots[mine], experts=held) if lora else layer
                y = run(config, layer, x[mine], logits[mine], **context)
            assert (
                adapted_error(y, x[mine], logits[mine], experts, adapters if lora else {}, slots[mine]) < 5e-3
            )


def test_two_data_parallel_processes_exchange_their_tokens(tmp_path):
    torch.multiprocessing.spawn(data_parallel_rank, (tmp_path / "store",), nprocs=2)
