"""The backward pass, against finite differences of the float64 oracle."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import fused_moe
from fused_moe import Activation, Biases, Groups, MoE, Norm, Shared
from fused_moe.core.views import split
from fused_moe.formats.rounding import FORMATS
from fused_moe.reference.backward.layer import saved_outputs
from fused_moe.runtime import registry
from tests.support import cases, oracle
from tests.support.cases import randn, weights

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
    y = (layer if run is None else run)(leaves["x"], **call)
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


def controls():
    return cases.EVERY_CONTROL | {"router": randn(E + 3, H), "capacity_factor": 0.5, "prune_below": 0.7}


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
    "controls": lambda: (controls(), {"protect": torch.arange(T) == 1}),
    "controls, everything": lambda: (controls() | cases.every_option(H, I, E, weightless=3), {}),
    "controls, renormalised": lambda: (controls() | {"prune_renormalize": True}, {}),
    "controls, ids": lambda: (controls(), routes() | {"valid": torch.tensor(5)}),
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


@pytest.mark.parametrize("dtype", cases.DTYPES)
def test_every_dtype_on_both_backends(backend, dtype):
    layer, x = everything(dtype), torch.randn(T, H).to(dtype)
    found = gradients(layer, x)
    assert all(found[name].dtype == each.dtype for name, each in layer.named_parameters())
    with fused_moe.backend("torch"):
        expected = gradients(copy.deepcopy(layer).float(), x.float())
    assert_same(found, expected, 2 * cases.TOLERANCE[dtype])


def dense(x, ids, factors, gate, up, down):
    hidden = torch.nn.functional.silu(torch.einsum("tkih,th->tki", gate[ids], x))
    hidden = hidden * torch.einsum("tkih,th->tki", up[ids], x)
    return torch.einsum("tkhi,tki,tk->th", down[ids], hidden, factors)


def test_the_short_ops(backend):
    x, router, *experts = leaves = [each.requires_grad_() for each in (torch.randn(T, H), *weights(H, I, E))]
    top = (x @ router.T).topk(K)
    seed = torch.randn(T, H)
    expected = torch.autograd.grad(dense(x, top.indices, top.values.softmax(-1), *experts), leaves, seed)
    for y in (
        ops.moe(x, router, *experts, K),
        ops.experts(x, *ops.route(x, router, K), *experts),
        ops.experts(x, *ops.route(x @ router.T, None, K), *experts),
        ops.experts(x, *torch.compile(lambda: ops.route(x, router, K), backend="aot_eager")(), *experts),
    ):
        assert max(map(error, torch.autograd.grad(y, leaves, seed), expected)) < 1e-5


@pytest.mark.parametrize("name", ["moe", "route", "experts", "layer"])
def test_opcheck(name):
    x, router, *experts = (each.requires_grad_() for each in (torch.randn(2, 3, H), *weights(H, I, E)))
    layer = everything()
    names = " ".join(["x", *layer.tensors])
    arguments = {
        "moe": (x, router, *experts, K, "sigmoid", False, torch.rand(E), 2.0, "gelu"),
        "route": (x, router, K),
        "experts": (x, torch.randint(E, (2, 3, K)), torch.rand(2, 3, K, requires_grad=True), *experts),
        "layer": (
            [x, *layer.tensors.values()],
            names,
            layer.options.to_json(),
            "y logits normed activations",
        ),
    }
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    if name != "route":  # opcheck cannot add up results that start with integers; see test_the_short_ops
        checks.append("test_aot_dispatch_dynamic")
    results = torch.library.opcheck(getattr(ops, name).default, arguments[name], test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


def test_opcheck_of_the_backward_op():
    layer, x = MoE(*weights(H, I, E), K, residual=1.0), torch.randn(H, T).T
    tensors = {"x": x, **layer.tensors, "down": layer.down.mT.contiguous().mT}
    names, saved = " ".join(tensors), saved_outputs(tensors)
    call = list(tensors.values()), names, layer.options.to_json()
    arguments = *call, layer(x, outputs=saved)[1:], " ".join(saved), [torch.randn(T, H)], "y", names
    assert set(torch.library.opcheck(ops.layer_backward, arguments).values()) == {"SUCCESS"}


def test_the_compiled_backward_pass_runs_the_kernel(kernel):
    torch.compiler.reset()
    layer, x = MoE(*weights(H, I, E), K).requires_grad_(), torch.randn(T, H)
    found = gradients(layer, x, torch.compile(layer, fullgraph=True, backend="aot_eager"))
    assert all(map(torch.equal, found.values(), gradients(layer, x).values()))


def test_a_backward_pass_in_another_thread_keeps_the_forced_backend(kernel):
    """Autograd runs a GPU's backward pass in a thread of its own."""
    layer, x = MoE(*weights(H, I, E), K), torch.randn(T, H, requires_grad=True)
    y = layer(x).sum()
    (expected,) = torch.autograd.grad(y, x, retain_graph=True)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(*pool.submit(torch.autograd.grad, y, x).result(), expected)
    with fused_moe.backend("torch"):
        assert not torch.equal(*torch.autograd.grad(layer(x).sum(), x), expected), "the backends round alike"


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("autocast", [False, True])
def test_compiles_whole_once_for_every_token_count(compiler, autocast):
    torch.compiler.reset()
    layer, counter = everything(), CompileCounterWithBackend(compiler)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for tokens in (5, 70):
        x = torch.randn(tokens, H)
        with torch.autocast("cpu", enabled=autocast):
            assert_same(gradients(layer, x, compiled), gradients(layer, x), 1e-2 if autocast else 1e-5)
    assert counter.frame_count == 1


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_activation_checkpointing(reentrant, autocast):
    layer, x = everything(), torch.randn(T, H, requires_grad=True)
    results = []
    for run in (layer, lambda x: checkpoint(layer, x, use_reentrant=reentrant)):
        with torch.autocast("cpu", enabled=autocast):
            loss = run(x).square().sum()
        loss.backward()
        results.append({"x": x.grad} | {name: each.grad for name, each in layer.named_parameters()})
        layer.zero_grad()
        x.grad = None
    assert_same(*results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_runs_master_weights_in_16_bits(dtype):
    master, x = everything(residual=None).bfloat16().float(), torch.randn(T, H).bfloat16()
    narrow = MoE.from_tensors(
        master.options, master.tensors | {name: each.bfloat16() for name, each in master.matrices.items()}
    ).requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16):
        y, found = master(x.to(dtype)), gradients(master, x.to(dtype))
    assert y.dtype == dtype and torch.equal(y.bfloat16(), narrow(x))
    assert found["up"].dtype == torch.float32
    assert_same(found, gradients(narrow, x))


def test_autocast_keeps_a_wide_residual_stream():
    layer, x = everything(residual=1e-4), torch.randn(T, H)
    x[-1], valid = torch.nan, torch.tensor(T - 1)
    with torch.autocast("cpu"):
        y = layer(x, valid=valid)
    assert 0 < error(y, layer(x, valid=valid)) < 1e-5


def test_beside_its_inputs_a_call_saves_only_routes_and_the_products_of_gate_and_up():
    layer, x, saved = MoE(*weights(H, I, E), K), torch.randn(T, H, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        layer(x)
    own = {each.data_ptr() for each in (x, *layer.parameters())}
    assert sum(each.numel() for each in saved if each.data_ptr() not in own) <= T * (E + 2 * K + 2 * K * I)


def test_the_routes_are_those_of_the_forward_pass():
    """Balancing without a loss moves the selection bias between the two passes."""
    layer, x = everything(), torch.randn(T, H)

    def meddling(x):
        y = layer(x)
        layer.select_bias.copy_(torch.tensor([9.0, 9, 0, 0]))
        return y

    assert_same(gradients(layer, x), gradients(layer, x, meddling))


def test_each_tensor_alone_gets_the_same_gradient():
    for on_input in (False, True):
        layer, x = everything(weight_on_input=on_input), torch.randn(T, H)
        names, together = zip(*layer.named_parameters(), strict=True)
        expected = torch.autograd.grad(layer(x).square().sum(), together)
        for name, parameter, gradient in zip(names, together, expected, strict=True):
            layer.requires_grad_(False)
            parameter.requires_grad_()
            assert error(*torch.autograd.grad(layer(x).square().sum(), parameter), gradient) < 1e-6, name


def test_nan_in_padding_or_in_an_unchosen_expert_stays_there(backend):
    layer, x = everything(select_bias=torch.tensor([0, 0, 0, -9.0]), groups=None), torch.randn(T, H)
    valid = torch.tensor(4)
    expected = gradients(layer, x, valid=valid)
    x[4:] = layer.up.data[3] = layer.down.data[3] = layer.down_bias.data[3] = torch.nan
    assert_same(gradients(layer, x, valid=valid), expected)
    assert not expected["x"][4:].any() and not expected["up"][3].any()


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
def test_extreme_logits_have_finite_gradients(score):
    logits = torch.tensor([[-200.0, -201, -300, -torch.inf], [200, -200, 0, 1]], requires_grad=True)
    for renormalize in (False, True):
        (gradient,) = torch.autograd.grad(
            ops.route(logits, None, K, score, renormalize)[1][:, 0].sum(), logits
        )
        assert gradient.isfinite().all()


@pytest.mark.parametrize("lead", [(0,), (2, 0), (), (2, 3)])
def test_any_leading_dimensions(lead):
    layer, x = everything(), torch.randn(*lead, H)
    found, flat = gradients(layer, x), gradients(layer, x.reshape(-1, H))
    assert_same(found, flat | {"x": flat["x"].view_as(x)})
    assert found["up"].any() == bool(x.numel())


def test_chunks_and_batches(monkeypatch):
    layer, x, valid = everything(), torch.randn(50, H), torch.tensor(41)
    expected = gradients(layer, x, valid=valid)
    monkeypatch.setattr("fused_moe.reference.backward.experts._BATCH_ROWS", 3)
    with registry.override(chunk=12):
        assert_same(gradients(layer, x, valid=valid), expected)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_gate_and_up_cut_from_one_parameter(backend, interleaved, transposed):
    (router, *_, down), x = weights(H, I, E), torch.randn(T, H)
    stored = (randn(E, H, 2 * I) if transposed else randn(E, 2 * I, H)).requires_grad_()
    both, top = stored.mT if transposed else stored, (x @ router.T).topk(K)
    halves = (both[:, ::2], both[:, 1::2]) if interleaved else both.chunk(2, 1)
    y = dense(x, top.indices, top.values.softmax(-1), *halves, down)
    (expected,) = torch.autograd.grad(y.sum(), stored)
    cut, addresses = split(both, interleaved), []
    cut[0].register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    ops.moe(x, router, *cut, down, K).sum().backward()
    assert error(stored.grad, expected) < 1e-5
    assert addresses == [stored.grad.data_ptr()], "the gradient was copied"
    for y in (
        ops.moe(x, router, *halves, down, K),
        dense(x, top.indices, top.values.softmax(-1), *cut, down),
    ):
        assert error(*torch.autograd.grad(y.sum(), stored), expected) < 1e-5


@pytest.mark.parametrize("format", FORMATS)
def test_quantised_experts_pass_the_gradient_on(format):
    options = cases.every_option(128, 64, E) | {"select_bias": torch.tensor([0, -9.0, 0, -9]), "groups": None}
    layer = fused_moe.quantize(MoE(*weights(128, 64, E), K, **options), format).requires_grad_()
    x = torch.randn(T, 128)
    expected = gradients(fused_moe.dequantize(layer).requires_grad_(), x)
    found = gradients(layer, x)
    assert {"x", "router", "up_bias", "norm_weight"} < found.keys()
    assert_same(found, {name: expected[name] for name in found})


def test_a_trainable_scale_stays_fp32():
    layer = everything()
    before = layer.expert_scale.detach().clone()
    layer(torch.randn(T, H)).sum().backward()
    assert (
        torch.equal(layer.bfloat16().expert_scale, before) and layer.expert_scale.grad.dtype == torch.float32
    )


def test_double_backward_is_refused():
    x = torch.randn(T, H, requires_grad=True)
    with pytest.raises(NotImplementedError, match="double backward"):
        torch.autograd.grad(everything()(x).sum(), x, create_graph=True)


def test_forward_mode_is_refused():
    layer, x = MoE(*weights(H, I, E), K), torch.randn(T, H)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        layer(torch.autograd.forward_ad.make_dual(x, x))


def test_what_is_saved_for_the_backward_pass_has_no_gradient_itself():
    _, products = everything()(torch.randn(T, H), outputs=["products"])
    with pytest.raises(NotImplementedError, match="no backward pass for a call with products"):
        products.sum().backward()
