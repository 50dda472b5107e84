"""`load` and `save` on files: shards, the hub, types, memory, and everything that can be wrong."""

import copy
import json
import os
import re
import struct
import sys
import weakref
from pathlib import Path

import pytest
import torch

from fused_moe import Activation, Biases, Groups, MoE, Norm, Shared, load, save
from fused_moe.checkpoints import read_shape
from fused_moe.core.spec import Shape
from fused_moe.core.views import rows_apart
from tests.support.peak_memory import peak_over_layer
from tests.support.tiny_models import EXPERTS, HIDDEN, TOP_K, WIDTH, block_of, error, tiny_model

huggingface_hub = pytest.importorskip("huggingface_hub")
safetensors = pytest.importorskip("safetensors.torch")

BLOCK = "model.layers.1.mlp."
INDEX = "model.safetensors.index.json"


@pytest.fixture
def model():
    return tiny_model("deepseek_v3", num_hidden_layers=3)


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def sharded(model, tmp_path):
    model.save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    return tmp_path / "sharded"


def shards_of_block(folder):
    files = json.loads((folder / INDEX).read_bytes())["weight_map"]
    needed = {file for name, file in files.items() if name.startswith(BLOCK)}
    assert 1 < len(needed) < len(set(files.values()))
    return needed


def edit_json(path, **changes):
    values = json.loads(path.read_bytes()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value != "absent"}))


def edit_tensors(folder, changes):
    tensors = {
        name: tensor.clone() for name, tensor in safetensors.load_file(folder / "model.safetensors").items()
    }
    tensors = {name: tensor for name, tensor in (tensors | changes).items() if tensor is not None}
    safetensors.save_file(tensors, folder / "model.safetensors")


def matches(layer, model):
    x = torch.randn(1, 9, HIDDEN)
    return error(layer(x), block_of(model)(x)) < 1e-5


def test_other_shards_are_not_needed(model, sharded):
    needed = shards_of_block(sharded)
    for path in sharded.glob("*.safetensors"):
        if path.name not in needed:
            path.unlink()
    assert matches(load(str(sharded), 1), model)


def test_the_hub_is_asked_for_the_layers_shards_at_one_commit(model, sharded, monkeypatch):
    asked = []

    def download(repo, file, revision):
        assert repo == "owner/name"
        if not (sharded / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        asked.append((file, revision))
        return str(sharded / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert read_shape("owner/name").experts == EXPERTS
    assert asked.pop() == ("config.json", None) and not asked
    assert matches(load("owner/name", 1, revision="v2"), model)
    commit = sharded.name  # the cache names a snapshot's folder after its commit
    expected = [("config.json", "v2")] + [(file, commit) for file in (INDEX, *shards_of_block(sharded))]
    assert sorted(asked) == sorted(expected)
    (sharded / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match="owner/name is no folder here, and the hub did not give"):
        load("owner/name", 1)


def test_kimi_k2_is_deepseek_v3(model, folder):
    edit_json(folder / "config.json", model_type="kimi_k2", scoring_func="sigmoid", topk_method="noaux_tc")
    assert matches(load(folder, 1), model)


def test_longcat_without_the_matrices_that_transformers_gives_its_identity_experts(tmp_path):
    model = tiny_model("longcat_flash")
    model.save_pretrained(tmp_path)
    names = safetensors.load_file(tmp_path / "model.safetensors")
    edit_tensors(tmp_path, {name: None for name in names if re.search(r"experts\.(8|9|1\d)\.", name)})
    assert matches(load(tmp_path, 1), model)
    assert load(tmp_path, 1, experts=[5, 2]).expert_map.tolist() == [-1, -1, 1, -1, -1, 0, -1, -1]
    edit_json(tmp_path / "config.json", zero_expert_type="copy")
    with pytest.raises(ValueError, match="zero_expert_type"):
        load(tmp_path, 1)


@pytest.mark.parametrize("name", ["shared_mlp.input_linear.pre_quant_scale", "post_attention_layernorm.bias"])
def test_a_tensor_left_over_beside_the_block_is_named(name, tmp_path):
    tiny_model("granitemoeshared").save_pretrained(tmp_path)
    edit_tensors(tmp_path, {f"model.layers.1.{name}": torch.ones(HIDDEN)})
    with pytest.raises(ValueError, match=f"{name}, which its config has no place for"):
        load(tmp_path, 1, block=True)


def test_a_run_of_layers_is_listed_by_its_ends(tmp_path):
    tiny_model("deepseek_v3", num_hidden_layers=4).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"\(1 to 3\); got 4"):
        load(tmp_path, 4)


def test_a_draft_head_is_not_taken_for_a_layer(model, folder):
    edit_tensors(folder, {"mtp.layers.1.mlp.gate.weight": torch.zeros(EXPERTS, HIDDEN)})
    assert matches(load(folder, 1), model)


def test_a_model_saved_without_its_head(model, tmp_path):
    model.model.save_pretrained(tmp_path)
    assert matches(load(tmp_path, 1), model)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_from_a_windows_editor_and_a_home_path(model, folder, encoding, monkeypatch):
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding=encoding, newline="\r\n")
    monkeypatch.setenv("HOME", str(folder.parent))
    assert matches(load("~/model/", 1), model)


def test_read_shape_needs_only_the_config(folder):
    edit_json(folder / "config.json", dtype="absent", torch_dtype="float16", quantization_config={"bits": 4})
    (folder / "model.safetensors").unlink()
    expected = Shape(HIDDEN, WIDTH, EXPERTS, TOP_K, "float16", 2 * WIDTH)
    assert read_shape(folder) == read_shape(str(folder / "config.json")) == expected


def test_types(model, folder):
    block, layer = block_of(model), load(folder, 1, dtype=torch.bfloat16)
    assert layer.up.dtype == layer.router.dtype == layer.shared_down.dtype == torch.bfloat16
    assert torch.equal(layer.down, block.experts.down_proj.bfloat16())
    assert torch.equal(layer.select_bias, block.gate.e_score_correction_bias)

    router = block.gate.weight.clone()
    model.bfloat16().save_pretrained(folder)
    edit_tensors(folder, {BLOCK + "gate.weight": router})
    layer = load(folder, 1)
    assert layer.up.dtype == torch.bfloat16 and torch.equal(layer.router, router)
    assert load(folder, 1, device="meta").up.is_meta


@pytest.mark.parametrize("experts", [None, [2, 0]])
def test_gate_and_up_can_be_woven(experts, folder):
    layer = load(folder, 1, experts=experts)
    assert rows_apart(layer.gate, layer.up) == layer.up.shape[:2].numel()


def test_the_layer_is_an_ordinary_module_that_outlives_its_files(model, folder, tmp_path):
    layer, weights = load(folder, 1), folder / "model.safetensors"
    with weights.open("r+b") as file:
        file.write(bytes(weights.stat().st_size))
    assert matches(layer, model) and matches(copy.deepcopy(layer), model)
    assert layer.num_parameters == sum(tensor.numel() for tensor in block_of(model).parameters())
    assert layer.nbytes == 4 * (layer.num_parameters + EXPERTS)
    safetensors.save_file(layer.state_dict(), tmp_path / "state.safetensors")
    other = copy.deepcopy(layer).half().float()
    other.load_state_dict(safetensors.load_file(tmp_path / "state.safetensors"))
    assert matches(other, model)
    storage = weakref.ref(layer.up.untyped_storage())
    del layer
    assert storage() is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "model_type 'llama'; the known MoE families are mixtral"),
        ({"model_type": ["x"]}, "known MoE families"),
        ({"model_type": "absent"}, "config.json has no model_type"),
        ({"model_type": "granitemoe"}, "has no MoE layer"),
        ({"routed_scaling_factor": "absent"}, "config.json has no routed_scaling_factor"),
        ({"norm_topk_prob": "false"}, "norm_topk_prob"),
        ({"num_experts_per_tok": "2"}, "num_experts_per_tok in .* must be a positive integer"),
        ({"num_experts_per_tok": 9}, "chooses 9 of only 8"),
        ({"num_experts": 4}, "contradicts itself"),
        ({"n_routed_experts": 10**12}, "the most is 1024"),
        ({"n_routed_experts": 12}, r"lacks .*experts\.8\.gate_proj\.weight and 11 more"),
        ({"n_routed_experts": 4}, r"holds .*experts\.4\."),
        (
            {"n_shared_experts": 0},
            r"shared_experts.gate_proj.weight is \[32, 32\], but .* makes it \[0, 32\]",
        ),
        ({"moe_intermediate_size": 32}, r"experts\.0\.gate_proj\.weight is \[16, 32\], but .*\[32, 32\]"),
        ({"n_group": 3}, "does not divide 8"),
        ({"hidden_act": "mish"}, "hidden_act in .*config.json must be one of .*got 'mish'"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        (
            {"quantization_config": {"quant_method": "aqlm"}},
            "quant_method in .* must be one of 'fp8'.*got 'aqlm'",
        ),
        ({"text_config": 3}, "text_config in .* must be an object"),
    ],
)
def test_a_wrong_config_is_named(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        load(folder, 1)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("experts.3.up_proj.weight", None, "lacks"),
        ("gate.weight", None, "lacks"),
        ("gate.e_score_correction_bias", None, "lacks"),
        ("experts.0.up_proj.weight_scale_inv", torch.ones(1), "no place for"),
        ("experts.7.down_proj.weight", torch.ones(WIDTH, HIDDEN), "makes it"),
        ("experts.7.up_proj.weight", torch.ones(WIDTH, HIDDEN).to(torch.float8_e4m3fn), "has no scales"),
        ("experts.7.up_proj.weight", torch.ones(WIDTH, HIDDEN, dtype=torch.int32), "has no scales"),
    ],
)
def test_a_wrong_tensor_is_named(folder, name, tensor, message):
    edit_tensors(folder, {BLOCK + name: tensor})
    with pytest.raises(ValueError, match=message) as caught:
        load(folder, 1)
    assert BLOCK + name in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"layer": index}, rf"MoE layers of .* \(1, 2\); got {index}") for index in (None, 0, -1, 3)),
        ({"layer": "1"}, "layer must be an integer"),
        ({"layer": 1, "dtype": torch.int8}, "dtype must be one of"),
        ({"layer": 1, "device": "gpu"}, "cannot use device 'gpu'"),
        ({"layer": 1, "revision": "main"}, "revision applies to hub ids"),
    ],
)
def test_a_wrong_argument_is_named(folder, arguments, message):
    with pytest.raises(ValueError, match=message):
        load(folder, **arguments)


@pytest.mark.parametrize("keep", [0, 5, 200, -1])
@pytest.mark.parametrize("which", ["shard", INDEX, "config.json"])
def test_a_truncated_file_is_named(sharded, which, keep):
    path = sharded / (min(shards_of_block(sharded)) if which == "shard" else which)
    path.write_bytes(path.read_bytes().removesuffix(b"}\n")[:keep])
    with pytest.raises(ValueError, match=path.name):
        load(sharded, 1)


def test_missing_files_are_named(sharded, folder):
    (sharded / (shard := min(shards_of_block(sharded)))).unlink()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    sources = {sharded: shard, folder: "pickled weights are never read", folder.parent: "has no config.json"}
    for source, message in (sources | {str(folder / "typo"): "typo' is no file, folder or hub id"}).items():
        with pytest.raises(FileNotFoundError, match=message):
            load(source, 1)


def test_a_wrong_index_is_named(sharded):
    files = json.loads((sharded / INDEX).read_bytes())["weight_map"]
    name = BLOCK + "gate.weight"
    other = min(set(files.values()) - {files[name]})
    for file, message in ((other, "gate.weight is missing from"), ("../x", "not a file of the checkpoint")):
        edit_json(sharded / INDEX, weight_map=files | {name: file})
        with pytest.raises(ValueError, match=message):
            load(sharded, 1)


def full_layer():
    """Every kind of tensor and option, with strided and shared storage."""
    gate, up = torch.randn(4, HIDDEN, 2 * WIDTH).mT.chunk(2, dim=1)
    shared, bias = torch.randn(2, 8, HIDDEN), torch.randn(4, WIDTH)
    return MoE(
        torch.randn(8, HIDDEN), gate, up, torch.randn(4, HIDDEN, WIDTH), 3,
        score="sigmoid", epsilon=1e-3, select_bias=torch.rand(8), scale=torch.rand(8), groups=Groups(4, 2, 2),
        activation=Activation(alpha=1.7, limit=7.0, up_offset=1.0), residual=0.5,
        biases=Biases(torch.randn(8), bias, bias, torch.randn(4, HIDDEN)),
        shared=Shared(shared[0], shared[1], shared[0].T, torch.randn(1, HIDDEN)),
        norm=Norm(torch.randn(HIDDEN), torch.randn(HIDDEN), "layer"),
        expert_map=torch.tensor([0, -1, 1, -1, 2, -1, 3, -1]),
    )  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_saved_layer_loads_back(tmp_path, dtype):
    layer, path = full_layer().to(dtype), tmp_path / "layer {0} é.safetensors"
    save(layer, path)
    save(load(path), path)
    back = load(str(path))
    assert back.options == layer.options
    torch.testing.assert_close(back.state_dict(), layer.state_dict(), rtol=0, atol=0)
    assert load(path, dtype=torch.float16).spec.shape.dtype == "float16"
    assert list(tmp_path.iterdir()) == [path]


def test_save_keeps_links_and_permissions(tmp_path):
    path, link, plain = tmp_path / "layer", tmp_path / "link", tmp_path / "plain"
    save(full_layer(), path)
    plain.touch()
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o600)
    link.symlink_to(path)
    save(layer := full_layer(), link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert torch.equal(load(path).up, layer.up)


@pytest.mark.skipif(sys.platform == "win32", reason="makes a pipe")
def test_save_replaces_only_plain_files(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for path, message in {
        pipe: "not a plain file",
        tmp_path: "not a plain",
        pipe / "x": "no writable",
    }.items():
        with pytest.raises(ValueError, match=message):
            save(full_layer(), path)
    assert pipe.is_fifo()


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError("No space left on device")

    save(layer := full_layer(), path := tmp_path / "layer.safetensors")
    monkeypatch.setattr("safetensors.torch.save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        save(full_layer(), path)
    assert torch.equal(load(path).up, layer.up) and list(tmp_path.iterdir()) == [path]


def write_version_1(path, **changes):
    """Format 1, byte by byte. Every later release must read it, so leave this as it is."""
    options = (
        '{"top_k":1,"score":"softmax","renormalize":true,"epsilon":0.0,"scale":0.5,"groups":null,'
        '"activation":{"function":"relu","alpha":1.0,"limit":null,"up_offset":0.0,"clamp_after":false},'
        '"weight_on_input":false,"norm":null,"norm_epsilon":1e-06,"norm_offset":0.0,"residual":null}'
    )
    header = {"__metadata__": {"fused_moe_version": "1", "fused_moe_options": options} | changes}
    for place, (name, rank) in enumerate({"router": 2, "gate": 3, "up": 3, "down": 3}.items()):
        header[name] = {"dtype": "F32", "shape": [1] * rank, "data_offsets": [4 * place, 4 * place + 4]}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + struct.pack("<4f", 1, 2, 3, 5))
    return path


def test_format_1_still_loads(tmp_path):
    assert load(write_version_1(tmp_path / "old"))(torch.ones(1, 1)).item() == 0.5 * 2 * 3 * 5


def test_files_that_are_no_saved_layer(tmp_path, folder):
    cases = {
        write_version_1(tmp_path / "new", fused_moe_version="9"): "format version 9; upgrade",
        write_version_1(tmp_path / "broken", fused_moe_options="[]"): "does not hold a valid layer",
        folder / "model.safetensors": "pass its folder",
        folder / "config.json": "pass its folder",
    }
    for path, message in cases.items():
        with pytest.raises(ValueError, match=message):
            load(path)
    with pytest.raises(ValueError, match="is one file"):
        load(write_version_1(tmp_path / "old"), block=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_peak_memory_without_transformers(model_type, folder, tmp_path):
    large = tiny_model(model_type, hidden_size=1024, intermediate_size=1024, num_hidden_layers=1)
    large.save_pretrained(tmp_path / "large")
    assert 0.9 < peak_over_layer(folder, tmp_path / "large", 0) < 1.3
