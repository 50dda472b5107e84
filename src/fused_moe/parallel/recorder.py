"""`Recorder`: counts a model's routes on the device. It hooks into the model only while it is on."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any, Self
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from fused_moe.checks import require, require_count
from fused_moe.nn.layer import Layer
from fused_moe.parallel.experts import ExpertParallel
from fused_moe.parallel.recording import SAMPLE, Recording
from fused_moe.parallel.tally import Tally, gather
from fused_moe.runtime import compat

Method = Callable[..., Any]

_ADVICE = "; for a transformers model, call fused_moe.patch(model) first"
_HIDES = -1000  # an additive attention mask is below this where it hides a token

_running: WeakSet["Recorder"] = WeakSet()
_captured_under: WeakKeyDictionary[Any, WeakSet["Recorder"]] = WeakKeyDictionary()  # by CUDA graph


class _Hook(functools.partial[Any]):
    """Marks our hooks. Unlike a closure, a partial is copied along with its module."""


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
        experts, choices = (sorted(set(each)) for each in zip(*map(_sizes_of, self._layers), strict=True))
        require(len(experts) == 1, f"the layers have {experts} experts; record those of one size together")
        require(len(choices) == 1, f"the layers have top_k {choices}; record those of one top_k together")
        self._tallies = [Tally(experts[0], choices[0], sample, _device_of(layer)) for layer in self._layers]
        self._replaced: list[tuple[nn.Module, str, Method | None]] = []
        self._mask: tuple[Any, Any] = None, None  # of the running forward, and the length of its cache
        self._last: tuple[int, Tensor] | None = None

    def start(self) -> Self:
        """Count from now on, on top of any earlier counts."""
        require(not any(map(_is_recorded, self._layers)), "a recorder is already on for these layers")
        require(self._layers == list(dict.fromkeys(_layers(self._model))), "the model's layers have changed")
        for index, layer in enumerate(self._layers):
            if isinstance(layer, Layer):
                self._set(layer, "_route_hook", _Hook(self._count, index))
            else:
                self._wrap(layer, self._stock_experts, index)
        for module in self._model.modules():
            names = list(inspect.signature(type(module).forward).parameters)[1:]
            if {"attention_mask", "inputs_embeds"} <= set(names) and any(True for _ in _layers(module)):
                self._wrap(module, self._masked, names)
        # An unpatched block cannot tell whether a graph holds it, so any earlier graph might.
        self._after_graphs = any(getattr(layer, "_graphed", True) for layer in self._layers)
        _running.add(self)
        _watch_graphs(torch.cuda.CUDAGraph)
        return self

    def stop(self) -> None:
        """A graph that was captured meanwhile goes on counting."""
        self._last = None
        _running.discard(self)
        while self._replaced:
            module, name, before = self._replaced.pop()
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

    def _set(self, module: nn.Module, name: str, hook: _Hook) -> None:
        self._replaced.append((module, name, vars(module).get(name)))
        vars(module)[name] = hook

    def _wrap(self, module: nn.Module, wrapper: Method, argument: object) -> None:
        """For modules that are not ours. A compiled model would not notice a forward hook that came later."""
        outer = _Hook(wrapper, module.forward, argument)
        outer.__wrapped__ = module.forward  # type: ignore[attr-defined]  # transformers reads the signature
        self._set(module, "forward", outer)

    def _stock_experts(self, forward: Method, index: int, *args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        self._count(index, next(each for each in tensors if not each.is_floating_point()))
        return forward(*args, **kwargs)

    def _masked(self, forward: Method, names: list[str], *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        mask, outer = given.get("attention_mask"), self._mask
        if isinstance(mask, Mapping):  # one for each kind of attention
            mask = next((each for each in mask.values() if each is not None), None)
        caches = [each for each in given.values() if hasattr(each, "get_query_offset")]
        # Adding 0 makes a copy: a static cache counts in a tensor, which the layers will change.
        self._mask = (
            mask,
            caches[0].get_query_offset() + 0 if caches and getattr(mask, "ndim", 0) == 4 else None,
        )
        try:
            return forward(*args, **kwargs)
        finally:
            self._mask = outer

    def _count(self, index: int, ids: Tensor) -> None:
        if not torch.compiler.is_compiling() and compat.in_backward():
            return
        tally = self._tallies[index]
        ids = ids.reshape(-1, ids.shape[-1]).to(tally.device)
        real = (ids >= 0) & (ids < tally.experts)
        if self._mask[0] is not None and len(ids):
            real &= _unpadded(*self._mask, len(ids)).to(tally.device)[:, None]
        ids = torch.where(real, ids.long(), tally.experts)
        follows = self._last is not None and self._last[0] == index - 1 and len(self._last[1]) == len(ids)
        tally.add(ids, self._last[1] if follows and self._last else None)
        self._last = index, ids


def _unpadded(mask: Any, cached: Any, tokens: int) -> Tensor:
    """[tokens]: which tokens of a call its attention mask calls real. The mask also covers the cache."""
    problem = "a Recorder cannot tell padding from tokens by this attention_mask"
    require(isinstance(mask, Tensor) and mask.ndim in (2, 4), f"{problem}; pass a tensor [batch, length]")
    length = mask.shape[2] if mask.ndim == 4 and mask.shape[2] > 1 else tokens // len(mask)
    if not 0 < length <= mask.shape[-1] or tokens % (len(mask) * length):
        raise ValueError(f"{problem}: it is {list(mask.shape)}, and a layer has {tokens} tokens")
    if mask.ndim == 2:
        return mask[:, -length:].flatten() != 0
    # A real token attends to itself. A static cache has unused places after the newest tokens.
    queries = torch.arange(length, device=mask.device)
    keys = queries + (mask.shape[-1] - length)
    if cached is not None:
        keys = keys.minimum(queries + cached)
    own = mask[:, 0].expand(tokens // length, length, -1)[:, queries, keys].flatten()
    return own > _HIDES if own.is_floating_point() else own != 0


@functools.cache
def _watch_graphs(graphs: Any) -> None:
    """A replay runs no Python of the model's, so only torch's class can tell that calls went uncounted."""
    capture_begin, replay = graphs.capture_begin, graphs.replay

    @functools.wraps(capture_begin)
    def noted_capture(graph: Any, *args: Any, **kwargs: Any) -> None:
        _captured_under[graph] = _running.copy()
        capture_begin(graph, *args, **kwargs)

    @functools.wraps(replay)
    def checked_replay(graph: Any) -> None:
        missed = any(each._after_graphs for each in _running - _captured_under.get(graph, WeakSet()))
        require(not missed, "a Recorder cannot count a CUDA graph that was captured before it started")
        replay(graph)

    graphs.capture_begin, graphs.replay = noted_capture, checked_replay


def _is_recorded(layer: nn.Module) -> bool:
    return any(isinstance(each, _Hook) for each in vars(layer).values())


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, Layer):
        yield module
        return
    # Such a block gives its experts made-up ids in place of those of the identity experts.
    identities = getattr(module, "zero_expert_num", 0)
    require(
        not identities, f"{type(module).__name__} does not show the routes of its identity experts{_ADVICE}"
    )
    if hasattr(module, "has_gate"):  # transformers gives it to the experts modules that are called with ids
        yield module
    else:
        for child in module.children():
            yield from _layers(child)


def _sizes_of(layer: Any) -> tuple[int, int]:
    if isinstance(layer, Layer):
        return layer._route_sizes()
    return layer.num_experts, layer.config.num_experts_per_tok


def _device_of(layer: nn.Module) -> torch.device:
    devices = (tensor.device for tensor in chain(layer.parameters(), layer.buffers()) if not tensor.is_meta)
    return next(devices, torch.device("cpu"))
