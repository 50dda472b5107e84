"""A patched model under PEFT, against the same model unpatched."""

import copy

import pytest
import torch

import fused_moe
from tests.support import tiny_models as tiny
from tests.support.lora_models import ADAPTERS, SHARED, STACKS, peft, with_random_b, wrap

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error:a patched block")

IDS = [[3, 9, 27, 17, 5], [8, 1, 40, 2, 33]]
FUSED = {name: case for name, case in ADAPTERS.items() if name not in ("patterns", "fused shared", "flat")}
FUSED["shared"] = (
    "qwen2_moe",
    {"target_parameters": STACKS, "target_modules": [*SHARED[1:], "shared_expert_gate"]},
)


def pair(model_type, settings, patch_first=True):
    """The patched model and the stock one, with equal adapters."""
    models = [model := tiny.tiny_model(model_type), copy.deepcopy(model)]
    if patch_first:
        fused_moe.patch(model)
    ours, stock = (wrap(each, **settings) for each in models)
    ours.load_state_dict(stock.state_dict())
    if not patch_first:
        fused_moe.patch(ours)
    return ours, stock


def difference(ours, stock, **call):
    return tiny.error(ours(torch.tensor(IDS), **call).logits, stock(torch.tensor(IDS), **call).logits)


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("name", FUSED)
def test_results_and_gradients_are_pefts(name, patch_first):
    ours, stock = pair(*FUSED[name], patch_first)
    assert difference(ours, stock) < 1e-4
    for model in (ours, stock):
        model(torch.tensor(IDS), labels=torch.tensor(IDS)).loss.backward()
    expected = dict(stock.named_parameters())
    errors = [tiny.error(p.grad, expected[key].grad) for key, p in ours.named_parameters() if p.requires_grad]
    assert max(errors) < 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_block_stays_one_launch_on_pefts_own_tensors(backend, dtype):
    ours, stock = pair(*FUSED["shared"])
    for parameter in ours.parameters():  # PEFT keeps adapters in fp32
        parameter.data = parameter.data if parameter.requires_grad else parameter.data.to(dtype)
    block, x = tiny.block_of(ours), torch.randn(1, 3, tiny.HIDDEN).to(dtype)
    with torch.no_grad():
        block(x)
        with tiny.Ops() as ops:
            y = block(x)
        assert ops.names == ["fused_moe::layer"]
        assert tiny.error(y, tiny.block_of(stock)(x.float())) < (1e-4 if dtype == torch.float32 else 0.03)


def test_dbrx_whose_stock_block_runs_only_once_merged():
    ours, stock = pair(*ADAPTERS["flat"])
    assert difference(ours, stock.merge_and_unload()) < 1e-4


def test_disabled_merged_and_switched_adapters():
    ours, stock = pair(*FUSED["stacks"])
    adapted = ours(torch.tensor(IDS)).logits
    with ours.disable_adapter(), stock.disable_adapter():
        assert difference(ours, stock) < 1e-4
        assert tiny.error(ours(torch.tensor(IDS)).logits, adapted) > 0.01
    for model in (ours, stock):
        model.merge_adapter()
    assert difference(ours, stock) < 1e-4
    with ours.disable_adapter(), stock.disable_adapter(), pytest.warns(match="still merged"):
        assert difference(ours, stock) < 1e-4
    for model in (ours, stock):
        model.add_adapter("other", peft.LoraConfig(r=2, **FUSED["stacks"][1]))
        with_random_b(model).set_adapter("other")
    ours.load_state_dict(stock.state_dict())
    assert difference(ours, stock) < 1e-4
    assert difference(ours.merge_and_unload(), stock.merge_and_unload()) < 1e-4


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (ADAPTERS["patterns"][1] | {"target_modules": SHARED}, "different ranks"),
        ({"target_modules": SHARED, "use_dora": True}, "a variant"),
        ({"target_modules": SHARED, "lora_dropout": 1.0}, "lora_dropout"),
        ({"target_modules": SHARED, "modules_to_save": ["gate"]}, "ModulesToSave"),
    ],
)
@pytest.mark.parametrize("patch_first", [True, False])
def test_what_the_launch_cannot_do_is_left_to_peft(settings, reason, patch_first):
    ours, stock = (model.train() for model in pair("qwen2_moe", settings, patch_first))
    with pytest.warns(RuntimeWarning, match=reason):
        assert difference(ours, stock) < 1e-4


@pytest.mark.parametrize("where", ["class", "instance"])
def test_an_adapter_with_another_forward_is_left_to_peft(where, monkeypatch):
    ours, stock = pair("qwen2_moe", {"target_modules": SHARED})
    for model in (ours, stock):
        wrapper = tiny.block_of(model).shared_expert.up_proj
        if where == "class":
            monkeypatch.setattr(type(wrapper), "forward", lambda self, x: self.base_layer(x))
        else:
            wrapper.forward = wrapper.base_layer.forward
    with pytest.warns(RuntimeWarning, match="forward was replaced"):
        assert difference(ours, stock) < 1e-4


def test_routing_controls_are_not_lost_to_peft():
    ours, _ = pair("qwen2_moe", {"target_modules": SHARED, "use_dora": True})
    fused_moe.patch(ours, prune_below=0.5)
    with pytest.warns(RuntimeWarning, match="a variant"), pytest.raises(ValueError, match="routing controls"):
        ours(torch.tensor(IDS))


def test_a_mixed_batch_is_left_to_peft():
    ours, stock = pair("deepseek_v3", {"target_modules": ["shared_experts.down_proj"]})
    with pytest.warns(RuntimeWarning, match="adapter_names"):
        assert difference(ours.eval(), stock.eval(), adapter_names=["default", "__base__"]) < 1e-4


def test_two_active_adapters_add_up():
    ours, stock = pair("qwen2_moe", {"target_modules": ["shared_expert_gate"]})
    for model in (ours, stock):
        model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["shared_expert_gate"]))
        with_random_b(model).base_model.set_adapter(["default", "other"])
    ours.load_state_dict(stock.state_dict())
    with pytest.warns(RuntimeWarning, match="several adapters"):
        assert difference(ours, stock) < 1e-4


def test_a_wrapped_block_compiles_whole():
    ours, stock = pair(*FUSED["shared"])
    block, x = tiny.block_of(ours), torch.randn(1, 3, tiny.HIDDEN)
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    assert tiny.error(compiled(x), tiny.block_of(stock)(x)) < 1e-4
