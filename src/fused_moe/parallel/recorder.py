"""`Recorder`: counts a model's routes on the device. It wraps the layers' methods only while it is on."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from fused_moe.checks import require, require_count
from fused_moe.integrations.transformers.patch import FusedBlock
from fused_moe.nn.moe import MoE
from fused_moe.parallel.experts import ExpertParallel
from fused_moe.parallel.recording import SAMPLE, Recording
from fused_moe.parallel.shards import Shard
from fused_moe.parallel.tally import Tally, gather

Method = Callable[..., Any]

_ADVICE = "; for a transformers model, call fused_moe.patch(model) first"


class _Wrapper(functools.partial[Any]):
    """Unlike a closure, it follows its module into a copy."""


class Recorder:
    """Records the routes of every MoE layer in `model`, inside a `with` block or from `start` to `stop`.

    It takes `MoE` layers, whole or split, and transformers' blocks whether patched or not.
    `sample` is the most tokens whose whole routes it keeps.
    """

    def __init__(self, model: nn.Module, sample: int = SAMPLE) -> None:
        require(isinstance(model, nn.Module), f"Recorder takes an nn.Module; got {type(model).__name__}")
        require_count("sample", sample)
        self._model, self._layers = model, list(dict.fromkeys(_layers(model)))
        require(self._layers, f"this {type(model).__name__} has no MoE layer that shows its routes{_ADVICE}")
        experts = sorted({_experts_of(layer) for layer in self._layers})
        require(len(experts) == 1, f"the layers have {experts} experts; record those of one size together")
        self._tallies = [
            Tally(experts[0], _top_k_of(layer), sample, _device_of(layer)) for layer in self._layers
        ]
        choices = sorted({tally.top_k for tally in self._tallies})
        require(len(choices) == 1, f"the layers have top_k {choices}; record those of one top_k together")
        self._wrapped: list[tuple[nn.Module, str, Method | None]] = []
        self._mask: Any = None
        self._last: tuple[int, Tensor] | None = None

    def start(self) -> Self:
        require(not any(map(_is_recorded, self._layers)), "a recorder is already on for these layers")
        require(self._layers == list(dict.fromkeys(_layers(self._model))), "the model's layers have changed")
        for index, layer in enumerate(self._layers):
            if isinstance(layer, FusedBlock):
                self._wrap(layer, "_launch", self._block, index)
            else:
                self._wrap(layer, "forward", self._layer if _is_ours(layer) else self._experts, index)
        for module in self._model.modules():
            signature = inspect.signature(type(module).forward)
            if {"attention_mask", "inputs_embeds"} <= signature.parameters.keys():
                self._wrap(
                    module, "forward", self._masked, list(signature.parameters).index("attention_mask") - 1
                )
        return self

    def stop(self) -> None:
        """A graph that was captured meanwhile goes on counting."""
        self._last = None
        while self._wrapped:
            module, name, before = self._wrapped.pop()
            del vars(module)[name]
            if before is not None:
                vars(module)[name] = before

    __enter__ = start

    def __exit__(self, *_: object) -> None:
        self.stop()

    def reset(self) -> None:
        """Forget what was recorded, such as a warm-up."""
        for tally in self._tallies:
            tally.reset()

    def recording(self) -> Recording:
        """The counts so far. With `ExpertParallel` layers every rank must call it, and gets the sum."""
        groups = list(dict.fromkeys(each.group for each in self._layers if isinstance(each, ExpertParallel)))
        require(len(groups) <= 1, "the layers are in different process groups; record each group apart")
        return gather(self._tallies, groups)

    def _wrap(self, module: nn.Module, name: str, wrapper: Method, argument: int) -> None:
        self._wrapped.append((module, name, vars(module).get(name)))
        inner = getattr(module, name)
        outer = _Wrapper(wrapper, inner, argument)
        outer.__wrapped__ = inner  # type: ignore[attr-defined]  # transformers reads the signature
        vars(module)[name] = outer

    def _layer(
        self, forward: Method, index: int, x: Tensor, *, outputs: Sequence[str] = (), **inputs: Any
    ) -> Any:
        asked = isinstance(outputs, str) or "ids" in outputs
        results = forward(x, outputs=outputs if asked else (*outputs, "ids"), **inputs)
        self._count(index, results[1 + outputs.index("ids") if asked else -1])
        return results if asked else results[:-1] if outputs else results[0]

    def _block(
        self, launch: Method, index: int, x: Tensor, modules: Any, outputs: tuple[str, ...], *more: Any
    ) -> Any:
        results = launch(x, modules, (*outputs, "ids"), *more)
        self._count(index, results["ids"])
        return results

    def _experts(self, forward: Method, index: int, *args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        self._count(index, next(each for each in tensors if not each.is_floating_point()))
        return forward(*args, **kwargs)

    def _masked(self, forward: Method, position: int, *args: Any, **kwargs: Any) -> Any:
        outer, self._mask = (
            self._mask,
            args[position] if position < len(args) else kwargs.get("attention_mask"),
        )
        try:
            return forward(*args, **kwargs)
        finally:
            self._mask = outer

    def _count(self, index: int, ids: Tensor) -> None:
        # Activation checkpointing runs a layer again in the backward pass.
        if not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1:
            return
        tally = self._tallies[index]
        ids = ids.reshape(-1, ids.shape[-1]).to(tally.device)
        real = (ids >= 0) & (ids < tally.experts)
        if (unpadded := _unpadded(self._mask, len(ids))) is not None:
            real &= unpadded.to(tally.device)[:, None]
        ids = torch.where(real, ids.long(), tally.experts)
        follows = self._last is not None and self._last[0] == index - 1 and len(self._last[1]) == len(ids)
        tally.add(ids, self._last[1] if follows and self._last else None)
        self._last = index, ids


def _unpadded(mask: Any, tokens: int) -> Tensor | None:
    """[tokens]: which tokens of a call its attention mask calls real."""
    if isinstance(mask, Mapping):  # one for each kind of attention
        mask = next((each for each in mask.values() if each is not None), None)
    if not isinstance(mask, Tensor) or not tokens or tokens % len(mask):
        return None
    if mask.ndim == 4:  # as `generate` makes for a static cache: padding, on the left, attends to nothing
        mask = (mask[:, 0] == 0 if mask.is_floating_point() else mask[:, 0]).any(-1)
    length = tokens // len(mask)  # the mask also covers the cache
    return mask[:, -length:].flatten() != 0 if mask.ndim == 2 and length <= mask.shape[1] else None


def _is_recorded(layer: nn.Module) -> bool:
    return any(isinstance(each, _Wrapper) for each in vars(layer).values())


def _is_ours(module: nn.Module) -> bool:
    return isinstance(module, MoE | Shard)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    # transformers gives `has_gate` to the experts modules that are called with ids.
    if _is_ours(module) or isinstance(module, FusedBlock) or hasattr(module, "has_gate"):
        yield module
    else:
        for child in module.children():
            yield from _layers(child)


def _experts_of(layer: Any) -> int:
    if isinstance(layer, FusedBlock):
        plan = layer._fused_plan
        return len(plan.tensors(layer._family, plan.modules(layer, []))["router"]) - plan.options.weightless
    return getattr(layer, "local", layer).spec.real if _is_ours(layer) else layer.num_experts


def _top_k_of(layer: Any) -> int:
    if isinstance(layer, FusedBlock):
        return layer._fused_plan.options.top_k
    return (
        getattr(layer, "local", layer).options.top_k if _is_ours(layer) else layer.config.num_experts_per_tok
    )


def _device_of(layer: nn.Module) -> torch.device:
    devices = (tensor.device for tensor in chain(layer.parameters(), layer.buffers()) if not tensor.is_meta)
    return next(devices, torch.device("cpu"))
