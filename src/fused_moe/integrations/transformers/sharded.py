"""Runs a block whose modules FSDP2 has sharded on their own. Their hooks gather what the launch reads."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


def sharded_part(block: nn.Module) -> nn.Module | None:
    """The outermost module within the block that `fully_shard` was called on."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return None
    return next(
        (each for each in block.modules() if each is not block and isinstance(each, fsdp.FSDPModule)), None
    )


def gathered(module: nn.Module, x: Tensor, launch: Callable[[Tensor], Any]) -> Any:
    """Call the module with `launch` as its forward. Meanwhile it looks as it did before it was sharded."""
    state, sharded = vars(module), type(module)

    def forward(x: Tensor) -> Any:
        hooks = {name: state[name] for name in _HOOKS}
        del state["forward"]
        try:
            module.__class__ = sharded.__bases__[-1]
            for name, held in hooks.items():
                state[name] = {key: hook for key, hook in held.items() if not _is_fsdp(hook)}
            return launch(x)
        finally:
            module.__class__ = sharded
            state.update(hooks)

    state["forward"] = forward
    try:
        return module(x)
    finally:
        state.pop("forward", None)


def _is_fsdp(hook: Any) -> bool:
    return type(getattr(hook, "__self__", None)).__module__.startswith("torch.distributed.fsdp")
