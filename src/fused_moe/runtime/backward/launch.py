"""Plans for the backward kernel: allocate the gradients and the scratch, and launch it once."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fused_moe.core.spec import Tensors
from fused_moe.kernels import sync
from fused_moe.kernels.backward.layer import moe_backward
from fused_moe.runtime import compat, cuda, launch, registry, semaphores
from fused_moe.runtime.backward import arguments
from fused_moe.runtime.backward.arguments import ROUTING_WEIGHTS, BackwardRequest, Memory
from fused_moe.runtime.launcher import Launcher, flatten

_APART = 1 << 44  # bytes from one stand-in to the next, which is more than any tensor has
_PRIVATE, _TOKENS = map(moe_backward.arg_names.index, ("private", "tokens"))


class Launch:
    """What backward passes of one layout, token count and config have in common."""

    def __init__(self, request: BackwardRequest, tensors: Tensors) -> None:
        self.request, self.device = request, tensors["x"].device
        self.grid = registry.OVERRIDE.get().grid or request.card.sms * request.config.programs
        self.results = arguments.results(request, tensors)
        # The arguments are built once, on meta tensors that lie `_APART` bytes from each other. So each
        # address tells which tensor it is in and where, and a launch only adds the real tensors' addresses.
        space = torch.empty(_APART * (len(tensors) + len(self.results) + 3), dtype=torch.uint8, device="meta")
        blocks = iter(space.split(_APART)[1:])
        given, found = (
            {name: _stand_in(next(blocks), tensor) for name, tensor in each.items()}
            for each in (tensors, self.results)
        )
        memory, buffer = Memory(next(blocks)), next(blocks).view(torch.int32)[: sync.SEMAPHORE_WORDS]
        self.outline = arguments.build(request, given, found, memory, buffer)
        self.scratch = space[: memory.used]

    def __call__(self, tensors: Tensors) -> dict[str, Tensor]:
        found = {name: self.empty(each) for name, each in self.results.items()}
        if "weights" in found and self.request.spec.masked:  # empty pairs write nothing
            found["weights"].zero_()
        self.run(tensors, found, self.empty(self.scratch))
        return found | {name: found[name].sum(-1) for name in ROUTING_WEIGHTS if name in found}

    def empty(self, like: Tensor) -> Tensor:
        """A tensor of this layout on the device."""
        return torch.empty_like(like, device=self.device)

    def run(self, tensors: Tensors, found: Tensors, memory: Tensor) -> None:
        """Launch the kernel."""
        raise NotImplementedError

    def compile(self, _: object = None, depth: float = 1) -> Any:
        """The kernel for the current device, from Triton's cache if it is there."""
        return launch.compile_kernel(moe_backward, self.outline, self.request.config.forward(), depth)


def _stand_in(block: Tensor, tensor: Tensor) -> Tensor:
    """A tensor's layout and alignment, at the start of a block."""
    start = block[tensor.data_ptr() % 16 :][: _APART // 2].view(tensor.dtype)
    return start.as_strided(tensor.shape, tensor.stride())


class Interpreted(Launch):
    """Runs the kernel in Triton's interpreter."""

    def empty(self, like: Tensor) -> Tensor:
        """Full of NaN or -1, so that what is left unwritten shows."""
        tensor = super().empty(like)
        tensor.untyped_storage().fill_(255)  # type: ignore[attr-defined]
        return tensor

    def run(self, tensors: Tensors, found: Tensors, memory: Tensor) -> None:
        def build(buffer: Tensor) -> tuple[Any, ...]:
            return arguments.build(self.request, tensors, found, Memory(memory), buffer)

        launch.interpret(moe_backward, self.grid, build)


class Compiled(Launch):
    """Launches with integer addresses, which it writes into a copy of the stand-ins' flat arguments."""

    def __init__(self, request: BackwardRequest, tensors: Tensors) -> None:
        super().__init__(request, tensors)
        self.index: Any = cuda.index_of(self.device)
        self.values, self.private = flatten(self.outline), len(flatten(self.outline[:_PRIVATE]))
        addresses = enumerate(map(_address, self.values))
        self.pointers = [
            (place, *divmod(address, _APART)) for place, address in addresses if address >= _APART
        ]
        self.launcher: Launcher | None = None

    def __call__(self, tensors: Tensors) -> dict[str, Tensor]:
        with launch.on_device(self.index):
            return super().__call__(tensors)

    def empty(self, like: Tensor) -> Tensor:
        if compat.deterministic():  # that mode fills new memory with NaN, which the tuner relies on
            return super().empty(like)
        return cuda.empty_strided(tuple(like.shape), like.stride(), like.dtype)

    def run(self, tensors: Tensors, found: Tensors, memory: Tensor) -> None:
        run, handles = self.launcher or self.load()
        stream, values = cuda.current_stream(self.index), list(self.values)
        buffer, values[self.private] = semaphores.buffer_for(self.index, stream)
        starts = [0, *(each.data_ptr() for each in (*tensors.values(), *found.values(), memory)), buffer]
        for place, block, offset in self.pointers:
            values[place] = _moved(values[place], starts[block] // 16 * 16 + offset)
        run(self.grid, 1, 1, stream, *handles, *values)

    def load(self, _: object = None) -> Launcher:
        """Compile the kernel, and load it onto the current device."""
        self.launcher = launch.load_kernel(
            lambda depth: self.compile(depth=depth), self.outline, self.request.card
        )
        return self.launcher

    def kernel_key(self, _: object = None) -> tuple[object, ...]:
        """Equal for two plans only if they run the same kernel on the same GPU."""
        compiled_in = self.outline[:_PRIVATE] + self.outline[_TOKENS + 1 :]
        return self.index, self.request.config, compat.specialization(compiled_in)


def _address(value: Any) -> int:
    return value.base.data_ptr() if isinstance(value, TensorDescriptor) else value


def _moved(value: Any, address: int) -> Any:
    if isinstance(value, TensorDescriptor):
        return dataclasses.replace(value, base=value.base._replace(address=address))
    return address


def plan(request: BackwardRequest, tensors: Tensors) -> Launch:
    """The plan for tensors of these layouts."""
    return (Interpreted if registry.interpreting() else Compiled)(request, tensors)
