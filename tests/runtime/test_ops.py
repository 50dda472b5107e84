"""The ops and the module as torch sees them, and the errors for bad input."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import safetensors.torch
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import fused_moe
from fused_moe import Activation, Biases, Groups, MoE, Norm, Shared
from fused_moe.runtime.dispatch import run
from tests.support import cases
from tests.support.cases import weights

ops = torch.ops.fused_moe


def op_calls():
    x, (router, *experts) = torch.randn(2, 3, 32), weights(32, 16, 4)
    layer = MoE(router, *experts, 2, residual=1.0)
    names = " ".join(["x", *layer.tensors])
    return {
        "moe": (x, router, *experts, 2, "sigmoid", False, torch.rand(4), 2.0, "gelu"),
        "route": (x, router, 2),
        "experts": (x, torch.randint(4, (2, 3, 2)), torch.rand(2, 3, 2), *experts),
        "layer": ([x, *layer.tensors.values()], names, layer.options.to_json(), "y ids activations"),
    }


@pytest.mark.parametrize("name", ["moe", "route", "experts", "layer"])
def test_opcheck(backend, name):
    results = torch.library.opcheck(getattr(ops, name).default, op_calls()[name])
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiles_whole_once_for_every_token_count(compiler):
    parameters = weights(2880, 8, 4)
    layer = MoE(*parameters, 2, **cases.every_option(2880, 8, 4))

    def model(x):
        routed = ops.experts(x, *ops.route(x, parameters[0], 2), *parameters[1:])
        return layer(x) + routed + ops.moe(x, *parameters, 2, scale=2.5)

    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for tokens in (5, 3, 70):
        x = torch.randn(tokens, 2880)
        torch.testing.assert_close(compiled(x), model(x))
    assert counter.frame_count == 1


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)])
def test_modes_change_nothing(backend, mode):
    with mode():
        cases.check(torch.randn(3, 64), weights(), 2)


def test_threads(backend):
    layer, inputs = MoE(*weights(), 2), [torch.randn(tokens, 64) for tokens in (1, 3, 9, 3)]

    def call(x):
        with fused_moe.backend(backend):
            return layer(x)

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, list(pool.map(call, inputs)), map(layer, inputs)))


def test_the_module_is_ordinary(backend):
    x, layer = torch.randn(3, 64), MoE(*weights(), 2, **cases.every_option(64, 32, 8))
    other = MoE(*weights(), 2, **cases.every_option(64, 32, 8))
    other.load_state_dict(layer.state_dict())
    y = layer(x)
    for twin in (other, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(x), y)
    assert layer.num_parameters == sum(p.numel() for p in layer.parameters()) > 3 * 8 * 32 * 64
    assert layer.half().nbytes == 2 * layer.num_parameters + 2 * 8 * 4

    alive = weakref.ref(other.up.untyped_storage())
    del other
    gc.collect()
    assert alive() is None


def test_a_state_without_metadata_still_names_its_formats():
    x, floats = torch.randn(3, 64), MoE(*weights(), 2)
    source, other = (fused_moe.quantize(floats, scheme) for scheme in ("int8", "fp8-channel"))
    state = safetensors.torch.load(safetensors.torch.save(source.state_dict()))
    for load in (other.load_state_dict, floats.load_state_dict, partial(MoE.from_tensors, other.options)):
        with pytest.raises(ValueError, match="not quantised as the layer's are"):
            load(state)

    older = {name: tensor for name, tensor in state.items() if name != "packing"}
    twin = copy.deepcopy(source).to("meta").to_empty(device="cpu")
    assert torch.equal(twin.state_dict()["packing"], state["packing"])
    for mode, each in ((torch.inference_mode, state), (torch.no_grad, older)):
        with mode():
            twin.load_state_dict(each)
        assert torch.equal(twin(x), source(x))


def arguments(**changes):
    named = dict(zip(("router", "gate", "up", "down"), weights(), strict=True))
    return {"x": torch.randn(4, 64), **named, "top_k": 2} | changes


BAD_CALLS = [
    ("router", {"router": torch.zeros(7, 64)}),
    ("router", {"router": torch.zeros(8, 64).half()}),
    ("gate", {"gate": torch.zeros(8, 31, 64)}),
    ("down", {"down": torch.zeros(8, 32, 64)}),
    ("down", {"down": torch.zeros(64, 32)}),
    ("up", {"up": torch.zeros(8, 32, 64).bfloat16()}),
    ("up", {"up": torch.zeros(8, 32, 64, device="meta")}),
    ("x", {"x": torch.zeros(4, 63)}),
    ("x", {"x": torch.zeros(4, 64).double()}),
    ("x", {"x": torch.zeros(())}),
    ("x", {"x": torch.zeros(1, 64).expand(2**24 + 1, 64)}),
    ("top_k", {"top_k": 0}),
    ("top_k", {"top_k": 9}),
    ("top_k", {"top_k": 17}),
    ("score", {"score": "tanh"}),
    ("activation", {"activation": "swish"}),
    ("scale", {"scale": float("nan")}),
    ("select_bias", {"select_bias": torch.zeros(4)}),
]


@pytest.mark.parametrize(("name", "changes"), BAD_CALLS)
def test_a_bad_call_names_its_argument_and_the_next_works(name, changes):
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        ops.moe(**arguments(**changes))
    assert ops.moe(**arguments()).isfinite().all()


@pytest.mark.parametrize(
    ("name", "ids", "factors"),
    [
        ("ids", torch.zeros(4, 2), torch.zeros(4, 2)),
        ("ids", torch.zeros(3, 2).int(), torch.zeros(3, 2)),
        ("ids", torch.zeros(4, 0).int(), torch.zeros(4, 0)),
        ("weights", torch.zeros(4, 2).int(), torch.zeros(4, 3)),
    ],
)
def test_bad_routes(name, ids, factors):
    with pytest.raises(ValueError, match=name):
        ops.experts(torch.zeros(4, 64), ids, factors, *weights()[1:])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("up_bias", lambda: {"biases": Biases(up=torch.zeros(4, 32))}),
        ("biases", lambda: {"biases": torch.zeros(8)}),
        ("expert_scale", lambda: {"scale": torch.ones(4)}),
        ("groups", lambda: {"groups": Groups(3, 1)}),
        ("top_k", lambda: {"groups": Groups(8, 1)}),
        ("limit", lambda: {"activation": Activation(limit=-1)}),
        ("norm", lambda: {"norm": Norm(torch.ones(64), kind="batch")}),
        ("shared_down", lambda: {"shared": Shared(None, torch.zeros(5, 64), torch.zeros(5, 64))}),
        ("expert_map", lambda: {"expert_map": torch.zeros(8)}),
    ],
)
def test_a_bad_option_fails_at_construction(name, options):
    with pytest.raises(ValueError, match=name):
        MoE(*weights(), 2, **options())


def test_bad_module_calls():
    layer, x = MoE(*weights(), 2), torch.zeros(4, 64)
    for message, call in {
        "without weights": lambda: layer(x, ids=torch.zeros(4, 2).int()),
        "'normed'": lambda: layer(x, outputs=["normed"]),
        "outputs": lambda: layer(x, outputs="ids"),
        "each result once": lambda: layer(x, outputs=["y"]),
        "must include y": lambda: run(layer.options, {"x": x, **layer.tensors}, ["ids"]),
        "valid": lambda: layer(x, valid=torch.tensor([1, 2])),
        "valid must be a tensor": lambda: layer(x, valid=3),
        "no router": lambda: MoE(None, *weights()[1:], 2)(x),
        "1024 experts": lambda: MoE(*weights(2, 2, 1025), 2),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
