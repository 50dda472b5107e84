"""What users do with a patched model, and `experts_implementation="fused_moe"`."""

import contextlib
import copy
import gc
import importlib
import inspect
import io
import subprocess
import sys
import types
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

from fused_moe import Recorder, from_pretrained, quantize
from fused_moe.integrations.transformers import register
from fused_moe.integrations.transformers.patch import patch, unpatch
from fused_moe.runtime.dispatch import decode
from tests.support.tiny_models import HIDDEN, Ops, block_of, error, randomized, tiny_model, transformers

IDS = torch.arange(3, 19).view(2, 8)
GREEDY = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
register()


@pytest.fixture
def stock():
    return tiny_model("qwen2_moe")


@pytest.fixture
def model(stock):
    model = copy.deepcopy(stock)
    assert patch(model) == 2
    return model


@pytest.fixture
def compile_whole():
    yield lambda module: torch.compile(module, fullgraph=True, backend="aot_eager")
    torch.compiler.reset()


def launches(model):
    with Ops() as ops:
        model(IDS)
    return ops.names.count("fused_moe::layer")


def same(model, stock):
    return error(model(IDS).logits, stock(IDS).logits) < 1e-4


def test_generate(model, stock):
    for cache in (None, "static"):
        expected = stock.generate(IDS, cache_implementation=cache, **GREEDY)
        assert torch.equal(model.generate(IDS, cache_implementation=cache, **GREEDY), expected)


def test_generate_through_the_kernel(kernel):
    model, ids = tiny_model("granitemoe", num_hidden_layers=1), torch.tensor([[3, 4, 5]])
    settings = GREEDY | {"max_new_tokens": 2, "min_new_tokens": 2}
    expected = model.generate(ids, **settings)
    patch(model)
    assert torch.equal(model.generate(ids, **settings), expected)


def test_compile_has_no_graph_break_and_still_records_logits(model, stock, compile_whole):
    compiled = compile_whole(model)
    assert same(compiled, stock)
    # transformers installs its hooks under a lock, which cannot be traced.
    model(IDS, output_router_logits=True)
    actual, expected = (one(IDS, output_router_logits=True).router_logits for one in (compiled, stock))
    assert len(actual) == 2 and error(torch.stack(actual), torch.stack(expected)) < 1e-4


def test_compile_with_gradients_enabled_as_from_pretrained_leaves_them(model, stock, compile_whole):
    x = torch.randn(1, 3, HIDDEN)
    assert error(compile_whole(block_of(model).requires_grad_())(x), block_of(stock)(x)) < 1e-5


def test_recording_logits_takes_no_second_launch(model):
    model(IDS, output_router_logits=True)
    x = torch.randn(1, 3, HIDDEN)
    with Ops() as ops:
        block_of(model)(x)
    assert ops.names == ["fused_moe::layer"]
    assert model(IDS).router_logits is None


def test_the_parameters_are_shared_and_read_on_each_call(stock):
    model = copy.deepcopy(stock)
    before = dict(model.named_parameters())
    patch(model)
    assert [(name, id(tensor)) for name, tensor in model.named_parameters()] == [
        (name, id(tensor)) for name, tensor in before.items()
    ]
    model(IDS)
    other = tiny_model("qwen2_moe")
    model.load_state_dict(other.state_dict(), assign=True)
    assert same(model, other) and not same(model, stock)


def test_bfloat16_and_autocast(model, stock):
    x = torch.randn(1, 5, HIDDEN).bfloat16()
    expected = block_of(stock.bfloat16().float())(x.float())
    block = block_of(model.bfloat16())
    assert block(x).dtype == torch.bfloat16 and error(block(x), expected) < 1e-2
    with torch.autocast("cpu", torch.bfloat16):
        assert error(block(x.float()), expected) < 1e-2


def test_save_pretrained_writes_the_same_files(model, stock, tmp_path):
    for name, one in (("patched", model), ("stock", stock)):
        one.save_pretrained(tmp_path / name)
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "patched" / file).read_bytes() == (tmp_path / "stock" / file).read_bytes()


def test_unpatch(model, stock):
    assert patch(model) == 2 and launches(model) == 2
    assert unpatch(model) == 2 and launches(model) == 0
    assert type(block_of(model)) is type(block_of(stock))
    assert vars(block_of(model)).keys() == vars(block_of(stock)).keys()
    assert torch.equal(model(IDS).logits, stock(IDS).logits)
    assert unpatch(model) == 0


def test_copies_are_patched_and_independent(model, stock):
    torch.save(model, buffer := io.BytesIO())
    buffer.seek(0)
    copies = copy.deepcopy(model), torch.load(buffer, weights_only=False)
    block_of(model).experts.down_proj.zero_()
    assert all(same(one, stock) and launches(one) == 2 for one in copies)


def test_deleting_a_patched_block_frees_it_at_once(stock):
    block = copy.deepcopy(block_of(stock))
    patch(block)
    block(torch.randn(1, 3, HIDDEN))
    weights = weakref.ref(block.experts.down_proj)
    gc.disable()
    try:
        del block
        assert weights() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("patch_first", [False, True])
def test_device_map_with_an_offloaded_layer(stock, tmp_path, patch_first):
    accelerate = pytest.importorskip("accelerate")
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), "cpu")
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
    if patch_first:
        patch(model := copy.deepcopy(stock))
        accelerate.dispatch_model(model, places, offload_dir=tmp_path)
    else:
        stock.save_pretrained(tmp_path / "model")
        model = type(stock).from_pretrained(tmp_path / "model", device_map=places, offload_folder=tmp_path)
        patch(model)
    assert same(model, stock) and launches(model) == 2
    assert len(model(IDS, output_router_logits=True).router_logits) == 2
    assert block_of(model).experts.down_proj.is_meta
    assert block_of(model).example_calls(4) == []
    unpatch(model)
    assert same(model, stock) and launches(model) == 0


def test_example_calls_are_the_real_calls(model):
    block = block_of(model)
    with Ops() as ops:
        block(torch.randn(4, HIDDEN))
    (tensors, *texts), [(options, examples, outputs)] = ops.last_arguments, block.example_calls(4)
    real = decode(tensors, *texts)
    assert (options, list(examples), outputs) == (real.options, list(real.tensors), real.outputs)
    assert [(t.shape, t.stride()) for t in examples.values()] == [(t.shape, t.stride()) for t in tensors]


def test_a_dense_model_has_no_blocks():
    assert patch(tiny_model("llama")) == 0


class Adapter(nn.Module):
    """Like PEFT's wrappers, it shows the base layer's weight and computes something else."""

    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, nn.Parameter(torch.ones(1))

    @property
    def weight(self):
        return self.base.weight

    def forward(self, x):
        return self.base(x) + self.extra


def add_adapter(block):
    block.shared_expert.up_proj = Adapter(block.shared_expert.up_proj)


def add_hook(block):
    block.gate.register_forward_hook(lambda *_: None)


def subclass_router(block):
    block.gate.__class__ = type("Mine", (type(block.gate),), {})


def replace_forward(block):
    block.experts.forward = lambda *_: None


def mix_activations(block):
    block.shared_expert.act_fn = nn.ReLU()


def quantise(block):
    block.experts.down_proj.data = block.experts.down_proj.to(torch.float8_e4m3fn)


def clamp_secretly(block):
    block.experts._apply_gate = lambda both: nn.functional.silu(both[:, :1].clamp(max=100)) * both[:, 1:]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (replace_forward, "experts has had its forward replaced"),
        (quantise, "down must be torch.float32"),
        (clamp_secretly, "activation of Qwen2MoeExperts"),
    ],
)
def test_changed_experts_are_refused_and_nothing_is_patched(stock, change, reason):
    change(block_of(stock))
    with pytest.raises(ValueError, match=f"model.layers.1.mlp: .*{reason}"):
        patch(stock)
    assert unpatch(stock) == 0


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (add_adapter, "no place for its shared_expert.up_proj.extra"),
        (add_hook, "gate has a forward hook"),
        (subclass_router, "its gate is a Mine"),
        (mix_activations, "different activations"),
    ],
)
def test_around_any_other_change_the_experts_are_fused(model, stock, change, reason, caplog):
    change(block_of(model))
    change(block_of(stock))
    patched = patch(model)
    assert patched == 2 and patched.whole == ["model.layers.0.mlp"]
    assert reason in patched.experts_only["model.layers.1.mlp"]
    assert "1 of 2 blocks" in caplog.text and reason in caplog.text
    assert launches(model) == 2 and same(model, stock)
    assert unpatch(model) == 2 and launches(model) == 0


def test_a_refusal_leaves_an_earlier_patch_as_it_was(model):
    handle = block_of(model).gate.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="batch_invariant needs the router"):
        patch(model, batch_invariant=True)
    assert patch(model).experts_only
    handle.remove()
    with pytest.raises(ValueError, match="prune_below"):
        patch(model, prune_below=2)
    assert launches(model) == 2
    assert len(patch(model).whole) == 2


def test_fused_experts_train_compile_copy_and_are_recorded(compile_whole):
    stock = tiny_model("phimoe").requires_grad_()
    patch(model := copy.deepcopy(stock))
    torch.save(model, buffer := io.BytesIO())
    buffer.seek(0)
    model = torch.load(buffer, weights_only=False)
    assert launches(model) == 2
    for one in (model, stock):
        one(IDS, labels=IDS).loss.backward()
    for ours, theirs in zip(block_of(model).parameters(), block_of(stock).parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    x, experts = torch.randn(1, 4, HIDDEN), block_of(model).experts
    assert error(compile_whole(block_of(model))(x), block_of(stock)(x)) < 1e-5
    with Ops() as ops, torch.no_grad():
        experts(x[0], torch.tensor([[0, 1]] * 4), torch.rand(4, 2))
    assert decode(*ops.last_arguments).describe() == experts.example_calls(4)[0].describe()
    with Recorder(model) as ours, Recorder(stock) as theirs:
        model(IDS), stock(IDS)
    assert ours.recording().counts.any() and torch.equal(ours.recording().counts, theirs.recording().counts)


def test_a_block_with_a_hook_is_quantised_with_the_others(tmp_path):
    patch(model := tiny_model("qwen2_moe"))
    add_hook(block_of(model))
    patch(model)
    quantize(model, "int8")
    assert launches(model) == 2
    assert all(block_of(model, index).experts.down_proj[0].numel() == 1 for index in range(2))
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(from_pretrained(tmp_path)(IDS).logits, model(IDS).logits)


def test_a_hashed_block_trains_compiles_and_takes_an_adapter_on_its_router(compile_whole):
    from tests.support.lora_models import wrap

    stock, x = tiny_model("deepseek_v4"), torch.randn(*IDS.shape, HIDDEN, requires_grad=True)
    model = copy.deepcopy(stock)
    assert len(patch(model).whole) == 2
    ours, theirs = (
        each(x, input_ids=IDS) for each in (compile_whole(block_of(model, 0)), block_of(stock, 0))
    )
    assert error(ours, theirs) < 1e-5
    assert error(*(torch.autograd.grad(each.square().sum(), x)[0] for each in (ours, theirs))) < 1e-4
    with Ops() as ops, torch.no_grad():
        block_of(model, 0)(x[0], IDS[0])
    assert decode(*ops.last_arguments).describe() == block_of(model, 0).example_calls(8)[0].describe()
    stock = wrap(stock, target_parameters=["mlp.gate.weight"])
    patch(model := copy.deepcopy(stock))
    assert same(model, stock)


def test_a_hashed_block_through_the_kernel(kernel):
    block, x = block_of(tiny_model("deepseek_v4", num_experts_per_tok=3), 0), torch.randn(1, 3, HIDDEN)
    expected = block(x, ids := torch.tensor([[3, 4, 5]]))
    patch(block)
    assert error(block(x, ids), expected) < 1e-5


def test_peft_adapts_fused_experts():
    from tests.support.lora_models import wrap

    stock = wrap(tiny_model("phimoe"), target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    patch(model := copy.deepcopy(stock))
    assert launches(model) == 2 and same(model, stock)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (add_adapter, "up_proj was replaced"),
        (add_hook, "has a forward hook"),
        (replace_forward, "experts has had its forward replaced"),
        (mix_activations, "act_fn was replaced"),
    ],
)
def test_a_change_after_the_patch_is_not_ignored(model, change, reason):
    change(block_of(model))
    with pytest.raises(ValueError, match=reason):
        model(IDS)


def test_patch_obeys_the_live_router_not_the_config(model, stock):
    block_of(model).gate.top_k = block_of(stock).gate.top_k = 3
    with pytest.raises(ValueError, match="has a new top_k"):
        model(IDS)
    patch(model)
    assert same(model, stock)


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("mixtral", {"hidden_act": "mish"}, "activation of MixtralExperts .Mish"),
        (
            "dbrx",
            {"ffn_config": {"ffn_hidden_size": 8, "moe_normalize_expert_weights": 2.0}},
            "moe_normalize",
        ),
    ],
)
def test_other_arithmetic_is_refused(model_type, changes, reason):
    with pytest.raises(ValueError, match=reason):
        patch(tiny_model(model_type, **changes))


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("gemma4_text", {}, "Gemma4TextDecoderLayer is of no family"),
        ("nemotron_h", {"moe_latent_size": 8}, "fc1_latent_proj"),
        ("step3p5", {"swiglu_limits_shared": [0, 1.0]}, "different activations"),
        ("deepseek_v2", {"mlp_bias": True}, "shared_experts.gate_proj.bias"),
        ("laguna", {"moe_router_logit_softcapping": 50.0}, "softcapping"),
        ("cohere2_moe", {"shared_expert_combination_strategy": "average"}, "average"),
    ],
)
def test_a_model_whose_blocks_are_more_than_one_launch(model_type, changes, reason):
    stock = tiny_model(model_type, **changes)
    patched = patch(model := copy.deepcopy(stock))
    assert any(reason in each for each in patched.experts_only.values()), patched.experts_only
    assert launches(model) == patched and error(model(IDS)[0], stock(IDS)[0]) < 1e-4


@pytest.mark.parametrize("target", ["classifier", "experts.gate_up_proj"])
def test_peft_itself_runs_an_adapted_longcat_block(target):
    from tests.support.lora_models import wrap

    kind = "target_parameters" if "." in target else "target_modules"
    stock = wrap(tiny_model("longcat_flash"), **{kind: [target]})
    patch(model := copy.deepcopy(stock))
    with pytest.warns(RuntimeWarning, match="LongCat"):
        assert same(model, stock)


def test_jitter_in_training_is_refused():
    model = tiny_model("mixtral", router_jitter_noise=0.1).train()
    patch(model)
    with pytest.raises(ValueError, match="noise"):
        model(IDS)
    assert launches(model.eval()) == 2


@pytest.mark.parametrize("model_type", ["phimoe", "ernie4_5_moe", "gpt_oss"])
def test_experts_implementation(model_type, tmp_path):
    stock = tiny_model(model_type)
    stock.save_pretrained(tmp_path)
    model = type(stock).from_pretrained(tmp_path, experts_implementation="fused_moe")
    assert same(model, stock) and launches(model) == sum(hasattr(m, "experts") for m in model.modules())
    assert torch.equal(model.generate(IDS, **GREEDY), stock.generate(IDS, **GREEDY))


def test_experts_implementation_compiles_on_its_first_call(stock, compile_whole):
    model = copy.deepcopy(stock)
    model.set_experts_implementation("fused_moe")
    assert same(compile_whole(model), stock)


def experts_classes():
    """Every class of transformers that takes an experts implementation."""
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for after in path.read_bytes().split(b"\n@use_experts_implementation")[1:]:
            yield path.parent.name, after.split(b"\nclass ")[1].split(b"(")[0].decode()


def tiny_experts(model, name):
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    counts = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    config = types.SimpleNamespace(
        **dict.fromkeys(counts, 4),
        **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 16),
        **dict.fromkeys(("hidden_act", "hidden_activation", "mlp_hidden_act"), "gelu_pytorch_tanh"),
        hidden_size=HIDDEN, moe_latent_size=None, swiglu_limit=3.0, swiglu_alpha=1.5, use_bias=False,
        expert_ffn_hidden_size=16, moe_hidden_size=HIDDEN, swiglu_limits=[3.0], limit_after_act=True,
        rms_norm_eps=0.01, post_norm_eps=0.01, mlp_gate_softcap=3.0, mlp_up_softcap=3.0,
        _experts_implementation="eager",
    )  # fmt: skip
    kind = getattr(module, name)
    layer = {"layer_idx": 0} if "layer_idx" in inspect.signature(kind).parameters else {}
    return randomized(kind(config, **layer))


def check_experts(experts):
    x, ids, weights = 2 * torch.randn(3, HIDDEN), torch.tensor([[0, 3], [2, 1], [3, 2]]), torch.rand(3, 2)
    experts.config._experts_implementation = "eager"
    expected = experts(x, ids, weights)
    experts.config._experts_implementation = "fused_moe"
    assert error(experts(x, ids, weights), expected) < 1e-5


REFUSED = {
    **dict.fromkeys(("ergo", "muse_spark"), "has_post_expert_norm"),
    **dict.fromkeys(("inkling2", "inkling2_loop"), "SoftcappedSwiGLU"),
}


@pytest.mark.parametrize(("model", "name"), list(experts_classes()))
def test_every_experts_class(model, name):
    with pytest.raises(ValueError, match=REFUSED[model]) if model in REFUSED else contextlib.nullcontext():
        check_experts(tiny_experts(model, name))


@pytest.mark.parametrize("model", ["deepseek_v4", "gpt_oss", "nemotron_h"])
def test_experts_through_the_kernel(model, kernel):
    check_experts(tiny_experts(model, dict(experts_classes())[model]))


def test_experts_follow_a_new_limit_and_refuse_a_new_function():
    check_experts(experts := tiny_experts("deepseek_v4", "DeepseekV4Experts"))
    experts.limit = 1.0
    check_experts(experts)
    experts.act_fn = nn.Tanh()
    with pytest.raises(ValueError, match="Tanh"):
        check_experts(experts)


def test_experts_see_a_weight_that_is_computed_on_access_as_under_peft():
    check_experts(experts := tiny_experts("mixtral", "MixtralExperts"))
    nn.utils.parametrize.register_parametrization(experts, "gate_up_proj", nn.Softsign())
    check_experts(experts)


def test_the_sentinel_of_expert_parallelism_is_an_empty_slot():
    experts, x = tiny_experts("mixtral", "MixtralExperts"), torch.randn(2, HIDDEN)
    expected = experts(x, torch.tensor([[1], [3]]), torch.ones(2, 1))
    experts.config._experts_implementation = "fused_moe"
    assert error(experts(x, torch.tensor([[1, 4], [4, 3]]), torch.eye(2)), expected) < 1e-5


@pytest.mark.parametrize("ours_first", [True, False])
def test_registration_in_either_import_order(ours_first):
    ours = "from fused_moe.integrations.transformers import register; register()"
    alone = "assert not {'transformers', 'triton'} & set(sys.modules)"
    theirs = "from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS as known"
    steps = [ours, alone, theirs] if ours_first else [theirs, ours]
    code = "\n".join(["import sys", *steps, "assert 'fused_moe' in known"])
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
