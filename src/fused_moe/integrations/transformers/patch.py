"""`patch`: each MoE block of a transformers model becomes one launch, on the model's own parameters."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from fused_moe.checkpoints.families import FAMILIES, Family
from fused_moe.checks import require
from fused_moe.core.call import Call, example_call
from fused_moe.integrations.transformers.compressed import decompress
from fused_moe.integrations.transformers.packed import as_floats, unpack_all, with_packing
from fused_moe.integrations.transformers.peft import Wrapped, adapter_tensors, unwrapped
from fused_moe.integrations.transformers.plan import Plan, is_fp8, make_plan
from fused_moe.integrations.transformers.sharded import gathered, sharded_part
from fused_moe.nn.layer import Layer

_BY_CLASS = {family.block: family for family in FAMILIES.values()}
_OTHER_WAY = '; try model.set_experts_implementation("fused_moe"), which fuses the experts alone'


def patch(model: nn.Module, *, prune_below: float = 0.0, batch_invariant: bool = False) -> int:
    """Make each MoE block one launch, and return how many there are. The keywords are those of `MoE`.

    If a block cannot be reproduced, raise a ValueError that says why, and change nothing.
    """
    require(isinstance(model, nn.Module), f"patch takes an nn.Module; got {type(model).__name__}")
    decompress(model)
    plans = {}
    for name, block in _blocks(model, type(model).__name__):
        stock = _stock_class(block)
        try:
            require(_is_known(stock), f"{stock.__module__}.{stock.__name__} is of no family that patch knows")
            with unwrapped(block), as_floats(block, _BY_CLASS[stock.__name__], values=False):
                plans[block] = with_packing(make_plan(block, _BY_CLASS[stock.__name__], stock), block)
        except ValueError as error:
            pluggable = any(hasattr(module, "has_gate") and not is_fp8(module) for module in block.modules())
            raise ValueError(f"cannot patch {name}: {error}{_OTHER_WAY if pluggable else ''}") from error
    for block, plan in plans.items():
        options = replace(plan.options, prune_below=prune_below, batch_invariant=batch_invariant)
        _become(block, _fused_class(_stock_class(block)))
        vars(block)["_fused_plan"] = replace(plan, options=options)
    return len(plans)


def unpatch(model: nn.Module) -> int:
    """Give each patched block its own `forward` back, and return how many there were.

    That code reads floats, so quantised experts are dequantised.
    """
    require(isinstance(model, nn.Module), f"unpatch takes an nn.Module; got {type(model).__name__}")
    blocks = [module for module in model.modules() if isinstance(module, FusedBlock)]
    unpack_all(model, blocks)
    for block in blocks:
        _become(block, block._stock)
        del block._fused_plan
    return len(blocks)


class FusedBlock(Layer):
    """Mixed into a block's class. Parameters, names and hooks stay where they were."""

    _stock: type[nn.Module]
    _family: Family
    _fused_plan: Plan

    def forward(self, hidden_states: Tensor) -> Any:
        family, plan = self._family, self._fused_plan
        wrapped: Wrapped = []
        try:
            modules = plan.modules(self, wrapped)
        except ValueError:
            if (part := sharded_part(self)) is None:
                raise
            return gathered(part, hidden_states, functools.partial(FusedBlock.forward, self))
        if (adapters := self._adapters(modules, wrapped) if wrapped else {}) is None:
            require(self._route_hook is None, "a Recorder cannot see the routes of a block that PEFT runs")
            controlled = plan.options.prune_below or plan.options.batch_invariant
            require(not controlled, "routing controls cannot act on a block that PEFT runs")
            with as_floats(self, family):
                return super().forward(hidden_states)
        outputs, recording = self._outputs(modules)
        x = hidden_states.flatten(0, -2) if family.flattens else hidden_states
        if placed := [module for module in modules[1:] if "_hf_hook" in module.__dict__]:
            with _on_device(placed, x) as x:
                results = self._launch(x, modules, outputs, adapters)
        else:
            results = self._launch(x, modules, outputs, adapters)
        for module in recording:
            for hook in module._forward_hooks.values():
                hook(module, (x,), results["logits"])
        return results["y"] if len(family.returns) == 1 else tuple(results[name] for name in family.returns)

    def _outputs(self, modules: list[nn.Module]) -> tuple[tuple[str, ...], list[nn.Module]]:
        """What the launch must return, and the modules whose hooks record the router's logits."""
        recording = [module for module in modules[1:] if module._forward_hooks]
        returns = self._family.returns
        return (*returns, "logits") if recording and "logits" not in returns else returns, recording

    def _adapters(self, modules: list[nn.Module], wrapped: Wrapped) -> dict[str, Tensor] | None:
        return adapter_tensors(
            wrapped,
            self._family.memory,
            self._fused_plan.tensors(self._family, modules),
            self._fused_plan.dtype,
        )

    def _launch(
        self, x: Tensor, modules: list[nn.Module], outputs: tuple[str, ...], adapters: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        plan = self._fused_plan
        tensors = plan.tensors(self._family, modules)
        # Under autocast a norm can hand over fp32.
        inputs = {"x": _cast(x, plan.dtype or tensors["up"].dtype), **tensors, **adapters}
        y, *others = self._run_routed(plan.options, inputs, outputs)
        return dict(
            zip(outputs, [_cast(y, x.dtype), *(other.flatten(0, -2) for other in others)], strict=True)
        )

    def example_calls(self, tokens: int) -> list[Call]:
        """The call that `forward` makes, for `warmup`. An offloaded block has no tensors to show."""
        plan = self._fused_plan
        wrapped: Wrapped = []
        modules = plan.modules(self, wrapped)
        tensors, adapters = plan.tensors(self._family, modules), self._adapters(modules, wrapped)
        if adapters is None or any(tensor.is_meta for tensor in tensors.values()):
            return []
        return [example_call(plan.options, tensors | adapters, tokens, plan.dtype, self._outputs(modules)[0])]

    def _route_sizes(self) -> tuple[int, int]:
        plan = self._fused_plan
        router = plan.tensors(self._family, plan.modules(self, []))["router"]
        return len(router) - plan.options.weightless, plan.options.top_k

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self._stock,), self.__getstate__()


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)  # even a `to` that does nothing costs host time


@contextmanager
def _on_device(modules: list[Any], x: Tensor) -> Iterator[Tensor]:
    """Do what calling these modules would under a `device_map`: fetch their weights, and move the input."""
    entered = []
    try:
        for module in modules:
            (x,), _ = module._hf_hook.pre_forward(module, x)
            entered.append(module)
        yield x
    finally:
        for module in entered:
            module._hf_hook.post_forward(module, x)


def _blocks(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """Every MoE block, known or not."""
    stock = _stock_class(module)
    parts = {child.lower() for child in module._modules} | {
        type(child).__name__ for child in module.children()
    }
    if _is_known(stock) or any(part == "experts" or part.endswith("Experts") for part in parts):
        yield name, module
        return
    for child_name, child in module.named_children():
        yield from _blocks(child, f"{name}.{child_name}")


def _stock_class(module: nn.Module) -> type:
    return module._stock if isinstance(module, FusedBlock) else type(module)


def _is_known(kind: type) -> bool:
    """A checkpoint's own code may use the same name for other arithmetic."""
    return kind.__name__ in _BY_CLASS and kind.__module__.startswith("transformers.models.")


@functools.cache
def _fused_class(stock: type) -> type[FusedBlock]:
    # The name stays, because transformers and accelerate look modules up by it.
    members = {"_stock": stock, "_family": _BY_CLASS[stock.__name__], "extra_repr": lambda _: "fused_moe"}
    return type(stock.__name__, (FusedBlock, stock), members)


def _blank(stock: type) -> FusedBlock:
    return object.__new__(_fused_class(stock))


def _become(block: nn.Module, kind: type[nn.Module]) -> None:
    before, block.__class__ = type(block).forward, kind
    # accelerate keeps the bound method that it found.
    for name in ("forward", "_old_forward"):
        if getattr(vars(block).get(name), "__func__", None) is before:
            vars(block)[name] = MethodType(kind.forward, block)
