"""Keeps a layer's float gate and up in one allocation, so that the kernel can load them interleaved.

The allocation is [2, E, I, H], so each stays contiguous: fused optimisers, FSDP and safetensors need that.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.weak import WeakIdKeyDictionary

from fused_moe.core.views import rows_apart

NAMES = ("gate", "up")
Parameters = Mapping[str, Tensor | None]

# A tensor of a `state_dict` -> the layer's own view of the same memory
_exported = WeakIdKeyDictionary()


def empty(size: Sequence[int], dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    """An uninitialised gate and up."""
    both = torch.empty(2, *size, dtype=dtype, device=device)
    if both.is_cpu and type(both) is Tensor:
        # `share_memory_` frees a storage's old memory, which tensors from `export` may still use.
        # A slice of the storage does not own that memory, so the layer gets one.
        whole = both.untyped_storage()
        storage = whole[:]
        storage.whole = weakref.ref(whole)
        both.set_(storage, 0, both.shape, both.stride())
    return {name: half.data for name, half in zip(NAMES, both, strict=True)}


def gather(parameters: Parameters) -> None:
    """Copy gate and up together. They stay the same parameters, but share nothing with what they were."""
    if pair := _pair(parameters):
        up = pair["up"]
        with torch.inference_mode(up.is_inference()):
            for name, half in empty(up.shape, up.dtype, up.device).items():
                pair[name].data = half.copy_(pair[name].data)


def moving(parameters: Parameters, move: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """`move`, but where it copies gate and up, it puts them together."""
    pair = _pair(parameters)
    moved: dict[str, Tensor] = {}

    def apply(tensor: Tensor) -> Tensor:
        new, name = move(tensor), next((name for name in pair if pair[name] is tensor), None)
        if name is None or type(new) is not Tensor or new.untyped_storage() is tensor.untyped_storage():
            return new
        if not moved:
            moved.update(empty(new.shape, new.dtype, new.device))
        return moved[name].copy_(new)

    return apply


def arrangement(parameters: Parameters) -> tuple[bool, ...]:
    """What `restore` gives back to a copy: whether the two can be interleaved, and `export` can cut them."""
    if not (pair := _pair(parameters)) or not rows_apart(*pair.values()):
        return ()
    return True, _lasting(pair["up"]) is not None


def restore(parameters: Parameters, original: tuple[bool, ...]) -> None:
    """Put a copy's gate and up together again, since `deepcopy` and `pickle` copy each on its own."""
    if original and arrangement(parameters) != original:
        gather(parameters)


def export(parameters: Parameters, state: dict[str, Any], prefix: str) -> None:
    """Give gate and up in a `state_dict` a storage each, on the same memory.

    safetensors' `save_model` refuses a part of a storage, and accelerate drops the second of two parts.
    """
    for name, parameter in _pair(parameters).items():
        if state[prefix + name] is not parameter:  # with `keep_vars` it is the parameter
            _hand_over(parameter, state[prefix + name])


def assigned(parameters: Parameters, state: Mapping[str, Any], prefix: str) -> None:
    """After `load_state_dict(assign=True)`. The state's tensors move too, so that nothing is held twice."""
    pair = _pair(parameters)
    given = {name: state[prefix + name] for name in pair if prefix + name in state}
    shared = [name for name, tensor in given.items() if tensor is pair[name] or _is_exported(tensor)]
    for name in shared:  # another layer holds these too, so they must stay where they are
        pair[name].data = _exported.get(given[name], given[name]).data
    if given and not shared and not rows_apart(*pair.values()):
        gather(pair)
        for name, tensor in given.items():
            _hand_over(pair[name], tensor)


def _pair(parameters: Parameters) -> dict[str, Tensor]:
    """Gate and up, if they are ordinary parameters that one tensor could hold."""
    gate, up = map(parameters.get, NAMES)
    if type(gate) is not nn.Parameter or type(up) is not nn.Parameter or gate is up or up.ndim != 3:
        return {}
    alike = all(getattr(gate, trait) == getattr(up, trait) for trait in ("shape", "dtype", "device"))
    return {"gate": gate, "up": up} if alike and gate.layout == up.layout == torch.strided else {}


def _lasting(tensor: Tensor) -> UntypedStorage | None:
    """The storage behind a tensor, if slices of it will stay valid."""
    storage: Any = tensor.untyped_storage()
    if tensor.is_cuda or (tensor.is_cpu and storage.is_shared()):
        return storage
    return storage.whole() if hasattr(storage, "whole") else None


def _hand_over(parameter: Tensor, tensor: Tensor) -> None:
    """Point `tensor` at the parameter's memory."""
    view, storage = parameter.data, _lasting(parameter)
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = view
        if storage is not None and view.is_contiguous() and 0 < view.nbytes < storage.nbytes():
            start = view.data_ptr() - storage.data_ptr()
            own = storage[start : start + view.nbytes]
            tensor.data = view.new_empty(0).set_(own, 0, view.shape, view.stride())
    _exported[tensor] = view


def _is_exported(tensor: Tensor) -> bool:
    return tensor in _exported and _exported[tensor].data_ptr() == tensor.data_ptr()
