"""vLLM's real layers on a CPU. A stand-in platform builds those that a GPU would get."""

import os
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.support.served import FORMATS, launches

FUSED = "vllm.model_executor.layers.fused_moe"
# Left to itself, vLLM would look for this machine's address, and report its use.
ENVIRONMENT = {
    "FUSED_MOE_VLLM": "1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "CUDA_VISIBLE_DEVICES": "",  # with this, it keeps Triton though it finds no driver
}  # fmt: skip
_GLOO = "vllm.distributed.device_communicators.cpu_communicator.CpuCommunicator"
MISSING = "needs vLLM; docs/contributing.md says how to build its environment"


def _top_k(hidden_states, gating_output, topk, renormalize, indices_type=None, scoring_func="softmax"):
    """vLLM's torch top-k, in the place of its CUDA one."""
    from vllm.model_executor.layers.fused_moe.router.cpu_router import select_experts

    weights, ids = select_experts(
        hidden_states, gating_output, topk, False, renormalize, scoring_func=scoring_func
    )
    return weights.float(), ids.to(indices_type or torch.int32), None


def _all_gatherv(communicator, tensors, dim, sizes):
    """vLLM has this and the next over NCCL only."""
    gathered = [None] * communicator.world_size
    torch.distributed.all_gather_object(gathered, tensors, communicator.cpu_group)
    return [torch.cat(parts) for parts in zip(*gathered, strict=True)]


def _reduce_scatterv(communicator, tensor, dim, sizes):
    torch.distributed.all_reduce(tensor, group=communicator.cpu_group)
    return tensor.split(sizes)[communicator.rank_in_group]


def _stand_in():
    platforms = pytest.importorskip("vllm.platforms", reason=MISSING)

    class StandIn(platforms.Platform):
        _enum = platforms.PlatformEnum.OOT
        device_name = device_type = "cpu"
        dist_backend, simple_compile_backend = "gloo", "eager"

        @classmethod
        def get_device_communicator_cls(cls):
            return _GLOO

        @classmethod
        def is_pin_memory_available(cls):
            return False

    if not platforms.current_platform.is_out_of_tree():
        platforms.current_platform = StandIn()


@contextmanager
def started(store, rank=0, ranks=1, **changes):
    """vLLM with the plugin, loaded by its entry point, and with its process groups."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, ENVIRONMENT))
        _stand_in()
        from vllm import distributed
        from vllm.plugins import load_general_plugins
        from vllm.v1.worker.workspace import init_workspace_manager

        load_general_plugins()
        # vLLM picks a kernel of its own before the plugin sees a layer. These are its choices on an H100.
        for experts in ("marlin_moe.MarlinExpertsBase", "triton_moe.TritonExperts"):
            stack.enter_context(
                mock.patch(f"{FUSED}.experts.{experts}._supports_current_device", return_value=True)
            )
        stack.enter_context(mock.patch(f"{FUSED}.experts.triton_moe.TritonExperts._supports_quant_scheme"))
        stack.enter_context(mock.patch(f"{FUSED}.router.fused_topk_router.fused_topk", _top_k))
        stack.enter_context(
            mock.patch.multiple(_GLOO, all_gatherv=_all_gatherv, reduce_scatterv=_reduce_scatterv)
        )
        init_workspace_manager(torch.device("cpu"))
        torch.distributed.init_process_group("gloo", store.as_uri(), rank=rank, world_size=ranks)
        with engine():
            distributed.init_distributed_environment(ranks, rank, store.as_uri(), rank, "gloo")
        with engine(**changes):
            distributed.initialize_model_parallel()
        yield
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


@pytest.fixture(scope="module", autouse=True)
def vllm_started(tmp_path_factory):
    with started(tmp_path_factory.mktemp("vllm") / "store"):
        yield


@contextmanager
def engine(**changes):
    """The current config, with changes such as `parallel__enable_eplb=True` or `lora=config`."""
    from vllm.config import VllmConfig, set_current_vllm_config

    config = VllmConfig()
    for path, value in changes.items():
        section, _, name = path.partition("__")
        setattr(
            *((getattr(config, f"{section}_config"), name) if name else (config, f"{section}_config")), value
        )
    with set_current_vllm_config(config):
        yield config


def quantization(format):
    from vllm.model_executor.layers.quantization import get_quantization_config

    if (config := FORMATS[format][0]()) is None:
        return None
    name = {"modelopt nvfp4": "modelopt_fp4"}.get(format, config["quant_method"])
    return get_quantization_config(name).from_config(config)


def build(experts, top_k, hidden, width, rank=0, **arguments):
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    # The mock platform lets the config accept ungated layers, which it allows on built-in platforms only.
    with mock.patch.multiple(
        f"{FUSED}.config", get_tensor_model_parallel_rank=lambda: rank, current_platform=mock.DEFAULT
    ):
        return FusedMoEFactory(experts, top_k, hidden, width, prefix=f"layers.{rank}.experts", **arguments)


NO_MODEL = SimpleNamespace(hf_config=SimpleNamespace(), word_embeddings_untied_by_checkpoint=False)


def finish(model):
    """What vLLM's loader does once the weights are in."""
    from vllm.model_executor.model_loader.utils import process_weights_after_loading

    process_weights_after_loading(model, NO_MODEL, torch.device("cpu"))
    return model


def load(runner, tensors):
    """Fill a layer through vLLM's loader, which cuts this rank's slice."""
    assert list(runner.load_weights(tensors.items()))
    return finish(runner)


def run(config, module, *inputs, source="logits", **context):
    """Call a module, and check that it launched the kernel once, from `source`."""
    from vllm.forward_context import set_forward_context

    with launches() as seen, set_forward_context(None, config, **context), torch.no_grad():
        y = module(*inputs)
    assert [spec.source for spec, _ in seen] == [source]
    return y
