"""The backward pass, against finite differences of the float64 oracle."""

import contextlib
from dataclasses import dataclass, replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import cases
import fused_moe
import oracle
from cases import randn, weights
from fused_moe import Activation, Biases, Groups, MoE, Norm, Shared
from fused_moe.options import Options
from fused_moe.training import backward, runs

ops = torch.ops.fused_moe
H, I, E, K, T = 16, 8, 4, 2, 6  # noqa: E741


def error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)).item()


def everything(dtype=torch.float32, **changes):
    options = cases.every_option(H, I, E, dtype) | changes
    options["scale"] = torch.nn.Parameter(options["scale"])
    return MoE(*weights(H, I, E, dtype), K, **options).requires_grad_()


def gradients(layer, x, run=None, **call):
    """Of x and each trainable tensor, under a fixed random loss."""
    leaves = {"x": x.detach().requires_grad_()}
    leaves |= {name: each for name, each in layer.named_parameters() if each.requires_grad}
    y = (run or layer)(leaves["x"], **call)
    seed = torch.randn(y.shape, device="cpu", generator=torch.Generator("cpu").manual_seed(1)).bfloat16()
    return dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), seed.to(y)), strict=True))


def assert_same(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    errors = {name: error(actual[name], expected[name]) for name in expected}
    assert all(value < tolerance for value in errors.values()), errors


def routes(tokens=T):
    """With empty slots of both kinds, a repeated id, and an expert that nobody chose."""
    ids = torch.randint(E - 1, (tokens, K))
    ids[0, 0], ids[1, 1], ids[2] = -1, E, 1
    return {"ids": ids, "weights": torch.rand(tokens, K)}


def biases():
    return Biases(randn(E), randn(E, I), randn(E, I), randn(E, H))


def shared(gated=True):
    gate, up, down = (matrix[0] for matrix in weights(H, 24, 1)[1:])
    return Shared(gate, up, down, randn(1, H)) if gated else Shared(None, up, down)


# Keywords of `MoE`, and of its call.
CASES = {
    "plain": lambda: ({}, {}),
    "everything": lambda: (cases.every_option(H, I, E), {}),
    "ungated": lambda: ({"gate": None, "activation": "relu2", "shared": shared(False)}, {}),
    "raw softmax": lambda: ({"renormalize": False, "scale": 2.5, "activation": "gelu"}, {}),
    "sqrt_softplus": lambda: ({"score": "sqrt_softplus", "groups": Groups(2, 1), "activation": "relu"}, {}),
    "clamp after": lambda: ({"activation": Activation("gelu_tanh", limit=0.5, clamp_after=True)}, {}),
    "on input": lambda: ({"weight_on_input": True, "biases": biases(), "shared": shared()}, {}),
    "rms": lambda: ({"norm": Norm(randn(H), offset=1.0), "residual": 1.0}, {}),
    "logits": lambda: ({"biases": biases(), "scale": torch.rand(E)}, {"logits": torch.randn(T, E)}),
    "ids": lambda: ({"biases": biases(), "scale": torch.rand(E)}, routes()),
    "expert map": lambda: ({"expert_map": torch.tensor([2, -1, 0, -1])}, {}),
    "valid": lambda: (cases.every_option(H, I, E), {"valid": torch.tensor(4)}),
}


@pytest.mark.parametrize("case", CASES)
def test_gradcheck(case):
    """The ops take no float64. So `gradcheck` sees the oracle's values with the fp32 layer's derivatives."""
    options, call = CASES[case]()
    arguments = dict(zip(("router", "gate", "up", "down"), weights(H, I, E), strict=True)) | options
    call["x"] = torch.randn(T, H)
    names = ["weights", "activations"] + ["logits"] * ("ids" not in call) + ["normed"] * ("norm" in options)

    def swapped(value, change):
        """With every float tensor changed, in a fixed order."""
        if isinstance(value, dict):
            return {key: swapped(each, change) for key, each in value.items()}
        if isinstance(value, Biases | Shared | Norm):
            return replace(value, **swapped(vars(value), change))
        return change(value) if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    def filled(tensors):
        remaining = iter(tensors)
        return (swapped(each, lambda _: next(remaining)) for each in (arguments, call))

    def layer(*wide):
        built, inputs = filled(wide)
        exact = oracle.layer(**built, **inputs, top_k=K)
        narrow = [tensor.float() for tensor in wide]
        stand_ins = [torch.nn.Parameter(tensor) for tensor in narrow]
        module = MoE(**next(filled(stand_ins)), top_k=K)
        live = {id(stand_in): tensor for stand_in, tensor in zip(stand_ins, narrow, strict=True)}
        state = {name: live[id(tensor)] for name, tensor in module.named_parameters()}
        _, inputs = filled(narrow)
        results = torch.func.functional_call(module, state, (), inputs | {"outputs": names})
        pairs = zip(("y", *names), (result.double() for result in results), strict=True)
        return tuple(torch.tensor(exact[name]) + (result - result.detach()) for name, result in pairs)

    wide = []
    swapped({"layer": arguments, "call": call}, lambda tensor: wide.append(tensor.double().requires_grad_()))
    assert torch.autograd.gradcheck(layer, wide, atol=1e-7, rtol=2e-4, fast_mode=True)
