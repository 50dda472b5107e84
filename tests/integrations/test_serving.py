"""What the plugins share, with no host installed."""

import dataclasses
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from typing_extensions import override

from fused_moe.core.options import Options
from fused_moe.core.spec import matrix_of
from fused_moe.formats.packed import unpack
from fused_moe.integrations import sglang, vllm
from fused_moe.integrations.serving import known, storage
from fused_moe.integrations.serving.host import Outcome
from fused_moe.integrations.serving.weights import HostWeights, Slice
from fused_moe.integrations.sglang.reloads import Reloads
from tests.support.served import GROUP, draw_experts

E, H, WIDTH = 2, 128, 64
FOUR_BITS = SimpleNamespace(weight_bits=4, group_size=GROUP, is_sym=True, desc_act=False, zero_point=True)
STORAGE = {
    "fp8 tensor": storage.fp8(),
    "ct fp8 channel": storage.fp8((1, 0)),
    "int8": storage.INT8,
    "ct int4 zeros": storage.words(4, GROUP, symmetric=False),
    "gptq": storage.gptq(FOUR_BITS),
    "awq": storage.awq(FOUR_BITS),
    "ct mxfp4": storage.MXFP4,
    "ct nvfp4": storage.nvfp4(),
}


def stacked(tensors, transposed):
    """A layer's parameters, as both hosts stack a checkpoint's tensors."""
    layer = nn.Module()
    for part in {name.split(".")[2] for name in tensors}:
        gate, up, down = (
            torch.stack([tensors[f"{e}.{name}_proj.{part}"] for e in range(E)])
            for name in ("gate", "up", "down")
        )
        both = torch.stack((gate, up), 1) if up.ndim == 1 else torch.cat((gate, up), -1 if transposed else 1)
        for stack, values in {"w13": both, "w2": down}.items():
            layer.register_parameter(f"{stack}_{part}", nn.Parameter(values, requires_grad=False))
    return layer


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("format", STORAGE)
def test_experts_keep_their_worth_and_their_own_bytes(format, padded):
    experts = draw_experts(format, E, H, WIDTH * (1 + padded))
    layer, hidden = stacked(experts.tensors, STORAGE[format].transposed), H - 64 * padded
    weights = HostWeights(layer, STORAGE[format], Slice(hidden, WIDTH))
    assert weights.repack(layer) == (padded or STORAGE[format].scheme.encoding != "bytes")
    for parameter in layer.parameters():  # as a load balancer would move them
        parameter.copy_(parameter[[1, 0]])
    options, tensors = weights.add_to(Options(1)), weights.tensors(layer, {})
    for name, worth in zip(("gate", "up", "down"), experts.worth, strict=True):
        stack, size = ("w2", (hidden, WIDTH)) if name == "down" else ("w13", (WIDTH, hidden))
        decoded = unpack(matrix_of(options, tensors, name)).dequantize()
        torch.testing.assert_close(decoded, worth.flip(0)[:, : size[0], : size[1]], rtol=1e-6, atol=0)
        assert tensors[name].untyped_storage() is weights.codes(layer, stack).untyped_storage()


@pytest.mark.parametrize(
    ("stored", "width", "reason"),
    [
        (storage.MXFP4, 32, "not whole 16x64 tiles"),
        (storage.nvfp4(), 64, "w13_weight_scale is torch.uint8"),
        (storage.FLOAT, 64, "float experts have scales"),
    ],
)
def test_parameters_that_do_not_fit_are_refused_untouched(stored, width, reason):
    layer = stacked(draw_experts("ct mxfp4", E, H, width).tensors, False)
    with pytest.raises(ValueError, match=reason):
        HostWeights(layer, stored, Slice(H, width))


def test_an_update_of_repacked_experts_must_be_whole():
    parameter, repacks = torch.ones(2), []
    reloads = Reloads(lambda: [parameter])

    def update(*experts):
        reloads.begin()
        for expert in experts:
            reloads.note(parameter, expert)
        reloads.finish(lambda: not repacks.append(experts))

    update(0, 1), update(), update(1, 0)
    assert repacks == [(0, 1), (1, 0)]
    with pytest.raises(RuntimeError, match="between begin_weight_update"):
        reloads.note(parameter, 0)
    with pytest.raises(RuntimeError, match="brought 1 of a layer's 2"):
        update(1)


@pytest.mark.parametrize(("plugin", "host"), [(vllm, vllm.VLLM), (sglang, sglang.SGLANG)])
def test_a_plugin_is_off_unless_asked_for_and_names_a_changed_host(plugin, host, monkeypatch):
    warnings, refusal = [], SystemExit if plugin is sglang else (RuntimeError, ValueError)
    monkeypatch.setattr("logging.Logger.warning", lambda _, line: warnings.append(line))
    monkeypatch.setitem(sys.modules, f"{plugin.__name__}.plugin", None)  # importing it now raises
    monkeypatch.delenv(host.switch, raising=False)
    plugin.register()
    assert not warnings
    monkeypatch.setenv(host.switch, "1")
    plugin.register()
    assert warnings[0].startswith(f"fused_moe takes no layers: the plugin is written for {host.name}")
    for setting, message in {"strict": "takes no layers", "yes": f"{host.switch} must be"}.items():
        monkeypatch.setenv(host.switch, setting)
        with pytest.raises(refusal, match=message):
            plugin.register()


def test_strict_raises_only_if_a_layer_is_left(monkeypatch):
    monkeypatch.setenv(vllm.VLLM.switch, "strict")
    taken, left = Outcome(True, "experts"), Outcome(False, "it is odd")
    assert vllm.VLLM.report([taken] * 2) == "fused_moe took 2 of 2 MoE layers; one launch covers experts in 2"
    with pytest.raises(RuntimeError, match=r"took 1 of 3 .* left 2 to vLLM: it is odd"):
        vllm.VLLM.report([left, taken, left])


def test_a_renamed_or_reshaped_hook_is_noticed():
    class Ours:
        @override
        def apply(self, layer, x): ...

    known.require_overrides(Ours, type("Same", (), {"apply": lambda self, layer, x: None}))
    changes = {
        "has no apply": {"run": None},
        r"takes \(self, x, layer\)": {"apply": lambda self, x, layer: None},
    }
    for message, members in changes.items():
        with pytest.raises(ValueError, match=message):
            known.require_overrides(Ours, type("Later", (), members))


def test_a_new_setting_counts_only_when_it_is_on():
    config = dataclasses.make_dataclass("Config", [("top_k", int), ("softcap", float, 0.0)])
    assert known.unknown_settings(config(2), ["top_k"]) == []
    assert known.unknown_settings(config(2, 30.0), ["top_k"]) == ["softcap"]
    assert known.unknown_settings(nn.Linear(2, 2, bias=False), ["in_features", "out_features"]) == ["weight"]
