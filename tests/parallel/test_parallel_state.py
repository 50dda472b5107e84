"""Split layers under torch's checkpoints, clipping, optimisers and loss scaling, against one process."""

import copy
import io
import zlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from fused_moe import ExpertParallel, MoE, Placement, TensorParallel, parallel
from fused_moe.formats.packed import stack, unpack
from fused_moe.parallel.parts import Part
from tests.support import cases
from tests.support.ranks import on_ranks
from tests.support.split_layers import ODD, E, H, W, assert_same, make, quantized

KINDS = [ExpertParallel, TensorParallel]
EVERYWHERE = Placement(([*range(E)][::-1], [*range(E)]))  # a part has the whole's shape


def split(kind, layer, group):
    """On four ranks, the experts are placed oddly. On three they are in order, and uneven."""
    placement = {4: ODD, 2: EVERYWHERE}.get(dist.get_world_size(group))
    return kind(layer, group, placement) if kind is ExpertParallel else kind(layer, group)


def models(kind, group, seed=0):
    """A model in one process, and the same one split. Both also have an ordinary parameter."""
    torch.manual_seed(seed)
    whole = nn.Sequential(make("everything"), nn.Linear(H, H)).requires_grad_()
    return whole, nn.Sequential(split(kind, whole[0], group), copy.deepcopy(whole[1]))


def backward(model, group, scale=lambda loss: loss):
    x = torch.randn(12, H, generator=torch.Generator().manual_seed(5))
    spread = isinstance(model[0], ExpertParallel)
    if spread:
        x = x.chunk(dist.get_world_size(group))[dist.get_rank(group)]
    scale(model(x).sin().sum()).backward()
    for parameter in model[1].parameters() if spread else ():
        dist.all_reduce(parameter.grad, group=group)


def step(model, optimizer, group):
    backward(model, group)
    optimizer.step()
    optimizer.zero_grad()


def adam(model, **keywords):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-2, **keywords)


def assert_same_state(model, whole):
    """Also through a call, which reads the copies of an expert that no gather does."""
    ours, theirs = model.state_dict(), whole.state_dict()
    assert list(ours) == list(theirs)
    for name, tensor in ours.items():
        tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        torch.testing.assert_close(tensor, theirs[name], rtol=1e-4, atol=1e-5)
    x = torch.randn(16, H, generator=torch.Generator().manual_seed(6))
    torch.testing.assert_close(model(x), whole(x), rtol=1e-3, atol=1e-4)


def clips(group, kind):
    whole, model = models(kind, group)
    for foreach, order in ((False, 2), (True, 2), (None, 1), (True, torch.inf)):
        norms = []
        for each in (whole, model):
            each.zero_grad(set_to_none=order == 2)
            backward(each, group)
            norms.append(clip_grad_norm_(each.parameters(), 0.5, order, True, foreach))
            clip_grad_value_(each.parameters(), 0.1, foreach)
            torch.optim.SGD(each.parameters(), 0.1, foreach=foreach).step()
        assert norms[0] > 1 and type(norms[1]) is torch.Tensor
        torch.testing.assert_close(*norms, rtol=1e-4, atol=0)
        assert_same_state(model, whole)
    return model[0].router.detach().numpy()


@pytest.mark.parametrize("kind", KINDS)
def test_clipping_gives_one_processes_step_and_keeps_copies_equal(kind):
    first, *others = on_ranks(4, clips, kind)
    assert all((first == other).all() for other in others)


def clips_a_model(group, kind):
    whole, model = models(kind, group)
    for each in (whole, model):
        backward(each, group)
    expected = clip_grad_norm_(whole.parameters(), 0.5)
    torch.testing.assert_close(parallel.clip_grad_norm_(model, 0.5), expected, rtol=1e-4, atol=0)
    assert expected > 1
    assert_same(model[0].up.grad.full_tensor(), whole[0].up.grad)
    with pytest.raises(ValueError, match="takes the model; got generator"):
        parallel.clip_grad_norm_(model.parameters(), 0.5)


@pytest.mark.parametrize("kind", KINDS)
def test_our_clipping_takes_the_model(kind):
    on_ranks(3, clips_a_model, kind)


def scales(group, kind):
    for keywords in ({"foreach": False}, {"foreach": True}, {"fused": True}):
        whole, model = models(kind, group)
        for each in (whole, model):
            optimizer, scaler = adam(each, **keywords), torch.amp.GradScaler("cpu", 64.0)
            for overflows in (False, True, False):
                backward(each, group, scaler.scale)
                if overflows and (each is whole or dist.get_rank(group) == 1):
                    getattr(each[0], "local", each[0]).up.grad[0, 0, 0] = torch.inf
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            assert scaler.get_scale() == 32
        assert_same_state(model, whole)


@pytest.mark.parametrize("kind", KINDS)
def test_an_overflow_on_one_rank_skips_the_step_on_all(kind):
    on_ranks(4, scales, kind)


def saves(group, kind, folder):
    _, model = models(kind, group)
    step(model, optimizer := adam(model), group)
    state = dict(zip(("model", "optimizer"), states.get_state_dict(model, optimizer), strict=True))
    if kind is ExpertParallel:
        state = through_a_file(state)  # a part must still know where it lies
        dcp.save(state, checkpoint_id=folder, process_group=group)
    else:
        dcp.async_save(state, checkpoint_id=folder, process_group=group).result()


def resumes(group, kind, folder):
    whole, _ = models(kind, group)
    expected = adam(whole)
    for _ in range(2):
        step(whole, expected, group)
    for model in models(kind, group, seed=1):
        optimizer = adam(model)
        state = dict(zip(("model", "optimizer"), states.get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder, process_group=group)
        states.set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        step(model, optimizer, group)
        assert_same_state(model, whole)


@pytest.mark.parametrize("kind", KINDS)
def test_training_resumes_on_other_ranks_under_either_split_or_none(kind, tmp_path):
    on_ranks(4, saves, kind, tmp_path)
    for size, other in ((4, kind), (3, ExpertParallel), (2, ExpertParallel), (3, TensorParallel)):
        on_ranks(size, resumes, other, tmp_path)


def gathers(group, kind):
    for broadcast in (False, True):
        whole, model = models(kind, group)
        optimizers = adam(whole), adam(model)
        for each, optimizer in zip((whole, model), optimizers, strict=True):
            step(each, optimizer, group)
        options = states.StateDictOptions(full_state_dict=True)
        state, moments = states.get_state_dict(model, optimizers[1], options=options)
        torch.testing.assert_close(state, dict(whole.state_dict()), rtol=1e-4, atol=1e-5)
        _, other = models(kind, group, seed=1)
        options.broadcast_from_rank0 = broadcast
        if kind is ExpertParallel:
            with pytest.raises(ValueError, match="parts to be equal and in order"):
                states.set_model_state_dict(other, dict(state), options=options)
            other.load_state_dict(state)
        else:
            optimizer = adam(other)
            states.set_state_dict(
                other, optimizer, model_state_dict=state, optim_state_dict=moments, options=options
            )
            step(other, optimizer, group)
            step(whole, optimizers[0], group)
        assert_same_state(other, whole)


@pytest.mark.parametrize("kind", KINDS)
def test_a_full_state_dict(kind):
    on_ranks(4, gathers, kind)


def shares_scales():
    layer = quantized("int8 channel", 32)
    matrices = {name: each for name, each in layer.matrices.items() if not name.startswith("shared")}
    pieces = {name: [unpack(each[expert]) for expert in range(4)] for name, each in matrices.items()}
    return MoE(layer.router, *(stack(each, 4, "cpu", (2, 1)) for each in pieces.values()), 2)


def moves_quantized(group, kind, scheme, folder, does):
    def build(seed):
        torch.manual_seed(seed)
        return shares_scales() if scheme == "shared scales" else quantized(scheme, 384)

    whole, x = build(0), torch.randn(3, 64)
    if does == "saves":
        dcp.save(kind(whole, group).state_dict(), checkpoint_id=folder, process_group=group)
        return
    layer = nn.Sequential(kind(build(1), group))
    state = layer[0].state_dict()
    if does == "refuses":
        gathered = states.get_model_state_dict(layer, options=states.StateDictOptions(full_state_dict=True))
        (other := nn.Sequential(kind(build(2), group))).load_state_dict(gathered)
        assert_same(other(x), layer(x))
        with pytest.raises(dcp.CheckpointException, match="Missing key"):
            dcp.load(state, checkpoint_id=folder, process_group=group)
        with pytest.raises(ValueError, match=r"cannot be cut for this rank|not quantised as"):
            layer[0].load_state_dict(whole.state_dict())
        return
    dcp.load(state, checkpoint_id=folder, process_group=group)
    states.set_model_state_dict(layer, {f"0.{name}": each for name, each in state.items()})
    assert_same(layer(x), whole(x))
    assert len(states.get_model_state_dict(layer)) == len(state)


@pytest.mark.parametrize(
    ("kind", "scheme", "elsewhere"),
    [
        (ExpertParallel, "nvfp4", "loads"),
        (ExpertParallel, "shared scales", "refuses"),
        (ExpertParallel, "2 to 5 bits", "refuses"),
        (TensorParallel, "fp8 block", "loads"),
        (TensorParallel, "int8 channel", "loads"),
        (TensorParallel, "int4 96", "refuses"),  # on three ranks, only the first has gains
    ],
)
def test_quantized_checkpoints(kind, scheme, elsewhere, tmp_path):
    for size, does in ((2, "saves"), (2, "loads"), (3, elsewhere)):
        on_ranks(size, moves_quantized, kind, scheme, tmp_path, does)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def as_version_0_2(model, optimizer, group):
    """Plain local tensors, and a `part` that says whose they are."""
    layer, rank = model[0], dist.get_rank(group)
    experts = layer.placement.ranks[rank] if isinstance(layer, ExpertParallel) else ()
    state = {"0.part": torch.tensor([rank, dist.get_world_size(group), zlib.crc32(repr(experts).encode())])}
    state |= layer.local.state_dict(prefix="0.local.") | model[1].state_dict(prefix="1.")
    moments = copy.deepcopy(optimizer.state_dict())
    for each in moments["state"].values():
        each |= {name: value.to_local() for name, value in each.items() if isinstance(value, DTensor)}
    return state, moments


def resumes_its_own(group, kind):
    whole, model = models(kind, group)
    step(model, optimizer := adam(model), group)
    expected = adam(whole)
    for _ in range(2):
        step(whole, expected, group)
    for stored in ((model.state_dict(), optimizer.state_dict()), as_version_0_2(model, optimizer, group)):
        state, moments = through_a_file(stored)
        _, other = models(kind, group, seed=1)
        other.load_state_dict(state)
        (resumed := adam(other)).load_state_dict(moments)
        step(other, resumed, group)
        assert_same_state(other, whole)
        assert isinstance(resumed.state[other[0].up]["exp_avg"], DTensor)
        dist.broadcast_object_list(first := [state], group=group, group_src=0)
        if dist.get_rank(group):
            with pytest.raises(ValueError, match=r"given the (part of another rank|state_dict of rank 0)"):
                other.load_state_dict(first[0])
    _, other = models(kind, group)
    other.load_state_dict(whole.state_dict())
    (resumed := adam(other)).load_state_dict(copy.deepcopy(expected.state_dict()))
    if dist.get_world_size(group) > 2:
        step(other, resumed, group)
        step(whole, expected, group)
        assert_same_state(other, whole)
    elif dist.get_rank(group) == 0:
        with pytest.raises(ValueError, match="could be in its order or the layer's"):
            resumed.step()


@pytest.mark.parametrize(("size", "kind"), [(4, ExpertParallel), (2, ExpertParallel), (4, TensorParallel)])
def test_a_file_for_each_rank_of_this_version_or_the_last(size, kind):
    on_ranks(size, resumes_its_own, kind)


def changes(group, kind):
    whole, model = models(kind, group)
    optimizers = adam(whole, foreach=True), adam(model, foreach=True)
    model.half().float()
    whole.half().float()
    for each, optimizer in zip((whole, model), optimizers, strict=True):
        each[0].gate.requires_grad_(False)
        (each[0].up.square().sum() + each[0].down.norm()).backward()
        step(each, optimizer, group)
    assert_same_state(model, whole)
    assert model[0].local.gate.grad is None and not model.eval()[0].local.training

    with torch.device("meta"):
        empty = make("everything")
    for assign in (False, True):
        layer = split(kind, empty, group) if assign else split(kind, empty, group).to_empty(device="cpu")
        layer.load_state_dict(whole[0].state_dict(), assign=assign)
        assert_same_state(layer, whole[0])

    x, before = torch.randn(3, H), layer.up
    doubled = (torch.func.functional_call(each, {"up": each.up * 2}, x) for each in (layer, whole[0]))
    assert_same(*doubled)
    assert layer.up is before
    for refused, message in (
        (lambda: nn.utils.parametrizations.weight_norm(layer, "gate"), "split layer"),
        (lambda: setattr(layer, "up", nn.Parameter(whole[0].up.detach())), "would never train"),
        (lambda: setattr(layer, "top_k", 1), "would ignore top_k"),
        (lambda: layer.up.detach()[0].zero_(), "getitem cannot take a tensor of a split layer"),
        (lambda: whole.load_state_dict(model.state_dict()), "copy into a whole tensor"),
    ):
        with pytest.raises((ValueError, RuntimeError, AttributeError), match=message):
            refused()


@pytest.mark.parametrize("kind", KINDS)
def test_a_change_to_the_parameters_is_obeyed_or_refused(kind):
    on_ranks(4, changes, kind)


def calls_plainly(group, kind):
    layer, x = make("everything").requires_grad_(), torch.randn(4, H)
    parallel, call = kind(layer, group), {"max_tokens": 4} if kind is ExpertParallel else {}
    assert isinstance(parallel.up, DTensor) and isinstance(parallel.up, nn.Parameter)
    with mock.patch.object(Part, "__torch_function__", side_effect=AssertionError):
        parallel(x, **call).sum().backward()
    with torch.no_grad():
        assert_same(torch.compile(parallel, backend="aot_eager")(x, **call), layer(x))
    expected = (parallel.up - 0.5 * parallel.up.grad).full_tensor()
    torch.compile(torch.optim.SGD(parallel.parameters(), 0.5).step, backend="aot_eager")()
    assert_same(parallel.up.full_tensor(), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_call_meets_no_dtensor_and_compiles(kind):
    on_ranks(2, calls_plainly, kind)


def one_strided_element(group):
    def strided(value):
        return torch.full((1, 3), value)[:, 0]

    layer, x = MoE(*cases.weights(H, W, 1), 1, scale=strided(2.0)), torch.randn(1, H)
    routes = {"ids": strided(0)[:, None], "weights": strided(0.5)[:, None]}
    for kind in KINDS:
        assert_same(kind(layer, group)(x, **routes), layer(x, **routes))


def test_a_strided_tensor_of_one_element():
    on_ranks(2, one_strided_element)
