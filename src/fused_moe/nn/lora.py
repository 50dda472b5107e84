"""A layer's adapter slots: they are filled in place, so that kernels and CUDA graphs stay valid."""

import math
import os
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from fused_moe.checkpoints.peft.reading import read_adapter
from fused_moe.checks import require, require_choice, require_count
from fused_moe.core.factors import Factors
from fused_moe.core.origin import Origin, matrix_sizes
from fused_moe.core.roles import ADAPTERS, FACTORS, MATRICES, RANKS
from fused_moe.core.spec import Spec
from fused_moe.nn import idle_slots as idle
from fused_moe.nn.holder import Holder

MAX_SLOTS = 1024
_ALIGNMENT = 8  # of a stored rank, so that B's rows start on 16 bytes


class Adaptable(Holder):
    """The part of `MoE` that manages its adapters."""

    origin = Origin()

    def load_lora(
        self,
        path: str | os.PathLike[str],
        slot: int = 0,
        *,
        layer: int | None = None,
        family: str | None = None,
        revision: str | None = None,
        lora_b_layout: str | None = None,
    ) -> None:
        """Put this layer's part of a PEFT adapter, from a folder or a hub id, in place of a slot's contents.

        layer, family  the decoder layer's index and the `model_type`, where `fused_moe.load` did not set them
        lora_b_layout  "rank_major" or "grouped_by_expert", for a file of Unsloth's that does not say which
        """
        _require_slot(slot)
        spec, expert_map = self._adaptable_spec(), self.tensors.get("expert_map")
        adapter = read_adapter(path, revision, spec, expert_map, self.origin, layer, family, lora_b_layout)
        self._put(slot, adapter)

    def add_lora(
        self, rank: int, alpha: float | None = None, targets: Collection[str] | None = None, slot: int = 0
    ) -> list[Tensor]:
        """Start an adapter to train, in fp32, and return the parameters that hold it. It changes nothing yet.

        alpha    the update is scaled by alpha / rank; by default 1
        targets  names of matrices; by default every expert's
        """
        _require_slot(slot)
        require_count("rank", rank)
        alpha = rank if alpha is None else alpha
        require(
            isinstance(alpha, int | float) and 0 < alpha < math.inf, f"alpha must be positive; got {alpha!r}"
        )
        fresh = {}
        for name, (*lead, rows, columns) in self._targets(targets).items():
            a = torch.empty(*lead, rank, columns).uniform_(-(columns**-0.5), columns**-0.5)
            fresh[name] = Factors(a, torch.zeros(*lead, rows, rank), alpha / rank)
        self._put(slot, fresh, torch.float32)
        return [self.get_parameter(key).requires_grad_() for name in fresh for key in FACTORS[name][:2]]

    def reserve_lora(self, slots: int, rank: int, targets: Collection[str] | None = None) -> None:
        """Make room, so that loading adapters of up to this rank compiles nothing and moves no memory."""
        require_count("slots", slots)
        require_count("rank", rank)
        _require_slot(slots - 1)
        self._grow(slots, dict.fromkeys(self._targets(targets), rank))

    def unload_lora(self, slot: int | None = None) -> None:
        """Empty a slot in place. With no slot, free them all, which makes this a plain layer again."""
        self._adaptable_spec()
        if slot is not None:
            _require_slot(slot)
        for name in self._adapted():
            if slot is None and not self._graphed:
                for key in FACTORS[name]:
                    delattr(self, key)
            else:
                self._write(name, slice(None) if slot is None else slice(slot, slot + 1), None)

    def lora(self, slot: int = 0) -> dict[str, Factors]:
        """Views of a slot's factors, by the names of their matrices."""
        _require_slot(slot)
        found = {}
        for name in self._adapted():
            a, b, scales = (getattr(self, key).detach() for key in FACTORS[name])
            if slot < len(scales) and (scale := scales[slot].item()):
                a, b = a.select(-3, slot), b.select(-3, slot)
                rank = 1 + max(a.any(-1).nonzero()[:, -1].tolist(), default=0)  # less its padding
                found[name] = Factors(a[..., :rank, :], b[..., :rank], scale)
        return found

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if name in ADAPTERS:
            idle.protect(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._adapted():  # a copy gets its parameters without `register_parameter`
            idle.protect(self)

    def _adapted(self) -> list[str]:
        return [name for name in RANKS if FACTORS[name][0] in self._parameters]

    def _adaptable_spec(self) -> Spec:
        spec = self.spec
        require(not spec.reduced, "a layer of reduced rank takes no adapters")
        require(not spec.options.batch_invariant, "a batch_invariant layer takes no adapters")
        return spec

    def _targets(self, targets: Collection[str] | None) -> dict[str, tuple[int, ...]]:
        sizes = matrix_sizes(self._adaptable_spec())
        if targets is None:
            return {name: sizes[name] for name in MATRICES if name in sizes}
        require(targets and not isinstance(targets, str), f"targets must be a list of names; got {targets!r}")
        for name in targets:
            require_choice("each target", name, tuple(sizes))
        return {name: sizes[name] for name in targets}

    def _put(self, slot: int, adapter: Mapping[str, Factors], dtype: torch.dtype | None = None) -> None:
        """All that can fail comes before the first write."""
        device, cast = self.tensors["up"].device, {}
        for name, (a, b, scale) in adapter.items():
            kind = dtype or getattr(getattr(self, FACTORS[name][0], None), "dtype", self.spec.dtype)
            rounded = Factors(a.to(kind), b.to(kind), scale)
            # One NaN would reach other slots' tokens.
            require(rounded.is_finite, f"the adapter of {name} holds NaN, or values too large for {kind}")
            cast[name] = Factors(rounded.a.to(device), rounded.b.to(device), scale)
        self._grow(slot + 1, {name: factors.rank for name, factors in cast.items()}, dtype)
        for name in self._adapted():
            self._write(name, slice(slot, slot + 1), cast.get(name))

    def _write(self, name: str, slots: slice, factors: Factors | None) -> None:
        a, b, scales = (getattr(self, key) for key in FACTORS[name])
        with torch.inference_mode(a.is_inference()), torch.no_grad():
            a, b = a[..., slots, :, :].zero_(), b[..., slots, :, :].zero_()
            scales[slots] = 0 if factors is None else factors.scale
            if factors is not None:
                a[..., 0, : factors.rank, :], b[..., 0, :, : factors.rank] = factors.a, factors.b

    def _grow(self, slots: int, ranks: Mapping[str, int], dtype: torch.dtype | None = None) -> None:
        spec, held = self.spec, dict(self.spec.ranks)
        slots = max([slots, *(len(getattr(self, FACTORS[name][2])) for name in held)])
        grown: dict[str, Tensor] = {}
        for name, (*lead, rows, columns) in matrix_sizes(spec).items():
            alike = [other for other in RANKS if RANKS[other] == RANKS[name]]  # gate and up
            rank = max(held.get(name, 0), *(aligned(ranks.get(other, 0)) for other in alike))
            shapes = (*lead, slots, rank, columns), (*lead, slots, rows, rank), (slots,)
            for key, shape in zip(FACTORS[name], shapes, strict=True) if rank else ():
                old = getattr(self, key, None)
                kind = (
                    torch.float32 if len(shape) == 1 else dtype or (spec.dtype if old is None else old.dtype)
                )
                if old is None or old.shape != shape or old.dtype != kind:
                    advice = "call reserve_lora with room for every adapter before capturing"
                    require(not self._graphed, f"{key} must grow, but a CUDA graph holds the layer; {advice}")
                    grown[key] = _enlarged(old, shape, kind, self.tensors["up"].device)
        for key, tensor in grown.items():
            if (old := self._parameters.get(key)) is not None and old.requires_grad:
                _replace_data(old, tensor)  # an optimiser must not be left with a stale parameter
            elif tensor.ndim > 1:
                self.register_parameter(key, nn.Parameter(tensor, requires_grad=False))
            else:
                self.register_buffer(key, tensor)


def _require_slot(slot: object) -> None:
    fits = type(slot) is int and 0 <= slot < MAX_SLOTS
    require(fits, f"a slot must be an integer from 0 to {MAX_SLOTS - 1}; got {slot!r}")


def aligned(rank: int) -> int:
    """The rank with which factors of this rank are stored."""
    return math.ceil(rank / _ALIGNMENT) * _ALIGNMENT


def _replace_data(parameter: Tensor, data: Tensor) -> None:
    """Resize a parameter in place. An older autograd graph would mix up the slots, so it is made to raise."""

    def refuse(_: object) -> None:
        holder = "an earlier result or DistributedDataParallel"
        raise RuntimeError(
            f"the adapter slots grew while {holder} held them; call reserve_lora before training"
        )

    with torch.inference_mode(False):
        # If no graph holds this node, it is gone at once, and the hook with it.
        get_gradient_edge(parameter).node.register_prehook(refuse)
    grad = None if parameter.grad is None else _enlarged(parameter.grad, data.shape, data.dtype, data.device)
    parameter.data, parameter.grad = data, grad


def _enlarged(old: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False), torch.no_grad():
        new = torch.zeros(shape, dtype=dtype, device=device)
        if old is not None:
            new[tuple(map(slice, old.shape))] = old
        return new
