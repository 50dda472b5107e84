"""The plugin inside vLLM's real layer classes, through the real kernel. docs/vllm.md says how to run it.

vLLM's own kernels need a GPU, so a stand-in platform builds the layers that a GPU would get, on a CPU.
"""

import dataclasses
import functools
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

import fused_moe
from fused_moe.config.config import BUCKETS
from fused_moe.integrations.vllm import SWITCH
from fused_moe.runtime import plans
from tests.support import oracle
from tests.support.quantized_files import fp8_config, to_fp8

pytestmark = [pytest.mark.slow, pytest.mark.interpreter, pytest.mark.usefixtures("kernel")]
H, WIDTH, E, TOKENS = 32, 16, 8, 12
FUSED = "vllm.model_executor.layers.fused_moe"


@pytest.fixture(scope="module", autouse=True)
def _vllm(tmp_path_factory):
    platforms = pytest.importorskip("vllm.platforms")

    class StandIn(platforms.Platform):
        _enum = platforms.PlatformEnum.OOT
        device_name = device_type = "cpu"
        dist_backend, simple_compile_backend = "gloo", "eager"

    platforms.current_platform = StandIn()
    from vllm import distributed
    from vllm.plugins import load_general_plugins

    with mock.patch.dict("os.environ", {SWITCH: "1", "GLOO_SOCKET_IFNAME": "lo"}):
        load_general_plugins()
        with engine():
            store = tmp_path_factory.mktemp("vllm") / "store"
            distributed.init_distributed_environment(1, 0, store.as_uri(), 0, "gloo")
            distributed.initialize_model_parallel()
    yield
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


@contextmanager
def engine(**changes):
    from vllm.config import VllmConfig, set_current_vllm_config

    config = VllmConfig()
    for path, value in changes.items():
        section, name = path.split("__")
        setattr(getattr(config, f"{section}_config"), name, value)
    with set_current_vllm_config(config):
        yield config


def build(rank=0, top_k=2, hidden=H, width=WIDTH, **arguments):
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    # The mock platform lets the config accept ungated layers, which it allows on built-in platforms only.
    with mock.patch.multiple(
        f"{FUSED}.config", get_tensor_model_parallel_rank=lambda: rank, current_platform=mock.DEFAULT
    ):
        return FusedMoEFactory(E, top_k, hidden, width, prefix=f"layers.{rank}.experts", **arguments)


def load(runner, gate, up, down):
    """Fill a layer through vLLM's loader, which cuts this rank's slice. All else is NaN."""
    layer = runner.routed_experts
    shards = {"w1": gate, "w3": up, "w2": down} if gate is not None else {"w1": up, "w2": down}
    layer.w13_weight.fill_(torch.nan), layer.w2_weight.fill_(torch.nan)
    for shard, matrices in shards.items():
        name = "w2_weight" if shard == "w2" else "w13_weight"
        for expert, matrix in enumerate(matrices):
            layer.weight_loader(getattr(layer, name), matrix, name, shard, expert)
    layer.quant_method.process_weights_after_loading(layer)
    return runner


def run(config, module, *inputs, source="logits"):
    """Call a module, and check that it launched the kernel once, from `source`."""
    from vllm.forward_context import set_forward_context

    from fused_moe.runtime.launch import Interpreted

    spy = mock.patch.object(Interpreted, "__call__", autospec=True, side_effect=Interpreted.__call__)
    with spy as launches, set_forward_context(None, config), torch.no_grad():
        y = module(*inputs)
    assert [call.args[0].spec.source for call in launches.call_args_list] == [source]
    return y


def draw(dtype=torch.float32):
    matrices = [torch.randn(E, *size).to(dtype) for size in ((WIDTH, H), (WIDTH, H), (H, WIDTH))]
    return torch.randn(TOKENS, H).to(dtype), torch.randn(TOKENS, E).to(dtype), matrices


BIAS = torch.tensor([0.5, -0.5, 0.1, 0.2, -0.4, 0.4, 0.0, 0.2])  # the best expert is not in the best pair
GROUPS = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}


@pytest.mark.parametrize(
    "routing",
    [
        {},
        {"renormalize": False},
        {"scoring_func": "sigmoid"},
        {"scoring_func": "sigmoid", "e_score_correction_bias": BIAS, "routed_scaling_factor": 1.8},
        GROUPS | {"renormalize": False},
        GROUPS | {"scoring_func": "sigmoid", "e_score_correction_bias": BIAS},
    ],
)
def test_routes_as_vllm_does(routing):
    from vllm.model_executor.layers.fused_moe.router.cpu_router import select_experts

    x, logits, matrices = draw()
    settings = {"use_grouped_topk": False, "renormalize": True} | routing
    weights, ids = select_experts(x, logits, 3, **settings)
    with engine() as config:
        y = run(config, load(build(top_k=3, **routing), *matrices), x, logits)
    assert oracle.error(y, oracle.layer(x, None, *matrices, 3, ids=ids, weights=weights)["y"]) < 1e-5


def activations():
    from vllm.model_executor.layers import activation as a

    return {
        "gelu": ({"activation": "gelu"}, a.GeluAndMul()),
        "gelu_tanh": ({"activation": "gelu_pytorch_tanh"}, a.GeluAndMul("tanh")),
        "clamp": ({"swiglu_limit": 3.0}, a.SiluAndMulWithClamp(3.0)),
        "step": ({"activation": "swiglustep", "swiglu_limit": 3.0}, a.SwigluStepAndMul(3.0)),
        "oai halves": (
            {
                "activation": "swigluoai_uninterleave",
                "swiglu_limit": 3.0,
                "swiglu_alpha": 1.5,
                "swiglu_beta": 1.0,
            },
            a.SiluAndMulWithClamp(3.0, 1.5, 1.0),
        ),
        "ungated": (
            {"activation": "relu2_no_mul", "ckpt_names": ("up", "down", None)},
            a.ReLUSquaredActivation(),
        ),
    }


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "clamp", "step", "oai halves", "ungated"])
def test_activates_as_vllm_does(name):
    x, logits, (gate, up, down) = draw()
    gate, both = (None, up) if name == "ungated" else (gate, torch.cat([gate, up], 1))
    with engine() as config:
        arguments, stock = activations()[name]
        y = run(config, load(build(top_k=1, **arguments), gate, up, down), x, logits)
    chosen = logits.argmax(-1)
    hidden = stock.forward_native(torch.einsum("th,tih->ti", x, both[chosen]))
    assert oracle.error(y, oracle.wide(torch.einsum("ti,thi->th", hidden, down[chosen]))) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("split", ["tensor", "expert"])
def test_the_ranks_add_up_to_the_layer(split, dtype):
    x, logits, matrices = draw(dtype)
    total = 0
    for rank in range(2):
        with engine(parallel__enable_expert_parallel=split == "expert") as config:
            runner = load(build(rank, tp_size=2, reduce_results=False, params_dtype=dtype), *matrices)
            assert runner.routed_experts.w2_weight.numel() == matrices[2].numel() // 2
            total += run(config, runner, x, logits).float()
    expected = oracle.layer(x, None, *matrices, 2, logits=logits)["y"]
    assert oracle.error(total, expected) < (1e-5 if dtype == torch.float32 else 5e-3)


def test_the_padding_of_vllms_backends_is_not_read():
    x, logits, matrices = draw()
    rounding = f"{FUSED}.unquantized_fused_moe_method.unquantized_round_up_hidden_size_and_intermediate_size"
    with engine() as config, mock.patch(rounding, return_value=(H, WIDTH + 8)):
        runner = load(build(), *matrices)
        assert runner.routed_experts.w2_weight.isnan().any()
        y = run(config, runner, x, logits)
    assert oracle.error(y, oracle.layer(x, None, *matrices, 2, logits=logits)["y"]) < 1e-5


def test_a_router_of_the_models_own_keeps_its_routes():
    from vllm.model_executor.models.llama4 import Llama4MoE

    x, logits, matrices = draw()
    routing = {"custom_routing_function": Llama4MoE.custom_routing_function, "renormalize": False}
    with engine() as config:
        runner = load(build(top_k=1, apply_router_weight_on_input=True, **routing), *matrices)
        y = run(config, runner, x, logits, source="ids")
    options = {"score": "sigmoid", "renormalize": False, "weight_on_input": True}
    assert oracle.error(y, oracle.layer(x, None, *matrices, 1, logits=logits, **options)["y"]) < 1e-5


def test_sqrt_softplus_is_fused_unless_a_table_picks_the_experts():
    x, logits, matrices = draw()
    routing = {"scoring_func": "sqrtsoftplus", "e_score_correction_bias": BIAS, "routed_scaling_factor": 1.5}
    with engine() as config:
        y = run(config, load(build(**routing), *matrices), x, logits)
    options = {"score": "sqrt_softplus", "select_bias": BIAS, "scale": 1.5}
    assert oracle.error(y, oracle.layer(x, None, *matrices, 2, logits=logits, **options)["y"]) < 1e-5
    with engine():
        assert not build(**routing, hash_indices_table=torch.zeros(9, 2, dtype=torch.int32)).is_monolithic
        late = build(1, **routing)
        late.router.bias_vl = BIAS
        assert not load(late, *matrices).is_monolithic


def test_compiled_and_after_a_weight_update():
    x, logits, matrices = draw()
    with engine() as config:
        runner = load(build(), *matrices)
        compiled = torch.compile(runner, fullgraph=True, backend="eager")
        run(config, compiled, x, logits)
        matrices[2] = matrices[2].flip(0)
        runner.routed_experts.w2_weight.data = matrices[2]
        y = run(config, compiled, x, logits)
    assert oracle.error(y, oracle.layer(x, None, *matrices, 2, logits=logits)["y"]) < 1e-5


def test_recorded_routes_come_from_vllms_router():
    x, logits, matrices = draw()
    with engine(aux_output__enable_return_routed_experts=True) as config:
        runner, seen = load(build(**GROUPS), *matrices), []
        runner.router.set_capture_fn(seen.append)
        run(config, runner, x, logits, source="ids")
    assert (seen[0] == logits.argmax(-1, keepdim=True)).any(-1).all()


def randomised(block):
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return block.requires_grad_(False)


def test_deepseek_block_matches_transformers():
    from vllm.model_executor.models.deepseek_v2 import DeepseekV2MoE

    sizes = {
        "hidden_size": H,
        "moe_intermediate_size": WIDTH,
        "n_routed_experts": E,
        "num_experts_per_tok": 3,
    }
    hub = transformers.DeepseekV3Config(
        **sizes,
        n_group=4,
        topk_group=2,
        num_attention_heads=2,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
    )
    stock = randomised(transformers.models.deepseek_v3.modeling_deepseek_v3.DeepseekV3MoE(hub))
    stock.gate.e_score_correction_bias.copy_(BIAS)
    x, shared = torch.randn(TOKENS, H), stock.shared_experts
    with engine() as config:
        block = DeepseekV2MoE(hub, config.parallel_config, prefix="layers.0.mlp").requires_grad_(False)
        block.gate.load_state_dict(stock.gate.state_dict())
        block.shared_experts.gate_up_proj.weight.copy_(
            torch.cat([shared.gate_proj.weight, shared.up_proj.weight])
        )
        block.shared_experts.down_proj.weight.copy_(shared.down_proj.weight)
        load(block.experts, *stock.experts.gate_up_proj.chunk(2, 1), stock.experts.down_proj)
        y = run(config, block, x)
    assert oracle.error(y, oracle.wide(stock(x[None])[0])) < 1e-5


def test_gpt_oss_block_matches_transformers():
    from vllm.model_executor.models.gpt_oss import MLPBlock

    hub = transformers.GptOssConfig(hidden_size=H, intermediate_size=WIDTH, num_local_experts=E)
    stock = randomised(transformers.models.gpt_oss.modeling_gpt_oss.GptOssMLP(hub))
    x = 3 * torch.randn(TOKENS, H)  # large enough to reach the clamps
    with engine() as config:
        model = SimpleNamespace(**{**vars(config), "model_config": SimpleNamespace(hf_config=hub)})
        block = MLPBlock(model, 0, "layers.0.mlp").requires_grad_(False)
        block.router.load_state_dict(stock.router.state_dict())
        layer = block.experts.routed_experts
        for ours, theirs in {"w13": "gate_up_proj", "w2": "down_proj"}.items():
            for name, source in {f"{ours}_weight": theirs, f"{ours}_bias": f"{theirs}_bias"}.items():
                for expert, values in enumerate(getattr(stock.experts, source)):
                    layer.weight_loader(getattr(layer, name), values, name, f"gpt_oss_{ours}", expert)
        layer.quant_method.process_weights_after_loading(layer)
        y = run(config, block, x)
    assert oracle.error(y, oracle.wide(stock(x[None])[0][0])) < 1e-5


@pytest.mark.parametrize("logits_dtype", [torch.float16, torch.float32])
def test_loading_warms_the_call_that_serving_makes(logits_dtype):
    def layout(call):
        recipe, tensors = call.args
        return vars(recipe), [(tensor.dtype, tensor.shape[1:], tensor.stride()) for tensor in tensors]

    x, logits, matrices = draw(torch.float16)
    plans.forget()
    with engine() as config, mock.patch.object(plans, "make", wraps=plans.make) as make:
        run(config, load(build(params_dtype=torch.float16), *matrices), x, logits.to(logits_dtype))
    *warmed, served = make.call_args_list
    assert {len(call.args[1][0]) for call in warmed if layout(call) == layout(served)} == set(BUCKETS)


@pytest.mark.parametrize(
    ("arguments", "changes", "reason"),
    [
        ({"activation": "situ", "activation_situ_beta": 2.0}, {}, "no situ activation"),
        ({"activation": "gelu", "swiglu_limit": 3.0}, {}, "does not take"),
        ({"swiglu_alpha": 1.5}, {}, "does not take"),
        ({"params_dtype": torch.float64}, {}, "float64"),
        ({"enable_eplb": True}, {"parallel__enable_eplb": True}, "move between ranks"),
        ({"tp_size": 2, "is_sequence_parallel": True}, {}, "travel between ranks"),
        ({}, {"kernel__moe_backend": "triton"}, "--moe-backend"),
        ({}, {}, "torch backend is forced"),
    ],
)
def test_other_layers_stay_with_vllm(arguments, changes, reason):
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod

    backend = fused_moe.backend("torch" if "forced" in reason else "triton")
    with engine(**changes), backend, mock.patch("fused_moe.integrations.vllm.runner._logger") as logger:
        assert type(build(**arguments).routed_experts.quant_method) is UnquantizedFusedMoEMethod
    assert reason in logger.info_once.call_args.args[1]


def test_batch_invariance_is_obeyed(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    _, _, matrices = draw_fp8(256, 128)
    x, logits = torch.randn(160, 256).half(), torch.randn(160, E).half()  # enough for 8-bit activations
    with engine() as config:
        runner = build(hidden=256, width=128, quant_config=fp8_method("fp8"), params_dtype=torch.float16)
        load_fp8(runner, matrices)
        assert torch.equal(run(config, runner, x, logits)[:1], run(config, runner, x[:1], logits[:1]))


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        ("moe_config", "tp_shard_with_padding", True),
        ("moe_config", "_defer_moe_finalize", True),
        ("moe_config", "next_feature", 0.5),
        ("routed_experts", "swiglu_limit", 3.0),
        ("routed_experts", "expert_output_norm_scale", torch.nn.Parameter(torch.ones(E, H))),  # as Ergo does
    ],
)
@pytest.mark.parametrize("quantised", [False, True])
def test_a_setting_that_arrives_before_the_weights_hands_the_layer_back(owner, name, value, quantised):
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
    from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod

    with engine(), mock.patch("fused_moe.integrations.vllm.runner._logger") as logger:
        runner = build(hidden=128, width=128, quant_config=fp8_method("fp8") if quantised else None)
        layer = runner.routed_experts
        setattr(getattr(runner, owner), name, value)
        stock = Fp8MoEMethod if quantised else UnquantizedFusedMoEMethod
        with mock.patch.object(stock, "process_weights_after_loading") as process:
            layer.quant_method.process_weights_after_loading(layer)
    process.assert_called_once_with(layer)
    assert type(layer.quant_method) is stock and name in logger.info_once.call_args.args[1]


def test_a_new_field_of_the_config_is_declined_only_when_it_is_set():
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    later = dataclasses.make_dataclass("Later", [("softcap", float, 0.0)], bases=(FusedMoEConfig,))
    with engine(), mock.patch("fused_moe.integrations.vllm.runner._logger") as logger:
        assert type(build(moe_config_cls=later).routed_experts.quant_method).__name__ == "FusedMethod"
        runner = build(1, moe_config_cls=functools.partial(later, softcap=30.0))
    assert type(runner.routed_experts.quant_method).__name__ == "UnquantizedFusedMoEMethod"
    assert "softcap" in logger.info_once.call_args.args[1]


@pytest.mark.parametrize(
    ("home", "taken"),
    [
        ("vllm.model_executor.models.qwen3_moe", True),
        ("vllm.models.deepseek_v4.nvidia.model", True),
        ("vllm.models.ergo.nvidia.model", False),
        ("vllm.models.flint.model", False),
        ("a_plugin.model", False),
    ],
)
def test_only_known_models_are_taken(home, taken):
    from fused_moe.integrations.vllm import layers as vllm_layers
    from fused_moe.integrations.vllm import runner as vllm_runner

    model = type("Model", (torch.nn.Module,), {"__module__": home})
    # vLLM derives its pooling models like this.
    pooling = type("Pooling", (model,), {"__module__": "vllm.model_executor.models.adapters"})
    for kind in (model, pooling):
        with engine() as config, mock.patch.object(vllm_layers, "get_model_cls", return_value=kind):
            serving = SimpleNamespace(**{**vars(config), "model_config": object()})
            with mock.patch.object(vllm_runner, "get_current_vllm_config", return_value=serving):
                assert isinstance(build().routed_experts.quant_method, vllm_runner.FusedMethod) == taken


@pytest.mark.parametrize("where", ["instance", "class"])
def test_a_replaced_router_keeps_its_routes(where, monkeypatch):
    x, logits, matrices = draw()
    weights, ids = torch.rand(TOKENS, 2), torch.rand(TOKENS, E).topk(2).indices.int()
    with engine() as config:
        runner = build()
        replay = functools.wraps(type(runner.router)._compute_routing)(lambda *_, **__: (weights, ids))
        monkeypatch.setattr(
            type(runner.router) if where == "class" else runner.router, "_compute_routing", replay
        )
        y = run(config, load(runner, *matrices), x, logits, source="ids")
    assert oracle.error(y, oracle.layer(x, None, *matrices, 2, ids=ids.long(), weights=weights)["y"]) < 1e-5


def fp8_method(kind, block=(128, 128)):
    from vllm.model_executor.layers.quantization import get_quantization_config

    if kind == "fp8":
        return get_quantization_config(kind).from_config(fp8_config(block and list(block)))
    from compressed_tensors.quantization import preset_name_to_scheme

    group = preset_name_to_scheme("FP8_BLOCK", ["Linear"]).model_dump()
    config = {"config_groups": {"group_0": group}, "format": "float-quantized"}
    return get_quantization_config(kind).from_config(config)


def load_fp8(runner, matrices):
    layer = runner.routed_experts
    suffix = "weight_scale_inv" if hasattr(layer, "w2_weight_scale_inv") else "weight_scale"
    for shard, (codes, scales, _) in zip(("w1", "w3", "w2"), matrices, strict=True):
        for part, tensors in {"weight": codes, suffix: scales}.items():
            name = f"{'w2' if shard == 'w2' else 'w13'}_{part}"
            for expert, tensor in enumerate(tensors):
                layer.weight_loader(getattr(layer, name), tensor, name, shard, expert)
    layer.quant_method.process_weights_after_loading(layer)
    return runner


def draw_fp8(hidden, width, dtype=torch.float32):
    sizes = ((width, hidden), (width, hidden), (hidden, width))
    matrices = [to_fp8(torch.randn(E, *size) / 8, (128, 128)) for size in sizes]
    return torch.randn(3, hidden).to(dtype), torch.randn(3, E).to(dtype), matrices


def fp8_error(y, x, logits, matrices):
    weights = (worth for _, _, worth in matrices)
    return oracle.error(y, oracle.layer(x, None, *weights, 2, logits=logits)["y"])


@pytest.mark.parametrize(
    ("kind", "width", "ranks", "split"),
    [
        ("fp8", 256, 1, "tensor"),
        ("compressed-tensors", 256, 2, "tensor"),
        ("fp8", 128, 2, "expert"),
        ("fp8", 384, 2, "tensor"),  # a rank's 192 rows cut through a block
    ],
)
def test_fp8_blocks(kind, width, ranks, split):
    x, logits, matrices = draw_fp8(256, width)
    total = 0
    for rank in range(ranks):
        with engine(parallel__enable_expert_parallel=split == "expert") as config:
            parallel = {"tp_size": ranks, "reduce_results": False}
            runner = build(rank, hidden=256, width=width, quant_config=fp8_method(kind), **parallel)
            total += run(config, load_fp8(runner, matrices), x, logits)
    assert fp8_error(total, x, logits, matrices) < 1e-5


def test_fp8_weights_are_shared_and_reloaded_where_a_cuda_graph_reads_them():
    def addresses():
        with mock.patch.object(plans, "make", wraps=plans.make) as make:
            plans.forget()
            y = run(config, runner, x, logits)
        recipe, tensors = make.call_args.args
        assert recipe.options.quantize_activations and fp8_error(y, x, logits, matrices) < 5e-3
        return {name: tensor.data_ptr() for name, tensor in zip(recipe.names, tensors, strict=True)}

    x, logits, matrices = draw_fp8(256, 128, torch.float16)
    with engine() as config:
        runner = build(hidden=256, width=128, quant_config=fp8_method("fp8"), params_dtype=torch.float16)
        load_fp8(runner, matrices)
        before = addresses()
        matrices[2] = matrices[2][0], 8 * matrices[2][1], 8 * matrices[2][2]
        load_fp8(runner, matrices)
        assert addresses() == before and before["gate"] == runner.routed_experts.w13_weight.data_ptr()


def test_fp8_with_one_scale_stays_with_vllm():
    with engine(), mock.patch("fused_moe.integrations.vllm.runner._logger") as logger:
        method = build(quant_config=fp8_method("fp8", None)).routed_experts.quant_method
    assert type(method).__name__ == "Fp8MoEMethod"
    assert "nor FP8 in blocks" in logger.info_once.call_args.args[1]
