"""`Holder`: keeps a layer's options and tensors right while torch moves, copies, saves and loads it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from fused_moe.checks import require, require_choice
from fused_moe.core import pairing
from fused_moe.core.call import Matrix, example_call, flatten, implied_dtype
from fused_moe.core.options import Options
from fused_moe.core.roles import ADAPTERS, EXACT, HELD, MATRICES, PARAMETERS, PLANE_NAMES
from fused_moe.core.spec import FLOATS, Spec, matrix_of
from fused_moe.formats.packed import Packed
from fused_moe.nn import attributes, packing
from fused_moe.nn.layer import Layer
from fused_moe.runtime import compat


class Holder(Layer):
    """The part of `MoE` that holds its options and tensors."""

    _computes = False  # `attributes.computes(self)`, kept here to save each call the time

    def _adopt(
        self, options: Options, tensors: Mapping[str, Matrix | None], dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        require_choice("dtype", dtype, (None, *FLOATS))
        options, present = flatten(options, tensors)
        self._options = options
        # Given tensors that need a gradient but are no parameters. Wrapping them cuts them off from it.
        self._cut: set[str] = set()
        self._dtype = example_call(options, present, 0, dtype).describe().dtype
        planes = [name for matrix, _ in options.formats for name in PLANE_NAMES[matrix].values()]
        if planes:
            self.register_state_dict_post_hook(_note_packing)
        for name in dict.fromkeys([*PARAMETERS, *planes]):
            tensor = present.get(name)
            if tensor is None and name in ADAPTERS:  # an entry of None would still slow each call
                continue
            if tensor is not None and name != "select_bias" and _awaits_gradient(tensor):
                tensor = nn.Parameter(tensor)
                tensor.register_hook(functools.partial(_refuse_gradient, self._cut, name))
                self._cut.add(name)
            if name in planes:
                if tensor is not None:
                    self.register_buffer(name, tensor.detach())
            elif name in EXACT and not (name == "expert_scale" and _is_trainable(tensor)):
                widen = tensor is not None and tensor.is_floating_point()
                self.register_buffer(name, tensor.detach().float() if widen else tensor)  # type: ignore[union-attr]
            elif tensor is None or isinstance(tensor, nn.Parameter):
                self.register_parameter(name, tensor)
            else:
                self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        self._write_packing()

    @torch.inference_mode(False)  # or a later `load_state_dict` could not write to it
    def _write_packing(self) -> None:
        if self.options.formats:
            self.register_buffer(
                packing.NAME, packing.as_tensor(self.options.formats, self.tensors["up"].device)
            )

    @property
    def options(self) -> Options:
        """Every setting that is not a tensor."""
        return self._options

    @property
    def tensors(self) -> dict[str, Tensor]:
        """What a call computes with, by name. A parametrised or pruned tensor is given by its result."""
        held = self._parameters | self._buffers | {packing.NAME: None}
        if self._computes:
            attributes.recompute(self)
            held = attributes.with_computed(self, held)
        return {name: tensor for name, tensor in held.items() if tensor is not None}

    @property
    def matrices(self) -> dict[str, Tensor | Packed]:
        """The experts' matrices by name, a quantised one as a `Packed`."""
        tensors = self.tensors
        return {name: matrix_of(self.options, tensors, name) for name in MATRICES if name in tensors}

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of x."""
        tensors = self.tensors
        return (implied_dtype(tensors) or self._dtype) if self.options.formats else tensors["up"].dtype

    @property
    def spec(self) -> Spec:
        """The description of an ordinary call; `spec.shape` has the sizes."""
        return example_call(self.options, self.tensors, 0, self.dtype).describe()

    @property
    def num_parameters(self) -> int:
        """A quantised matrix counts as its weights, without their scales."""
        quantized = [matrix.shape for matrix in self.matrices.values() if isinstance(matrix, Packed)]
        return sum(size.numel() for size in (*quantized, *(each.shape for each in self.parameters())))

    @property
    def nbytes(self) -> int:
        """The memory of all the layer's tensors."""
        return sum(tensor.numel() * tensor.element_size() for tensor in self.tensors.values())

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        vars(self)["_computes"] = attributes.computes(self)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        vars(self)["_computes"] = attributes.computes(self)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Absent buffers go last, since `torch.export` miscounts those that follow one."""
        super().register_buffer(name, tensor, persistent)
        for absent in [key for key, buffer in self._buffers.items() if buffer is None]:
            self._buffers[absent] = self._buffers.pop(absent)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self._cut.clear()
        return super().requires_grad_(requires_grad)

    def _route_sizes(self) -> tuple[int, int]:
        return self.spec.real, self.options.top_k

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = {name: buffer for name, buffer in self._buffers.items() if name in HELD}
        exact = {name: tensor.data for name, tensor in self.named_parameters(recurse=False) if name in EXACT}
        if self.options.formats:  # there may be no tensor to carry the dtype
            self._dtype = fn(torch.empty(0, dtype=self.dtype, device="cpu")).dtype
        super()._apply(pairing.moving(self._parameters, fn), recurse)
        for name, old in before.items():
            new = self._buffers[name]
            if old is not None and new is not None and new.dtype != old.dtype:
                self._buffers[name] = old.to(new.device)
        for name, old in exact.items():
            parameter = self.get_parameter(name)
            if parameter.dtype.itemsize < old.dtype.itemsize:
                parameter.data = old.to(parameter.device)
                parameter.grad = None if parameter.grad is None else parameter.grad.to(old.dtype)
        self._write_packing()  # `to_empty` leaves nothing of it
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_arrangement": pairing.arrangement(self._parameters)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_cut": set(), **state})
        pairing.restore(self._parameters, vars(self).pop("_arrangement", ()))

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        pairing.export(self._parameters, state, prefix)

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *others: Any) -> None:
        noted = metadata.get(packing.NAME, []) if "version" in metadata else None
        packing.check(self.options.formats, state.get(prefix + packing.NAME), noted, prefix)
        if packing.NAME in self._buffers:
            state.setdefault(prefix + packing.NAME, self._buffers[packing.NAME])  # older states lack it
        super()._load_from_state_dict(state, prefix, metadata, *others)
        if metadata.get("assign_to_params_buffers"):
            pairing.assigned(self._parameters, state, prefix)
        self._write_packing()


def _is_trainable(tensor: Tensor | None) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad


def _awaits_gradient(tensor: Tensor) -> bool:
    """Whether a backward pass should reach this tensor, or its source, though a module cannot hold it."""
    if isinstance(tensor, nn.Parameter) or not torch.is_grad_enabled():
        return False
    return tensor.grad_fn is not None or (tensor.requires_grad and not compat.is_view(tensor))


def _refuse_gradient(cut: set[str], name: str, _: Tensor) -> None:
    require(
        name not in cut,
        f"{name} was given as a tensor that needs a gradient, but is no nn.Parameter, so it would get none. "
        "Call layer.requires_grad_() to train the layer's own parameters, detach() it to freeze it, "
        "or pass it to torch.ops.fused_moe in each call",
    )


def _note_packing(layer: Holder, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    metadata[packing.NAME] = packing.lines(layer.options.formats)
