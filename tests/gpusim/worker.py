"""Runs test functions in a process of their own, since the suite's has Triton's interpreter on."""

import importlib
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any
from unittest import mock

import pytest
import torch


class Worker:
    """The process starts with the first test, and again after one that crashes or hangs."""

    def __init__(self) -> None:
        self.pool: ProcessPoolExecutor | None = None

    def run(self, function: Any, arguments: dict[str, Any]) -> None:
        if self.pool is None:
            self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
                self.pid = self.pool.submit(os.getpid).result()
        future = self.pool.submit(_run, function.__module__, function.__name__, arguments)
        try:
            skipped = future.result()
        except BaseException as error:
            if hung := not future.done():
                os.kill(self.pid, signal.SIGKILL)
            if hung or isinstance(error, BrokenProcessPool):
                self.close()
            raise
        if skipped:
            pytest.skip(skipped)

    def close(self) -> None:
        pool, self.pool = self.pool, None
        if pool is not None:
            pool.shutdown()


def _run(module: str, name: str, arguments: dict[str, Any]) -> str | None:
    """Returns the reason for a skip. Pytest's own exceptions cannot be pickled."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        getattr(importlib.import_module(module), name)(**arguments)
    except pytest.skip.Exception as skip:
        return skip.msg
    except pytest.fail.Exception as failure:
        raise AssertionError(failure.msg) from failure
    return None
