"""`load_lora` and `save_lora`, against PEFT's own merged models."""

import copy
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import fused_moe
from fused_moe.checkpoints.peft.settings import LoraSettings
from tests.support import cases
from tests.support import tiny_models as tiny
from tests.support.lora_models import ADAPTERS, LINEARS, SHARED, STACKS, block_output, peft, wrap

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def prepare(folder, model_type, settings):
    """A layer, the folder of an adapter for it, and the model with that adapter merged."""
    model = tiny.tiny_model(model_type)
    model.save_pretrained(folder / "model")
    wrapped = wrap(model, **settings)
    wrapped.save_pretrained(folder / "adapter")
    return fused_moe.load(folder / "model", 1), folder / "adapter", wrapped.merge_and_unload()


def tokens():
    return torch.randn(2, 5, tiny.HIDDEN)


@pytest.fixture
def qwen(tmp_path):
    return prepare(tmp_path, *ADAPTERS["stacks"])


def unknown(layer):
    return fused_moe.MoE.from_tensors(layer.options, layer.tensors)


def edit(adapter, **changes):
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_gives_the_merged_model(tmp_path, name):
    (layer, adapter, merged), x = prepare(tmp_path, *ADAPTERS[name]), tokens()
    expected = block_output(merged, x)
    assert tiny.error(layer(x), expected) > 0.02
    layer.load_lora(adapter)
    assert tiny.error(layer(x), expected) < 1e-5


def test_the_kernel_gives_the_merged_model(qwen, kernel):
    layer, adapter, merged = qwen
    x = tokens()
    layer.to(x.device).load_lora(adapter)
    assert tiny.error(layer(x), block_output(merged.to(x.device), x)) < 1e-5


@pytest.mark.parametrize("name", [name for name in ADAPTERS if name != "flat"])
def test_peft_reads_what_was_trained(tmp_path, name):
    model, x = tiny.tiny_model(ADAPTERS[name][0]), tokens()
    model.save_pretrained(tmp_path / "model")
    layer, fresh = (fused_moe.load(tmp_path / "model", 1) for _ in range(2))
    plain, targets = (
        layer(x),
        [name for name in layer.tensors if name.endswith(("gate", "up", "down", "router"))],
    )
    for parameter in layer.add_lora(3, 6, targets):
        parameter.data.normal_(std=0.2)
    fused_moe.save_lora(layer, tmp_path / "trained")
    merged = peft.PeftModel.from_pretrained(model, tmp_path / "trained").merge_and_unload()
    fresh.load_lora(tmp_path / "trained")
    assert tiny.error(plain, layer(x)) > 0.02
    assert tiny.error(block_output(merged, x), layer(x)) < 1e-5
    assert tiny.error(fresh(x), layer(x)) < 1e-5


@pytest.mark.parametrize("names", [("mlp", *LINEARS), ("block_sparse_moe", "w1", "w3", "w2")])
def test_a_linear_for_each_expert(tmp_path, names):
    """As PEFT wrapped the models of transformers 4. Experts differ in rank, and one has no adapter."""
    block, *linears = names
    router, *stacks = cases.weights(32, 16, 4)
    layer, model = fused_moe.MoE(router.clone(), *(each.clone() for each in stacks), 2), torch.nn.Module()
    places = {f"model.layers.3.{block}.gate": router}
    for name, stack in zip(linears, stacks, strict=True):
        places |= {f"model.layers.3.{block}.experts.{expert}.{name}": stack[expert] for expert in range(4)}
    for path, weight in places.items():
        owner = model
        for part in path.split(".")[:-1]:
            owner = owner._modules.setdefault(part, torch.nn.Module())
        owner.add_module(path.rpartition(".")[2], linear := torch.nn.Linear(*weight.shape[::-1], bias=False))
        linear.weight.data = weight
    patterns = {"rank_pattern": {rf"1\.{linears[0]}": 11}, "alpha_pattern": {rf"2\.{linears[2]}": 1}}
    wrapped = wrap(model, target_modules=r".*(\.gate|experts\.[0-2]\.\w+)", **patterns)
    wrapped.save_pretrained(tmp_path)
    wrapped.merge_and_unload()  # into `router` and `stacks`
    x = tokens()
    assert tiny.error(layer(x), fused_moe.MoE(router, *stacks, 2)(x)) > 0.02
    layer.load_lora(tmp_path, layer=3)
    assert tiny.error(layer(x), fused_moe.MoE(router, *stacks, 2)(x)) < 1e-5


def test_older_versions_of_peft_turned_a_stack_the_other_way(tmp_path):
    (layer, adapter, merged), x = prepare(tmp_path, *ADAPTERS["square"]), tokens()
    old, file = {}, adapter / "adapter_model.safetensors"
    for key, a in (tensors := load_file(file)).items():
        if "lora_A" in key:
            b = tensors[key.replace("lora_A", "lora_B")]
            old[key] = b.unflatten(1, (-1, tiny.EXPERTS)).permute(2, 1, 0).flatten(0, 1).contiguous()
            old[key.replace("lora_A", "lora_B")] = (
                a.unflatten(0, (tiny.EXPERTS, -1)).permute(2, 1, 0).flatten(1).contiguous()
            )
    save_file(old, file)
    edit(adapter, peft_version="0.18.1")
    layer.load_lora(adapter)
    assert tiny.error(layer(x), block_output(merged, x)) < 1e-5


GROUPED, RECORD = "grouped_by_expert", "unsloth_fused_expert_lora"
BY_UNSLOTH = {"auto_mapping": {"base_model_class": "Qwen3MoeForCausalLM", "unsloth_fixed": True}}


def regroup(adapter, stems=("experts", "experts.base_layer")):
    """Put each expert's columns of B side by side."""
    tensors = load_file(file := adapter / "adapter_model.safetensors")
    for key, b in tensors.items():
        if key.removesuffix(".lora_B.weight").endswith(stems):
            tensors[key] = torch.cat([b[:, expert :: tiny.EXPERTS] for expert in range(tiny.EXPERTS)], 1)
    save_file(tensors, file)


@pytest.mark.parametrize(
    "marker",
    [
        {"lora_B_layout": GROUPED},
        {RECORD: {"lora_A_layout": GROUPED, "lora_B_layout": GROUPED}},
        {
            RECORD: {
                "parameters": {name: {"lora_B_layout": GROUPED} for name in ("gate_up_proj", "down_proj")}
            }
        },
    ],
)
def test_unsloths_layout_is_read_from_its_marker(qwen, marker):
    (layer, adapter, merged), x = qwen, tokens()
    regroup(adapter)
    edit(adapter, **marker, **BY_UNSLOTH)
    layer.load_lora(adapter)
    assert tiny.error(layer(x), block_output(merged, x)) < 1e-5
    with pytest.raises(ValueError, match="is 'grouped_by_expert', not 'rank_major'"):
        layer.load_lora(adapter, lora_b_layout="rank_major")


def test_each_stack_may_have_its_own_layout(qwen):
    (layer, adapter, merged), x = qwen, tokens()
    regroup(adapter, ("experts",))
    edit(
        adapter,
        lora_B_layout="rank_major",
        **{RECORD: {"parameters": {"down_proj": {"lora_B_layout": GROUPED}}}},
    )
    layer.load_lora(adapter)
    assert tiny.error(layer(x), block_output(merged, x)) < 1e-5


@pytest.mark.parametrize("layout", ["rank_major", GROUPED])
def test_an_unmarked_file_of_unsloths_needs_its_layout(qwen, layout):
    (layer, adapter, merged), x = qwen, tokens()
    if layout == GROUPED:
        regroup(adapter)
    edit(adapter, **BY_UNSLOTH)
    with pytest.raises(ValueError, match="Pass lora_b_layout="):
        layer.load_lora(adapter)
    layer.load_lora(adapter, lora_b_layout=layout)
    assert tiny.error(layer(x), block_output(merged, x)) < 1e-5


@pytest.mark.parametrize("router", ["router", "router.linear"])
def test_unsloths_lists_of_linears(tmp_path, router):
    model, x, tensors = tiny.tiny_model("gpt_oss"), tokens(), {}
    model.save_pretrained(tmp_path / "model")
    peft.LoraConfig(r=4, lora_alpha=6).save_pretrained(adapter := tmp_path / "adapter")
    block = tiny.block_of(model)
    matrices = {router: block.router.weight.data}
    for stack in STACKS:
        matrices |= {f"{stack}s.{e}": each.T for e, each in enumerate(block.get_parameter(stack).data)}
    for name, matrix in matrices.items():
        a, b = 0.2 * torch.randn(4, matrix.shape[1]), 0.2 * torch.randn(len(matrix), 4)
        matrix += 1.5 * b @ a
        stem = f"base_model.model.model.layers.1.mlp.{name}"
        tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
    save_file(tensors, adapter / "adapter_model.safetensors")
    edit(adapter, **BY_UNSLOTH, unsloth_training_method="qlora")
    layer = fused_moe.load(tmp_path / "model", 1)
    assert tiny.error(layer(x), block_output(model, x)) > 0.02
    layer.load_lora(adapter)
    assert tiny.error(layer(x), block_output(model, x)) < 1e-5


def test_a_layer_built_by_hand_is_told_its_place(qwen, tmp_path):
    layer, adapter, merged = qwen
    layer, x = unknown(layer), tokens()
    with pytest.raises(ValueError, match="pass layer=N"):
        layer.load_lora(adapter)
    with pytest.raises(ValueError, match="adapts no MoE block in layer 7"):
        layer.load_lora(adapter, layer=7)
    layer.load_lora(adapter, layer=1)
    assert tiny.error(layer(x), block_output(merged, x)) < 1e-5
    with pytest.raises(ValueError, match="family must be"):
        fused_moe.save_lora({1: layer}, tmp_path / "out")


def test_names_that_two_families_share_need_the_family(tmp_path):
    (layer, adapter, merged), x = prepare(tmp_path, "gpt_oss", {"target_parameters": STACKS}), tokens()
    layer = unknown(layer)
    with pytest.raises(ValueError, match="pass family="):
        layer.load_lora(adapter, layer=1)
    layer.load_lora(adapter, layer=1, family="gpt_oss")
    assert tiny.error(layer(x), block_output(merged, x)) < 1e-5


def test_a_layer_that_the_adapter_skips_gets_none(tmp_path):
    layer, adapter, _ = prepare(tmp_path, "qwen3_moe", {"target_parameters": [f"0.mlp.{STACKS[0]}"]})
    x = tokens()
    before = layer(x)
    layer.load_lora(adapter)
    assert torch.equal(layer(x), before)


def test_a_subset_of_experts_takes_its_part(qwen, tmp_path):
    _, adapter, merged = qwen
    parts, x = (
        [fused_moe.load(tmp_path / "model", 1, experts=held) for held in ([6, 1, 3], [0, 7, 2, 5, 4])],
        tokens(),
    )
    for part in parts:
        part.load_lora(adapter)
    assert tiny.error(sum(part(x) for part in parts), block_output(merged, x)) < 1e-5


def test_slots_are_swapped_in_place(qwen, tmp_path):
    layer, adapter, merged = qwen
    other = wrap(type(merged).from_pretrained(tmp_path / "model"), r=7, target_parameters=STACKS[1:])
    other.save_pretrained(tmp_path / "other")
    x, slots = torch.randn(3, 5, tiny.HIDDEN), torch.tensor([[0], [1], [-1]])
    plain, first, second = layer(x), block_output(merged, x), block_output(other.merge_and_unload(), x)
    layer.reserve_lora(2, 8, ["gate", "up", "down", "router"])
    before = layer.spec, [tensor.data_ptr() for tensor in layer.tensors.values()]

    def check(*expected):
        assert (
            tiny.error(layer(x, adapters=slots), torch.stack([y[i] for i, y in enumerate(expected)])) < 1e-5
        )
        assert before == (layer.spec, [tensor.data_ptr() for tensor in layer.tensors.values()])

    check(plain, plain, plain)
    layer.load_lora(adapter)
    layer.load_lora(tmp_path / "other", 1)
    check(first, second, plain)
    layer.load_lora(tmp_path / "other", 0)
    with torch.inference_mode():
        layer.load_lora(adapter, 1)
    check(second, first, plain)
    layer.unload_lora(0)
    check(plain, first, plain)
    layer.unload_lora()
    assert not layer.spec.ranks
    assert torch.equal(layer(x), plain)


def test_slots_grow_and_keep_their_adapters(qwen):
    (layer, adapter, merged), x = qwen, tokens()
    layer.load_lora(adapter)
    first = layer.add_lora(2, slot=1)
    assert all(one is other for one, other in zip(first, layer.add_lora(20, slot=2), strict=True))
    assert tiny.error(layer(x), block_output(merged, x)) < 1e-5
    assert layer.lora(0)["down"].rank == 4


def _poison(adapter):
    tensors = load_file(adapter / "adapter_model.safetensors")
    tensors["base_model.model.model.layers.1.mlp.experts.lora_B.weight"][0, 0] = torch.nan
    save_file(tensors, adapter / "adapter_model.safetensors")


def _replace(**sizes):
    return lambda adapter: wrap(
        tiny.tiny_model("qwen3_moe", **sizes), target_parameters=STACKS
    ).save_pretrained(adapter)


def _wrap(model_type="qwen3_moe", **settings):
    return lambda adapter: wrap(tiny.tiny_model(model_type), **settings).save_pretrained(adapter)


FAULTS = {
    r"is for a (gate|down) of \[8, ": _replace(moe_intermediate_size=24),
    "do not fit rank 4 and 8 experts": _replace(num_experts=4),
    "sets use_dora": lambda adapter: edit(adapter, use_dora=True),
    "sets gain to 2": lambda adapter: edit(adapter, gain=2),
    "got `str` .*use_rslora": lambda adapter: edit(adapter, use_rslora="false"),
    "lora_B_layout .* got 'tiled'": lambda adapter: edit(adapter, lora_B_layout="tiled"),
    "lora_A_layout": lambda adapter: edit(adapter, **{RECORD: {"lora_A_layout": "rank_major"}}),
    "Expected `array.*target_parameters": lambda adapter: edit(adapter, target_parameters=STACKS[0]),
    "peft_version": lambda adapter: edit(adapter, peft_version="latest"),
    "'r' appears twice": lambda adapter: (adapter / "adapter_config.json").write_text('{"r": 4, "r": 8}'),
    "peft_type": lambda adapter: edit(adapter, peft_type="IA3"),
    "needs other base weights": lambda adapter: edit(adapter, init_lora_weights="pissa"),
    "rank_pattern": lambda adapter: edit(adapter, rank_pattern={"(": 4}),
    "holds NaN": _poison,
    "adapts no MoE block": _wrap(target_modules=["q_proj"]),
    "is no LoRA factor": _wrap(target_parameters=STACKS, modules_to_save=["gate"]),
    "shared_expert.up_proj is no matrix": _wrap("qwen2_moe", target_modules=SHARED[1:2]),
    "truncated": lambda adapter: (adapter / "adapter_model.safetensors").write_bytes(b"\0" * 4),
    "pickled": lambda adapter: (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_adapter_leaves_the_layer_as_it_was(qwen, message):
    layer, adapter, _ = qwen
    layer.load_lora(adapter)
    before = copy.deepcopy(layer.tensors)
    FAULTS[message](adapter)
    for slot in (0, 3):
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            layer.load_lora(adapter, slot)
    torch.testing.assert_close(layer.tensors, before, rtol=0, atol=0)


def test_another_file_in_the_folder_is_not_taken_for_the_adapter(qwen):
    layer, adapter, _ = qwen
    (adapter / "best.safetensors").touch()
    with pytest.raises(ValueError, match="is not named adapter_model"):
        layer.load_lora(adapter / "best.safetensors")


def test_saving_does_not_destroy_a_larger_adapter(qwen):
    layer, adapter, _ = qwen
    layer.load_lora(adapter)
    with pytest.raises(ValueError, match=r"layers\.0.* would be lost"):
        fused_moe.save_lora([layer], adapter)


def test_saving_destroys_no_pickled_adapter_and_writes_no_nan(qwen, tmp_path):
    layer, adapter, merged = qwen
    b = layer.add_lora(4)[1]
    fused_moe.save_lora(layer, tmp_path / "good")
    FAULTS["pickled"](adapter)
    before = {path: path.read_bytes() for path in tmp_path.glob("*/[!.]*")}
    with pytest.raises(ValueError, match=r"adapter_model\.bin would be lost"):
        fused_moe.save_lora(layer, adapter)
    with pytest.raises(ValueError, match=r"takes fused_moe\.MoE layers; got Qwen3"):
        fused_moe.save_lora(merged, tmp_path / "good")
    with pytest.raises(ValueError, match="rows for experts that have no matrices"):
        fused_moe.save_lora(layer, tmp_path / "good", family="longcat_flash")
    b.data[0] = torch.nan
    with pytest.raises(ValueError, match="holds NaN"):
        fused_moe.save_lora(layer, tmp_path / "good")
    assert {path: path.read_bytes() for path in tmp_path.glob("*/[!.]*")} == before


def test_training_resumes_with_the_same_factors(qwen, tmp_path):
    first, second = (fused_moe.load(tmp_path / "model", 1).bfloat16() for _ in range(2))
    for parameter in first.add_lora(8, 16):
        parameter.data.normal_()
    fused_moe.save_lora(first, folder := tmp_path / "trained")
    second.add_lora(8)
    second.load_lora(folder)
    torch.testing.assert_close(second.tensors, first.tensors, rtol=0, atol=0)
    edit(folder, task_type="CAUSAL_LM")
    fused_moe.save_lora(second, folder)
    assert peft.LoraConfig.from_pretrained(folder).task_type == "CAUSAL_LM"


def test_growing_keeps_the_gradients_so_far(qwen):
    layer, adapter, _ = qwen
    b = layer.add_lora(4)[1]
    layer(tokens()).sum().backward()
    before = b.grad.clone()
    layer.load_lora(adapter, 1)
    assert before.any() and torch.equal(b.grad, torch.cat([before, 0 * before], 1))
    layer(tokens()).sum().backward()
    assert not torch.equal(b.grad[:, :1], before) and not b.grad[:, 1].any()


def test_growing_under_a_live_graph_mixes_no_gradients(qwen):
    """Autograd would sum the slots' gradients to the old shape, and give each slot the sum."""
    (layer, adapter, _), x = qwen, tokens()
    b = layer.add_lora(4)[1]
    loss = layer(x).sum()
    with torch.inference_mode():
        layer.load_lora(adapter, 1)
    with pytest.raises(RuntimeError, match="reserve_lora"):
        (loss.detach() * layer(x)).sum().backward()
    assert b.grad is None


def test_keys_that_change_nothing_are_let_through(qwen):
    (layer, adapter, merged), x = qwen, tokens()
    edit(adapter, lora_dropout=0.1, task_type="CAUSAL_LM", use_next_variant=False, next_config=None)
    layer.load_lora(adapter)
    assert tiny.error(layer(x), block_output(merged, x)) < 1e-5


def test_a_pattern_for_every_expert_is_not_tried_one_by_one(monkeypatch, tmp_path):
    names = [f"model.layers.{layer}.mlp.experts.{each}.w1" for layer in range(12) for each in range(128)]
    ranks = {r"11\..*\.7\.w.": 2, "0.mlp.experts.1.w1": 3} | dict.fromkeys(names[1:], 4) | {"w.": 5}
    values = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "rank_pattern": ranks}
    (config := tmp_path / "adapter_config.json").write_text(json.dumps(values))
    settings, tried, match = LoraSettings(config), [], re.match
    monkeypatch.setattr(re, "match", lambda *call: tried.append(call) or match(*call))
    found = [settings.rank_and_scale(names[place])[0] for place in (0, 1, 10 * 128 + 1, 11 * 128 + 7)]
    assert found == [5, 3, 4, 2]
    assert len(tried) < 10


@pytest.mark.parametrize("format", [None, "int8"])
def test_a_saved_layer_keeps_its_adapters_and_its_place(qwen, tmp_path, format):
    (layer, adapter, _), x = qwen, tokens().bfloat16()
    layer.bfloat16().load_lora(adapter, 1)
    layer = fused_moe.quantize(layer, format) if format else layer
    layer.add_lora(4, targets=["down"])[1].data[:, 0].normal_()
    fused_moe.save(layer, tmp_path / "layer.safetensors")
    loaded, slots = fused_moe.load(tmp_path / "layer.safetensors"), torch.tensor([[0], [1]])
    torch.testing.assert_close(loaded.tensors, layer.tensors, rtol=0, atol=0)
    assert torch.equal(loaded(x, adapters=slots), layer(x, adapters=slots))
    loaded.load_lora(adapter, 0)
    assert tiny.error(loaded(x)[1], layer(x, adapters=slots)[1]) < 0.02
