"""Each rank's gradients against those of the layer in one process, on all the ranks' tokens."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch.nn.parallel import DistributedDataParallel

import fused_moe
from fused_moe import ExpertParallel, TensorParallel
from tests.support.ranks import on_ranks
from tests.support.split_layers import ODD, TOKENS, H, K, assert_same, make

PER_EXPERT = ("gate", "up", "down", "gate_bias", "up_bias", "down_bias")
WIDTH = {"gate": 1, "up": 1, "down": 2, "gate_bias": 1, "up_bias": 1}
WIDTH |= {"shared_gate": 0, "shared_up": 0, "shared_down": 1}


def loss(layer, x, **call):
    """Through two layers, and through the logits as a balancing loss is."""
    y, logits = layer(x, outputs=["logits"], **call)
    return layer(x + y, **call).float().sin().sum() + logits.square().sum()


def trained(layer):
    return {name: each.grad for name, each in layer.named_parameters() if each.requires_grad}


def assert_expert_gradients(parallel, layer):
    held = list(parallel.placement.ranks[parallel.rank])
    assert trained(layer).keys() == trained(parallel.local).keys()
    for name, expected in trained(layer).items():
        if name in PER_EXPERT:
            expected = expected[held] if held else torch.zeros_like(expected[:1])
        assert_same(trained(parallel.local)[name].contiguous(), expected.contiguous())


def experts_match(group, options, placement, max_tokens):
    layer, rank = make(options).requires_grad_(), dist.get_rank(group)
    parallel = ExpertParallel(layer, group, placement)
    for _ in range(2):  # gradients accumulate
        batches = [
            torch.randn(count, H, requires_grad=True) for count in TOKENS[: dist.get_world_size(group)]
        ]
        x = batches[rank].detach().requires_grad_()
        loss(layer, torch.cat(batches)).backward()
        loss(parallel, x, max_tokens=max_tokens).backward()
        assert_same(x.grad, batches[rank].grad)
    assert_expert_gradients(parallel, layer)
    return {name: gradient.numpy() for name, gradient in trained(parallel.local).items()}


@pytest.mark.parametrize("max_tokens", [None, 10])
@pytest.mark.parametrize("options", ["plain", "everything", "weight on input"])
@pytest.mark.parametrize(("size", "placement"), [(3, None), (4, ODD)])
def test_experts(size, placement, options, max_tokens):
    ranks = on_ranks(size, experts_match, options, placement, max_tokens)
    # Copies that differed in one bit would drift apart in training.
    assert all((each["router"] == ranks[0]["router"]).all() for each in ranks)
    if placement:
        assert (ranks[0]["up"][1] == ranks[1]["up"][2]).all() and (
            ranks[0]["up"][1] == ranks[3]["up"][1]
        ).all()


def partly_frozen(group, name):
    layer, rank = make("everything"), dist.get_rank(group)
    getattr(layer, name).requires_grad_()
    parallel, sliced = ExpertParallel(layer, group, ODD), TensorParallel(layer, group)
    x = torch.randn(sum(TOKENS), H)
    for each, tokens in ((layer, x), (parallel, x.split(TOKENS)[rank]), (sliced, x)):
        each(tokens).sin().sum().backward()
    assert_expert_gradients(parallel, layer)
    assert_slice_gradients(sliced, layer, group)


@pytest.mark.parametrize("name", ["router", "up", "down_bias", "shared_down", "norm_weight"])
def test_one_parameter_trains(name):
    on_ranks(4, partly_frozen, name)


def one_input_needs_it(group):
    layer = fused_moe.quantize(make(), "int8")
    x = torch.randn(3, H, requires_grad=dist.get_rank(group) == 0)
    ExpertParallel(layer, group)(x).sin().sum().backward()
    if x.requires_grad:
        assert_same(x.grad, torch.autograd.grad(layer(x).sin().sum(), x)[0])


def test_frozen_experts_serve_the_one_rank_that_wants_a_gradient():
    on_ranks(3, one_input_needs_it)


def given_routes(group, kind):
    layer = make("everything")
    parallel = kind(layer, group)
    x, weights = torch.randn(5, H, requires_grad=True), torch.rand(5, K, requires_grad=True)
    call = {"ids": torch.randint(-1, 9, (5, K)), "weights": weights, "valid": torch.tensor(4)}
    ours, theirs = (
        torch.autograd.grad(each(x, **call).sin().sum(), (x, weights)) for each in (parallel, layer)
    )
    for actual, expected in zip(ours, theirs, strict=True):
        assert_same(actual.contiguous(), expected.contiguous())


@pytest.mark.parametrize("kind", [ExpertParallel, TensorParallel])
def test_given_routes_and_padding(kind):
    on_ranks(2, given_routes, kind)


def assert_slice_gradients(parallel, layer, group):
    for name, expected in trained(layer).items():
        parts = [None] * dist.get_world_size(group)
        dist.all_gather_object(parts, trained(parallel.local)[name], group)
        for actual in [torch.cat(parts, WIDTH[name])] if name in WIDTH else parts:
            assert_same(actual.contiguous(), expected.contiguous())


def slices_match(group, options):
    layer = make(options).requires_grad_()
    parallel, x = TensorParallel(layer, group), torch.randn(6, H, requires_grad=True)
    loss(parallel, ours := x.detach().requires_grad_()).backward()
    loss(layer, x).backward()
    assert_same(ours.grad, x.grad)
    assert_slice_gradients(parallel, layer, group)


@pytest.mark.parametrize("options", ["plain", "everything", "weight on input"])
def test_slices(options):
    on_ranks(3, slices_match, options)


def autocasts(group, kind, options):
    layer = make(options).requires_grad_()
    parallel, x = kind(layer, group), torch.randn(16, H, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        results = [each(x) for each in (parallel, layer)]
    assert results[0].dtype == results[1].dtype
    gradients = [torch.autograd.grad(y.sum(), x)[0] for y in results]
    for actual, expected in (results, gradients):
        assert_same(actual.bfloat16(), expected.bfloat16())


@pytest.mark.parametrize("options", ["plain", "everything"])
@pytest.mark.parametrize("kind", [ExpertParallel, TensorParallel])
def test_autocast(kind, options):
    on_ranks(2, autocasts, kind, options)


def data_parallel(group):
    """As docs/parallel.md has it."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    whole = torch.nn.Sequential(torch.nn.Linear(H, H), make("everything")).requires_grad_()
    model = torch.nn.Sequential(copy.deepcopy(whole[0]), ExpertParallel(whole[1], group))
    names = [f"1.{name}" for name in model[1].state_dict()]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    x = torch.randn(size, 4, H)
    wrapped = DistributedDataParallel(model, process_group=group)
    wrapped(x[rank]).sin().sum().backward()
    for parameter in model[1].parameters():
        parameter.grad /= size
    (whole(x).sin().sum() / size).backward()
    assert_same(model[0].weight.grad, whole[0].weight.grad)
    assert_expert_gradients(model[1], whole[1])


def test_inside_a_data_parallel_model():
    on_ranks(2, data_parallel)


def checkpointed(group):
    parallel = ExpertParallel(make("everything").requires_grad_(), group, ODD)
    x = torch.randn(TOKENS[dist.get_rank(group)], H, requires_grad=True)
    wanted = [x, *parallel.parameters()]
    again = torch.utils.checkpoint.checkpoint(parallel, x, use_reentrant=False)
    gradients = [torch.autograd.grad(y.sin().sum(), wanted) for y in (again, parallel(x))]
    assert all(map(torch.equal, *gradients))
    assert [each.shape for each in gradients[0]] == [each.shape for each in wanted]


def test_activation_checkpointing():
    on_ranks(4, checkpointed)
