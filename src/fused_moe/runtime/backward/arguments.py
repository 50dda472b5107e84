"""Turns a request for gradients into the backward kernel's arguments, its scratch and its results."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from fused_moe.config import backward as tiles
from fused_moe.config import operands
from fused_moe.config.backward import BackwardConfig
from fused_moe.config.config import Card, Step, Tile, power_of_two
from fused_moe.core import roles
from fused_moe.core.options import Options
from fused_moe.core.roles import FACTORS
from fused_moe.core.spec import MAX_TOKENS, Spec, Tensors, matrix_of
from fused_moe.formats.packed import Packed
from fused_moe.kernels import bundles as forward
from fused_moe.kernels.backward import bundles
from fused_moe.reference.backward.experts import BOTH
from fused_moe.runtime import arguments, scratch
from fused_moe.runtime.arguments import fill, matrix_bundle
from fused_moe.runtime.compat import specialization

ROUTING_WEIGHTS = ("weights", "shared_weights")
_ALIGNMENT = 128  # so that no token count changes what Triton assumes of a pointer
_TMA = forward.Descriptors._fields


@dataclass(frozen=True)
class BackwardRequest:
    """What one launch computes.

    It reads what `reference.backward.experts.gradients` does. If gate and up are `joined`, BOTH is there too.
    """

    spec: Spec
    wanted: frozenset[str]  # of the experts' tensors, x, weights and shared_weights
    joined: tuple[tuple[int | None, ...], ...]  # the slices of BOTH's rows that are gate and up, or nothing
    config: BackwardConfig
    card: Card


class Memory:
    """Hands out parts of one block of bytes."""

    def __init__(self, block: Tensor) -> None:
        self.block, self.used = block, 0

    def take(self, dtype: torch.dtype, *size: int) -> Tensor:
        """An uninitialised tensor."""
        start, length = self.used, math.prod(size) * dtype.itemsize
        self.used += cdiv(length, _ALIGNMENT) * _ALIGNMENT
        return self.block[start : start + length].view(dtype).view(size)


def results(request: BackwardRequest, tensors: Tensors) -> dict[str, Tensor]:
    """The launch's results, on the meta device. A routing weight's gradient comes as terms to be added."""
    shape, found = request.spec.shape, {}
    for name in sorted(request.wanted):
        tensor = tensors[name].to("meta")
        if name in ROUTING_WEIGHTS:
            routed = name == "weights"
            down, width = ("down", shape.width) if routed else ("shared_down", shape.shared_width)
            terms = cdiv(width, _tile(request, request.config.down, [down]).n)
            found[name] = tensor.new_empty(*tensor.shape, terms + (routed and _weighs_bias(request)))
        else:
            found[name] = torch.empty_like(tensor)
    return found


def build(
    request: BackwardRequest, tensors: Tensors, found: Tensors, memory: Memory, semaphores: Tensor
) -> tuple[Any, ...]:
    """The kernel's arguments. Each tensor among them is a view of a given one."""
    spec, config, tokens = request.spec, request.config.forward(), len(tensors["x"])
    routes = _given_routes(spec)
    layer, tiling, *_ = arguments.static(routes, _only(tensors, "expert_map"), config, tokens, False)
    banks = [_Bank(request, tensors, found, memory, names) for names in roles.BANKS]
    regions = scratch.workspace(routes, config, tokens, MAX_TOKENS).regions
    buffers = {
        name: memory.take(region.dtype, region.count)
        for name, region in regions.items()
        if not name.endswith(("intermediate", "partial"))
    }
    buffers |= {
        name: memory.take(torch.int32, spec.shape.experts) for name in ("expert_starts", "expert_sizes")
    }
    buffers |= {bank.names.prefix + "partial": bank.partial for bank in banks if bank.partial is not None}
    return (
        arguments.inputs(_only(tensors, "x", "ids", "weights", "adapters")),
        forward.Outputs(**dict.fromkeys(forward.Outputs._fields) | {"y": found.get("x")}),
        forward.Scratch(*map(buffers.get, forward.Scratch._fields)),
        semaphores,
        0,  # the semaphores are not private
        tokens,
        layer._replace(masked=tl.constexpr(spec.masked)),
        tiling,
        *(bank.bundle for bank in banks),
        # The shared expert's items are few and long, so they go first.
        _loops([outer for bank in reversed(banks) for outer in bank.early], _loop_of),
        _loops([outer for bank in reversed(banks) for outer in bank.late], _loop_of),
        *map(banks[0].descriptors.get, _TMA),
    )


def _given_routes(spec: Spec) -> Spec:
    """The layer that select, assign and combine see: its routes are given, and it adds nothing to d_x."""
    weightless = {name: getattr(spec.options, name) for name in ("identity_experts", "null_experts")}
    options = Options(
        spec.shape.top_k, activation=spec.options.activation, identities_elsewhere=True, **weightless
    )
    names = spec.names & {"up", "shared_up", "expert_map"} | {"ids"}
    return Spec(replace(spec.shape, format=""), spec.routed, options, "ids", names, ("y",))


def _weighs_bias(request: BackwardRequest) -> bool:
    return "down_bias" in request.spec.names and not request.spec.options.weight_on_input


def _tile(request: BackwardRequest, tile: Tile, matrices: Sequence[str]) -> Tile:
    return replace(tile, n=tiles.columns(tile, not request.spec.formats.keys().isdisjoint(matrices)))


def _only(tensors: Tensors, *names: str) -> dict[str, Tensor]:
    return {name: tensors[name] for name in names if name in tensors}


def _several(each: Sequence[Any]) -> bundles.Several:
    return fill(bundles.Several, each=tuple(each), length=len(each))


def _loops(each: Sequence[Any], key: Callable[[Any], Hashable]) -> bundles.Several:
    """Sort bundles by key. The kernel runs those with one key in one loop."""
    loops: dict[Hashable, list[Any]] = {}
    for bundle in each:
        loops.setdefault(key(bundle), []).append(bundle)
    return _several([_several(loop) for loop in loops.values()])


def _loop_of(outer: bundles.Outer) -> Hashable:
    """What its loop has compiled in. A stride of 1 must stay a constant, for wide loads and stores."""
    operands = [rows and (rows.ptr.dtype, rows.col.value) for rows in (outer.left, outer.right)]
    gradient = outer.gradient.ptr.dtype, outer.gradient.row.value == 1, outer.gradient.col.value == 1
    sizes = (
        *outer.tile,
        outer.m,
        outer.ragged,
        outer.slots,
        outer.experts,
        outer.columns <= outer.left.columns,
    )
    return *operands, gradient, outer.adapter is None, *(size.value for size in sizes)


def _rows(tensor: Tensor | None, pairs: int = 1) -> Any:
    """`pairs` share each row of the tensor."""
    if tensor is None:
        return None
    (row, col), columns = tensor.stride(), tensor.shape[1]
    return fill(bundles.Rows, ptr=tensor, row=row, col=col, columns=columns, pairs=pairs)


class _Bank:
    """The routed experts' or the shared one's bundles. Only what is wanted gets memory and work."""

    def __init__(
        self, request: BackwardRequest, tensors: Tensors, found: Tensors, memory: Memory, names: roles.Bank
    ) -> None:
        self.request, self.tensors, self.found = request, tensors, found
        self.memory, self.names = memory, names
        self.spec, self.config, self.routed = request.spec, request.config, names is roles.ROUTED
        self.partial: Tensor | None = None
        self.descriptors: dict[str, TensorDescriptor] = {}
        # Matrices' gradients. The early ones read the intermediate, or share a loop with one that does.
        self.early: list[bundles.Outer] = []
        self.late: list[bundles.Outer] = []
        self.shrinks: tuple[list[bundles.Shrink], ...] = [], []  # before and after "through down"
        own = {name for name in request.wanted if name in roles.ROLES and roles.ROLES[name].bank is names}
        if names.up in self.spec.names and (own or found.keys() & {"x", names.prefix + "weights", BOTH}):
            self.bundle = self._build()
        else:
            absent = dict.fromkeys(bundles.Bank._fields)
            empty = {"first_shrinks": _several([]), "second_shrinks": _several([])}
            self.bundle = fill(bundles.Bank, **absent | empty | {"width": 0, "interleaved": False})

    def _build(self) -> bundles.Bank:
        spec, tensors, found, names = self.spec, self.tensors, self.found, self.names
        shape, prefix = spec.shape, names.prefix
        self.choices, width = (shape.top_k, shape.width) if self.routed else (1, shape.shared_width)
        self.pairs = len(tensors["x"]) * self.choices
        x, d_y = _rows(tensors["x"], self.choices), _rows(tensors["d_y"], self.choices)
        on_input = self.routed and spec.options.weight_on_input
        firsts = [name for name in (names.gate, names.up) if name in spec.names]
        products = dict(
            zip(firsts, tensors[prefix + "products"].view(self.pairs, -1).split(width, 1), strict=True)
        )

        # The partial sums are written once the intermediate has been read, so they take its memory.
        keeps = not found.keys().isdisjoint((names.down, *FACTORS[names.down]))
        both = self._buffer(max(width * keeps, shape.hidden * ("x" in found))).flatten()
        intermediate = _rows(both[: self.pairs * width].view(-1, width)) if keeps else None
        self.partial = both if "x" in found else None

        d_both, joined = self._buffer(len(firsts) * width), self.request.joined if self.routed else ()
        halves = [d_both[:, slice(*each)] for each in joined] if joined else d_both.split(width, 1)
        d_products = dict(zip(firsts, map(_rows, halves), strict=True))
        interleaved = bool(joined) and joined[0] == (0, None, 2)
        d_biases = {
            name: _rows(self._buffer(width)) if on_input else d_products[name]
            for name in firsts
            if f"{name}_bias" in found
        }

        down = self._pullback(self.config.down, width, {names.down: d_y}, intermediate, True)
        whole = {BOTH: _rows(d_both)} if joined else None
        gate_up = self._pullback(self.config.gate_up, shape.hidden, d_products, x, "x" in found, whole)
        for name, rows in d_biases.items():
            self._outer(self.late, rows, None, found[f"{name}_bias"][..., None])
        if self.routed and "down_bias" in found:
            weights = None if on_input else _rows(tensors["weights"].view(-1, 1))
            self._outer(self.late, d_y, weights, found["down_bias"][..., None])

        def bias(name: str) -> Any:
            return matrix_bundle(tensors[f"{name}_bias"], "EI") if f"{name}_bias" in spec.names else None

        def by_pair(tensor: Tensor | None) -> Any:
            return None if tensor is None else _rows(tensor.view(self.pairs, -1))

        d_weights = by_pair(found.get(prefix + "weights"))
        weighs_bias = self.routed and d_weights is not None and _weighs_bias(self.request)
        return fill(
            bundles.Bank,
            gate=_rows(products.get(names.gate)),
            up=_rows(products[names.up]),
            gate_bias=bias(names.gate),
            up_bias=bias(names.up),
            down_bias=matrix_bundle(tensors["down_bias"][:, None], "EIH") if weighs_bias else None,
            weights=None if self.routed else by_pair(tensors.get("shared_weights")),
            d_y=d_y,
            d_activations=by_pair(tensors.get("d_activations")) if self.routed else None,
            d_gate=d_products.get(names.gate),
            d_up=_rows(d_both) if interleaved else d_products[names.up],
            d_gate_bias=d_biases.get(names.gate) if on_input else None,
            d_up_bias=d_biases.get(names.up) if on_input else None,
            d_weights=d_weights,
            intermediate=intermediate,
            down=down,
            gate_up=gate_up,
            first_shrinks=_loops(self.shrinks[0], specialization),
            second_shrinks=_loops(self.shrinks[1], specialization),
            bias_tile=fill(bundles.Tile, tiles.narrow_tile(self.config, shape, 1, shape.hidden, 4)),
            width=width,
            weight_on_input=on_input,
            interleaved=interleaved,
        )

    def _buffer(self, columns: int) -> Tensor:
        return self.memory.take(self.spec.dtype, self.pairs, columns)

    def _pullback(
        self,
        tile: Tile,
        columns: int,
        d_outputs: dict[str, Any],
        source: Any,
        needed: bool,
        whole: Any = None,
    ) -> bundles.Pullback:
        """For the matrices that multiply `source`, given the gradient of each one's product.

        It also notes the work for their own gradients. `whole` has the two as one matrix.
        """
        tile, is_down = _tile(self.request, tile, list(d_outputs)), self.names.down in d_outputs
        terms, shrinks, outers = [], [], self.early if is_down else self.late
        for name, d_output in (whole or d_outputs).items():
            if needed and name not in self.spec.reduced:
                terms.append(
                    self._term(name, matrix_of(self.spec.options, self.tensors, name), d_output, tile)
                )
        for name, d_output in (d_outputs | (whole or {})).items():
            if name in self.found:
                self._outer(outers, d_output, source, self.found[name])
        for name in (name for name in d_outputs if FACTORS[name][0] in self.tensors):
            a, b, _ = FACTORS[name]
            if b in self.found:
                low = self._shrink(name, source, tile, False, late=is_down).low
                self._outer(self.late, d_outputs[name], low, self.found[b], name)
            if needed or a in self.found:
                shrink = self._shrink(name, d_outputs[name], tile, True, late=not is_down)
                if a in self.found:
                    self._outer(self.early, source, shrink.low, self.found[a].mT, name)
                if name in self.spec.reduced:  # A takes the matrix's place in the K loop
                    terms.append(self._term(a, self.tensors[a].select(-3, 0), shrink.low, tile))
                else:
                    shrinks.append(shrink)
        return fill(
            bundles.Pullback,
            terms=_several(terms),
            shrinks=_several(shrinks),
            tile=fill(bundles.Tile, tile),
            columns=columns,
        )

    def _matrix(self, matrix: Tensor | Packed, step: int = 0) -> Any:
        return matrix_bundle(matrix, "ENK" if self.routed else "NK", Step(step, 1))

    def _term(self, name: str, matrix: Tensor | Packed, rows: Any, tile: Tile) -> bundles.Term:
        stored, key = self._matrix(matrix, tile.n), "up" if name == BOTH else name
        if self.config.tma and key in _TMA and isinstance(matrix, Tensor) and operands.suits_tma(matrix):
            self.descriptors[key] = TensorDescriptor.from_tensor(matrix, [1, tile.k, tile.n])
        transposed = fill(
            forward.Transposed, ptr=stored.ptr, stored=stored, step=0, split_k=1, as_halves=False, code=0
        )
        tma = _TMA.index(key) if key in self.descriptors else -1
        return fill(bundles.Term, rows=rows, matrix=transposed, tma=tma)

    def _adapter(self, name: str, transposed: bool, columns: int) -> forward.Adapter:
        """`columns` are those of the block that B is expanded into."""
        a, b, scales = (self.tensors[key] for key in FACTORS[name])
        a, b = (b.mT, a.mT) if transposed else (a, b)
        rank, inner = a.shape[-2:]
        step = max(16, min(16 if self.spec.dtype.itemsize == 4 else 4096 // columns, power_of_two(rank)))
        return fill(
            forward.Adapter,
            a=self._matrix(a.select(-3, 0))._replace(ptr=a),
            b=self._matrix(b.select(-3, 0), step)._replace(ptr=b),
            scales=matrix_bundle(scales, "A"),
            tile=fill(
                bundles.Tile, tiles.narrow_tile(self.config, self.spec.shape, rank, inner, a.element_size())
            ),
            a_slot=a.stride(-3) * (len(scales) > 1),
            b_slot=b.stride(-3) * (len(scales) > 1),
            slots=len(scales),
            rank=rank,
            parts=1,
            column=0,
            decoded=False,
            alone=False,
            waits_first=True,  # between the phases
        )

    def _shrink(self, name: str, rows: Any, tile: Tile, transposed: bool, late: bool) -> bundles.Shrink:
        rank = dict(self.spec.ranks)[name]
        low = _rows(self._buffer(cdiv(rank, 16) * 16)[:, :rank])
        adapter = self._adapter(name, transposed, tile.n)
        shrink = fill(bundles.Shrink, rows=rows, low=low, adapter=adapter, rank=rank, choices=self.choices)
        self.shrinks[late].append(shrink)
        return shrink

    def _outer(self, outers: list[Any], left: Any, right: Any, gradient: Tensor, adapted: str = "") -> None:
        """`gradient` is [..., left's columns, right's]. A factor of the `adapted` matrix has slots."""
        rows, tile = tiles.outer_tile(self.config, *gradient.shape[-2:])
        blocks = cdiv(gradient.shape[-2], rows) * cdiv(gradient.shape[-1], tile.n)
        sweep = tiles.sweep(self.config, self.request.card, blocks, gradient.shape[:-2].numel())
        outer = fill(
            bundles.Outer,
            left=left,
            right=right,
            gradient=self._matrix(gradient.select(-3, 0) if adapted else gradient)._replace(ptr=gradient),
            adapter=self._adapter(adapted, False, 16) if adapted else None,
            tile=fill(bundles.Tile, tile),
            m=rows,
            columns=gradient.shape[-1],
            blocks=blocks,
            sweep=sweep,
            items=gradient.shape[:-2].numel() * cdiv(blocks, sweep),
            ragged=bool(gradient.shape[-2] % rows or gradient.shape[-1] % tile.n),
            choices=self.choices,
            slot=gradient.stride(-3) if adapted else 0,
            slots=gradient.shape[-3] if adapted else 1,
            experts=self.spec.shape.experts * self.routed,
        )
        outers.append(outer)
