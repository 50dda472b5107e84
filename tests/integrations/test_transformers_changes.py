"""Whatever a user, a library or a later transformers does to a block is obeyed, or refused by name."""

import copy
import functools
import inspect
import re
import sys
import textwrap

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.flop_counter import FlopCounterMode

from fused_moe.integrations.transformers.patch import patch
from tests.support.tiny_models import HIDDEN, block_of, error, first, tiny_model, transformers


def tokens():
    return torch.randn(1, 5, HIDDEN)


@pytest.fixture
def compile_block():
    yield functools.partial(torch.compile, backend="eager")
    torch.compiler.reset()


def wrapped(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def on_class(path, name="forward", decorate=wrapped):
    def change(block, monkeypatch):
        kind = getattr(module := block.get_submodule(path), "_stock", type(module))
        monkeypatch.setattr(kind, name, decorate(getattr(kind, name)))

    return change


def on_instance(path, name="forward"):
    return lambda block, _: setattr(module := block.get_submodule(path), name, wrapped(getattr(module, name)))


def setting(path, name, value):
    return lambda block, _: setattr(block.get_submodule(path), name, value)


def hook(path, kind):
    return lambda block, _: getattr(block.get_submodule(path), f"register_{kind}_hook")(lambda *_: None)


def relu_gate(*args):
    gate, up = args[-1].chunk(2, dim=-1)
    return gate.relu() * up


def accelerate_hook(block, _):
    hooks = pytest.importorskip("accelerate.hooks")
    hooks.add_hook_to_module(block.gate, type("Steering", (hooks.ModelHook,), {})())


def replace_over_accelerate(block, _):
    hooks = pytest.importorskip("accelerate.hooks")
    hooks.add_hook_to_module(block.gate, hooks.AlignDevicesHook())
    block.gate.forward = wrapped(block.gate.forward)


def own_implementation(block, monkeypatch):
    monkeypatch.setitem(transformers.integrations.moe.ExpertsInterface._global_mapping, "mine", print)
    block.experts.config._experts_implementation = "mine"


def parametrize(block, _):
    nn.utils.parametrize.register_parametrization(block.gate, "weight", nn.Tanh())


class Rounded(torch.Tensor):
    pass


def subclass_weight(block, _):
    block.gate.weight = nn.Parameter(block.gate.weight.as_subclass(Rounded))


BIAS = nn.Parameter(torch.ones(HIDDEN))
QWEN = "qwen2_moe"
# name: model_type, the change, what the error must name
CHANGES = {
    "router's class": (QWEN, on_class("gate"), "gate has had its forward replaced"),
    "router": (QWEN, on_instance("gate"), "gate has had its forward replaced"),
    "experts' class": (QWEN, on_class("experts"), "experts has had its forward replaced"),
    "block's class": (QWEN, on_class(""), "Block has had its forward replaced"),
    "nn.Linear": (QWEN, on_class("shared_expert_gate"), "proj has had its forward replaced"),
    "__call__": (QWEN, on_class("gate", "__call__"), "__call__"),
    "block's method": ("dbrx", on_instance("", "route_tokens_to_experts"), "route_tokens_to_experts"),
    "method under no_grad": (
        "longcat_flash",
        on_class("router", "get_topk_indices", lambda method: torch.no_grad()(wrapped(method))),
        "get_topk_indices",
    ),
    "bias": (QWEN, setting("shared_expert.down_proj", "bias", BIAS), "down_proj.*bias"),
    "gating": ("qwen3_moe", setting("experts", "_apply_gate", relu_gate), "_apply_gate|something else"),
    "class's gating": (
        "qwen3_moe",
        on_class("experts", "_apply_gate", lambda _: relu_gate),
        "_apply_gate|something else",
    ),
    "backward hook": (QWEN, hook("experts", "full_backward"), "backward hook"),
    "activation's hook": (QWEN, hook("experts.act_fn", "forward_pre"), "act_fn has a forward hook"),
    "accelerate's hook": (QWEN, accelerate_hook, "Steering"),
    "over accelerate": (QWEN, replace_over_accelerate, "gate has had its forward replaced"),
    "implementation": (QWEN, own_implementation, "'mine'"),
    "parametrization": (QWEN, parametrize, "parametrization"),
    "tensor subclass": (QWEN, subclass_weight, "Rounded"),
}
IN_THE_EXPERTS = ["experts' class", "gating", "class's gating", "activation's hook", "implementation"]


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_before_the_patch_is_obeyed_or_refused(name, monkeypatch):
    model_type, change, reason = CHANGES[name]
    change(block := block_of(tiny_model(model_type)), monkeypatch)
    if name in IN_THE_EXPERTS or not hasattr(block.experts, "has_gate"):
        with pytest.raises(ValueError, match=reason):
            patch(block)
        return
    expected = block(x := tokens())
    (cause,) = patch(block).experts_only.values()
    assert re.search(reason, cause) and error(block(x), expected) < 1e-5


@pytest.mark.parametrize("name", IN_THE_EXPERTS)
def test_a_change_to_fused_experts_is_refused(name, monkeypatch):
    block, (_, change, reason) = block_of(tiny_model("phimoe")), CHANGES[name]
    patch(block)
    change(block, monkeypatch)
    with pytest.raises(ValueError, match=f"(?i){reason}"):
        block(tokens())


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_patch_is_refused(name, monkeypatch):
    model_type, change, reason = CHANGES[name]
    patch(block := block_of(tiny_model(model_type)))
    block(tokens())
    change(block, monkeypatch)
    with pytest.raises(ValueError, match=reason):
        block(tokens())


@pytest.mark.parametrize(
    "name", ["router's class", "router", "block's class", "bias", "gating", "class's gating"]
)
def test_a_change_after_compiling_is_refused(name, monkeypatch, compile_block):
    model_type, change, reason = CHANGES[name]
    patch(block := block_of(tiny_model(model_type)))
    compiled = compile_block(block)
    compiled(tokens())
    change(block, monkeypatch)
    with pytest.raises(ValueError, match=reason):
        compiled(tokens())


@pytest.mark.parametrize(
    ("model_type", "changes", "path", "name", "value"),
    [
        ("mixtral", {}, "", "jitter_noise", 0.1),
        ("gpt_oss", {}, "experts", "alpha", 1.0),
        (QWEN, {}, "experts", "is_transposed", True),
        ("mixtral", {"hidden_act": "gelu"}, "experts.act_fn", "act", torch.tanh),
    ],
)
def test_any_attribute_that_the_code_reads_is_watched(model_type, changes, path, name, value):
    patch(block := block_of(tiny_model(model_type, **changes)))
    setattr(block.get_submodule(path), name, value)
    with pytest.raises(ValueError, match=f"has a new {name}"):
        block(tokens())


def test_an_attribute_that_no_code_reads_is_harmless():
    block, x = block_of(tiny_model(QWEN)), tokens()
    expected = block(x)
    block.gate.label = "before"
    patch(block)
    block.experts.label = "after"
    assert error(block(x), expected) < 1e-5


def test_a_global_hook_is_refused_unless_it_is_torchs():
    patch(block := block_of(tiny_model(QWEN)))
    with FlopCounterMode(display=False):
        block(tokens())
    with register_module_forward_hook(lambda *_: None), pytest.raises(ValueError, match="global module hook"):
        block(tokens())


def release(monkeypatch, module, old, new):
    """Edit a class's `forward` as a later transformers might."""
    kind = type(module)
    source = textwrap.dedent(inspect.getsource(kind.forward))
    assert old in source
    exec(source.replace(old, new), vars(sys.modules[kind.__module__]), scope := {})
    monkeypatch.setattr(kind, "forward", scope["forward"])


LOGITS = "F.linear(hidden_states, self.weight)"


@pytest.mark.parametrize("read", ["self.softcap", "getattr(self, 'softcap', None)"])
def test_a_setting_of_a_later_version_is_refused_unless_it_is_off(read, monkeypatch):
    block, x = block_of(tiny_model(QWEN)), tokens()
    release(monkeypatch, block.gate, LOGITS, f"{LOGITS}.clamp(max={read} or 1e9)")
    if read == "self.softcap":
        block.gate.softcap = None
    expected = block(x)
    patch(block)
    assert error(block(x), expected) < 1e-5
    block.gate.softcap = 100.0
    with pytest.raises(ValueError, match="has a new softcap"):
        block(x)
    assert "gate uses softcap" in str(patch(block).experts_only)


def test_new_arithmetic_of_a_later_version_is_refused(monkeypatch):
    block = block_of(tiny_model(QWEN))
    release(monkeypatch, block.gate, LOGITS, f"{LOGITS} / 2")
    assert "Qwen2MoeSparseMoeBlock computes something else" in str(patch(block).experts_only)
    release(monkeypatch, tiny_model(QWEN).model.layers[0].mlp.experts, "return final", "return 2 * final")
    with pytest.raises(ValueError, match="Qwen2MoeExperts computes something else"):
        patch(block)


def test_patching_draws_none_of_the_users_random_numbers():
    model = tiny_model(QWEN)
    before = torch.get_rng_state()
    patch(model)
    assert torch.equal(torch.get_rng_state(), before)


def test_an_offloaded_block_compiles(compile_block):
    hooks = pytest.importorskip("accelerate.hooks")
    block, x = block_of(tiny_model(QWEN)), tokens()
    expected = block(x)
    hooks.attach_align_device_hook(block, "cpu", offload=True, weights_map=dict(block.state_dict()))
    patch(block)
    assert error(compile_block(block)(x), expected) < 1e-5


@pytest.mark.parametrize(
    ("model_type", "activation"),
    [
        *((name, "silu") for name in ("gpt_oss", "dbrx", "longcat_flash", "lfm2_moe", "llama4_text")),
        *(("mixtral", name) for name in ("gelu", "gelu_python", "gelu_pytorch_tanh", "relu")),
    ],
)
def test_the_checks_break_no_graph_and_recompile_nothing(model_type, activation, compile_block):
    block, x = block_of(tiny_model(model_type, hidden_act=activation)), tokens()
    expected = first(block(x))
    patch(block)
    compiled = compile_block(block, fullgraph=True)
    compiled(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert error(first(compiled(x)), expected) < 1e-5


def experts_only(implementation):
    torch.manual_seed(0)
    model = tiny_model("qwen3_moe")
    model.set_experts_implementation(implementation)
    return block_of(model)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["gating", "class's gating", "experts' class", "router's class"])
def test_the_experts_implementation_obeys(name, compiled, monkeypatch, compile_block):
    block, stock, x = experts_only("fused_moe"), experts_only("batched_mm"), tokens()
    call = compile_block(block, fullgraph=True) if compiled else block
    call(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        call(x)
    for each in (block, stock):
        CHANGES[name][1](each, monkeypatch)
    assert error(first(call(x)), first(stock(x))) < 1e-5


def test_the_experts_implementation_compiles_where_torch_passes_only_constants(monkeypatch, compile_block):
    monkeypatch.setattr("fused_moe.integrations.transformers.implementation._ONLY_CONSTANTS", True)
    block, stock, x = experts_only("fused_moe"), experts_only("batched_mm"), tokens()
    assert error(first(compile_block(block, fullgraph=True)(x)), first(stock(x))) < 1e-5


def interleaved_gate(both):
    return nn.functional.silu(both[..., ::2]) * both[..., 1::2]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (on_class("experts.act_fn"), "act_fn has had its forward replaced"),
        (setting("experts", "_apply_gate", interleaved_gate), "activation of Qwen3MoeExperts"),
        (setting("experts", "act_fn", nn.Sequential(nn.SiLU(), nn.Dropout()).eval()), "Sequential"),
    ],
)
def test_the_experts_implementation_refuses(change, reason, compiled, monkeypatch, compile_block):
    block = experts_only("fused_moe")
    call = compile_block(block) if compiled else block
    call(tokens())
    change(block, monkeypatch)
    with pytest.raises(ValueError, match=reason):
        call(tokens())


def test_the_experts_implementation_refuses_a_hook_on_the_activation():
    block = experts_only("fused_moe")
    block(tokens())
    block.experts.act_fn.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="act_fn has a forward hook"):
        block(tokens())


def test_a_copy_of_experts_that_have_run_follows_its_own_settings():
    block, x = experts_only("fused_moe"), tokens()
    expected = block(x)
    twin = copy.deepcopy(block)
    twin.experts.act_fn = nn.ReLU()
    assert error(twin(x), expected) > 0.01 and torch.equal(block(x), expected)
