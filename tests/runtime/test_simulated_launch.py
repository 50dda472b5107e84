"""The launch path with real kernels: GPUs, threads, failures, Triton's launcher and CUDA's driver."""

import ctypes
import gc
import inspect
import re
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
from cuda.bindings import driver
from triton.backends.nvidia import driver as nvidia

import fused_moe
from fused_moe.runtime import compat, cuda, warming
from tests.gpusim import simulated
from tests.gpusim.worker import Worker
from tests.support import adapted, cases, oracle

simulator = pytest.mark.simulator


def example(tokens):
    """A layer and its input. At 300 tokens an H200 loads the weights by TMA."""
    router, gate, up, down = cases.weights(256, 128, 8, torch.bfloat16)
    layer = fused_moe.MoE(router, *torch.cat((gate, up), 1).chunk(2, 1), down, 2).requires_grad_(False)
    return layer, torch.randn(tokens, 256).bfloat16()


def uses_tma(run):
    return any("tensor" in each.name for each in run.executed)


@simulator
def test_the_simulator_replaces_all_of_the_cuda_module():
    public = {name: each for name, each in vars(cuda).items() if name[0] != "_" and name != "Any"}
    with simulated():
        kept = [name for name, each in public.items() if getattr(cuda, name) is each]
    assert all(inspect.ismodule(public[name]) for name in kept), kept


@simulator
def test_warmup_gives_each_gpu_its_own_function():
    (layer, x), compiling = example(1), []
    with simulated("a100") as gpu, mock.patch.object(warming, "BUCKETS", (1, 1)):
        indices = [gpu.first, gpu.plug_in("h200"), gpu.plug_in("h200")]

        def calls_on(index):
            return lambda tokens: setattr(gpu, "home", index) or layer.example_calls(tokens)

        def note(metadata, **_):
            compiling.append((metadata["target"].arch, gpu.card.capability))

        with mock.patch.object(triton.knobs.compilation, "listener", note):
            warming.warm(map(calls_on, indices))
            assert compiling == [(80, 80), (90, 90), (90, 90)], compiling
            for gpu.home in indices:
                fused_moe.runtime.plans.forget()  # here, tensors have one device whichever GPU they lie on
                adapted.check(layer, x)
        assert len(compiling) == len(gpu.runs) == 3 and gpu.get_current_device() == gpu.first


@simulator
def test_a_new_thread_can_launch_with_tma_maps():
    layer, x = example(300)
    with simulated() as gpu, ThreadPoolExecutor(1) as pool:
        first = layer(x)
        assert torch.equal(pool.submit(layer, x).result(), first)
    assert len(gpu.runs) == 2 and uses_tma(gpu.runs[1])


@simulator
def test_tritons_public_launcher_gives_the_same_bits():
    layer, x = example(300)
    with simulated():
        expected = layer(x)
    with (
        simulated() as gpu,
        mock.patch.object(compat, "_flat_launcher", side_effect=AttributeError) as private,
    ):
        gc.collect()  # or a plan of the first call might still hold its launcher
        assert torch.equal(layer(x), expected) and torch.equal(layer(x), expected)
    assert private.call_count == 1 and uses_tma(gpu.runs[0])


@simulator
def test_fewer_slots_of_a_router_adapter_compile_another_kernel():
    layer, x = example(1)
    layer = adapted.with_factors(layer, targets=["router"])
    fewer = {name: each[:2] if "_lora_" in name else each for name, each in layer.tensors.items()}
    with simulated() as gpu, torch.no_grad():
        layers = layer, fused_moe.MoE.from_tensors(layer.options, fewer)
        outputs = [adapted.check(each, x, adapters=torch.tensor([2])) for each in layers]
    assert len(gpu.runs) == 2 and oracle.error(outputs[0], oracle.wide(outputs[1])) > 0.05


@simulator
def test_a_kernel_that_does_not_fit_says_so_every_time():
    layer, x = example(1)
    with simulated() as gpu, mock.patch.object(gpu, "get_device_properties", lambda _: {"max_shared_mem": 9}):
        for _ in range(3):
            with pytest.raises(triton.OutOfResources, match="shared memory"):
                layer(x)


@simulator
def test_a_load_that_failed_is_tried_again():
    layer, x = example(1)
    with simulated() as gpu:
        failing = mock.patch.object(gpu, "load_binary", side_effect=RuntimeError("out of memory"))
        with failing, pytest.raises(RuntimeError, match="out of memory"):
            layer(x)
        adapted.check(layer, x)
    assert len(gpu.runs) == 1


@pytest.mark.parametrize("context", [0, 5])
def test_a_thread_is_given_a_context_only_if_it_has_none(context):
    results = {"cuCtxGetCurrent": driver.CUcontext(context), "cuDeviceGet": 1, "cuDevicePrimaryCtxRetain": 7}
    done = driver.CUresult.CUDA_SUCCESS
    stubs = {name: mock.Mock(return_value=(done, result)) for name, result in results.items()}
    stubs["cuCtxSetCurrent"] = setter = mock.Mock(return_value=(done,))
    with mock.patch.multiple(driver, **stubs), mock.patch("torch.cuda.set_device") as set_device:
        cuda.attach_thread(1)
    set_device.assert_called_once_with(1)
    assert setter.call_args_list == ([] if context else [mock.call(7)])


# The two calls of libcuda that carry a launch. A tensor map has the simulator's layout, for 16-bit elements.
LIBCUDA = """
int (*hook)(void*, void**);
int cuLaunchKernelEx(void* config, void* function, void** parameters) { return hook(config, parameters); }
struct Map { void* base; int rank, element, swizzle, nan, size[5], box[5]; long stride[5]; };
int cuTensorMapEncodeTiled(Map* map, int, int rank, void* base, long* size, long* strides, int* box, int*,
                           int, int swizzle) {
  *map = {base, rank, 2, swizzle ? 16 << swizzle : 0};
  for (int i = 0; i < rank; i++)
    map->size[i] = size[i], map->box[i] = box[i], map->stride[i] = i ? strides[i - 1] : 2;
  return 0;
}
"""


def stub_libcuda(folder):
    """Whatever else Triton calls does nothing. The process keeps this library for good."""
    sources = "".join(path.read_text() for path in Path(nvidia.__file__).parent.glob("driver.*"))
    names = set(re.findall(r"\bcu[A-Z]\w+", sources)) - set(re.findall(r"\w+", LIBCUDA))
    idle = "".join(f"int {name}{end}() {{ return 0; }}" for name in names for end in ("", "_v2"))
    path = folder / "libcuda.so.1"
    command = ["g++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c++", "-", "-o", path]
    subprocess.run(command, input=f'extern "C" {{{LIBCUDA}{idle}}}', text=True, check=True)
    (folder / "libcuda.so").symlink_to(path)
    triton.knobs.nvidia.libcuda_path = triton.knobs.cache.dir = str(folder)
    return ctypes.CDLL(str(path))


def launch_through_triton(folder):
    library, (layer, x) = stub_libcuda(folder), example(300)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
    def hook(config, parameters):
        (code,), grid = gpu.codes.values(), struct.unpack("3I", ctypes.string_at(config, 12))
        sizes = [size for _, size in code.function.parameters.values()]
        values = [ctypes.string_at(parameters[place], size) for place, size in enumerate(sizes)]
        gpu.runs.append(code.run(gpu.card, grid, values, gpu.reachable(list(gpu.storages)), **gpu.settings))
        return 0

    class Launcher(nvidia.CudaLauncher):
        def __init__(self, source, metadata):
            simulators_own(source, metadata)  # it notes the kernel in `gpu.codes`
            super().__init__(source, metadata)

    ctypes.c_void_p.in_dll(library, "hook").value = ctypes.cast(hook, ctypes.c_void_p).value
    with simulated() as gpu:
        simulators_own, gpu.launcher_cls, gpu.utils = gpu.launcher_cls, Launcher, nvidia.CudaUtils()
        gpu.utils.load_binary, gpu.utils.get_device_properties = gpu.load_binary, gpu.get_device_properties
        adapted.check(layer, x)
    assert len(gpu.runs) == 1 and uses_tma(gpu.runs[0])


@pytest.mark.skipif(shutil.which("g++") is None, reason="the simulator needs g++")
@pytest.mark.skipif(torch.cuda.is_available(), reason="it stands in for libcuda, and the real one is here")
def test_flat_arguments_pass_through_tritons_c_launcher(tmp_path):
    with closing(Worker()) as worker:
        worker.run(launch_through_triton, {"folder": tmp_path})
