"""A layer obeys a change or refuses it, and keeps the tuned kernel however it is loaded, moved or copied."""

import copy
import io
import pickle
from dataclasses import replace

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import fused_moe
from fused_moe import MoE
from fused_moe.config.config import Tile
from fused_moe.parallel import shards
from fused_moe.runtime import arguments, registry
from tests.support import cases

H, WIDTH, E, K = 32, 16, 4, 2
WOVEN = replace(cases.FEW, woven=True)


def small():
    return MoE(*cases.weights(H, WIDTH, E), K)


def dense(x, router, gate, up, down):
    top = (x @ router.T).topk(K)
    hidden = torch.einsum("th,tkih->tki", x, up[top.indices])
    hidden = (
        F.silu(hidden)
        if gate is None
        else hidden * F.silu(torch.einsum("th,tkih->tki", x, gate[top.indices]))
    )
    return torch.einsum("tk,tki,tkhi->th", top.values.softmax(-1), hidden, down[top.indices])


def expected(layer, x):
    return dense(x, layer.router, layer.gate, layer.up, layer.down)


class Doubled(nn.Module):
    def forward(self, tensor):
        return 2 * tensor


CHANGES = {
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "own": lambda layer, name: parametrize.register_parametrization(layer, name, Doubled()),
    "prune": lambda layer, name: prune.l1_unstructured(layer, name, 0.5),
    "old weight_norm": nn.utils.weight_norm,
    "old spectral_norm": nn.utils.spectral_norm,
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("name", ["gate", "router"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_computed_tensor_is_used_trained_and_saved(change, name, tmp_path):
    layer, x = small().requires_grad_(), torch.randn(6, H)
    CHANGES[change](layer, name)
    if "spectral" in change:  # one step of its power iteration, and no more
        layer(x)
        layer.eval()
    y, parameters = layer(x), list(layer.parameters())
    want = expected(layer, x)
    torch.testing.assert_close(y, want)
    gradients = [
        torch.autograd.grad(each.square().sum(), parameters, retain_graph=True) for each in (y, want)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
    with torch.no_grad():  # a step, with no call between it and the save
        for parameter in parameters:
            parameter.add_(torch.randn_like(parameter) / 8)
    fused_moe.save(layer, tmp_path / "layer.safetensors")
    torch.testing.assert_close(fused_moe.load(tmp_path / "layer.safetensors")(x), layer(x))
    assert layer.bfloat16().spec.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("change", "undo"), [("own", parametrize.remove_parametrizations), ("prune", prune.remove)]
)
def test_a_computed_tensor_compiles_and_can_be_made_permanent(change, undo):
    layer, x = small(), torch.randn(6, H)
    CHANGES[change](layer, "gate")
    want = expected(layer, x)
    torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x), want)
    torch.testing.assert_close(copy.deepcopy(layer)(x), want)
    undo(layer, "gate")
    torch.testing.assert_close(layer(x), want)
    assert layer.tensors.keys() == {"router", "gate", "up", "down"}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("top_k", 1, "top_k is fixed"),
        ("scale", torch.ones(E), "scale is fixed"),
        ("norm", nn.LayerNorm(H), "norm is fixed"),
        ("shared", None, "shared is fixed"),
        ("prune_below", 0.5, "set_controls"),
        ("topk", 1, "did you mean top_k"),
        ("renormalise", False, "did you mean renormalize"),
        ("selection_bias", torch.ones(E), "did you mean select_bias"),
        ("w1", nn.Parameter(torch.ones(E)), "no w1"),
        ("dtype", torch.float16, "dtype"),
    ],
)
def test_an_assignment_that_a_call_would_ignore_is_refused(name, value, message):
    layer, x = small(), torch.randn(6, H)
    with pytest.raises(AttributeError, match=message):
        setattr(layer, name, value)
    torch.testing.assert_close(layer(x), expected(layer, x))


def test_assigned_and_deleted_tensors_are_obeyed():
    layer, x = small(), torch.randn(6, H)
    layer.layer_idx, layer._last_input, gate = 3, x, layer.gate
    layer.gate = None
    ungated = expected(layer, x)
    torch.testing.assert_close(layer(x), ungated)
    del layer.gate
    torch.testing.assert_close(layer(x), ungated)
    layer.gate = 3 * gate  # as FSDP and DataParallel put theirs
    torch.testing.assert_close(layer(x), expected(layer, x))
    layer.select_bias = torch.tensor([0.0, 9, 8, 0])
    assert layer(x, outputs=["ids"])[1].tolist() == [[1, 2]] * 6
    layer.gate_scales = torch.ones(E, WIDTH, 1)
    with pytest.raises(ValueError, match="gate_scales was given"):
        layer(x)


def test_a_quantised_layer_refuses_to_lose_a_plane():
    layer = fused_moe.quantize(small(), "int8")
    layer.gate = None
    with pytest.raises(ValueError, match="gate has a format, but was not given"):
        layer(torch.randn(6, H))


@pytest.mark.parametrize("cut", [lambda both: both.chunk(2, 1), lambda both: (2 * both).chunk(2, 1)])
def test_tensors_cut_from_a_parameter_run_but_never_go_untrained_in_silence(cut):
    (router, _, _, down), x = cases.weights(H, WIDTH, E), torch.randn(6, H)
    both = nn.Parameter(cases.randn(E, 2 * WIDTH, H))
    layer = MoE(router, *cut(both), down, K)
    torch.testing.assert_close(layer(x), dense(x, router, *cut(both), down))
    with pytest.raises(ValueError, match=r"is no nn\.Parameter"):
        layer(x).sum().backward()
    layer.requires_grad_()(x).sum().backward()
    assert layer.gate.grad.any() and both.grad is None
    assert not MoE(router, *cut(both.detach()), down, K)(x).requires_grad


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("format", [None, "int4", "fp8"])
def test_a_layer_exports(format, strict):
    layer, x = small().bfloat16(), torch.randn(6, H).bfloat16()
    layer = fused_moe.quantize(layer, format) if format else layer
    if format == "fp8":  # with a buffer that comes after the layer is built
        layer.add_lora(4)
    shapes = {"x": {0: torch.export.Dim("tokens")}}
    program, file = torch.export.export(layer, (x,), dynamic_shapes=shapes, strict=strict), io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    for each in (program, torch.export.load(file)):
        assert torch.equal(each.module()(x[:5]), layer(x[:5]))


def weaves(layer):
    spec, tensors = layer.spec, layer.tensors
    return arguments.static(spec, tensors, WOVEN, 1, False).layer.routed.interleaved.value


def reloaded(layer, folder, **more):
    fused_moe.save(layer, folder / "layer.safetensors")
    return fused_moe.load(folder / "layer.safetensors", **more)


def assigned(layer, state):
    twin = copy.deepcopy(layer).to("meta")
    twin.load_state_dict(state, assign=True)
    return twin


def refilled(layer):
    twin = copy.deepcopy(layer).to("meta").to_empty(device="cpu")
    twin.load_state_dict(layer.state_dict())
    return twin


def through_torch(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def moved(layer):
    return layer.double().float()


WAYS = {
    "load": reloaded,
    "subset": lambda layer, folder: reloaded(layer, folder, experts=[3, 1, 0, 2]),
    "to": lambda layer, _: moved(layer),
    "to_empty": lambda layer, _: refilled(layer),
    "deepcopy": lambda layer, _: copy.deepcopy(moved(layer)),
    "deepcopy of halves": lambda layer, _: copy.deepcopy(
        MoE(layer.router, *torch.cat((layer.gate, layer.up), 1).chunk(2, 1), layer.down, K)
    ),
    "pickle": lambda layer, _: pickle.loads(pickle.dumps(moved(layer))),
    "torch.save": lambda layer, _: through_torch(moved(layer)),
    "share_memory": lambda layer, _: moved(layer).share_memory(),
    "assign": lambda layer, _: assigned(layer, through_torch(layer.state_dict())),
    "assign a layer's": lambda layer, _: assigned(layer, moved(layer).state_dict()),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_loaded_moved_or_copied_layer_weaves_and_saves_as_any_module(way, tmp_path):
    source, x = small(), torch.randn(6, H)
    want, layer = expected(source, x), WAYS[way](source, tmp_path)
    assert weaves(layer) and all(each.is_contiguous() for each in layer.parameters())
    torch.testing.assert_close(layer(x), want)
    safetensors.torch.save_file(layer.state_dict(), tmp_path / "file")
    safetensors.torch.save_model(layer, tmp_path / "model")
    for tensor in layer.state_dict().values():
        tensor.zero_()
    assert not layer.gate.any() and not layer.up.any()
    safetensors.torch.load_model(layer, tmp_path / "model")
    torch.testing.assert_close(layer(x), want)


def test_a_dequantised_layer_weaves():
    assert weaves(fused_moe.dequantize(fused_moe.quantize(small(), "int8")))


def test_given_tensors_stay_shared_until_the_layer_moves():
    router, gate, up, down = cases.weights(H, WIDTH, E)
    layer = MoE(router, gate, up, down, K)
    for twin in (layer.float().cpu(), copy.copy(layer), assigned(layer, layer.state_dict())):
        assert (twin.gate.data_ptr(), twin.up.data_ptr()) == (gate.data_ptr(), up.data_ptr())
    assert weaves(MoE(router, *torch.stack((gate, up)), down, K))


def test_an_assigned_state_is_not_held_twice():
    layer = small()
    state = through_torch(layer.state_dict())
    for twin in (assigned(layer, state), assigned(layer, state)):
        assert weaves(twin) and all(
            getattr(twin, name).data_ptr() == state[name].data_ptr() for name in state
        )


def test_a_state_dict_outlives_the_memory_that_the_layer_gives_up():
    layer = moved(MoE(*cases.weights(1024, 512, E), K))
    state, want = layer.state_dict(), layer.up.clone()
    layer.share_memory()
    del layer
    torch.full((2, *want.shape), 7.0)
    assert torch.equal(state["up"], want)


def test_a_moved_layer_keeps_its_parameters_and_trains_under_a_fused_optimiser():
    layer, x = small().requires_grad_(), torch.randn(6, H)
    twin = copy.deepcopy(layer)
    optimizers = (
        torch.optim.AdamW(layer.parameters(), 0.1, fused=True),
        torch.optim.AdamW(twin.parameters(), 0.1),
    )
    for each, optimizer in zip((moved(layer), twin), optimizers, strict=True):
        each(x).square().sum().backward()
        optimizer.step()
    torch.testing.assert_close(layer.state_dict(), twin.state_dict())


def test_transformers_saves_a_model_that_holds_a_moved_layer(tmp_path):
    transformers = pytest.importorskip("transformers")
    model = transformers.PreTrainedModel(transformers.PretrainedConfig())
    model.moe = moved(small())
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(
        safetensors.torch.load_file(tmp_path / "model.safetensors"), model.state_dict()
    )


def test_the_kernel_weaves_a_moved_layer(kernel):
    layer, x = moved(MoE(*cases.weights(40, 24, 3), K)), torch.randn(3, 40)
    with registry.override(config=WOVEN):
        torch.testing.assert_close(layer(x), expected(layer, x))


def test_tma_reads_the_rows_of_a_moved_layer_in_turn():
    layer = moved(small())
    config = replace(WOVEN, tma=True, gate_up=Tile(16, 16, 2))
    view = arguments.static(layer.spec, layer.tensors, config, 1, False).up_tma
    rows = view.base.as_strided(view.shape, view.strides)
    assert torch.equal(rows, torch.stack((layer.gate, layer.up), 2))


def test_a_part_of_a_layer_weaves_and_a_pruned_layer_is_not_split():
    layer = small()
    assert weaves(shards.rebuild(layer, lambda _, whole: whole))
    prune.l1_unstructured(layer, "gate", 0.5)
    with pytest.raises(ValueError, match="pruning"):
        shards.require_known(layer, nn.Module())


def test_a_captured_layer_refuses_the_adapter_that_its_graph_would_skip(monkeypatch):
    layer = MoE(*cases.weights(40, 24, 3), K)
    with monkeypatch.context() as patch:
        patch.setattr("fused_moe.nn.layer.is_capturing", lambda x: True)
        layer(torch.randn(2, 40))
    with pytest.raises(ValueError, match="a CUDA graph holds the layer"):
        layer.add_lora(4)
    assert not layer.spec.ranks and copy.deepcopy(layer).add_lora(4)
