"""The plugin inside SGLang's real layers, blocks and weight loaders, through the real kernel."""

import importlib
import os
import warnings
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

from fused_moe import Activation, Biases
from fused_moe.config.config import BUCKETS
from tests.support import oracle
from tests.support.served import FORMATS, draw_experts, held_bytes, launches, mxfp4, planned

pytestmark = [pytest.mark.slow, pytest.mark.interpreter, pytest.mark.usefixtures("kernel")]
E, H, WIDTH = 4, 128, 128
SRT = "sglang.srt"
# SGLang checks that it has a kernel of its own, before the plugin sees a layer.
ON_AN_H100 = {
    "moe.token_dispatcher.standard.get_device": "cpu",
    "quantization.awq.awq.verify_marlin_supported": None,
    "quantization.modelopt_quant.is_cuda": True,
    "quantization.modelopt_quant._worker_device_capability": (9, 0),
}
SHARDS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


@pytest.fixture(scope="module", autouse=True)
def _sglang(tmp_path_factory):
    pytest.importorskip("sglang", reason="needs SGLang; docs/contributing.md says how to set it up")
    from sglang.srt import distributed
    from sglang.srt.distributed.parallel_state import destroy_distributed_environment, destroy_model_parallel
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import ServerArgs

    settings = {"FUSED_MOE_SGLANG": "strict", "GLOO_SOCKET_IFNAME": "lo", "SGLANG_HOST_IP": "127.0.0.1"}
    with mock.patch.dict(os.environ, settings), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        load_plugins()
        publish(ServerArgs(model_path="dummy", device="cpu"), role="test", ranks=SpawnRanks(world_rank=0))
        store = (tmp_path_factory.mktemp("sglang") / "store").as_uri()
        distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.initialize_model_parallel(backend="gloo")
        with ExitStack() as stack:
            for target, answer in ON_AN_H100.items():
                stack.enter_context(mock.patch(f"{SRT}.layers.{target}", return_value=answer))
            yield
    destroy_model_parallel()
    destroy_distributed_environment()


def quantization(format):
    from sglang.srt.layers.quantization import awq, fp8, gptq, modelopt_quant, w8a8_int8
    from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig

    kinds = {
        "fp8": fp8.Fp8Config, "gptq": gptq.GPTQMarlinConfig, "awq": awq.AWQMarlinConfig,
        "compressed-tensors": CompressedTensorsConfig, "int8": w8a8_int8.W8A8Int8Config,
        "modelopt fp8": modelopt_quant.ModelOptFp8Config, "modelopt nvfp4": modelopt_quant.ModelOptFp4Config,
    }  # fmt: skip
    config = FORMATS[format][0]()
    return config and (kinds.get(format) or kinds[config["quant_method"]]).from_config(config)


@contextmanager
def placed(**ranks):
    """Layers that are built here take themselves for this rank, as in `moe_tp_size=2, moe_tp_rank=1`."""
    from sglang.srt.runtime_context import get_parallel

    with mock.patch(f"{SRT}.runtime_context._validate_parallel"), get_parallel().override(**ranks):
        yield


def initialized(make, home="qwen3_moe", load_format="auto"):
    """What SGLang's loader builds for a model of that module, whose blocks `make` returns."""
    from sglang.srt.model_loader import loader

    def init(self, **_):
        torch.nn.Module.__init__(self)
        self.blocks = torch.nn.ModuleList(make())

    kind = type("Model", (torch.nn.Module,), {"__init__": init, "__module__": f"{SRT}.models.{home}"})
    with mock.patch.object(loader, "get_model_architecture", return_value=(kind, "")):
        return loader._initialize_model(
            SimpleNamespace(hf_config=None), loader.LoadConfig(load_format=load_format)
        )


def granite(format="float", width=WIDTH, top_k=None, **experts):
    """SGLang's Granite block, with other arguments for its `TopK` and its `FusedMoE`."""
    from sglang.srt.models import granitemoe

    with ExitStack() as stack:
        for name, changes in {"TopK": top_k or {}, "FusedMoE": experts}.items():
            kind = getattr(granitemoe, name)
            changed = lambda kind=kind, changes=changes, **given: kind(**given | changes)  # noqa: E731
            stack.enter_context(mock.patch.object(granitemoe, name, changed))
        arguments = {
            "params_dtype": torch.float16,
            "quant_config": quantization(format),
            "reduce_results": False,
        }
        return granitemoe.GraniteMoeMoE(E, 2, H, width, 0, prefix="model.layers.0.mlp", **arguments)


def fill(layer, tensors):
    for name, tensor in tensors.items():
        expert, matrix, part = name.split(".")
        name = f"{'w2' if matrix == 'down_proj' else 'w13'}_{part}"
        parameter = getattr(layer, name)
        parameter.weight_loader(parameter, tensor, name, shard_id=SHARDS[matrix], expert_id=int(expert))


def finish(model):
    from sglang.srt.model_loader.loader import DefaultModelLoader

    DefaultModelLoader.postprocess_weights(model, torch.device("cpu"))
    return model.blocks[0]


def served(tensors, *arguments, **settings):
    model = initialized(lambda: [granite(*arguments, **settings)])
    fill(model.blocks[0].experts, tensors)
    finish(model)
    return model


def run(block, x, logits, source="logits", **routing):
    """Top-k as on a GPU, then the experts, which must launch the kernel once, from `source`."""
    top_k = block.topk.forward_cuda if source == "logits" else block.topk.forward_native
    with launches() as seen, torch.no_grad():
        y = block.experts(x, top_k(x, logits, **routing))
    assert [spec.source for spec, _ in seen] == [source]
    return y


def inputs(tokens=3):
    return torch.randn(tokens, H).half(), torch.randn(tokens, E).half()


@pytest.mark.parametrize("format", [format for format in FORMATS if format != "ct int4 zeros"])
def test_two_tensor_parallel_ranks_add_up_and_hold_no_second_copy(format):
    experts, (x, logits), total = draw_experts(format, E, H, 2 * WIDTH), inputs(), 0
    for rank in range(2):
        with placed(moe_tp_size=2, moe_tp_rank=rank):
            model = initialized(lambda: [granite(format, 2 * WIDTH)])
            allocated = held_bytes(model)
            fill(model.blocks[0].experts, experts.tensors)
            total += run(finish(model), x, logits).float()
        assert held_bytes(model) <= 1.17 * allocated  # gains and zeros, in matrices as narrow as these
    assert experts.error(total, x, logits=logits) < 5e-3


def test_expert_parallel_ranks_add_up_and_padding_reads_no_expert():
    experts, (x, logits), total = draw_experts("float", E, H, WIDTH), inputs(5), 0
    for rank in range(2):
        with placed(moe_ep_size=2, moe_ep_rank=rank):
            block = served(experts.tensors).blocks[0]
            total += run(block, x, logits, num_token_non_padded=torch.tensor(3, dtype=torch.int32)).float()
    assert experts.error(total[:3], x[:3], logits=logits[:3]) < 5e-3 and not total[3:].any()


BIAS = torch.tensor([0.5, -0.5, 0.1, 0.2])
GROUPS = {"use_grouped_topk": True, "num_expert_group": 2, "topk_group": 1}


@pytest.mark.parametrize(
    "rule",
    [
        {"renormalize": False},
        {"scoring_func": "sigmoid", "correction_bias": BIAS},
        {
            "scoring_func": "sqrtsoftplus",
            "routed_scaling_factor": 1.5,
            "apply_routed_scaling_factor_on_output": True,
        },
        GROUPS | {"routed_scaling_factor": 2.5},
        GROUPS | {"correction_bias": BIAS},
    ],
)
def test_fused_top_k_routes_as_sglangs_own_does(rule):
    experts, (x, logits) = draw_experts("float", E, H, WIDTH), inputs(8)
    block = served(experts.tensors, top_k=rule, routed_scaling_factor=2.5).blocks[0]
    fused = run(block, x, logits.float())
    with torch.compiler.set_stance("force_eager"):
        weights, ids, _ = block.topk.forward_native(x, logits.float())
        apart = run(block, x, logits.float(), source="ids")
    assert all(experts.error(y, x, ids=ids, weights=2.5 * weights) < 5e-3 for y in (fused, apart))


def test_a_rule_of_the_models_own_keeps_its_routes():
    experts, (x, logits) = draw_experts("float", E, H, WIDTH), inputs()
    weights, ids = torch.rand(len(x), 2), torch.rand(len(x), E).topk(2).indices.int()
    rule = {"custom_routing_function": lambda **_: (weights, ids)}
    block = served(experts.tensors, top_k=rule, apply_router_weight_on_input=True).blocks[0]
    block.topk.forward_native = block.topk.forward_cuda
    y = run(block, x, logits, source="ids")
    assert experts.error(y, x, ids=ids, weights=weights, weight_on_input=True) < 5e-3


@pytest.mark.parametrize(
    ("settings", "function"),
    [
        ({"gemm1_clamp_limit": 0.5}, "_swiglu_silu_clamp_mul"),
        ({"gemm1_alpha": 1.5, "gemm1_clamp_limit": 0.5}, "swiglu_gpt_oss_sigmoid_alpha"),
        (
            {"gemm1_alpha": 1.5, "gemm1_clamp_limit": 0.5, "gate_up_interleaved": False},
            "swiglu_no_interleaved_with_alpha_and_limit",
        ),
    ],
)
def test_clamps_as_sglang_does(settings, function):
    stock = getattr(importlib.import_module(f"{SRT}.layers.moe.moe_runner.triton_utils.fused_moe"), function)
    experts, (x, logits) = draw_experts("float", E, H, WIDTH), inputs()
    y = run(served(experts.tensors, **settings).blocks[0], x, logits)
    weights, ids = logits.float().topk(2)
    both, down = torch.cat(experts.worth[:2], 1)[ids], experts.worth[2][ids]
    with torch.compiler.set_stance("force_eager"):
        numbers = [value for value in settings.values() if value]
        hidden = stock(torch.einsum("th,tkih->tki", x.float(), both).flatten(0, 1), *numbers)
    expected = torch.einsum("tki,tkhi,tk->th", hidden.unflatten(0, (-1, 2)), down, weights.softmax(1))
    assert oracle.error(y, oracle.wide(expected)) < 5e-3


@pytest.mark.parametrize("backend", ["triton", "marlin"])
def test_gpt_oss_mxfp4_with_its_padding_through_an_update(backend, monkeypatch):
    """The last of two ranks has 32 of a slice's 64 columns. For Marlin, the hidden size is padded too."""
    from sglang.srt.layers.moe import MoeRunnerBackend
    from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
    from sglang.srt.model_loader.loader import DefaultModelLoader

    monkeypatch.setattr(
        f"{SRT}.layers.quantization.mxfp4.get_moe_runner_backend", lambda: MoeRunnerBackend(backend)
    )
    importlib.import_module(f"{SRT}.layers.moe.moe_runner.marlin")
    settings = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0, "with_bias": True, "serves_fused_mxfp4": True}
    with placed(moe_tp_size=2, moe_tp_rank=1):
        config = Mxfp4Config.from_config({"quant_method": "mxfp4"})
        model = initialized(lambda: [granite(width=96, quant_config=config, **settings)])
    layer, (x, logits) = model.blocks[0].experts, inputs()
    for _ in range(2):
        stacks = {"w13": [mxfp4(64, H) for _ in range(E)], "w2": [mxfp4(H, 32) for _ in range(E)]}
        biases = {"w13": torch.randn(E, 64).bfloat16(), "w2": torch.randn(E, H).bfloat16()}
        for stack, matrices in stacks.items():
            pieces = {part: torch.stack([parts[part] for parts, _ in matrices]) for part in matrices[0][0]}
            for part, piece in (pieces | {"weight_bias": biases[stack]}).items():  # as SGLang's gpt-oss does
                layer.weight_loader(getattr(layer, f"{stack}_{part}"), piece, part, None, None)
        y = run(finish(model), 4 * x, logits)
        w13, down = (torch.stack([worth for _, worth in stack]) for stack in stacks.values())
        expected = oracle.layer(
            4 * x, None, w13[:, ::2], w13[:, 1::2], down, 2, logits=logits,
            activation=Activation(alpha=1.702, limit=7.0, up_offset=1.0),
            biases=Biases(gate=biases["w13"][:, ::2], up=biases["w13"][:, 1::2], down=biases["w2"]),
        )  # fmt: skip
        assert oracle.error(y, expected["y"]) < 5e-3
        DefaultModelLoader.restore_weights_before_loading(model, torch.device("cpu"))


@pytest.mark.parametrize("format", ["fp8 blocks", "awq"])
def test_updates_land_where_a_cuda_graph_reads(format):
    from sglang.srt.model_loader.loader import DefaultModelLoader

    def addresses(experts):
        with launches() as seen:
            assert experts.error(run(block, x, logits), x, logits=logits) < 5e-3
        return {name: tensor.data_ptr() for name, tensor in seen[0][1].items()}

    def update(tensors):
        DefaultModelLoader.restore_weights_before_loading(model, torch.device("cpu"))
        fill(block.experts, tensors)
        finish(model)

    (first, second), (x, logits) = (draw_experts(format, E, H, WIDTH) for _ in range(2)), inputs()
    model = served(first.tensors, format)
    block = model.blocks[0]
    before = addresses(first)
    update({})  # of other layers only
    assert addresses(first) == before
    update(second.tensors)
    assert addresses(second) == before
    if format == "fp8 blocks":  # it is read as it was loaded, so any write will do
        fill(block.experts, first.tensors)
    else:
        with pytest.raises(RuntimeError, match="begin_weight_update"):
            fill(block.experts, first.tensors)
    assert addresses(first if format == "fp8 blocks" else second) == before


def test_qwens_block_matches_transformers_compiled_and_warmed():
    from sglang.srt.models.qwen3_moe import Qwen3MoeSparseMoeBlock

    hub = transformers.Qwen3MoeConfig(
        hidden_size=H, moe_intermediate_size=WIDTH, num_experts=E, num_experts_per_tok=2, norm_topk_prob=True
    )
    stock = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeSparseMoeBlock(hub).requires_grad_(False)
    experts, x = draw_experts("float", E, H, WIDTH), torch.randn(5, H)
    stock.experts.gate_up_proj.copy_(torch.cat(experts.worth[:2], 1))
    stock.experts.down_proj.copy_(experts.worth[2])
    with planned() as calls, launches() as seen, torch.no_grad():
        model = initialized(lambda: [Qwen3MoeSparseMoeBlock(0, hub)])
        block = model.blocks[0]
        block.gate.weight.copy_(stock.gate.weight.normal_())
        fill(block.experts, experts.tensors)
        finish(model).topk.forward = block.topk.forward_cuda
        block.experts.run_moe_core = torch.compile(
            block.experts.run_moe_core, fullgraph=True, backend="eager"
        )
        y = block.forward_normal(x)
    assert [spec.source for spec, _ in seen] == ["logits"]
    assert oracle.error(y, oracle.wide(stock(x[None])[0])) < 1e-5
    assert {tokens for tokens, layout in calls[:-1] if layout == calls[-1][1]} == set(BUCKETS)


@pytest.mark.parametrize(
    ("home", "block", "config"),
    [
        ("deepseek_v2", "DeepseekV2MoE", "DeepseekV3Config"),
        ("glm4_moe", "Glm4MoeSparseMoeBlock", "Glm4MoeConfig"),
        ("gpt_oss", "GptOssSparseMoeBlock", "GptOssConfig"),
        ("qwen2_moe", "Qwen2MoeSparseMoeBlock", "Qwen2MoeConfig"),
    ],
)
def test_other_families_blocks_are_taken_with_their_top_k(home, block, config):
    sizes = {"hidden_size": H, "intermediate_size": 32, "moe_intermediate_size": 32, "num_attention_heads": 2}
    hub = getattr(transformers, config)(
        **sizes, topk_method="noaux_tc", scoring_func="sigmoid", swiglu_limit=7.0
    )
    kind = getattr(importlib.import_module(f"{SRT}.models.{home}"), block)
    model = initialized(lambda: [kind(config=hub, layer_id=0)], home)
    assert finish(model).topk.topk_config.output_format.name == "BYPASSED"


def test_one_line_counts_the_layers_and_strict_refuses_to_leave_one(monkeypatch, caplog):
    def blocks():
        later = granite()
        later.experts.next_feature = 0.5
        return [granite(), granite(no_combine=True, inplace=False), granite(activation="situ"), later]

    monkeypatch.setenv("FUSED_MOE_SGLANG", "1")
    model = initialized(blocks)
    (line,) = (message for message in caplog.messages if message.startswith("fused_moe"))
    assert line.startswith("fused_moe took 1 of 4 MoE layers; one launch covers top-k + experts in 1; left 1")
    assert all(reason in line for reason in ("no_combine", "no situ activation", "next_feature"))
    assert [block.topk.topk_config.output_format.name for block in model.blocks] == ["BYPASSED"] + [
        "STANDARD"
    ] * 3
    monkeypatch.setenv("FUSED_MOE_SGLANG", "strict")
    with pytest.raises(RuntimeError, match="Model may reach into SGLang's own expert kernels"):
        initialized(lambda: [granite()], home="ergo")
    with pytest.raises(RuntimeError, match="its load format is sharded_state"):
        initialized(lambda: [granite()], load_format="sharded_state")


def test_a_changed_hook_stops_a_strict_server(monkeypatch):
    from sglang.srt.model_loader import loader

    from fused_moe.integrations.sglang import plugin, register

    monkeypatch.setenv("FUSED_MOE_SGLANG", "strict")
    monkeypatch.setattr(plugin, "install", plugin.install.__wrapped__)
    monkeypatch.setattr(loader, "_initialize_model", lambda config: None)
    with pytest.raises(SystemExit, match=r"written for SGLang 1\.0\.1.*takes \(config\)"):
        register()
