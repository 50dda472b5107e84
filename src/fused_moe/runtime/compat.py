"""The private calls into torch and Triton, each with a public way in case it goes.

Two things have none, and stay where they are used: the dicts and methods of `nn.Module` that start with an
underscore, and `Tensor._make_wrapper_subclass`, which torch documents as the way to subclass a tensor.
"""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import DispatchKey, DispatchKeySet, Tensor
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.modules import module as torch_module
from torch.utils.module_tracker import ModuleTracker

F = TypeVar("F", bound=Callable[..., Any])

MARKERS = ("spin_kernel", "tril_indices_kernel")  # the names of the kernels that `mark` may launch


def _private(name: str, fallback: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return fallback


def _empty_strided(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device="cuda")


# Triton and Inductor call these too. The public forms take up to three times as long.
current_device = _private("torch:_C._cuda_getDevice", torch.cuda.current_device)
current_stream = _private(
    "torch:_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
empty_strided = _private("torch:_C._dynamo.guards._empty_strided_cuda", _empty_strided)
deterministic = _private("torch:_C._get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled)
# The public one refuses a tensor that anything else refers to.
swap_contents = _private("torch:_C._swap_tensor_impl", torch.utils.swap_tensors)

_Guards = _private("torch:_C._dynamo.guards.TensorGuards")
_graph_task = _private("torch:_C._current_graph_task_id")
_has_dual_level = _private("torch.autograd.forward_ad:_current_level") is not None
_below_autograd = _private("torch:_C._AutoDispatchBelowAutograd", contextlib.nullcontext)
_keys_below_autograd = _private("torch:_C._after_autograd_keyset")
_keys_from_bits = _private("torch:DispatchKeySet.from_raw_repr")


def same_layouts(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test of whether others have these shapes, strides, dtypes and devices. A no proves nothing."""
    if _Guards is None:
        return lambda *_: False
    return _Guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def in_backward() -> bool:
    """Whether a backward pass is running, in which activation checkpointing repeats forward code."""
    return ModuleTracker().is_bw if _graph_task is None else _graph_task() != -1


def has_tangents(tensors: Sequence[Tensor]) -> bool:
    """Whether any takes part in forward-mode differentiation."""
    if _has_dual_level and forward_ad._current_level < 0:
        return False
    return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)


def only_device_is_left(keys: DispatchKeySet) -> bool:
    """Whether the dispatcher would go from autograd straight to the real kernel. A no is always safe."""
    return _keys_from_bits is not None and _only_device_is_left(keys.raw_repr())


@functools.cache
def _only_device_is_left(bits: int) -> bool:
    keys = _after_autograd(_keys_from_bits(bits))
    keys = keys.remove(DispatchKey.ADInplaceOrView).remove(DispatchKey.BackendSelect)
    return keys.highestPriorityTypeId() in (DispatchKey.CPU, DispatchKey.CUDA)


def redispatch(op: Any, keys: DispatchKeySet, arguments: Sequence[Any]) -> Any:
    """Go on from an op's autograd kernel to the next one."""
    with _below_autograd():
        return op.redispatch(_after_autograd(keys), *arguments)


def _after_autograd(keys: DispatchKeySet) -> DispatchKeySet:
    if _keys_below_autograd is None:
        return keys.remove(DispatchKey.AutogradFunctionality).remove(DispatchKey.AutogradOther)
    return keys & _keys_below_autograd


def is_view(tensor: Tensor) -> bool:
    """Whether autograd knows it as a view of another tensor. A no is always safe."""
    return _private("torch:Tensor._base") is not None and tensor._base is not None


def global_hooks() -> tuple[dict[int, Any], ...]:
    """The live dicts of the forward and backward hooks that apply to every module."""

    def by_handle(kind: str) -> Any:
        register = getattr(torch_module, f"register_module_{kind.replace('backward', 'full_backward')}_hook")
        with register(lambda *_: None) as handle:
            return handle.hooks_dict_ref()

    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    found = {kind: _private(f"torch.nn.modules.module:_global_{kind}_hooks") for kind in kinds}
    return tuple(by_handle(kind) if hooks is None else hooks for kind, hooks in found.items())


def assume_constant_result(function: F) -> F:
    """As torch's own, which would import Dynamo and so Triton. If Dynamo ignores the mark, it only traces."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def register_tensor_class(kind: type[Tensor]) -> None:
    """Let optimisers and clipping take it in their fast lists, and keep `torch.compile` from tracing it."""
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        _private(f"{module}:_foreach_supported_types", []).append(kind)
    _private("torch._dynamo:config.nontraceable_tensor_subclasses", set()).add(kind)


def int8_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, to time the tensor cores. The public way multiplies floats."""
    return _private("torch:_int_mm", lambda a, b: a.float() @ b.float())(a, b)


def fp8_product(a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
    """`a @ b` in bfloat16 with fast accumulation, where both have this one scale."""
    if product := _private("torch:_scaled_mm"):
        return product(a, b, scale, scale, out_dtype=torch.bfloat16, use_fast_accum=True)
    whole = functional.ScalingType.TensorWise
    return functional.scaled_mm(a, b, scale, whole, scale, whole, use_fast_accum=True)


def mark() -> None:
    """Launch a kernel that no layer uses, which a profiler's list then shows."""
    _private("torch.cuda:_sleep", lambda size: torch.tril_indices(size, size, device="cuda"))(1)


@contextlib.contextmanager
def triton_driver(driver: Any) -> Iterator[None]:
    """Put it in the place of Triton's own for a while, in every thread."""
    from triton.runtime import driver as current

    previous = _private("triton.runtime:driver._active", current)
    if previous is current:  # the public way starts the real driver, and raises if there is no GPU
        previous = None
        with contextlib.suppress(RuntimeError):
            previous = current.active
    current.set_active(driver)
    try:
        yield
    finally:
        current.set_active(previous)


def specialization(arguments: tuple[Any, ...]) -> Hashable:
    """What Triton compiles in of nested arguments: constants, types and alignments."""
    native = _private("triton._C.libtriton:native_specialize_impl")
    backend = _private("triton.backends.compiler:BaseBackend")
    return native(backend, arguments, False, True, True) if native and backend else _traits(arguments)


def _traits(value: Any) -> Hashable:
    """Triton's documented rules: it notes an integer's width, and whether it is 1 or a multiple of 16."""
    if isinstance(value, tuple):
        return tuple(map(_traits, value))
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16 == 0
    if hasattr(value, "block_shape"):  # a TMA descriptor
        return value.base.dtype, tuple(value.block_shape)
    if type(value) is int:
        return value == 1, value % 16 == 0, -(2**31) <= value < 2**31
    return repr(value)


def flat_launcher(kernel: Any, pick: Callable[[Any], tuple[str, ...]]) -> tuple[Any, tuple[Any, ...]] | None:
    """Triton's launcher for the types that `pick` takes from the signature, and its first arguments."""
    try:
        return _flat_launcher(kernel, pick(kernel.src.signature.values()))
    except (AttributeError, TypeError):
        return None


@functools.cache
def _flat_launcher(kernel: Any, types: tuple[str, ...]) -> tuple[Any, tuple[Any, ...]]:
    kernel._init_handles()  # reading `run` would load it too, but would not try again after a failure
    if isinstance(kernel.run, functools.partial):
        kernel.run()  # Triton has refused this kernel before, and this raises the reason again
    run = type(kernel.run)(SimpleNamespace(signature=dict(enumerate(types))), kernel.metadata)
    return run, (kernel.function, kernel.packed_metadata, None, None, None)  # no launch hooks
