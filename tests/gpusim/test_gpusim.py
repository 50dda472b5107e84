"""The simulator itself: kernels whose results torch knows, and kernels with planted faults."""

import os
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.gpusim import Fault, Gpu, ptx
from tests.gpusim.assemble import Unsupported
from tests.gpusim.worker import Worker

pytestmark = pytest.mark.simulator
CARDS = ["a100", "h200", "b200", "rtx5090"]


@triton.jit
def matmul(a, b, c, K, a_row, a_col, b_row, b_col, M: tl.constexpr, N: tl.constexpr, OUT: tl.constexpr):
    m, n, k = tl.program_id(0) * M + tl.arange(0, M), tl.arange(0, N), tl.arange(0, 64)
    sums = tl.zeros((M, N), OUT)
    for at in range(0, K, 64):
        left = tl.load(a + m[:, None] * a_row + (at + k)[None, :] * a_col)
        right = tl.load(b + (at + k)[:, None] * b_row + n[None, :] * b_col)
        sums = tl.dot(left, right, sums, out_dtype=OUT)
    tl.store(c + m[:, None] * N + n[None, :], sums)


PRODUCTS = [
    (torch.bfloat16, 128, False),
    (torch.float16, 64, True),
    (torch.int8, 64, False),
    (torch.float8_e4m3fn, 128, False),  # not on Ampere
]


@pytest.mark.parametrize(
    ("card", "dtype", "rows", "turned"),
    [(card, *each) for card in CARDS for each in (PRODUCTS[:-1] if card == "a100" else PRODUCTS)],
    ids=str,
)
def test_products_are_exact(card, dtype, rows, turned):
    a, b = torch.randint(-8, 8, (2 * rows, 256)).to(dtype), torch.randint(-8, 8, (128, 256)).to(dtype).T
    a, b = (a.T.contiguous().T, b.contiguous()) if turned else (a, b)
    c = torch.empty(2 * rows, 128)
    with Gpu(card, jitter_ns=300):
        matmul[(2,)](
            a, b, c, 256, *a.stride(), *b.stride(), rows, 128, tl.int32 if dtype == torch.int8 else tl.float32
        )
    assert torch.equal(c, a.float() @ b.float())


@triton.jit
def matmul_by_tma(a, b, c, K):
    sums = tl.zeros((128, 64), tl.float32)
    for at in range(0, K, 64):
        sums = tl.dot(a.load([0, at]), b.load([0, at]).T, sums)
    c.store([0, 0], sums)


@pytest.mark.parametrize("card", CARDS)
def test_tma_pads_with_zeros(card):
    a, b = (torch.randint(-8, 8, (rows, 328)).bfloat16() for rows in (100, 64))
    c = torch.empty(100, 64)
    with Gpu(card, jitter_ns=300):
        matmul_by_tma[(1,)](
            *map(TensorDescriptor.from_tensor, (a, b, c), ([128, 64], [64, 64], [128, 64])), 328
        )
    assert torch.equal(c, a.float() @ b.float().T)


@triton.jit
def mixed(x, out, narrow):
    at = tl.arange(0, 1024)
    values = tl.load(x + at)
    tl.store(
        out + at, tl.cumsum(tl.sigmoid(values)) + tl.erf(values) * tl.log(tl.abs(values)) + tl.sort(values)
    )
    tl.store(narrow + at, values.to(narrow.dtype.element_ty))


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int32]
)
def test_scans_sorts_and_rounding(dtype):
    x = torch.randn(1024) * torch.logspace(-4, 2, 1024)
    out, narrow = torch.empty(1024), torch.empty(1024, dtype=dtype)
    with Gpu("h200"):
        mixed[(1,)](x, out, narrow)
    torch.testing.assert_close(
        out, x.sigmoid().cumsum(0) + x.erf() * x.abs().log() + x.sort().values, rtol=1e-5, atol=1e-4
    )
    assert torch.equal(narrow.float(), x.to(dtype).float())


@triton.jit
def overrun(x):
    tl.store(x + tl.arange(0, 128), 0)


@triton.jit
def wait_for_ever(flag):
    while tl.atomic_add(flag, 0, sem="acquire") == 0:
        pass


def test_faults_are_reported():
    with Gpu("h200"):
        with pytest.raises(Fault, match="outside every tensor"):
            overrun[(1,)](torch.empty(127))
        with pytest.raises(Fault, match="hangs"):
            wait_for_ever[(1,)](torch.zeros(1, dtype=torch.int32))


@triton.jit
def store_at(address, decoy):
    tl.store(address.to(tl.pointer_type(tl.float32)), 1.0)


def test_a_launch_reaches_only_the_tensors_that_it_is_given():
    given, other = torch.zeros(4), torch.zeros(4)
    with Gpu("h200"):
        store_at[(1,)](given.data_ptr(), given)
        with pytest.raises(Fault, match=r"outside every tensor.*test_gpusim\.py:\d+"):
            store_at[(1,)](other.data_ptr(), given)
    assert (given[0], other[0]) == (1, 0)


@triton.jit
def carry(x):
    asm: tl.constexpr = "add.cc.u32 $0, $1, $1;"
    tl.store(x, tl.inline_asm_elementwise(asm, "=r,r", [tl.load(x)], tl.int32, is_pure=True, pack=1))


def test_an_unknown_modifier_is_refused():
    with Gpu("h200"), pytest.raises(Unsupported, match=r"add\.cc"):
        carry[(1,)](torch.zeros(1, dtype=torch.int32))


@triton.jit
def copy_if(x, y, flag):
    if tl.load(flag):
        at = tl.program_id(0) * 4096 + tl.arange(0, 4096)
        tl.store(y + at, tl.load(x + at))


def test_a_run_reports_its_statements_traffic_and_time():
    x, y = torch.randn(1 << 23), torch.empty(1 << 23)
    with Gpu("h200") as gpu:
        for flag in (0, 1):
            copy_if[(len(x) // 4096,)](x, y, torch.tensor(flag))
    assert torch.equal(x, y)
    assert [any(each.name[0] == "st" for each in run.executed) for run in gpu.runs] == [False, True]
    run = gpu.runs[1]
    assert run.dram_read == pytest.approx(x.nbytes, rel=0.01)
    assert 1 < run.ns / (x.nbytes / gpu.card.dram_gbs) < 4  # it also writes as much


@pytest.mark.parametrize("removed", ["bar.sync", "cp.async.wait_group"])
def test_a_missing_wait_is_noticed(removed):
    def without(text):
        function = parse(text)
        for statement in function.statements:
            if statement.text.startswith(removed):
                statement.name = ["wgmma", "fence"]  # which does nothing here
        return function

    parse, a, b = ptx.parse, *(torch.randint(-8, 8, (rows, 512)).bfloat16() for rows in (256, 128))
    c = torch.empty(256, 128)
    with mock.patch.object(ptx, "parse", without), Gpu("h200", jitter_ns=1000):
        try:
            matmul[(2,)](a, b.T, c, 512, *a.stride(), *b.T.stride(), 128, 128, tl.float32)
        except Fault:
            return
    assert not torch.equal(c, a.float() @ b.float().T)


def misbehave(how):
    {"crash": lambda: os._exit(1), "fail": lambda: pytest.fail("as planned")}[how]()


def test_a_worker_reports_a_failure_even_after_a_crash():
    with closing(Worker()) as worker:
        with pytest.raises(BrokenProcessPool):
            worker.run(misbehave, {"how": "crash"})
        with pytest.raises(AssertionError, match="as planned"):
            worker.run(misbehave, {"how": "fail"})
