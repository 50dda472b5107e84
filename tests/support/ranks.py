"""Real processes on gloo over loopback. They start once, and every test borrows the first few."""

import functools
import multiprocessing.connection
import os
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

MOST = 4
PATIENCE = 120  # seconds; a collective that waits longer fails


def _serve(rank, folder, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = timedelta(seconds=PATIENCE)
    store = dist.FileStore(os.path.join(folder, "store"), MOST)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=MOST, timeout=timeout)
    # The smaller groups are the last processes, so that a rank in a group is not its global rank.
    groups = {size: dist.new_group(range(MOST - size, MOST), timeout) for size in range(1, MOST)}
    while True:
        size, function, arguments = pipe.recv()
        torch.manual_seed(0)
        try:
            pipe.send((function(groups.get(size), *arguments), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))


@functools.cache
def _started():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fused_moe.parallel.parts", "torch._dynamo", "pytest"])
    folder, workers = tempfile.TemporaryDirectory(), []
    for rank in range(MOST):
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(rank, folder.name, theirs), daemon=True)
        process.start()
        workers.append((process, ours))
    return workers, folder


def on_ranks(size, function, *arguments):
    """Each rank's `function(group, *arguments)`, from one seed. The function must be a module's own."""
    workers, _ = _started()
    pipes = [pipe for _, pipe in workers[-size:]]
    results = {}
    try:
        for pipe in pipes:
            pipe.send((size, function, arguments))
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, PATIENCE)
            assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} hang"
            for pipe in ready:
                results[pipe], failure = pipe.recv()
                assert failure is None, f"rank {pipes.index(pipe)} failed:\n{failure}"
    except BaseException:  # the others may wait in a collective
        for process, _ in workers:
            process.kill()
        _started.cache_clear()
        raise
    return [results[pipe] for pipe in pipes]
