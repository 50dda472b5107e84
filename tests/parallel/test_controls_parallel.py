"""The routing controls in both parallel layers, on real processes."""

import pytest
import torch
import torch.distributed as dist

from fused_moe import ExpertParallel, MoE, TensorParallel
from tests.support import cases
from tests.support.ranks import on_ranks
from tests.support.split_layers import ODD, E, H, K, W, assert_same, batch

CONTROLS = {
    "routing only": {"capacity_factor": 0.8, "null_experts": 3, "prune_below": 0.4},
    "identities": cases.EVERY_CONTROL,
}


def make(controls, optioned):
    weightless = cases.weightless(controls)
    options = cases.every_option(H, W, E, weightless=weightless) if optioned else {}
    return MoE(*cases.weights(H, W, E, weightless=weightless), K, **options, **controls)


def matches(group, kind, name):
    """Each rank's tokens are a call of their own, and so have their own capacity."""
    layer = make(CONTROLS[name], name == "identities").requires_grad_()
    x = (batch(group) if kind is ExpertParallel else torch.randn(9, H)).requires_grad_()
    parallel = ExpertParallel(layer, group, ODD) if kind is ExpertParallel else kind(layer, group)
    call = {"protect": x[:, 0] > 0.5, "valid": torch.tensor(7), "outputs": ["ids", "weights", "dropped"]}
    expected = layer(x, **call)
    gradients = torch.autograd.grad(expected[0].sin().sum(), (x, layer.router))
    if kind is ExpertParallel:
        dist.all_reduce(gradients[1], group=group)
    for form in ({}, {"max_tokens": 10}) if kind is ExpertParallel else ({},):
        results = parallel(x, **call, **form)
        found = torch.autograd.grad(results[0].sin().sum(), (x, parallel.local.router))
        for actual, wanted in zip((*results, *found), (*expected, *gradients), strict=True):
            assert_same(actual, wanted)
    return int(expected[-1])


@pytest.mark.parametrize("name", CONTROLS)
@pytest.mark.parametrize("kind", [ExpertParallel, TensorParallel])
def test_results_and_gradients(kind, name):
    assert sum(on_ranks(4, matches, kind, name)) > 0


def stays_invariant(group):
    layer = make({"batch_invariant": True}, True)
    parallel, x = ExpertParallel(layer, group, ODD), batch(group)
    for form in ({}, {"max_tokens": 10}):
        assert torch.equal(parallel(x[-1:], **form), parallel(x, **form)[-1:])
    with pytest.raises(ValueError, match="TensorParallel cannot be batch_invariant"):
        TensorParallel(layer, group)


def test_batch_invariance():
    on_ranks(4, stays_invariant)
