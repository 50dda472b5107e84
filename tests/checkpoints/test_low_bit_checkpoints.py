"""Narrow codes, tables, column orders and other labels, through `load` and `save`."""

import json

import numpy as np
import pytest
import torch

from fused_moe import load, save
from tests.support.quantized_files import BLOCK, random_words, weights_of, with_up

N, K = 32, 160


def stream(codes, bits):
    """Rows of codes as int32 words, low bits first."""
    single = (codes.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    padded = np.pad(single, ((0, 0), (0, -single.shape[1] % 32)))
    return torch.from_numpy(np.packbits(padded, 1, bitorder="little").view("<i4"))


def check(folder, config, *experts):
    """Each expert is its up matrix's tensors, and what they are worth."""
    second = {f"experts.1.up_proj.{suffix}": each for suffix, each in experts[-1][0].items()}
    expected = torch.stack([experts[0][1], experts[-1][1]]).float()
    layer = load(with_up(folder, *expected.shape[1:], config, experts[0][0], second), 0)
    save(layer, folder / "saved.safetensors")
    again = load(folder / "saved.safetensors")
    assert torch.equal(weights_of(layer, "up"), expected)
    assert again.options == layer.options
    assert all(torch.equal(each, again.tensors[name]) for name, each in layer.tensors.items())
    for source, index in ((folder, 0), (folder / "saved.safetensors", None)):
        part = load(source, index, experts=[1])
        assert (
            torch.equal(weights_of(part, "up"), expected[1:]) and part.tensors.keys() > layer.tensors.keys()
        )
    return layer


def gptq(bits=4, less=1, sym=False, shuffled=False, group=64):
    groups = (torch.randperm(K) if shuffled else torch.arange(K)) // group
    codes, scales = torch.randint(1 << bits, (N, K)), torch.rand(N, -(-K // group)).half()
    zeros = torch.full(scales.shape, 1 << bits - 1) if sym else torch.randint(1 << bits, scales.shape)
    parts = {"qweight": stream(codes, bits).T, "qzeros": stream((zeros - less).T, bits), "scales": scales.T}
    return parts | {"g_idx": groups.int()}, (codes - zeros[:, groups]) * scales.float()[:, groups]


def gptq_config(bits=4, **more):
    return {"quant_method": "gptq", "bits": bits, "group_size": 64, "sym": False, **more}


@pytest.mark.parametrize("sym", [True, False])
@pytest.mark.parametrize("bits", [2, 3])
def test_narrow_gptq(bits, sym, tmp_path):
    assert check(tmp_path, gptq_config(bits, sym=sym), gptq(bits, sym=sym)).spec.shape.format == f"uint{bits}"


@pytest.mark.parametrize(("bits", "first"), [(3, True), (4, True), (4, False), (8, True)])
def test_act_order(bits, first, tmp_path):
    experts = gptq(bits, shuffled=first), gptq(bits, shuffled=True)
    assert check(tmp_path, gptq_config(bits, desc_act=True), *experts).matrices["up"].format.order


def test_a_trivial_order_is_not_stored(tmp_path):
    assert not check(tmp_path, gptq_config(desc_act=True), gptq()).matrices["up"].format.order


def test_as_in_vllm_the_label_wins_over_zeros_and_groups(tmp_path):
    parts, expected = gptq(sym=True, less=0)
    parts["g_idx"] = parts["g_idx"].flip(0)
    check(tmp_path, gptq_config(sym=True, desc_act=False), (parts, expected))


@pytest.mark.parametrize(
    ("label", "less"),
    [
        ({"quant_method": "GPTQ"}, 1),
        ({"quant_method": "auto-round"}, 1),
        ({"quant_method": "auto-round", "packing_format": "auto_round:gptqmodel"}, 0),
        (
            {"quant_method": "auto-round", "bits": 2, "extra_config": {"a": {"bits": 16}, "up": {"bits": 4}}},
            1,
        ),
    ],
)
def test_other_labels(label, less, tmp_path):
    check(tmp_path, gptq_config(**label), gptq(less=less))


@pytest.mark.parametrize("label", [{"quant_method": "fp8", "expert_dtype": "fp4"}, {"quant_method": "mxfp4"}])
def test_mxfp4_under_other_labels(label, tmp_path):
    codes, exponents = torch.randint(16, (N, K)), torch.randint(120, 130, (N, K // 32), dtype=torch.uint8)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - codes // 8 * 2)
    parts = {"weight": stream(codes, 4).view(torch.int8), "scale": exponents.view(torch.float8_e8m0fnu)}
    check(tmp_path, label, (parts, values * 2.0 ** (exponents.int() - 127).repeat_interleave(32, 1)))


@pytest.mark.parametrize(("bits", "actorder"), [(2, None), (3, "group"), (4, "group"), (5, None), (6, None)])
def test_compressed_tensors(bits, actorder, tmp_path):
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    codes, zeros = (torch.randint(1 << bits, (21, k)).char() - (1 << bits - 1) for k in (K, K // 32))
    groups, scales = (torch.randperm(K) if actorder else torch.arange(K)) // 32, torch.rand(21, K // 32)
    parts = {"weight_packed": helpers.pack_to_int32(codes, bits), "weight_scale": scales}
    parts |= {"weight_zero_point": helpers.pack_to_int32(zeros, bits, 0), "weight_g_idx": groups.int()}
    weights = {
        "num_bits": bits,
        "strategy": "group",
        "group_size": 32,
        "symmetric": False,
        "actorder": actorder,
    }
    config = {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}
    check(tmp_path, config, (parts, (codes - zeros[:, groups]) * scales[:, groups]))


BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True}


def bitsandbytes(kind="nf4", nested=True, size=(N, K), storage=torch.uint8):
    bnb = pytest.importorskip("bitsandbytes.functional")
    codes, state = bnb.quantize_4bit(
        torch.randn(size), blocksize=64, compress_statistics=nested, quant_type=kind, quant_storage=storage
    )
    parts = {f"weight.{name}": each for name, each in state.as_dict(packed=True).items()}
    return parts | {"weight": codes}, bnb.dequantize_4bit(codes, state)


@pytest.mark.parametrize(
    ("kind", "nested", "size", "storage"),
    [
        ("nf4", False, (N, 128), torch.uint8),
        ("nf4", True, (130, 192), torch.bfloat16),
        ("fp4", True, (N, 128), torch.uint8),
        ("fp4", False, (N, K), torch.uint8),  # its blocks run on into the next row
    ],
)
def test_bitsandbytes(kind, nested, size, storage, tmp_path):
    check(tmp_path, BNB, *(bitsandbytes(kind, nested, size, storage) for _ in range(2)))


EXL2 = {"quant_method": "exl2", "bits": 3.5}


def exl2(*groups, n=40):
    """From (bits, columns) of each group. As ExLlamaV2's `reconstruct`, but for its last rounding."""
    padded, order = -(-n // 32) * 32, torch.randperm(K)
    roots, peaks = torch.randint(16, (len(groups), padded)), torch.rand(len(groups)).half()
    words, table, stored = [], [], []
    for (bits, columns), root, peak in zip(groups, roots, peaks, strict=True):
        codes = torch.randint(1 << bits, (padded, columns))
        table += [bits, sum(map(len, words))]
        words.append(stream(codes, bits).T)
        stored.append((codes - (1 << bits - 1)) * (((root + 1) ** 2).half() * (peak / 256)).float()[:, None])
    expected = torch.empty(n, K)
    expected[:, order] = torch.cat(stored, 1)[:n]
    parts = {"q_weight": torch.cat(words), "q_scale": stream(roots, 4), "q_scale_max": peaks}
    return parts | {"q_groups": torch.tensor(table).short(), "q_invperm": order.argsort().int()}, expected


@pytest.mark.parametrize(
    ("first", "second", "widths"),
    [
        ([(3, 32), (2, 64), (2, 64)], [(3, 128), (3, 32)], ()),
        ([(8, 32), (6, 32), (5, 96)], [(4, 32), (3, 128)], (8, 4)),
    ],
)
def test_exl2(first, second, widths, tmp_path):
    assert check(tmp_path, EXL2, exl2(*first), exl2(*second)).matrices["up"].format.widths == widths


def state(**fields):
    return torch.tensor(list(json.dumps({"blocksize": 64, "shape": [N, K], **fields}).encode())).byte()


STATE = "weight.quant_state.bitsandbytes__nf4"


@pytest.mark.parametrize(
    ("kind", "suffix", "tensor", "message"),
    [
        ("gptq", "g_idx", torch.arange(K) % 2, "does not put 64 columns in each group"),
        ("bnb", STATE, state(shape=[K, N]), "gives the shape"),
        ("bnb", STATE, state(blocksize=0), "is no state"),
        ("bnb", STATE, torch.zeros(5000, dtype=torch.uint8), "the limit is"),
        ("bnb", "weight.nested_absmax", torch.ones(3), "has 12 bytes, but should have 4"),
        ("bnb", "weight.quant_map", torch.full((16,), torch.nan), "largest magnitude"),
        ("exl2", "q_invperm", torch.zeros(K).int(), "each of the 160 columns once"),
        ("exl2", "q_groups", torch.tensor([7, 0]).short(), "widths among"),
        ("exl2", "q_groups", torch.tensor([4, 0, 4, 3]).short(), "multiples of 32"),
        ("exl2", "q_weight", random_words(3, 32), r"makes it \[20, 32\]"),
    ],
)
def test_a_wrong_tensor_is_named(kind, suffix, tensor, message, tmp_path):
    config, make = {
        "gptq": (gptq_config(), gptq),
        "bnb": (BNB, bitsandbytes),
        "exl2": (EXL2, lambda: exl2((4, K), n=N)),
    }[kind]
    with pytest.raises(ValueError, match=message) as caught:
        load(with_up(tmp_path, N, K, config, make()[0], {(name := f"experts.1.up_proj.{suffix}"): tensor}), 0)
    assert BLOCK + name in str(caught.value)
