"""New layers, for people who write their own model."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fused_moe
from fused_moe import MoE


def test_it_starts_as_linears_do_and_learns():
    layer = MoE.from_sizes(64, 16, 8, 2, shared_width=32)
    assert len(list(layer.parameters())) == 7
    for tensor in layer.parameters():
        linear = torch.nn.Linear(tensor.shape[-1], 256)
        assert tensor.std().item() == pytest.approx(linear.weight.std().item(), rel=0.1)
    x, optimizer, losses = torch.randn(32, 64), torch.optim.Adam(layer.parameters(), 1e-2), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append((layer(x) - x).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2 and all(tensor.grad.any() for tensor in layer.parameters())


def test_the_meta_device_and_reset_parameters_give_the_same_layer():
    def build():
        bias, norm = torch.zeros(5), fused_moe.Norm(torch.ones(8))
        return MoE.from_sizes(8, 4, 4, 2, gated=False, null_experts=1, select_bias=bias, norm=norm)

    with torch.device("meta"):
        late = build()
        assert late(torch.empty(3, 8)).is_meta
    for tensor in late.to_empty(device="cpu").state_dict().values():
        tensor.fill_(torch.nan)
    torch.manual_seed(1)
    late.reset_parameters()
    torch.manual_seed(1)
    torch.testing.assert_close(late.state_dict(), build().state_dict(), rtol=0, atol=0)


def test_counts():
    layer, x = MoE.from_sizes(8, 4, 6, 2), torch.randn(2, 5, 8)
    chosen = (x @ layer.router.T).topk(2).indices.flatten(0, 1)
    y, counts, weights = layer(x, outputs=("counts", "weights"))
    assert torch.equal(y, layer(x)) and weights.shape == (2, 5, 2)
    assert torch.equal(counts, chosen.flatten().bincount(minlength=6))
    counts = layer(x, valid=torch.tensor(3), outputs=["counts"])[1]
    assert torch.equal(counts, chosen[:3].flatten().bincount(minlength=6))
    ids = torch.tensor([[0, -1], [5, 0]])
    assert layer(x[0, :2], ids=ids, weights=torch.ones(2, 2), outputs=["counts"])[1].tolist() == [
        2,
        0,
        0,
        0,
        0,
        1,
    ]


def test_flops_are_those_of_the_same_linears():
    layer, x = MoE.from_sizes(32, 16, 6, 2, shared_width=8), torch.randn(2, 5, 32)

    def count(function, *arguments):
        with FlopCounterMode(display=False) as counter:
            function(*arguments)
        return counter.get_total_flops()

    def products(*matrices):
        return sum(count(torch.mm, torch.ones(10, each.shape[1]), each.T) for each in matrices)

    routed = products(layer.router) + 2 * products(layer.gate[0], layer.up[0], layer.down[0])
    whole = routed + products(layer.shared_gate, layer.shared_up, layer.shared_down)
    assert count(layer, x) == count(fused_moe.quantize(layer, "int8"), x) == whole
    assert count(torch.ops.fused_moe.moe, x, layer.router, layer.gate, layer.up, layer.down, 2) == routed


def test_refusals():
    for sizes, message in (((0, 4, 4, 2), "hidden"), ((8, 4.0, 4, 2), "width"), ((8, 4, 2, 3), "top_k")):
        with pytest.raises(ValueError, match=message):
            MoE.from_sizes(*sizes)
    with pytest.raises(ValueError, match="quantised"):
        fused_moe.quantize(MoE.from_sizes(8, 4, 4, 2), "int8").reset_parameters()
