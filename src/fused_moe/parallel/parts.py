"""`Part`: the DTensor through which torch's tools see a rank's tensor as a part of the whole.

torch's own DTensor cannot be permuted, partly replicated or cut unevenly, and refuses to share a list with
plain tensors, as clipping, loss scaling and optimisers need. So this one has rules of its own. They apply
above autograd: the gradient, the hooks and the graph are those of the local tensor, which the layer uses.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.tensor import DeviceMesh, DTensor, Placement, Replicate, Shard
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fused_moe.checks import require
from fused_moe.parallel.partitions import Partition, Segment
from fused_moe.runtime import compat

# Torch's functions, by name, under the rule that each follows. Any other is refused.
_OF_THE_SHAPE = {
    "shape", "size", "ndim", "dim", "numel", "nelement", "nbytes", "stride", "len", "hash", "dir", "data_ptr",
}  # fmt: skip
_OF_THE_LOCAL = {  # besides those that start with "is_"
    "dtype", "device", "layout", "itemsize", "element_size", "get_device", "grad_fn", "retains_grad",
    "version", "base", "register_hook", "register_post_accumulate_grad_hook",
}  # fmt: skip
_ELEMENTWISE = {  # besides those that torch tags as pointwise
    "data", "grad", "requires_grad", "detach", "clone", "contiguous", "copy", "zero", "fill", "to", "cpu",
    "cuda", "float", "double", "half", "bfloat16", "pin_memory", "zeros_like", "ones_like", "empty_like",
    "full_like", "rsub", "rdiv", "rpow", "ipow", "invert", "fused_adam", "fused_adamw", "fused_sgd",
    "fused_adagrad",
}  # fmt: skip
_NORMS = {"norm", "linalg_vector_norm"}
_REDUCTIONS = {*_NORMS, "sum", "mean", "std", "var", "max", "min", "amax", "amin", "any", "all", "equal"}


class _Irregular(Shard):
    """Stops a tool that would work out a rank's part from `placements`."""

    @property
    def dim(self) -> NoReturn:  # type: ignore[override]
        raise ValueError(
            "this tool takes a split layer's parts to be equal and in order, and they are not; "
            "use torch.distributed.checkpoint.load, or give the whole tensors to load_state_dict"
        )

    def __repr__(self) -> str:
        return "Irregular()"


class Part(DTensor):
    """It has the whole tensor's shape, and the values of `to_local()`."""

    _partition: Partition
    resumed = False  # from a `state_dict` of version 0.2.0, so the optimiser's will be a rank's too

    def __new__(cls, local: Tensor, partition: Partition) -> Self:
        return Tensor._make_wrapper_subclass(
            cls, partition.shape(local), dtype=local.dtype, device=local.device
        )

    def __init__(self, local: Tensor, partition: Partition) -> None:
        self._local_tensor, self._partition = local, partition
        self._is_param = isinstance(local, nn.Parameter)

    def follow(self) -> Self:
        """Take the local tensor's dtype and device, which torch's C++ reads from the wrapper."""
        local = self._local_tensor

        def swap() -> None:
            if (self.dtype, self.device) != (local.dtype, local.device):
                with torch.inference_mode(self.is_inference()):
                    compat.swap_contents(self, Part(local, self._partition))

        _on_wrapper(swap)
        return self

    def local_of(self, other: Tensor, name: str) -> Tensor:
        """What corresponds to `to_local()` in a part, a DTensor or a whole tensor."""
        if isinstance(other, Part):
            advice = "torch.distributed.checkpoint moves a layer between ranks and placements"
            same = other._partition == self._partition
            require(same, f"{name} was given the part of another rank; {advice}")
            return other._local_tensor
        require(
            other.shape == self.shape, f"{name} needs a tensor {list(self.shape)}; got {list(other.shape)}"
        )
        return self._partition.cut(other.full_tensor() if isinstance(other, DTensor) else other)

    @property
    def device_mesh(self) -> DeviceMesh:
        return DeviceMesh.from_group(self._partition.group or dist.group.WORLD, self.device.type)  # type: ignore[arg-type]

    @property
    def placements(self) -> tuple[Placement, ...]:
        return ((Shard if self._partition.even else _Irregular)(self._partition.dim),)

    @property
    def _spec(self) -> NoReturn:  # type: ignore[override]
        advice = "name the layer's parameters in the ignored_params of fully_shard"
        raise AttributeError(f"a split layer's tensors cannot be sharded again; {advice}")

    def to_local(self) -> Tensor:  # type: ignore[override]
        return self._local_tensor

    def full_tensor(self) -> Tensor:  # type: ignore[override]
        return self._partition.gather(self._local_tensor)

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        whole = DTensor.from_local(self.full_tensor(), self.device_mesh, [Replicate()])
        return whole.redistribute(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Part(shape={list(self.shape)}, local={self._local_tensor.detach()})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Part":
        return Part(copy.deepcopy(self._local_tensor, memo), self._partition)

    def __reduce_ex__(self, protocol: Any) -> Any:
        partition = self._partition
        segments = (list(map(tuple, each)) for each in (partition.held, partition.owned))
        return restore_part, (self._local_tensor, partition.dim, partition.length, *segments, partition.even)

    def _chunk(self, segment: Segment) -> ChunkStorageMetadata:
        offsets, sizes = [0] * self.ndim, list(self.shape)
        offsets[self._partition.dim], sizes[self._partition.dim] = segment.whole, segment.length
        return ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return list(map(self._chunk, self._partition.held))

    def __create_write_items__(self, fqn: str, object: Any) -> list[WriteItem]:
        properties = TensorProperties.create_from_tensor(self._local_tensor)
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in map(self._chunk, self._partition.owned)
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        dim, held = self._partition.dim, self._partition.held
        segment = next(each for each in held if index.offset and each.whole == index.offset[dim])
        return self._local_tensor.detach().narrow(dim, segment.local, segment.length)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, is_property = kwargs or {}, func.__name__ in ("__get__", "__set__", "__delete__")
        name = (func.__self__ if is_property else func).__name__.strip("_")
        if name in _OF_THE_SHAPE:
            return _on_wrapper(func, args, kwargs)
        if name in _OF_THE_LOCAL or (name.startswith("is_") and name != "is_nonzero"):
            return _on(Part.to_local, func, args, kwargs)
        if name == "new_empty" and list(args[1:]) == [args[0].shape]:  # as `async_save` starts its copy
            return _like(func(args[0].to_local(), args[0].to_local().shape, **kwargs), args[0])
        if func is torch.autograd.grad:
            return tuple(map(_like, _on(Part.to_local, func, args, kwargs), args[1]))
        if name == "amp_foreach_non_finite_check_and_unscale":
            return _unscale(func, *args, **kwargs)
        if name == "foreach_norm":
            return [torch.linalg.vector_norm(each, *args[1:], **kwargs) for each in args[0]]
        if name in _NORMS and (norm := _norm(*args, **kwargs)) is not None:
            return norm
        if name in _REDUCTIONS:
            return _on(Part.full_tensor, func, args, kwargs)
        if not _is_elementwise(name.removeprefix("foreach_")):
            _refuse(name)
        if isinstance(args[0], Tensor):
            return _elementwise(func, name, args, kwargs)
        return _foreach(func, name, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        _refuse(str(func))


def restore_part(local: Tensor, dim: int, length: int, held: Any, owned: Any, even: bool) -> Part:
    """Files of `torch.save` name this function, so it must keep its name, its module and its arguments."""
    held, owned = (tuple(map(Segment._make, segments)) for segments in (held, owned))
    return Part(local, Partition(None, dim, length, held, owned, even, stored=True))


def _refuse(name: str) -> NoReturn:
    raise ValueError(
        f"{name} cannot take a tensor of a split layer, of which each rank has another part. Use its "
        "to_local() or full_tensor(), and keep DistributedDataParallel and other broadcasts away from it"
    )


@functools.cache
def _is_elementwise(name: str) -> bool:
    op = getattr(torch.ops.aten, name, None)
    overloads = op.overloads() if op else ()
    return name in _ELEMENTWISE or any(torch.Tag.pointwise in getattr(op, each).tags for each in overloads)


def _on_wrapper(func: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Call it with the rules of `Part` switched off."""
    return Tensor.__torch_function__(func, (), args, kwargs)


def _on(plain: Callable[[Part], Tensor], func: Any, args: Any, kwargs: Any) -> Any:
    """Call it with `plain(part)` in the place of each part."""

    def convert(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(convert, value))
        return plain(value) if isinstance(value, Part) else value

    return func(*convert(args), **{name: convert(value) for name, value in kwargs.items()})


def _like(result: Any, part: Any) -> Any:
    if not (isinstance(result, Tensor) and isinstance(part, Part)):
        return result
    return part if result is part._local_tensor else Part(result, part._partition)


def _operands(func: Any, name: str, values: Sequence[Any]) -> tuple[Part | None, Sequence[Any]]:
    """The first part among the operands of one elementwise operation, and what each is on this rank."""
    part = next((each for each in values if isinstance(each, Part)), None)
    if part is None:
        return None, values
    writes = func.__name__.endswith("_") and not func.__name__.startswith("__")
    if not isinstance(values[0], Part) and (writes or name in ("data", "grad")):
        _refuse(f"{name} into a whole tensor")

    def local(value: Any) -> Any:
        if isinstance(value, Part):
            return part.local_of(value, name)
        if not isinstance(value, Tensor):
            return value
        if value.requires_grad and torch.is_grad_enabled():  # it would get one rank's share of its gradient
            _refuse(f"{name} with a whole tensor that needs a gradient")
        return part.local_of(value.expand(part.shape), name) if value.ndim else value

    return part, list(map(local, values))


def _elementwise(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if kwargs.get("out") is not None and not isinstance(kwargs["out"], Part):
        _refuse(f"{name} into a whole tensor")
    part, values = _operands(func, name, [*args, *kwargs.values()])
    result = func(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
    if name == "data" and part is not None:
        part.follow()
    return _like(result, part)


def _foreach(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """One call for all the lists' entries, whether they are parts or not."""
    lists = [place for place, each in enumerate(args) if isinstance(each, list | tuple) and each]
    rows = zip(*(args[place] for place in lists), strict=True)
    parts, local = zip(*(_operands(func, name, row) for row in rows), strict=True)
    columns = dict(zip(lists, zip(*local, strict=True), strict=True))
    results = func(*(columns.get(place, each) for place, each in enumerate(args)), **kwargs)
    return results and list(map(_like, results, parts))


def _norm(part: Part, ord: Any = 2, dim: Any = None, keepdim: bool = False, **others: Any) -> Tensor | None:
    """The norm of all the elements, for which only a number for each row travels. None for another norm."""
    order = others.get("p", ord)
    order = 2 if order in ("fro", None) else order
    if dim is not None or keepdim or order in (0, "nuc") or part.ndim < 2 or others.get("out") is not None:
        return None
    local, dtype = part._local_tensor, others.get("dtype") or part.dtype
    across = [axis for axis in range(part.ndim) if axis != part._partition.dim]
    wide = torch.promote_types(dtype, torch.float32)
    rows = torch.linalg.vector_norm(local, order, across, keepdim=True, dtype=wide)
    return torch.linalg.vector_norm(part._partition.gather(rows), order).to(dtype)


def _unscale(func: Any, gradients: Sequence[Tensor], found: Tensor, inverse: Tensor) -> None:
    """`GradScaler` skips a step, and lowers its scale, on every rank if one overflowed."""
    _on(Part.to_local, func, (gradients, found, inverse), {})
    for group in dict.fromkeys(each._partition.ranks() for each in gradients if isinstance(each, Part)):
        dist.all_reduce(found, dist.ReduceOp.MAX, group)


def _adopt_state(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """An optimiser keeps the tensors that it loads as they are. Make parts of those that belong to one."""
    for part, state in optimizer.state.items():
        if not isinstance(part, Part):
            continue
        for name, value in state.items():
            if isinstance(value, Part) and value._partition is part._partition:
                continue
            if isinstance(value, Tensor) and value.ndim == part.ndim:
                state[name] = _like(_moment(part, value, name), part)


def _moment(part: Part, value: Tensor, name: str) -> Tensor:
    """Version 0.2.0 stored a rank's optimiser state as plain tensors, and one process stores whole ones."""
    if type(value) is not Tensor or value.shape != part.to_local().shape:
        return part.local_of(value, name)
    reordered = value.shape == part.shape and any(each.whole != each.local for each in part._partition.held)
    problem = f"this rank holds every expert, so the optimiser's {name} could be in its order or the layer's"
    require(part.resumed or not reordered, f"{problem}; load it with torch.distributed.checkpoint")
    return value


register_optimizer_step_pre_hook(_adopt_state)
# torch.compile would apply DTensor's rules, and optimisers their slow loop.
compat.register_tensor_class(Part)
