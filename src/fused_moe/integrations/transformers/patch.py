"""`patch`: each MoE block of a transformers model becomes one launch, on the model's own parameters."""

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from fused_moe.checkpoints.families import FAMILIES
from fused_moe.checkpoints.family import Family
from fused_moe.checks import require
from fused_moe.core.call import Call, example_call, example_routes
from fused_moe.integrations.transformers.compressed import decompress
from fused_moe.integrations.transformers.experts import ExpertsPlan, plan_experts
from fused_moe.integrations.transformers.packed import as_floats, unpack_all, with_packing
from fused_moe.integrations.transformers.peft import Wrapped, adapter_tensors, unwrapped
from fused_moe.integrations.transformers.plan import Plan, make_plan
from fused_moe.integrations.transformers.sharded import gathered, sharded_part
from fused_moe.integrations.transformers.snapshot import check_global_hooks, check_implementation
from fused_moe.nn.layer import Layer
from fused_moe.reference.routing import router_product

_BY_CLASS = {family.block: family for family in FAMILIES.values() if family.block}
_TOP_K = ("num_experts_per_tok", "top_k_experts")  # a config's own `top_k` is that of sampling
_AGAIN = "call fused_moe.patch(model) again, or unpatch"
_log = logging.getLogger("fused_moe")


class Patched(int):
    """The number of MoE blocks that `patch` changed, and what it did to each."""

    whole: list[str]  # the blocks that are now one launch
    experts_only: dict[str, str]  # those whose own code still runs around their experts' launch, and why


def patch(model: nn.Module, *, prune_below: float = 0.0, batch_invariant: bool = False) -> Patched:
    """Make each MoE block one launch or, failing that, its routed experts. The keywords are those of `MoE`.

    If neither can be reproduced, raise a ValueError that says why, and change nothing.
    """
    require(isinstance(model, nn.Module), f"patch takes an nn.Module; got {type(model).__name__}")
    controls: dict[str, Any] = {"prune_below": prune_below, "batch_invariant": batch_invariant}
    decompress(model)
    plans = {module: module._fused_plan for module in _fused_in(model)}
    _restore(list(plans))  # so that each block is judged as it was built
    try:
        found = {name: _plan(name, block, batch_invariant) for name, block in _blocks(model)}
        plans = {
            module: replace(plan, options=replace(plan.options, **controls))
            for module, plan, _ in found.values()
        }
    finally:
        for module, plan in plans.items():
            mixin = FusedBlock if isinstance(plan, Plan) else FusedExperts
            stock: type = type(module)
            _become(module, _fused_class(stock, mixin))
            vars(module)["_fused_plan"] = plan
    result = Patched(len(plans))
    result.whole = [name for name, (_, _, reason) in found.items() if not reason]
    result.experts_only = {name: reason for name, (_, _, reason) in found.items() if reason}
    if partial := result.experts_only:
        message = "patch fused only the routed experts in %d of %d blocks. The first is %s: %s"
        _log.warning(message, len(partial), len(found), *next(iter(partial.items())))
    return result


def unpatch(model: nn.Module) -> int:
    """Give each patched block its own `forward` back, and return how many there were.

    That code reads floats, so quantised experts are dequantised.
    """
    require(isinstance(model, nn.Module), f"unpatch takes an nn.Module; got {type(model).__name__}")
    modules = _fused_in(model)
    unpack_all(model, modules)
    _restore(modules)
    return len(modules)


def _fused_in(model: nn.Module) -> list["Fused"]:
    return [module for module in model.modules() if isinstance(module, Fused)]


def _restore(modules: list["Fused"]) -> None:
    for module in modules:
        _become(module, module._stock)
        del module._fused_plan


def _plan(name: str, block: nn.Module, batch_invariant: bool) -> tuple[Any, Plan | ExpertsPlan, str]:
    """The module to fuse, its plan, and why that module is not the whole block."""
    stock = type(block)
    with unwrapped(block):
        try:
            known = "is of no family whose whole block is one launch"
            require(_is_known(stock), f"{stock.__module__}.{stock.__name__} {known}")
            with as_floats(block, values=False):
                return block, with_packing(make_plan(block, _BY_CLASS[stock.__name__], stock), block), ""
        except ValueError as error:
            reason = str(error)
        try:
            require(not batch_invariant, "batch_invariant needs the router in the launch")
            require("experts" in block._modules, "it has no module named experts")
            with as_floats(experts := block.get_submodule("experts"), values=False):
                return experts, with_packing(plan_experts(experts, _top_k(block)), experts), reason
        except ValueError as error:
            raise ValueError(f"cannot patch {name}: {reason}. Nor its experts alone: {error}") from error


def _top_k(block: nn.Module) -> int:
    """What `warmup` and `Recorder` go by. A call goes by the ids that it is given."""
    values = [getattr(module, "top_k", None) for module in block.modules()]
    values += [getattr(getattr(block.experts, "config", None), key, None) for key in _TOP_K]
    return next((value for value in values if type(value) is int), 1)


class Fused(Layer):
    """Mixed into a module's class. Parameters, names and hooks stay where they were."""

    _stock: type[nn.Module]
    _fused_plan: Any

    def _fused_tensors(self) -> dict[str, Tensor]:
        """Its parameters, by their names in a call."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        return "fused_moe"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self._stock, isinstance(self, FusedBlock)), self.__getstate__()


class FusedExperts(Fused):
    """The routed experts of a block whose own code routes."""

    _fused_plan: ExpertsPlan

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        plan, top_k = self._fused_plan, top_k_index.shape[-1]
        check_global_hooks()
        if problem := plan.problem(self, self._stock):
            raise ValueError(f"{problem}; {_AGAIN}")
        check_implementation(self)
        options = plan.options if top_k == plan.options.top_k else replace(plan.options, top_k=top_k)
        inputs = plan.inputs(self, hidden_states, top_k_index, top_k_weights)
        return _cast(self._run_routed(options, inputs)[0], hidden_states.dtype)

    def example_calls(self, tokens: int) -> list[Call]:
        """For `warmup`. Some routers give their weights in fp32, and others in the model's dtype."""
        plan = self._fused_plan
        options, tensors, _ = example_call(plan.options, plan.tensors(self), tokens, plan.dtype)
        x, _ = tensors["x"], tensors.pop("logits")
        dtypes = () if x.is_meta else dict.fromkeys((torch.float32, x.dtype))
        return [
            Call(options, tensors | example_routes(x, options.top_k, torch.int64, each)) for each in dtypes
        ]

    def _fused_tensors(self) -> dict[str, Tensor]:
        return self._fused_plan.tensors(self)

    def _route_sizes(self) -> tuple[int, int]:
        return len(self._fused_tensors()["down"]), self._fused_plan.options.top_k


class FusedBlock(Fused):
    """A whole block: router, routed experts and shared expert."""

    _family: Family
    _fused_plan: Plan

    def forward(self, hidden_states: Tensor, input_ids: Tensor | None = None) -> Any:
        """DeepSeek-V4 passes `input_ids` to every block, but only its hashed ones use them."""
        family, plan = self._family, self._fused_plan
        wrapped: Wrapped = []
        try:
            modules = plan.modules(self, wrapped)
        except ValueError:
            if (part := sharded_part(self)) is None:
                raise
            return gathered(
                part, hidden_states, functools.partial(FusedBlock.forward, self, input_ids=input_ids)
            )
        if (adapters := self._adapters(modules, wrapped) if wrapped else {}) is None:
            require(self._route_hook is None, "a Recorder cannot see the routes of a block that PEFT runs")
            controlled = plan.options.prune_below or plan.options.batch_invariant
            require(not controlled, "routing controls cannot act on a block that PEFT runs")
            with as_floats(self):
                return super().forward(hidden_states, *[input_ids] * (input_ids is not None))
        outputs, recording = self._outputs(modules)
        x = hidden_states.flatten(0, -2) if family.flattens else hidden_states
        if placed := [module for module in modules[1:] if "_hf_hook" in module.__dict__]:
            with _on_device(placed, x) as x:
                results = self._launch(x, modules, outputs, adapters, input_ids)
        else:
            results = self._launch(x, modules, outputs, adapters, input_ids)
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
        plan, family = self._fused_plan, self._family
        return adapter_tensors(wrapped, family.memory, plan.tensors(family, modules), plan.dtype)

    def _launch(
        self,
        x: Tensor,
        modules: list[nn.Module],
        outputs: tuple[str, ...],
        adapters: dict[str, Tensor],
        input_ids: Tensor | None,
    ) -> dict[str, Tensor]:
        plan = self._fused_plan
        tensors = plan.tensors(self._family, modules)
        # Under autocast a norm can hand over fp32.
        inputs = {"x": _cast(x, plan.dtype or tensors["up"].dtype), **tensors, **adapters}
        if plan.hash_router is None:
            y, *others = self._run_routed(plan.options, inputs, outputs)
        else:
            with torch.autocast(x.device.type, enabled=False):
                logits = router_product(inputs["x"].flatten(0, -2), inputs, "router").unflatten(
                    0, x.shape[:-1]
                )
            inputs |= plan.hash_router(logits, inputs.pop("hash_table"), input_ids)
            (y,), others = self._run_routed(plan.options, inputs), [logits] * ("logits" in outputs)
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
        call = example_call(plan.options, tensors | adapters, tokens, plan.dtype, self._outputs(modules)[0])
        return [call] if plan.hash_router is None else plan.hash_router.example_calls(call)

    def _fused_tensors(self) -> dict[str, Tensor]:
        return self._fused_plan.tensors(self._family, self._fused_plan.modules(self, []))

    def _route_sizes(self) -> tuple[int, int]:
        options = self._fused_plan.options
        return len(self._fused_tensors()["router"]) - options.weightless, options.top_k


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


def _blocks(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every MoE block, known or not, under the name that `named_modules` gives it."""
    stock = type(module)
    parts = {child.lower() for child in module._modules} | {
        type(child).__name__ for child in module.children()
    }
    if _is_known(stock) or any(part == "experts" or part.endswith("Experts") for part in parts):
        yield name or stock.__name__, module
        return
    for child_name, child in module.named_children():
        yield from _blocks(child, f"{name}.{child_name}" if name else child_name)


def _is_known(kind: type) -> bool:
    """A checkpoint's own code may use the same name for other arithmetic."""
    return kind.__name__ in _BY_CLASS and kind.__module__.startswith("transformers.models.")


@functools.cache
def _fused_class(stock: type, mixin: type[Fused]) -> type[Fused]:
    # The name stays, because transformers and accelerate look modules up by it.
    return type(stock.__name__, (mixin, stock), {"_stock": stock, "_family": _BY_CLASS.get(stock.__name__)})


def _blank(stock: type, whole: bool = True) -> Fused:
    return object.__new__(_fused_class(stock, FusedBlock if whole else FusedExperts))


def _become(block: nn.Module, kind: type[nn.Module]) -> None:
    before, block.__class__ = type(block).forward, kind
    # accelerate keeps the bound method that it found.
    for name in ("forward", "_old_forward"):
        if getattr(vars(block).get(name), "__func__", None) is before:
            vars(block)[name] = MethodType(kind.forward, block)
