"""A pytest plugin for a run that may be cut short: failures show at once, and memcheck starts first."""

import math
import os
import sys

import pytest

_running: set[str] = set()
_passed: list[str] = []


def _say(text: str) -> None:
    if "PYTEST_XDIST_WORKER" not in os.environ:  # the controller hears of every worker's tests
        os.write(1, f"\n{text}\n".encode())


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Each worker begins with an equal run of the tests, so a long one goes to the head of a run."""
    long = [item for item in items if "memcheck" in item.name]
    run = math.ceil(len(items) / int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
    items[:] = [item for item in items if item not in long]
    for place, item in enumerate(long):
        items.insert(place * run, item)


def pytest_collectreport(report: pytest.CollectReport | pytest.TestReport) -> None:
    if report.failed:
        _say(f"FAILED {report.nodeid}\n{report.longreprtext[-1500:]}")


def pytest_runtest_logstart(nodeid: str) -> None:
    _running.add(nodeid)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    pytest_collectreport(report)
    if report.passed and report.when == "call":
        _passed.append(report.nodeid)
    if report.failed or report.when == "teardown":
        _running.discard(report.nodeid)


def pytest_runtest_logfinish() -> None:
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()  # the workers share one card's memory


def pytest_keyboard_interrupt() -> None:
    _say("\n".join([f"cut short after {len(_passed)} passed, in:", *sorted(_running)]))
