"""Turns a validated call into the kernel's argument bundles."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fused_moe.config import lora, operands
from fused_moe.config.config import (
    SCALE_GROUP,
    Config,
    Step,
    direct_columns,
    few_tokens,
    fma_rows,
    intermediate_group,
    power_of_two,
    slices,
)
from fused_moe.core.roles import FACTORS, INPUTS, PARAMETERS
from fused_moe.core.spec import Spec, Tensors, matrix_of
from fused_moe.formats.packed import GRIDS, PLANES, Packed
from fused_moe.kernels import bundles
from fused_moe.kernels.quant import tables
from fused_moe.runtime.scratch import SPANS

_MATRICES = ("gate", "up", "down")
_NO_STEP = Step(0, 1)


class Static(NamedTuple):
    """The kernel's last arguments, which change only with the parameters and the config."""

    layer: bundles.Layer
    tiling: bundles.Tiling
    gate_tma: Any
    up_tma: Any
    down_tma: Any


def fill(bundle: Any, source: object = None, /, **fields: Any) -> Any:
    """A bundle of the kernel, with its constants marked. `source` has the fields that are not given."""
    values = {name: getattr(source, name) for name in bundle._fields if name not in fields} | fields
    constants = {name for name, kind in bundle.__annotations__.items() if kind is tl.constexpr}
    marked = {
        name: tl.constexpr(each) for name, each in values.items() if name in constants and each is not None
    }
    return bundle(**values | marked)


def inputs(tensors: Tensors) -> bundles.Inputs:
    """The tensors that have a row for each token."""
    views = {name: _tokens(tensors[name]) if name in tensors else None for name in (*INPUTS, "valid")}
    return fill(bundles.Inputs, **views, padded="valid" in tensors)


def static(spec: Spec, tensors: Tensors, config: Config, tokens: int, chunked: bool) -> Static:
    """The arguments that stay the same from call to call. `tokens` is a bucket."""
    weights = _Weights(spec, tensors, config, tokens)
    tma = {f"{name}_tma": weights.descriptor(name) for name in _MATRICES}
    return Static(layer=_layer(spec, weights), tiling=_tiling(spec, config, tokens, chunked), **tma)


class _Weights:
    """A layer's parameters, as the kernel reads them under a config."""

    def __init__(self, spec: Spec, tensors: Tensors, config: Config, tokens: int) -> None:
        self.spec, self.tensors, self.config, self.tokens = spec, tensors, config, tokens
        self.steps, self.eight_bit = operands.steps(spec, config), operands.eight_bit_banks(spec, config)
        self.held = operands.parameters(spec, tensors)
        self.interleaved = operands.interleave(spec, self.held, config)
        if self.interleaved:
            self.held["up"] = self.interleaved.matrix
            del self.held["gate"]
        for bank, dtype in self.eight_bit.items():
            names = self.held.keys() & {bank + role for role in _MATRICES}
            self.held |= {name: self.held[name].view(dtype) for name in names}

    def matrix(self, name: str) -> Any:
        if name not in self.held:
            return None
        plain = _matrix(self.held[name], PARAMETERS[name], self.steps.get(name, _NO_STEP))
        whole = matrix_of(self.spec.options, self.tensors, name)
        if not isinstance(whole, Packed):
            return plain
        bank = "shared_" * name.startswith("shared_")
        starts, _ = lora.low_columns(self.spec, self.config, bank, self.tokens)
        return _packed(plain, whole, self.steps[name], starts.get(f"{name} copy", -1))

    def adapter(self, name: str) -> Any:
        spec, tensors, config = self.spec, self.tensors, self.config
        if name not in dict(spec.ranks) or (name == "router" and name not in self.held):
            return None
        a, b, scales = (tensors[key] for key in FACTORS[name])
        bank, axes = "shared_" * name.startswith("shared_"), PARAMETERS[name]
        product = [name] if name.endswith(("down", "router")) else [bank + "gate", bank + "up"]
        size = max(tensors[FACTORS[each][0]].element_size() for each in product if each in tensors)
        return fill(
            bundles.Adapter,
            a=_matrix(a.select(-3, 0), axes)._replace(ptr=a),
            b=_matrix(b.select(-3, 0), axes, Step(lora.expand_step(spec, config, name), 1))._replace(ptr=b),
            scales=_matrix(scales, "A"),
            tile=fill(bundles.Tile, lora.shrink_tile(spec, config, name, self.tokens, size)),
            a_slot=a.stride(-3) * (len(scales) > 1),
            b_slot=b.stride(-3) * (len(scales) > 1),
            slots=len(scales),
            rank=b.shape[-1],
            parts=lora.parts(spec, config, name, self.tokens),
            column=lora.low_columns(spec, config, bank, self.tokens)[0].get(name, 0),
            decoded=bank not in self.eight_bit and not spec.formats.keys().isdisjoint(product),
            alone=name in spec.reduced,
            waits_first=lora.waits_first(spec, config, name),
        )

    def bank(self, prefix: str, **sizes: int) -> bundles.Bank:
        spec, config = self.spec, self.config
        interleaved = None if prefix else self.interleaved  # a shared expert has too few items to gain
        return fill(
            bundles.Bank,
            **{role: self.matrix(prefix + role) for role in _MATRICES},
            **{f"{role}_bias": self.matrix(f"{prefix}{role}_bias") for role in _MATRICES},
            **{f"{role}_adapter": self.adapter(prefix + role) for role in _MATRICES},
            **sizes,
            scale_group=intermediate_group(config) * (prefix in self.eight_bit),
            interleaved=interleaved is not None,
            gate_to_up=interleaved.gate_to_up if interleaved else 0,
            chained=config.chained and not prefix,
            slices=1 if prefix else slices(config, spec.shape),
            up_shrinks=lora.shrinks(spec, config, prefix + "up", self.tokens),
            down_shrinks=lora.shrinks(spec, config, prefix + "down", self.tokens),
            up_copies=operands.copies(spec, config, prefix + "gate", prefix + "up"),
            down_copies=operands.copies(spec, config, prefix + "down"),
            low_columns=lora.low_columns(spec, config, prefix, self.tokens)[1],
        )

    def descriptor(self, name: str) -> Any:
        tensor, step = self.held.get(name), self.steps[name]
        if name == "down":
            rows = self.config.down.n // (2 if step.as_halves else 1)
        else:
            rows = self.config.gate_up.n * (2 if self.interleaved else 1)
        if not self.config.tma or tensor is None or not operands.suits_tma(tensor) or rows > 256:
            return None
        block = [1, rows, step.columns]
        if name == "up" and self.interleaved and (apart := self.interleaved.gate_to_up):
            (experts, span, hidden), (across, along, _) = tensor.shape, tensor.stride()
            tensor = tensor.as_strided((experts, span - apart, 2, hidden), (across, along, apart * along, 1))
            block = [1, rows // 2, 2, step.columns]
        return TensorDescriptor(tensor, list(tensor.shape), list(tensor.stride()), block)


def _layer(spec: Spec, weights: _Weights) -> bundles.Layer:
    options, shape, groups = spec.options, spec.shape, spec.options.groups
    norm = fill(
        bundles.Norm,
        weight=weights.matrix("norm_weight"),
        bias=weights.matrix("norm_bias"),
        centered=options.norm == "layer",
        epsilon=options.norm_epsilon,
        offset=options.norm_offset,
    )
    router = fill(
        bundles.Router,
        options,
        matrix=weights.matrix("router"),
        bias=weights.matrix("router_bias"),
        **{name: weights.matrix(name) for name in ("select_bias", "expert_scale", "expert_map")},
        adapter=weights.adapter("router"),
        experts=spec.routed,
        groups=groups and groups.count,
        groups_kept=groups and groups.keep,
        groups_best=groups and groups.best,
    )
    controls = fill(
        bundles.Controls,
        options,
        real=spec.real,
        identities=spec.identities,
        capacity=spec.capacity.numerator,
        capacity_tokens=spec.capacity.denominator,
    )
    return fill(
        bundles.Layer,
        options,
        hidden=shape.hidden,
        norm=norm,
        router=router,
        routed=weights.bank("", experts=shape.experts, width=shape.width, choices=shape.top_k),
        shared=weights.bank("shared_", experts=1, width=shape.shared_width, choices=1),
        shared_router=weights.matrix("shared_router"),
        shared_router_adapter=weights.adapter("shared_router"),
        activation=fill(bundles.Activation, options.activation),
        controls=controls,
        scale_group=SCALE_GROUP * bool(weights.eight_bit),
        masked=spec.masked,
    )


def _tiling(spec: Spec, config: Config, tokens: int, chunked: bool) -> bundles.Tiling:
    # Top-k gives each row a warp. Beyond that, more rows cost registers and the square of their pairs.
    if few := few_tokens(config, tokens):
        select_m = max(config.warps, few)
    else:
        roomy = spec.routed <= 256 and config.warps * power_of_two(spec.shape.top_k) <= 64
        select_m = config.warps * (2 if roomy else 1)
    return fill(
        bundles.Tiling,
        config,
        **{name: fill(bundles.Tile, getattr(config, name)) for name in ("gate_up", "down", "router")},
        few_tokens=few,
        single_token=few == 1 and not spec.masked,
        block_m=config.rows,
        tail_m=0 if few else config.tail,
        direct_n=direct_columns(config, spec.shape, tokens),
        router_m=config.router_rows,
        router_split=lora.router_parts(spec, config),
        fma_n=fma_rows(config, spec.routed, tokens),
        select_m=select_m,
        spans=SPANS,
        group_m=config.group,
        threads=32 * config.warps,
        draw_ahead=config.ahead,
        chunked=chunked,
    )


def _tokens(tensor: Tensor) -> bundles.Tokens:
    """Describe [..., C] as rows, merging the leading dimensions wherever their strides allow."""
    tensor = torch.atleast_1d(tensor)
    runs: list[tuple[int, int]] = []
    for size, stride in zip(tensor.shape[-2::-1], tensor.stride()[-2::-1], strict=True):
        if runs and runs[-1][0] * runs[-1][1] == stride:
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        elif size != 1:
            runs.append((size, stride))
    # A stride that is never used takes its contiguous value, so that it compiles nothing new.
    outer = runs[-1][1] if runs else tensor.shape[-1]
    sizes, strides = zip(*runs[:-1], (1, outer), strict=True)
    col = tensor.stride(-1) if tensor.shape[-1] > 1 else 1
    return fill(bundles.Tokens, ptr=tensor, col=col, sizes=sizes, strides=strides, ndim=len(sizes))


def matrix_bundle(matrix: Tensor | Packed, axes: str, step: Step = _NO_STEP) -> Any:
    """A matrix of floats or a quantised one, as the K loop takes it."""
    if isinstance(matrix, Packed):
        return _packed(_matrix(matrix.planes["codes"], axes, step), matrix, step)
    return _matrix(matrix, axes, step)


def _matrix(tensor: Tensor, axes: str, step: Step = _NO_STEP) -> bundles.Matrix:
    expert, row, col, *_ = [0] * (axes[0] != "E") + [*tensor.stride(), 0]
    strides = {"expert": expert, "row": row, "col": col}
    line = tensor.shape[-1] * tensor.element_size() * operands.is_aligned(tensor)
    return fill(bundles.Matrix, step, ptr=tensor, **strides, line_bytes=line, step=step.columns, code=0)


def _packed(codes: bundles.Matrix, packed: Packed, step: Step, copy: int = -1) -> bundles.Packed:
    format, table = packed.format, tables.encode(packed.format.table)
    # Were codes that are all positive not centred, the rounding of their scales would count twice.
    lopsided = format.code.startswith("uint") and format.mins and not (format.zeros or format.zero)
    code = "uint" if table and tables.spacing(table) else format.code  # small integers are quicker
    scales_sums = operands.scales_sums(format, step)
    return fill(
        bundles.Packed,
        codes,
        code=_kind(code),
        table=table,
        code_bits=format.code_bits,
        copy=copy,
        shared_order=format.order == "shared",
        **{name: _plane(packed, name) for name in PLANES[1:]},
        zero=format.zero,
        center=1 << format.bits - 1 if lopsided else 0,
        grouped=format.grouped,
        scales_sums=scales_sums,
        run=operands.run(format, step),
        parts=step.parts,
        tokens=step.tokens,
        headroom=0 if scales_sums or code.startswith(("e4m3", "lut")) else format.headroom,
        bits=format.bits,
        experts=1,
    )


def _plane(packed: Packed, name: str) -> Any:
    if name not in packed.planes:
        return fill(bundles.NoPlane, per_step=False, kind=0)
    format, tensor = packed.format, packed.planes[name]
    layout = format.layouts().get(name)
    return fill(
        bundles.Plane,
        ptr=tensor,
        **dict(zip(("expert", "row", "col"), (0, *tensor.stride())[-3:], strict=True)),
        experts=format.sharing(name),
        rows=layout.rows if layout else 1,
        cols=layout.cols if layout else format.k,
        per_word=layout.groups if layout else 0,
        per_step=name in format.per_step(),
        kind=_kind(getattr(format, name) if name in GRIDS else "float32"),
    )


def _kind(name: str) -> int:
    """The kernel's number for a code or a dtype."""
    name = name.removeprefix("float8_")
    return next(number for number, kind in enumerate(bundles.KINDS) if kind and name.startswith(kind))
