"""What the compiler makes of the kernel, for each generation of GPU."""

import json
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest
import triton

from fused_moe.bench.presets import PRESETS
from fused_moe.config import tables
from fused_moe.config.config import BUCKETS, CARDS, Card, Tile
from fused_moe.config.heuristics import heuristic
from fused_moe.core.spec import Shape
from tests.support import hazards, offline

QWEN = Shape(2048, 768, 128, 8)
SMALL = Shape(512, 256, 16, 4)
slow = pytest.mark.slow
# Later versions fence the copies of each step that feeds wgmma from cp.async (triton#9610).
FENCES_COPIES = not triton.__version__.startswith("3.6.")


@pytest.fixture(scope="module")
def audit():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "0")
            pool.submit(int).result()  # starts the worker

        def run(*args, **changes):
            report = pool.submit(offline.audit, *args, changes=changes).result()
            assert report["clobbers"] == []
            return report

        yield run


def count(report, pattern):
    return sum(number for name, number in report["counts"].items() if re.match(pattern, name))


def serialised(report):
    """Whether ptxas gave up, and waits after every wgmma."""
    return 0 < count(report, ".GMMA") <= sum("gsb0, 0x0" in line for line in report["code"])


def default_configs():
    """One bucket for each distinct H100 kernel of each preset."""
    for name, shape in PRESETS.items():
        configs = {tokens: heuristic(CARDS["h100"], shape, tokens) for tokens in BUCKETS}
        for tokens in {
            (config, config.few and tokens): tokens for tokens, config in configs.items()
        }.values():
            if name != "tiny":
                quick = (shape == QWEN and tokens in (1, 8, 64, 8192)) or (shape.experts, tokens) == (512, 64)
                yield pytest.param(shape, tokens, id=f"{name}-{tokens}", marks=() if quick else slow)


@pytest.mark.parametrize(("shape", "tokens"), list(default_configs()))
def test_default_h100_configs(audit, shape, tokens):
    report = audit("h100", shape, tokens)
    config, resources = report["config"], report["resources"]
    assert resources.stack == 0
    assert resources.resident >= config.programs
    assert count(report, r"LDGSTS.*\.128") == count(report, "LDGSTS") > 0
    assert count(report, r"LDG\.E\.[US](8|16)") == 0
    if tokens >= 8192 or config.tma:
        assert count(report, "UTMALDG") > 0
    if config.rows >= 64:
        # A chained item may wait for each block of down, to store it.
        assert report["async dots"] >= (2 if config.tail else 1) * (1 if config.chained else 2)
    assert not serialised(report)
    assert all(count(loop, "R2UR") <= 8 for loop in report["loops"])  # their descriptors are uniform
    if shape.experts >= 32:  # each round of top-k stays within a warp. ptxas may move a later barrier up
        rounds = report["ptx"].split("redux.sync.max.u32")
        assert len(rounds) > shape.top_k + 1 and "bar.sync" not in "".join(rounds[1 : shape.top_k + 1])


@pytest.mark.parametrize("tokens", [64, 8192])
@pytest.mark.parametrize(
    "card", ["h100", *(pytest.param(card, marks=slow) for card in ("a100", "l40s", "b200"))]
)
def test_a_chained_item_stores_one_block_while_it_loads_the_next(audit, card, tokens):
    report = audit(card, PRESETS["qwen3-next-tp4"], tokens)
    assert report["resources"].shared <= CARDS[card].shared
    if card == "h100":
        assert report["config"].chained and report["resources"].resident >= report["config"].programs
        assert count(report["loops"][-1], "STG") and count(report["loops"][-1], "LDGSTS|UTMALDG")
        assert not any(count(loop, "STL|LDL") for loop in report["loops"])


@slow
@pytest.mark.parametrize("path", sorted(tables.SHIPPED.glob("*.json")), ids=lambda path: path.stem)
def test_shipped_tables(audit, path):
    table = json.loads(path.read_text())
    card, shape = Card(**table["card"]), Shape(**table["shape"])
    for tokens, config in tables.read_configs(path, card, shape)[0].items():
        report = audit(card, shape, tokens, **vars(config))
        assert report["resources"].resident >= config.programs and not serialised(report)


@slow
def test_late_scales_shorten_the_step(audit):
    shape, changes = replace(QWEN, format="uint4"), {"late": True, "down": Tile(256, 128, 4)}
    early, late = (audit("h100", shape, 128, **each)["loops"][1] for each in ({}, changes))
    assert count(late, "") < 0.9 * count(early, "") and count(late, "STS") == 0


@pytest.mark.parametrize("tokens", [1, pytest.param(4096, marks=slow)])
def test_a_loaded_layer_compiles_to_the_loops_of_the_benchmarked_one(audit, tokens):
    tuned, loaded = (audit("h200", QWEN, tokens, name) for name in ("plain", "loaded"))
    assert tuned["config"].woven and loaded["pointers"] == tuned["pointers"]
    # The prefetch of an expert has other strides, which can take a register more.
    assert loaded["loops"] == tuned["loops"]
    assert replace(loaded["resources"], registers=0) == replace(tuned["resources"], registers=0)


def test_a_narrow_woven_tile_is_safe_under_tma(audit):
    assert count(audit("h100", QWEN, 2, tma=True)["loops"][1], "LDSM") == 0


@slow
def test_a_router_in_fp32_is_safe_on_the_m_side(audit):
    report = audit("h100", QWEN, 64, "fp32 router", router=Tile(64, 64, 3), router_split=1)
    assert count(report["loops"][0], "HGMMA")


@pytest.mark.parametrize(("pending", "clobbered"), [(0, []), (1, ["R12"]), (2, ["R8", "R12"])])
def test_the_search_for_clobbered_operands_follows_loops(pending, clobbered):
    code = ["LDS.128 R8, [R0]", "MOV R12, R1"]
    code += [f"HGMMA.64x16x16.F32 R24, R{register}, gdesc[UR4], R24, gsb0" for register in (8, 12)]
    code += [f"WARPGROUP.DEPBAR.LE gsb0, {pending:#x}", "@P0 BRA 0x0", "EXIT"]
    assert [re.search(r"R\d+", line)[0] for line in hazards.clobbers(code)] == clobbered


@pytest.mark.parametrize("tokens", [*(pytest.param(tokens, marks=slow) for tokens in (1, 64)), 8192])
@pytest.mark.parametrize("card", ["a100", "l40s", "b200", pytest.param("rtx5090", marks=slow)])
def test_other_cards(audit, card, tokens):
    report = audit(card, QWEN, tokens)
    assert report["resources"].shared <= CARDS[card].shared
    assert report["resources"].stack <= 64
    assert report["tensor memory"] * report["config"].programs <= 512  # Blackwell's columns
    assert count(report, "HMMA|UTCHMMA") > 0 and count(report, "LDGSTS|UTMALDG") > 0


@pytest.mark.parametrize("tokens", [1, *(pytest.param(tokens, marks=slow) for tokens in (256, 8192))])
def test_a_card_with_little_shared_memory(audit, tokens):
    assert audit(replace(CARDS["l40s"], shared=65536), QWEN, tokens)["resources"].shared <= 65536


@pytest.mark.parametrize("tokens", [1, *(pytest.param(tokens, marks=slow) for tokens in (64, 8192))])
@pytest.mark.parametrize(
    "name", ["adapters", *(pytest.param(n, marks=slow) for n in ("adapters, mixed", "reduced"))]
)
def test_adapters_keep_the_k_loops_whole(audit, name, tokens):
    report = audit("h100", QWEN, tokens, name)
    assert report["resources"].resident >= report["config"].programs
    assert not any(count(loop, "STL|LDL") for loop in report["loops"] if count(loop, "LDGSTS"))
    # The shrink loops are pipelined too. One token's router product has no loop.
    assert sum(count(loop, "LDGSTS") > 0 for loop in report["loops"]) >= 4 + (tokens > 1)
    assert count(report, r"LDG\.E\.[US](8|16)") == 0


@slow
@pytest.mark.parametrize("tokens", [1, 64, 8192])
@pytest.mark.parametrize("card", ["a100", "l40s", "b200"])
@pytest.mark.parametrize(
    ("format", "name"), [("uint4", "adapters, mixed"), ("", "adapters, fp32"), ("", "reduced")]
)
def test_adapters_fit_other_cards(audit, card, tokens, format, name):
    report = audit(card, replace(QWEN, format=format), tokens, name)
    assert report["resources"].shared <= CARDS[card].shared
    assert report["tensor memory"] * report["config"].programs <= 512


VARIANTS = ["every option", "fp32 router", "ids", "logits and map", "route", "route logits", "interleaved"]
VARIANTS += ["ungated, strided x", "prefetch", "controls"]
ODD_SHAPES = [
    Shape(1025, 33, 6, 6, "float16"),
    Shape(1, 1, 1, 1),
    Shape(2048, 512, 1024, 16),
    Shape(1024, 512, 32, 8, "float32"),
    Shape(2048, 1408, 60, 4, "float16", 5632),
]


def matrix(entries, quick_tokens):
    for entry in entries:
        for card in ("h100", "a100", "l40s", "b200"):
            for tokens in (1, 4, 32, 256, 8192):
                yield pytest.param(
                    entry, card, tokens, marks=() if card == "h100" and tokens in quick_tokens else slow
                )


@pytest.mark.parametrize(("name", "card", "tokens"), list(matrix(VARIANTS, (4,))))
def test_each_kind_of_call_compiles_and_fits(audit, name, card, tokens):
    report = audit(card, replace(SMALL, dtype="float16") if name == "fp32 router" else SMALL, tokens, name)
    assert report["resources"].shared <= CARDS[card].shared
    assert report["resources"].stack <= 256
    if name == "prefetch" and card == "h100":
        assert count(report, "UBLKPF") > 0
    if name == "interleaved":
        assert count(report, r"LDG\.E\.U16") == 0


@pytest.mark.parametrize(("shape", "card", "tokens"), list(matrix(ODD_SHAPES, (4,))), ids=str)
def test_each_kind_of_shape_compiles_and_fits(audit, shape, card, tokens):
    assert audit(card, shape, tokens)["resources"].shared <= CARDS[card].shared


@pytest.mark.parametrize(("format", "tokens"), [("", 1), ("", 8192), ("uint4", 4)])
def test_a_batch_invariant_kernel_leaves_the_compiler_no_choice_of_rounding(audit, format, tokens):
    report = audit("h100", replace(SMALL, format=format), tokens, "invariant")
    assert count(report, "HMMA") == 0 < count(report, "HGMMA")
    # ptxas may fuse only those that name no rounding.
    assert not re.search(r"\b(add|sub|mul|fma\.rn)\.f32", report["ptx"])


@pytest.mark.parametrize("tokens", [4, pytest.param(8192, marks=slow)])
def test_an_unused_option_leaves_nothing_in_the_code(audit, tokens):
    plain, full = audit("h100", SMALL, tokens), audit("h100", SMALL, tokens, "every option")
    # Given the same IR, Triton 3.8 may number the registers differently from one compile to the next.
    unused = audit("h100", SMALL, tokens, "unused settings")
    assert plain["ttgir"] == unused["ttgir"] and len(plain["code"]) == len(unused["code"])
    for trace in ("norm.py", "lg2.approx|__nv_logf|0f3F317218"):  # the norm's phase; the scores' logarithms
        assert re.search(trace, full["ptx"]) and not re.search(trace, plain["ptx"])
    # x, y, the slot, the router, woven gate/up, down, and the scratch regions of the schedule
    assert len(plain["pointers"]) == 6 + (3 if tokens == 4 else 11) < len(full["pointers"])


@pytest.mark.parametrize("tokens", [4, pytest.param(8192, marks=slow)])
def test_the_timeline_adds_nothing_when_off(audit, tokens):
    assert "globaltimer" in audit("h100", SMALL, tokens, "traced")["ptx"]
    assert "globaltimer" not in audit("h100", SMALL, tokens)["ptx"]


@pytest.mark.parametrize(
    ("tokens", "waits", "releases"), [(1, 1, 1), (4, 2, 2), (8, 3, 3), (8192, 5, 5), (40000, 6, 6)]
)
def test_every_wait_and_release_survives_the_compiler(audit, tokens, waits, releases):
    ptx = audit("h100", QWEN, tokens)["ptx"]
    assert len(re.findall(r"\.acquire\b", ptx)) >= waits
    assert len(re.findall(r"\.release\b", ptx)) == releases
    assert ("ld.volatile" in ptx) == (tokens <= 4)  # posted logits are polled
    assert "acq_rel" not in ptx and "ld.global.nc" not in ptx


# The most instructions for each weight in a whole step of an expert loop: with 8 tokens, with 64, with 8192.
INSTRUCTIONS = {
    "int4 128": (2.4, 2.9, 4.4),
    "mxfp4": (3.2, 3.6, 4.8),
    "Q4_K": (3.3, 3.7, 5.7),
    "Q6_K": (4.2, 5.0, 6.8),
    "nvfp4": (3.0, 4.2, 5.4),
    "Q8_0": (3.3, 3.5, 7.2),
    "fp8 block": (3.8, 4.1, 6.1),
}


@pytest.mark.parametrize(
    ("scheme", "tokens", "limit"),
    [
        pytest.param(scheme, tokens, limit, marks=() if place < (3 if tokens == 8 else 1) else slow)
        for place, (scheme, limits) in enumerate(INSTRUCTIONS.items())
        for tokens, limit in zip((8, 64, 8192), limits, strict=True)
    ],
)
def test_decoding_is_lean_and_stays_in_registers(audit, scheme, tokens, limit):
    report = audit("h100", QWEN, tokens, scheme)
    config, loops = report["config"], report["loops"][1:]  # after the router's
    assert report["resources"].resident >= config.programs and report["resources"].stack <= 320
    assert len(loops) == (4 if config.tail else 2) and not serialised(report)
    for loop in loops:
        # Each product takes 8 weights from a thread: an mma for 8 tokens, or a wgmma for all of them.
        weights = 8 * count(loop, "HGMMA") + 64 * count(loop, "HMMA") // config.rows
        assert count(loop, "") / weights <= limit
        assert count(loop, r"STS|STL|LDL|SHFL|LDG\b|F2F\b") == 0
        assert count(loop, "MEMBAR") <= (FENCES_COPIES and count(loop, "HGMMA") > 0)
        assert count(loop, "I2F") <= weights / 4


@pytest.mark.parametrize("scheme", ["int4 128", *(pytest.param(s, marks=slow) for s in ("Q4_K", "mxfp4"))])
def test_a_tile_of_80_rows_decodes_its_weights_once(audit, scheme):
    report = audit("h100", QWEN, 1024, scheme)
    assert report["config"].rows == 80 and report["resources"].resident == 2 and not serialised(report)
    loops = sorted(report["loops"][1:], key=lambda loop: count(loop, "HGMMA"))
    assert [count(loop, "HGMMA") for loop in loops] == [16, 16, 32, 32]
    assert max(count(loop, "") for loop in loops) < 1.2 * min(count(loop, "") for loop in loops)
    assert not any(count(loop, "STS|STL|LDL") for loop in loops)


# The same bound with 8 tokens, for codes that are folded, looked up or reordered: for the leanest loop, and
# for every loop. Among wider experts, those of up to four bits have a loop of their own.
NARROW = {
    "Q2_K": (3.1, 3.5),
    "int2 128": (2.3, 2.3),
    "int3 128": (2.6, 2.6),
    "Q3_K": (2.7, 2.9),
    "IQ2_XXS": (3.0, 3.1),
    "IQ4_XS": (3.3, 3.4),
    "nf4": (3.6, 4.0),
    "2 to 4 bits": (2.9, 3.0),
    "2 to 5 bits": (2.9, 3.7),
    "act-order": (2.7, 2.7),
    "exl2": (4.6, 8.9),
}


@pytest.mark.parametrize(
    "scheme", [pytest.param(name, marks=() if name == "IQ2_XXS" else slow) for name in NARROW]
)
def test_narrow_codes_and_tables_are_decoded_in_registers(audit, scheme):
    report = audit("h100", QWEN, 8, scheme)
    config, loops = report["config"], report["loops"][1:]
    assert report["resources"].resident >= config.programs and report["resources"].stack <= 320
    costs = [count(loop, "") * config.rows / (64 * count(loop, "HMMA")) for loop in loops]
    assert min(costs) <= NARROW[scheme][0] and max(costs) <= NARROW[scheme][1]
    for loop in loops:
        assert count(loop, r"SHFL|MEMBAR|F2F\b") == 0 and count(loop, "STL|LDL") <= 2
        # A thread gathers 16 values of x if the columns are reordered. No weight takes that way.
        assert count(loop, r"STS|LDG\b") <= (24 if scheme in ("act-order", "exl2") else 0)


@pytest.mark.parametrize("tokens", [16, 256, pytest.param(8192, marks=slow)])
@pytest.mark.parametrize(("format", "product"), [("e4m3-a8", "QGMMA"), ("int8-a8", "IGMMA")])
def test_quantized_activations_reach_the_8_bit_tensor_cores(audit, format, product, tokens):
    report = audit("h100", replace(QWEN, format=format), tokens)
    assert report["resources"].resident >= report["config"].programs and len(report["loops"]) >= 3
    for loop in report["loops"][1:]:
        assert count(loop, product) and count(loop, "UTMALDG")
        assert count(loop, r"STS|STL|LDL|LDSM|LDG\b") == 0


def quantized_calls():
    quick = {("e4m3-a8", "a100", 4), ("e4m3-a8", "h100", 256), ("uint5", "h100", 4)}
    for format in ("uint4", "uint5", "e2m1", "e4m3-a8", "int8-a8"):
        for card in ("h100", "a100", "l40s", "b200"):
            for tokens in (4, 256, 8192):
                yield pytest.param(
                    format, card, tokens, marks=() if (format, card, tokens) in quick else slow
                )


@pytest.mark.parametrize(("format", "card", "tokens"), list(quantized_calls()))
def test_quantized_calls_compile_and_fit(audit, format, card, tokens):
    shape = Shape(704, 352, 16, 4, "float16" if tokens == 4 else "bfloat16", format=format)
    assert audit(card, shape, tokens, "every option")["resources"].shared <= CARDS[card].shared


def test_packed_weights_can_be_prefetched(audit):
    assert count(audit("h100", replace(SMALL, format="uint4"), 4, "prefetch"), "UBLKPF") > 0
