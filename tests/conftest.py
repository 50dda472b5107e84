import inspect
import os
import shutil

import pytest
import torch
from hypothesis import HealthCheck, settings

GPU = torch.cuda.is_available()
if not GPU:
    # Triton reads this when a kernel is defined. Tests that compile do so in a process of their own.
    os.environ.setdefault("TRITON_INTERPRET", "1")
INTERPRETER = os.environ.get("TRITON_INTERPRET") == "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _quick_interpreter():
    """The interpreter patches Triton's language again at every device call. Once a launch is enough."""
    if not INTERPRETER:
        return
    from triton.runtime import interpreter

    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__name__ in ("moe_layer", "moe_backward"):
            patched.clear()
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    interpreter._patch_lang = patch_once


def pytest_configure(config):
    config.addinivalue_line("markers", "simulator: runs compiled kernels on the CPU, in a process of its own")


@pytest.fixture(scope="session")
def simulator_process():
    from tests.gpusim.worker import Worker

    worker = Worker()
    yield worker
    worker.close()


def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("simulator"):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    pyfuncitem.funcargs["simulator_process"].run(pyfuncitem.obj, arguments)
    return True


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulator"):
        if shutil.which("g++") is None:
            pytest.skip("the simulator needs g++")
        item.fixturenames.append("simulator_process")
    if item.get_closest_marker("gpu") and (INTERPRETER or not GPU):
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("interpreter") and not INTERPRETER:
        pytest.skip("needs TRITON_INTERPRET=1")


@pytest.fixture(autouse=True)
def _isolated(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("FUSED_MOE_CACHE", str(tmp_path_factory.getbasetemp() / "tables"))
    monkeypatch.delenv("FUSED_MOE_BACKEND", raising=False)
    torch.manual_seed(0)


def _forced(name):
    import fused_moe

    with fused_moe.backend(name), torch.device("cpu" if INTERPRETER else "cuda"):
        yield name


@pytest.fixture
def kernel():
    """Calls go through the real kernel, and new tensors lie where it runs."""
    yield from _forced("triton")


@pytest.fixture(params=["triton", "torch"])
def backend(request):
    """As `kernel`, then again on the torch reference."""
    yield from _forced(request.param)
