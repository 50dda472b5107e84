"""The softcaps of an activation, against the formula of Kimi's SiTU."""

import pytest
import torch

from fused_moe import Activation, MoE
from fused_moe.core.options import Options

SITU = Activation(softcap=4.0, up_softcap=25.0)


def check(device):
    """One expert, whose matrices pick a gate and an up from each token."""
    sizes = torch.logspace(-5, 4, 12)
    pairs = torch.cartesian_prod(torch.tensor([-3, -0.6, 1e-4, 0.5, 5, 1e4]), torch.cat([sizes, -sizes]))
    x, eye = torch.nn.functional.pad(pairs, (0, 14)).requires_grad_(), torch.eye(16)
    layer = MoE(eye[:1], eye[None], eye.roll(-1, 0)[None], eye[None], 1, activation=SITU).to(device)
    actual = layer(x.to(device))[:, 0].cpu()
    gate, up = x[:, :2].double().T
    expected = 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()
    torch.testing.assert_close(actual.double(), expected, rtol=3e-5, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x)[0] for each in (actual, expected)))


def test_the_reference():
    check("cpu")


def test_the_kernel(kernel):
    check(torch.get_default_device())


def test_softcaps_are_written_only_where_they_are_used():
    assert "softcap" not in Options(1).to_json()
    assert Options.from_json(Options(1, activation=SITU).to_json()).activation == SITU


@pytest.mark.parametrize("settings", [{"softcap": 0}, {"up_softcap": -1}, {"softcap": 1, "function": "gelu"}])
def test_a_meaningless_softcap_is_refused(settings):
    with pytest.raises(ValueError, match="softcap"):
        Activation(**settings)
