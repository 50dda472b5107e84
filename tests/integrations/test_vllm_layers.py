"""The plugin inside vLLM's real layers and blocks, through the real kernel."""

import dataclasses
import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

import fused_moe
from fused_moe.config.config import BUCKETS
from tests.support import oracle, vllm_host
from tests.support.served import launches, planned
from tests.support.vllm_host import FUSED, engine, finish, quantization, run, vllm_started  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.interpreter, pytest.mark.usefixtures("kernel")]
H, WIDTH, E, TOKENS = 32, 16, 8, 12


def build(rank=0, top_k=2, hidden=H, width=WIDTH, **arguments):
    return vllm_host.build(E, top_k, hidden, width, rank, **arguments)


def fill(runner, gate, up, down):
    """Through vLLM's loader, which cuts this rank's slice. All else is NaN."""
    layer = runner.routed_experts
    shards = {"w1": gate, "w3": up, "w2": down} if gate is not None else {"w1": up, "w2": down}
    layer.w13_weight.fill_(torch.nan), layer.w2_weight.fill_(torch.nan)
    for shard, matrices in shards.items():
        name = "w2_weight" if shard == "w2" else "w13_weight"
        for expert, matrix in enumerate(matrices):
            layer.weight_loader(getattr(layer, name), matrix, name, shard, expert)
    return runner


def load(runner, *matrices):
    return finish(fill(runner, *matrices))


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


def deepseek(config, **arguments):
    """vLLM's block and transformers', with the same weights."""
    from vllm.model_executor.models.deepseek_v2 import DeepseekV2MoE

    hub = transformers.DeepseekV3Config(
        hidden_size=H, moe_intermediate_size=WIDTH, n_routed_experts=E, num_experts_per_tok=3, n_group=4,
        topk_group=2, num_attention_heads=2, topk_method="noaux_tc", scoring_func="sigmoid",
    )  # fmt: skip
    stock = randomised(transformers.models.deepseek_v3.modeling_deepseek_v3.DeepseekV3MoE(hub))
    stock.gate.e_score_correction_bias.copy_(BIAS)
    block = DeepseekV2MoE(hub, config.parallel_config, prefix="layers.0.mlp", **arguments).requires_grad_(
        False
    )
    block.gate.load_state_dict(stock.gate.state_dict())
    copy_shared(block.shared_experts, stock.shared_experts)
    fill(block.experts, *stock.experts.gate_up_proj.chunk(2, 1), stock.experts.down_proj)
    return block, stock


def copy_shared(ours, theirs):
    ours.gate_up_proj.weight.copy_(torch.cat([theirs.gate_proj.weight, theirs.up_proj.weight]))
    ours.down_proj.weight.copy_(theirs.down_proj.weight)


@pytest.mark.parametrize("scaling", ["ROUTER", "OUTPUT_FP16_GUARD"])
def test_deepseeks_whole_block_is_one_launch(scaling):
    from vllm.model_executor.models.deepseek_v2 import RoutedScaleMode

    x = torch.randn(TOKENS, H)
    with engine() as config, launches() as seen:
        block, stock = deepseek(config, routed_scale_mode=RoutedScaleMode[scaling])
        compiled = torch.compile(finish(block), fullgraph=True, backend="eager")
        y = run(config, compiled, x, source="router")
    assert (
        "shared_up" in seen[0][1]
        and block.experts.outcome.detail == "router + top-k + experts + shared expert"
    )
    assert oracle.error(y, oracle.wide(stock(x[None])[0])) < 1e-5


@pytest.mark.parametrize(("hooked", "source"), [("shared_experts.down_proj", "router"), ("gate", "logits")])
def test_a_part_with_a_hook_still_runs(hooked, source):
    x, calls = torch.randn(TOKENS, H), []
    with engine() as config:
        block, stock = deepseek(config)
        block.get_submodule(hooked).register_forward_hook(lambda *_: calls.append(hooked))
        y = run(config, finish(block), x, source=source)
    assert calls == [hooked] and oracle.error(y, oracle.wide(stock(x[None])[0])) < 1e-5


def test_a_new_step_in_the_runner_is_not_bypassed():
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    impl = MoERunner._forward_impl

    def later(self, hidden_states, router_logits, shared_experts_input, input_ids=None):
        return tuple(part.neg() for part in impl(self, hidden_states, router_logits, shared_experts_input))

    x = torch.randn(TOKENS, H)
    with engine() as config, mock.patch.object(MoERunner, "_forward_impl", later):
        block, stock = deepseek(config)
        y = run(config, finish(block), x)
    assert oracle.error(y, -oracle.wide(stock(x[None])[0])) < 1e-5


def test_qwens_gated_shared_expert_is_in_the_launch():
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeSparseMoeBlock

    hub = transformers.Qwen2MoeConfig(
        hidden_size=H, moe_intermediate_size=WIDTH, shared_expert_intermediate_size=48, num_experts=E
    )
    stock = randomised(transformers.models.qwen2_moe.modeling_qwen2_moe.Qwen2MoeSparseMoeBlock(hub))
    x = torch.randn(TOKENS, H)
    with engine() as config, launches() as seen:
        model = SimpleNamespace(**{**vars(config), "model_config": SimpleNamespace(hf_text_config=hub)})
        block = Qwen3MoeSparseMoeBlock(model, "layers.0.mlp").requires_grad_(False)
        for name in ("gate", "shared_expert_gate"):
            getattr(block, name).weight.copy_(getattr(stock, name).weight)
        copy_shared(block.shared_expert, stock.shared_expert)
        fill(block.experts, *stock.experts.gate_up_proj.chunk(2, 1), stock.experts.down_proj)
        y = run(config, finish(block), x, source="router")
    assert "shared_router" in seen[0][1] and oracle.error(y, oracle.wide(stock(x[None])[0])) < 1e-5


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
        y = run(config, finish(block), x)
    assert oracle.error(y, oracle.wide(stock(x[None])[0][0])) < 1e-5


def test_padding_rows_read_no_expert_and_each_pass_counts_them_afresh():
    from vllm.forward_context import set_forward_context

    x, logits, matrices = draw()
    logits[:5, -1], logits[5:, -1] = -9, 9
    expected = oracle.layer(x, None, *matrices, 2, logits=logits)["y"]
    matrices[2][-1] = torch.nan  # which only the padding chooses
    padding = torch.arange(TOKENS) >= 5
    with engine() as config:
        layers = [load(build(place), *matrices) for place in range(2)]
        with set_forward_context(None, config, is_padding=padding), launches() as seen:
            for real in (5, 2):  # as a graph's warm-up and capture may share one context
                padding[real:] = True
                for layer in layers:
                    y = layer(x, logits)
                    assert oracle.error(y[:real], expected[:real]) < 1e-5 and not y[real:].any()
    assert seen[0][1]["valid"] is seen[1][1]["valid"]


@pytest.mark.parametrize("form", ["fp16 logits", "fp32 logits", "ids", "whole block"])
def test_loading_warms_the_calls_that_serving_makes(form):
    x, logits, matrices = draw(torch.float32 if form == "whole block" else torch.float16)
    with engine(aux_output__enable_return_routed_experts=form == "ids") as config, planned() as calls:
        if form == "whole block":
            module, inputs, source = finish(deepseek(config)[0]), [x], "router"
        else:
            module, source = load(build(params_dtype=x.dtype), *matrices), form.split()[-1]
            inputs = [x, logits.float() if form == "fp32 logits" else logits]
        warmed = list(calls)
        for tokens in (1, TOKENS):
            run(config, module, *(each[:tokens] for each in inputs), source=source)
    served = [layout for _, layout in calls[len(warmed) :]]
    assert {tokens for tokens, layout in warmed if layout in served} == set(BUCKETS)


@pytest.mark.parametrize(
    ("arguments", "changes", "reason"),
    [
        ({"activation": "situ", "activation_situ_beta": 2.0}, {}, "no situ activation"),
        ({"activation": "gelu", "swiglu_limit": 3.0}, {}, "does not take"),
        ({"swiglu_alpha": 1.5}, {}, "does not take"),
        ({"params_dtype": torch.float64}, {}, "float64"),
        ({}, {"parallel__enable_elastic_ep": True}, "ranks may change"),
        ({}, {"parallel__all2all_backend": "passthrough"}, "backend is passthrough"),
        ({}, {"kernel__moe_backend": "triton"}, "--moe-backend"),
        ({}, {}, "torch backend is forced"),
    ],
)
def test_other_layers_stay_with_vllm(arguments, changes, reason):
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod

    backend = fused_moe.backend("torch" if "forced" in reason else "triton")
    with engine(**changes), backend:
        runner = build(**arguments)
    assert type(runner.routed_experts.quant_method) is UnquantizedFusedMoEMethod
    assert not runner.outcome.taken and reason in runner.outcome.detail


def test_one_line_counts_the_layers_and_strict_refuses_to_leave_one(monkeypatch):
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    class Latent(MoERunner):
        pass

    def model():
        layers = [
            build(0),
            build(1),
            build(2, activation="gelu", swiglu_limit=3.0),
            build(3, runner_cls=Latent),
        ]
        return torch.nn.ModuleList(layers)

    with engine() as config, mock.patch("logging.Logger.warning") as warning:
        before = str(config.compile_factors())
        finish(finish(model()))
        # Otherwise a graph compiled without the plugin could be reused.
        assert str(config.compile_factors()) != before
    ((line,),) = (call.args for call in warning.call_args_list if "fused_moe" in call.args[0])
    assert line.startswith("fused_moe took 2 of 4 MoE layers; one launch covers top-k + experts in 2; left 1")
    assert "gelu does not take" in line and "a runner of its own, Latent" in line
    monkeypatch.setenv("FUSED_MOE_VLLM", "strict")
    with engine(), pytest.raises(RuntimeError, match="took 2 of 4"):
        finish(model())


def test_a_changed_hook_is_named_and_nothing_is_installed(monkeypatch):
    from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

    from fused_moe.integrations.vllm import plugin, register

    monkeypatch.setenv("FUSED_MOE_VLLM", "strict")
    monkeypatch.setattr(plugin, "install", plugin.install.__wrapped__)
    monkeypatch.delattr(FusedMoEMethodBase, "skip_forward_padding")
    with pytest.raises(RuntimeError, match=r"written for vLLM 0\.36\.0.*has no skip_forward_padding"):
        register()


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        ("moe_config", "tp_shard_with_padding", True),
        ("moe_config", "_defer_moe_finalize", True),
        ("moe_config", "next_feature", 0.5),
        ("routed_experts", "swiglu_limit", 3.0),
        ("routed_experts", "w2_rotation", torch.nn.Parameter(torch.ones(E, H))),
        ("routed_experts", "expert_output_norm_scale", torch.nn.Parameter(torch.ones(E, H))),  # as Ergo does
    ],
)
@pytest.mark.parametrize("quantised", [False, True])
def test_a_setting_that_arrives_before_the_weights_hands_the_layer_back(owner, name, value, quantised):
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
    from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod

    with engine():
        runner = build(hidden=128, width=128, quant_config=quantization("fp8 blocks") if quantised else None)
        layer = runner.routed_experts
        setattr(getattr(runner, owner), name, value)
        stock = Fp8MoEMethod if quantised else UnquantizedFusedMoEMethod
        with mock.patch.object(stock, "process_weights_after_loading") as process:
            layer.quant_method.process_weights_after_loading(layer)
    process.assert_called_once_with(layer)
    assert type(layer.quant_method) is stock and name in runner.outcome.detail


def test_a_new_field_of_the_config_is_declined_only_when_it_is_set():
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    later = dataclasses.make_dataclass("Later", [("softcap", float, 0.0)], bases=(FusedMoEConfig,))
    with engine():
        assert build(moe_config_cls=later).outcome.taken
        runner = build(1, moe_config_cls=functools.partial(later, softcap=30.0))
    assert not runner.outcome.taken and "softcap" in runner.outcome.detail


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
    from fused_moe.integrations.vllm import method as vllm_method

    model = type("Model", (torch.nn.Module,), {"__module__": home})
    # vLLM derives its pooling models like this.
    pooling = type("Pooling", (model,), {"__module__": "vllm.model_executor.models.adapters"})
    for kind in (model, pooling):
        with engine() as config, mock.patch.object(vllm_layers, "get_model_cls", return_value=kind):
            serving = SimpleNamespace(**{**vars(config), "model_config": object()})
            with mock.patch.object(vllm_method, "get_current_vllm_config", return_value=serving):
                assert build().outcome.taken == taken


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
