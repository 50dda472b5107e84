"""`load(experts=...)` and `ExpertParallel.load` against the whole layer, for every kind of source."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fused_moe
from fused_moe import ExpertParallel, Placement, load
from fused_moe.checkpoints.safetensors.reader import Reader
from fused_moe.checkpoints.subset import choose
from fused_moe.core.roles import PARAMETERS
from fused_moe.formats.packed import Packed, unpack
from tests.support import cases
from tests.support.gguf_files import DOWN, GATE, ROUTER, UP, noise, tensors_of, write
from tests.support.quantized_files import fp8_twins
from tests.support.ranks import on_ranks
from tests.support.tiny_models import error, tiny_model

PER_EXPERT = ("gate", "up", "down", "gate_bias", "up_bias", "down_bias")
UNEVEN = Placement(((6, 0, 3), (2, 7, 0, 1, 4), (), (5, 0, 7)))  # with copies, and a rank that holds nothing


def full_layer():
    return fused_moe.MoE(*cases.weights(48, 40, 8), 3, **cases.every_option(48, 40, 8))


def batch(group, hidden=48, dtype=torch.float32):
    """This rank's tokens. Every rank draws them all, which keeps their generators in step."""
    return [torch.randn(count, hidden).to(dtype) for count in (5, 2, 9, 1)][dist.get_rank(group)]


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype and error(actual, expected) <= cases.TOLERANCE[expected.dtype]


def dense(layer, name):
    held = (layer.tensors | layer.matrices)[name]
    return unpack(held).dequantize() if isinstance(held, Packed) else held


def assert_subset(source, experts, index=1):
    whole, part = load(source, index), load(source, index, experts=experts)
    assert part.tensors.keys() == whole.tensors.keys() | {"expert_map"}
    routed = range(whole.spec.routed)
    assert part.expert_map.tolist() == [experts.index(each) if each in experts else -1 for each in routed]
    for name in whole.tensors.keys() & PARAMETERS:
        expected = dense(whole, name)
        assert torch.equal(dense(part, name), expected[experts] if name in PER_EXPERT else expected), name
    return part, whole


def gguf_file(folder, tensors, experts):
    return write(folder / "model.gguf", "llama", {"expert_count": experts, "expert_used_count": 2}, tensors)


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize("model_type", ["deepseek_v3", "gpt_oss", "dbrx", "granitemoe"])
def test_safetensors(model_type, original, tmp_path):
    for source in fp8_twins(tiny_model(model_type), tmp_path, (16, 16), save_original_format=original):
        assert_subset(source, [3, 0, 2])


@pytest.mark.parametrize("format", [None, "int4", "mxfp4"])
def test_a_saved_layer_and_a_saved_subset(format, tmp_path):
    layer, path = full_layer(), tmp_path / "layer.safetensors"
    fused_moe.save(fused_moe.quantize(layer, format) if format else layer, path)
    part, whole = assert_subset(path, [7, 2, 4], None)
    fused_moe.save(part, path)
    again = load(path, experts=[4, 7])
    assert again.expert_map.tolist() == [-1] * 4 + [0, -1, -1, 1]
    assert torch.equal(dense(again, "down"), dense(whole, "down")[[4, 7]])
    with pytest.raises(ValueError, match=r"does not hold the experts \[1\]"):
        load(path, experts=[2, 1])


@pytest.mark.parametrize("kind", ["F16", "Q4_0"])
@pytest.mark.parametrize("axis", [0, 1, 2, "apart"])
def test_gguf(axis, kind, tmp_path):
    sizes, tensors = {GATE: (32, 96), UP: (32, 96), DOWN: (96, 32)}, {ROUTER: noise("F32", 64, 96)}
    for name, size in sizes.items():
        if axis == "apart":
            tensors |= {name.replace("_exps", f".{expert}"): noise(kind, *size) for expert in range(64)}
        else:
            tensors[name] = noise(kind, *size[:axis], 64, *size[axis:])
    tensors[UP.replace("weight", "bias")] = noise("F32", 64, 32)
    assert_subset(gguf_file(tmp_path, tensors, 64), [40, 41, 3, 63, 0])


def test_experts_that_share_their_scales_go_on_sharing_them(backend, tmp_path):
    sizes = {GATE: (16, 48), UP: (16, 48), DOWN: (48, 16)}
    tensors = {name: noise("Q4_0", *size, 64) for name, size in sizes.items()}
    source, experts = gguf_file(tmp_path, tensors | {ROUTER: noise("F32", 64, 48)}, 64), [*range(24, 44)]
    part, whole = assert_subset(source, experts)
    taken = choose(experts, 64).take(whole.matrices["up"])
    assert taken.format == part.matrices["up"].format and taken.format.experts == 8
    assert all(torch.equal(plane, part.matrices["up"].planes[name]) for name, plane in taken.planes.items())
    device = torch.get_default_device()
    x, routes = (
        torch.randn(2, 48).bfloat16(),
        {"ids": torch.tensor([[24, 43], [32, 31]]), "weights": torch.rand(2, 2)},
    )
    assert_same(part.to(device)(x, **routes), whole.to(device)(x, **routes))


@pytest.mark.parametrize("experts", [[8], [-1], [1, 1], [0.0], 3, "01"], ids=repr)
def test_a_bad_list_of_experts(experts, tmp_path):
    fused_moe.save(full_layer(), tmp_path / "layer.safetensors")
    with pytest.raises(
        ValueError, match=r"experts (must list integers from 0 to 7|may name each expert once)"
    ):
        load(tmp_path / "layer.safetensors", experts=experts)


def loads_its_own(group, source, index, placement):
    whole = load(source, index, dtype=torch.float32)
    sizes, piece = [], Reader.piece

    def counted(*arguments):
        sizes.append((result := piece(*arguments)).nbytes)
        return result

    with mock.patch.object(Reader, "piece", counted):
        parallel = ExpertParallel.load(source, index, group=group, placement=placement, dtype=torch.float32)
    x = batch(group, whole.spec.shape.hidden)
    assert_same(parallel(x), whole(x))
    return sum(sizes)


def test_each_rank_reads_only_its_own(tmp_path):
    router, *experts = cases.weights(48, 40, 8)
    fused_moe.save(fused_moe.MoE(router, *experts, 2), path := tmp_path / "layer.safetensors")
    one = sum(matrices[0].nbytes for matrices in experts)
    assert on_ranks(4, loads_its_own, path, None, UNEVEN) == [router.nbytes + one * n for n in (3, 5, 1, 3)]


def test_ranks_load_from_a_model_and_from_gguf(tmp_path):
    fp8, _ = fp8_twins(tiny_model("deepseek_v3"), tmp_path, (16, 16))
    on_ranks(3, loads_its_own, fp8, 1, None)
    on_ranks(2, loads_its_own, gguf_file(tmp_path, tensors_of(), 4), 1, Placement(((3, 1, 0), (2, 1))))


def saves_and_resumes(group, folder):
    layer, x, path = full_layer(), batch(group), folder / f"rank{dist.get_rank(group)}.safetensors"
    fused_moe.save(ExpertParallel(layer, group, UNEVEN).local, path)
    assert_same(ExpertParallel.load(path, group=group, placement=UNEVEN)(x), layer(x))
    with pytest.raises((FileNotFoundError, ValueError), match="absent"):
        ExpertParallel.load(
            folder / "absent" if dist.get_rank(group) == 2 else path, group=group, placement=UNEVEN
        )


def test_ranks_save_their_parts_and_one_missing_file_fails_them_all(tmp_path):
    on_ranks(4, saves_and_resumes, tmp_path)


def granite_matches(group, name):
    whole, x = load(name, 12), batch(group, 1024, torch.bfloat16)
    parallel = ExpertParallel.load(name, 12, group=group)
    assert parallel.local.nbytes < 0.26 * whole.nbytes
    assert_same(parallel(x), whole(x))
    x = torch.randn(8, 1024).bfloat16()
    assert_same(fused_moe.TensorParallel(whole, group)(x), whole(x))


@pytest.mark.slow
def test_granite():
    on_ranks(4, granite_matches, "ibm-granite/granite-3.1-1b-a400m-instruct")
