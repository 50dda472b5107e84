"""What only a GPU can show of the backward pass: that it never waits for the host, and replays in a graph."""

import pytest
import torch

from tests.support import exact_gradients as exact

pytestmark = pytest.mark.gpu

SIZES = 512, 256, 16, 4
PROBLEMS = {
    "plain": lambda: exact.plain(torch.bfloat16, 1000, SIZES),
    "one token": lambda: exact.plain(torch.float16, 1, SIZES, layout="apart"),
    "int4 with adapters": lambda: exact.plain(torch.bfloat16, 300, SIZES, "int4 128", 16),
    "a real size": lambda: exact.plain(torch.bfloat16, 1500, (2048, 768, 16, 4)),
    "block FP8": lambda: exact.plain(torch.bfloat16, 300, SIZES, "fp8 block"),
    "a table of values": lambda: exact.plain(torch.bfloat16, 300, SIZES, "nf4"),
    "everything": lambda: exact.everything(
        torch.bfloat16, 70, SIZES, rank=5, groups=None, capacity_factor=0.9
    ),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_step_never_waits_and_gives_the_same_bits(kernel, name):
    problem = PROBLEMS[name]().forward()
    first = problem.check()
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = problem.gradients()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(first[key], again[key]) for key in first)


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_step_replays_in_a_graph(kernel, name):
    problem = PROBLEMS[name]()
    x, leaves = problem.call["x"], list(problem.leaves.values())
    seed, graph, stream = torch.randn_like(x), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step():
        return torch.autograd.grad(problem.layer(**problem.call), leaves, seed)

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    for _ in range(200):
        x.data.normal_()
        graph.replay()
        assert all(map(torch.equal, replayed, step()))
