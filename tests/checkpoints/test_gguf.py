"""`load` on GGUF files: layouts, parts and faults."""

import struct
import sys
import time

import numpy as np
import pytest
import torch

import fused_moe
from fused_moe import load
from fused_moe.checkpoints import read_shape
from fused_moe.checkpoints.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES
from fused_moe.checkpoints.gguf.container import read_header
from fused_moe.checkpoints.gguf.parts import is_gguf
from tests.support.gguf_files import (
    DOWN,
    GATE,
    ROUTER,
    UP,
    Type,
    decode,
    encode,
    finish,
    gguf,
    noise,
    tensors_of,
    weights,
    write,
)
from tests.support.peak_memory import peak_over_layer

KINDS = [*FLOAT_TYPES, *BLOCK_TYPES]


@pytest.fixture
def save(tmp_path):
    def save(tensors, experts=4, name="model.gguf", architecture="llama", metadata=(), **options):
        metadata = {"expert_count": experts, "expert_used_count": 2} | dict(metadata)
        return write(tmp_path / name, architecture, metadata, tensors, **options)

    return save


def assert_holds(layer, tensors, axis=0):
    for role, name in (("gate", GATE), ("up", UP), ("down", DOWN)):
        assert torch.equal(weights(layer, role), decode(tensors[name]).movedim(axis, 0))


def assert_computes(layer, tensors, axis=0, bound=1e-5):
    experts = (decode(tensors[name]).movedim(axis, 0) for name in (GATE, UP, DOWN))
    router = decode(tensors[ROUTER])
    x = torch.randn(3, router.shape[1]).to(layer.dtype)
    actual = layer(x).cpu()
    with fused_moe.backend("torch"):
        expected = fused_moe.MoE(router, *experts, 2)(x.cpu().float())
    assert (actual - expected).norm() < bound * expected.norm()


@pytest.mark.parametrize("index", range(len(KINDS)), ids=KINDS)
def test_each_matrix_and_the_router_have_their_own_type(index, save):
    *kinds, router = (KINDS[(index + step) % len(KINDS)] for step in (0, 1, 5, 7))
    tensors = tensors_of(kinds, hidden=512, width=256, router=router)
    path = save(tensors)
    layer = load(path, 1, dtype=torch.float32)
    assert_holds(layer, tensors)
    assert torch.equal(layer.router, decode(tensors[ROUTER]))
    assert_computes(layer, tensors)
    assert read_shape(path) == load(path, 1).spec.shape


def test_the_kernel_runs_a_file_of_mixed_types(save, kernel):
    tensors = tensors_of(("Q4_K", "Q6_K", "Q5_0"), hidden=256, width=96, router="Q8_0")
    layer = load(save(tensors), 1, dtype=torch.float16, device=torch.get_default_device())
    assert_computes(layer, tensors, bound=5e-3)


@pytest.mark.parametrize(
    "kind", ["F32", "BF16", "Q8_0", "Q4_1", "Q5_0", "Q2_K", "Q6_K", "MXFP4", "IQ4_NL", "IQ2_XS"]
)
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("merged", [False, True])
def test_any_expert_axis_and_merged_gate_up(kind, axis, merged, save):
    block = BLOCK_TYPES[kind].values if kind in BLOCK_TYPES else 8
    experts, hidden, width = (2 * block, 6, 4) if axis == 2 else (3, 2 * block, block)

    def stored(*matrix):
        return noise(kind, *matrix[:axis], experts, *matrix[axis:])

    tensors = {GATE: stored(width, hidden), UP: stored(width, hidden), DOWN: stored(hidden, width)}
    written = tensors = tensors | {ROUTER: noise("F32", experts, hidden)}
    if merged:
        both = np.concatenate([tensors[GATE][0], tensors[UP][0]], int(axis == 0)), Type[kind]
        written = {"blk.1.ffn_gate_up_exps.weight": both, DOWN: tensors[DOWN], ROUTER: tensors[ROUTER]}
    layer = load(save(written, experts), 1, dtype=torch.float32)
    assert_holds(layer, tensors, axis)
    assert_computes(layer, tensors, axis)


@pytest.mark.parametrize(
    ("kind", "experts"), [("Q8_0", 32), ("Q4_1", 64), ("MXFP4", 64), ("Q4_K", 256), ("Q6_K", 512)]
)
def test_blocks_across_experts_stay_packed(kind, experts, save, backend, tmp_path):
    sizes = {GATE: (128, 192), UP: (128, 192), DOWN: (192, 128)}
    tensors = {name: noise(kind, *size, experts) for name, size in sizes.items()}
    tensors[ROUTER] = noise("F32", experts, 192)
    layer = load(save(tensors, experts), 1, dtype=torch.float16, device=torch.get_default_device())
    assert_computes(layer, tensors, 2, bound=5e-3)
    assert layer.matrices["up"].nbytes <= 1.1 * tensors[UP][0].nbytes
    if backend == "torch" and experts == 64:
        fused_moe.save(layer, tmp_path / "layer.safetensors")
        again = load(tmp_path / "layer.safetensors")
        assert_holds(again, tensors, 2)
        assert again.nbytes == layer.nbytes


def test_blocks_across_experts_in_several_bands_and_any_order(save, monkeypatch):
    monkeypatch.setattr("fused_moe.checkpoints.gguf.stored._WEIGHTS_AT_ONCE", 5 * 96)
    tensors = {GATE: noise("Q5_1", 4, 6, 96), UP: noise("Q4_0", 4, 6, 96), DOWN: noise("MXFP4", 6, 4, 96)}
    kept = [70, 33, 95, 34]
    layer = load(save(tensors | {ROUTER: noise("F32", 96, 6)}, 96), 1, experts=kept)
    for role, name in (("gate", GATE), ("up", UP), ("down", DOWN)):
        assert torch.equal(weights(layer, role), decode(tensors[name]).movedim(2, 0)[kept])


def test_the_slowest_axis_that_fits_is_the_experts(save):
    cube = tensors_of(experts=32, hidden=32, width=32)
    assert_holds(load(save(cube, 32), 1), cube)
    # The slowest axis of up has 32 places too, but only the fastest leaves [I, H].
    last = {GATE: noise("F32", 32, 64, 32), UP: noise("F32", 32, 64, 32), DOWN: noise("F32", 64, 32, 32)}
    layer = load(save(last | {ROUTER: noise("F32", 32, 64)}, 32), 1)
    assert torch.equal(layer.up, decode(last[UP]).movedim(2, 0))
    assert torch.equal(layer.down, decode(last[DOWN]).movedim(1, 0))


def test_merged_biases_and_a_merged_shared_expert(save):
    tensors = tensors_of()
    both, bias = noise("Q4_0", 4, 64, 64), noise("F32", 4, 64)
    shared, shared_down = noise("Q5_0", 192, 64), noise("F16", 64, 96)
    merged = {"gate_up_exps.weight": both, "gate_up_exps.bias": bias}
    merged |= {"gate_up_shexp.weight": shared, "down_shexp.weight": shared_down}
    del tensors[GATE], tensors[UP]
    layer = load(save(tensors | {f"blk.1.ffn_{n}": t for n, t in merged.items()}), 1, dtype=torch.float16)
    assert torch.equal(torch.cat((layer.gate_bias, layer.up_bias), 1), decode(bias))
    assert torch.equal(torch.cat([weights(layer, f"shared_{n}") for n in ("gate", "up")]), decode(shared))
    assert torch.equal(weights(layer, "shared_down"), decode(shared_down))


def test_the_first_mixtral_files_have_a_tensor_for_each_expert(save):
    tensors = tensors_of(("Q4_0", "Q4_0", "F32"))
    apart = {
        name.replace("_exps", f".{expert}"): (tensors[name][0][expert], tensors[name][1])
        for name in (GATE, UP, DOWN)
        for expert in range(4)
    } | {ROUTER: tensors[ROUTER]}
    assert_holds(load(save(apart), 1, dtype=torch.float32), tensors)
    with pytest.raises(ValueError, match=r"blk.1.ffn_up.2.weight is Q8_0, but blk.1.ffn_up.0.weight is Q4_0"):
        load(save(apart | {"blk.1.ffn_up.2.weight": noise("Q8_0", 32, 64)}), 1)


@pytest.mark.parametrize(
    ("kinds", "dtype"),
    [
        (("F16", "F16", "F16"), torch.float16),
        (("BF16", "BF16", "BF16"), torch.bfloat16),
        (("F16", "F16", "BF16"), torch.float32),
        (("Q8_0", "Q4_0", "F32"), torch.bfloat16),
    ],
)
def test_the_default_dtype(kinds, dtype, save):
    layer = load(save(tensors_of(kinds)), 1)
    assert layer(torch.randn(2, 64, dtype=dtype)).dtype == dtype


def test_float_gate_and_up_can_be_woven(save):
    tensors = tensors_of(("F16", "F32", "Q8_0"))
    layer = load(save(tensors), 1, dtype=torch.float32)
    assert_holds(layer, tensors)
    assert fused_moe.core.views.rows_apart(layer.gate, layer.up)


def test_a_router_is_narrowed_only_if_that_loses_nothing(save):
    tensors = tensors_of()
    assert load(save(tensors), 1).router.dtype == torch.float32
    widened = encode(decode(tensors[ROUTER]).bfloat16().float())
    assert load(save(tensors | {ROUTER: widened}), 1).router.dtype == torch.bfloat16


def test_a_layer_outlives_its_file_and_saves_exactly(save, tmp_path):
    tensors = tensors_of(("Q4_K", "Q8_0", "MXFP4"), hidden=256)
    path = save(tensors)
    layer = load(path, 1)
    path.write_bytes(bytes(path.stat().st_size))
    fused_moe.save(layer, tmp_path / "layer.safetensors")
    assert_holds(load(tmp_path / "layer.safetensors"), tensors)


@pytest.fixture
def split(save, tmp_path):
    tensors = tensors_of()
    save(tensors, name="a [b] {c} \\1.gguf", split_max_tensors=2, small_first_shard=True)
    return tensors, sorted(tmp_path.iterdir())


def test_a_split_model_opens_from_any_part_or_its_folder(split, tmp_path):
    tensors, parts = split
    assert len(parts) == 4
    for beside in ("mmproj-F16.gguf", "imatrix_unsloth.gguf", "._model.gguf", "config.json"):
        (tmp_path / beside).touch()
    for source in (*parts, str(tmp_path)):
        assert_holds(load(source, 1), tensors)


def test_faults_of_a_split_model(split, tmp_path):
    _, parts = split
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(ValueError, match=r"00003-of-00004.gguf is not part 3 of 4"):
        load(parts[0], 1)
    renamed = parts[0].rename(tmp_path / "model.gguf")
    with pytest.raises(FileNotFoundError, match=r"its folder lacks .*-00001-of-00004.gguf"):
        load(parts[3], 1)
    with pytest.raises(ValueError, match=r"one of 4 parts, so it must be named like"):
        load(renamed, 1)
    with pytest.raises(ValueError, match=r"holds 2 GGUF models; name one of them: .*model.gguf"):
        load(tmp_path, 1)


def test_what_counts_as_gguf(save, tmp_path):
    tensors = tensors_of()
    assert not is_gguf(tmp_path) and not is_gguf("owner/model-GGUF")
    assert_holds(load(save(tensors, name="sha256-0123"), 1), tensors)
    assert_holds(load(save(tensors, name="MODEL.GGUF").parent, 1), tensors)
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).touch()
    assert not is_gguf(tmp_path) and not is_gguf(tmp_path / "model.safetensors")
    with pytest.raises(FileNotFoundError, match=r"absent.gguf is no file"):
        load("owner/model/absent.gguf", 1)


def zeros(kind, *shape):
    return np.zeros(gguf.quant_shape_to_byte_shape(shape, Type[kind]), np.uint8), Type[kind]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: zeros("Q8_1", 4, 32, 64)}, rf"{UP} in .* is Q8_1; the supported types are F32, .*Q6_K"),
        ({ROUTER: (np.zeros((4, 64), np.int32), None)}, f"{ROUTER} in .* is I32"),
        ({GATE: None}, f"lacks {GATE}"),
        ({ROUTER: None}, f"lacks {ROUTER}"),
        ({DOWN: None}, f"lacks {DOWN}"),
        ({"blk.1.ffn_up_shexp.weight": zeros("Q8_0", 8, 64)}, "lacks blk.1.ffn_gate_shexp.weight"),
        ({UP: zeros("Q8_0", 4, 64, 32)}, rf"{UP} is \[4, 64, 32\], but .* make it \[4, 32, 64\]"),
        ({DOWN: zeros("Q8_0", 3, 64, 32)}, rf"{DOWN} is \[3, 64, 32\], but"),
        ({ROUTER: zeros("Q8_0", 5, 64)}, rf"{ROUTER} is \[5, 64\], but expert_count is 4"),
        ({"blk.1.ffn_up_exps.scale": zeros("F32", 4)}, "holds blk.1.ffn_up_exps.scale, which .* no place"),
    ],
)
def test_a_bad_tensor_is_named(changes, message, save):
    path = save({name: tensor for name, tensor in (tensors_of() | changes).items() if tensor is not None})
    with pytest.raises(ValueError, match=message):
        load(path, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "grok"}, "has architecture 'grok'; the known MoE ones are llama"),
        ({"endianess": gguf.GGUFEndian.BIG}, "model.gguf: it is big-endian"),
        ({"experts": 0}, "expert_count in .* must be a positive integer"),
        ({"metadata": {"expert_used_count": 5}}, "chooses 5 of only 4 experts"),
        ({"metadata": {"expert_gating_func": 9}}, "expert_gating_func in .* must be one of"),
        ({"metadata": {"expert_shared_count": 1}}, "lacks blk.1.ffn_gate_shexp.weight"),
        ({"metadata": {"expert_group_count": 2}}, "has no expert_group_used_count"),
    ],
)
def test_bad_metadata_is_named(options, message, save):
    with pytest.raises(ValueError, match=message):
        load(save(tensors_of(), **options), 1)


def test_a_wrong_layer(save):
    path = save(tensors_of())
    for layer in (2, -1, None):
        with pytest.raises(ValueError, match=rf"MoE layers of .*model.gguf \(1\); got {layer}$"):
            load(path, layer)
    with pytest.raises(ValueError, match=r"got 0, which has no blk.0.ffn_gate_inp.weight and so is dense"):
        load(path, 0)
    with pytest.raises(ValueError, match="has no MoE layer"):
        read_shape(save({"blk.0.ffn_up.weight": noise("F32", 8, 8)}))


def rewrite(path, name, part, layout, *values):
    """Overwrite a tensor's rank (part 2), dimensions (3), type (4) or offset (5) in the header."""
    field = next(tensor.field for tensor in gguf.GGUFReader(path).tensors if tensor.name == name)
    with path.open("r+b") as file:
        file.seek(field.offset + sum(each.nbytes for each in field.parts[:part]))
        file.write(struct.pack(layout, *values))
    return path


def test_a_type_newer_than_the_package_matters_only_in_the_layer(save):
    tensors = tensors_of()
    assert_holds(load(rewrite(save(tensors), "blk.0.ffn_up.weight", 4, "<I", 999), 1), tensors)
    with pytest.raises(ValueError, match=f"{UP} in .* is type 999"):
        load(rewrite(save(tensors), UP, 4, "<I", 999), 1)


def test_rows_that_end_within_a_block(save):
    with pytest.raises(ValueError, match=f"{UP} in .* has rows of 16 values, but a Q8_0 block holds 32"):
        load(rewrite(save(tensors_of()), UP, 3, "<QQ", 16, 128), 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ((5, "<Q", 0), f"blk.0.ffn_up.weight overlaps {UP}"),
        ((4, "<I", Type.F16), f"{UP} overlaps {DOWN}"),
        ((5, "<Q", 2), f"{UP} has the offset 2, which is not aligned to 32 bytes"),
        ((2, "<I", 1000), f"1,000 axes for {UP}"),
        ((0, "<Q", 5000), "5,000 bytes in a tensor's name"),
    ],
)
def test_a_damaged_entry(change, message, save):
    with pytest.raises(ValueError, match=message):
        load(rewrite(save(tensors_of()), UP, *change), 1)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (struct.pack("<QQQ", 0, 1, 1 << 27), "bytes in a key"),
        (struct.pack("<QQ", 0, 1 << 40), "keys"),
        (struct.pack("<QQ", 1 << 40, 0), "tensors"),
        (struct.pack("<QQQsIIQ", 0, 1, 1, b"k", 9, 8, 1 << 24), "items in its arrays"),
    ],
    ids=["key", "keys", "tensors", "items"],
)
def test_a_huge_count_is_refused_unread(header, message, tmp_path):
    with (path := tmp_path / "model.gguf").open("wb") as file:
        file.write(b"GGUF\3\0\0\0" + header)
        file.truncate(1 << 28)
    with pytest.raises(ValueError, match=f"its header is damaged: it claims [0-9,]+ {message}"):
        read_header(path)


def test_a_long_text_is_stepped_over(save):
    path = save(tensors := tensors_of(), metadata={"tokenizer": "x" * 100_000})
    assert len(read_header(path)[0]["llama.tokenizer"]) < 100
    assert_holds(load(path, 1), tensors)


@pytest.mark.parametrize(
    ("hidden", "experts", "keys", "groups"),
    [
        (7168, 256, {}, fused_moe.Groups(8, 4, best=2)),
        (5120, 160, {}, fused_moe.Groups(8, 3, best=1)),
        (7168, 256, {"expert_group_count": 1}, None),
        (7168, 384, {}, None),
    ],
)
def test_deepseek_keeps_its_groups_in_a_file_without_them(hidden, experts, keys, groups, save):
    tensors = tensors_of(("F16",) * 3, experts, hidden=2, width=1)
    if hidden == 7168:
        tensors["blk.1.exp_probs_b.bias"] = noise("F32", experts)
    path = save(tensors, experts, architecture="deepseek2", metadata={"embedding_length": hidden} | keys)
    assert load(path, 1).options.groups == groups


def test_a_file_cut_anywhere(save):
    path = save(tensors_of())
    whole, last = path.read_bytes(), gguf.GGUFReader(path).tensors[-1].data_offset
    for size in (*range(0, 700, 3), last, len(whole) - 1):
        path.write_bytes(whole[:size])
        cause = f": it has {size:,} bytes, and {DOWN} ends at" if size >= last else ""
        with pytest.raises(ValueError, match=f"model.gguf is truncated{cause}"):
            load(path, 1)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="is not a GGUF file"):
        load(path, 1)


def test_a_download_that_is_still_zeros(save):
    path = save(tensors_of())
    whole = path.read_bytes()
    for size in (0, 8, 24, whole.index(b"blk.0") - 8):
        path.write_bytes(whole[:size].ljust(len(whole), b"\0"))
        with pytest.raises(ValueError, match=r"model\.gguf"):
            load(path, 1)


def test_the_header_is_read_as_the_package_reads_it(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_custom_alignment(256)
    values = {"UINT": 200, "INT": -100, "FLOAT": 0.1, "BOOL": True, "STRING": "é"}
    for kind in set(gguf.GGUFValueType) - {gguf.GGUFValueType.ARRAY}:
        value = values[kind.name.rstrip("0123456789")]
        writer.add_key_value(f"many.{kind.name}", [value] * 3, gguf.GGUFValueType.ARRAY, kind)
        writer.add_key_value(f"one.{kind.name}", value, kind)
    for name, (data, kind) in tensors_of().items():
        writer.add_tensor(name, data, raw_dtype=kind)
    finish(writer)
    (metadata, tensors), stock = (
        read_header(tmp_path / "model.gguf"),
        gguf.GGUFReader(tmp_path / "model.gguf"),
    )
    scalars = {key: field.contents() for key, field in stock.fields.items() if key.startswith("one.")}
    assert len(scalars) == 12 and scalars.items() <= metadata.items()
    assert [(each.name, each.kind, each.shape, each.offset, each.nbytes) for each in tensors] == [
        (each.name, each.tensor_type.name, tuple(each.shape[::-1]), each.data_offset, each.n_bytes)
        for each in stock.tensors
    ]


def test_a_large_vocabulary_and_other_arrays_are_stepped_over(save):
    tensors = tensors_of()
    arrays = {"tokens": [f"token{i}" for i in range(200_000)], "nested": [[1, 2], [3]], "flags": [True]}
    path = save(tensors, metadata=arrays)
    start = time.process_time()
    layer = load(path, 1)
    assert time.process_time() - start < 1  # the stock reader takes several seconds
    assert_holds(layer, tensors)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("axis", "size"), [(0, (64, 1024, 512)), (2, (256, 512, 256))])
def test_peak_memory_is_near_the_packed_size(axis, size, save):
    kinds, (experts, hidden, width) = ("Q4_K", "Q4_K", "Q6_K"), size
    small = save(tensors_of(kinds, hidden=256, width=256))
    tensors = {ROUTER: noise("F32", experts, hidden)}
    for name, kind in zip((GATE, UP, DOWN), kinds, strict=True):
        matrix = (hidden, width) if name == DOWN else (width, hidden)
        tensors[name] = noise(kind, *matrix[:axis], experts, *matrix[axis:])
    assert 0.9 < peak_over_layer(small, save(tensors, experts, "large.gguf"), 1) < (1.5 if axis else 1.3)
