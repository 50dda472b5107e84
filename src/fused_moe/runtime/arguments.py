"""Turns a validated call into the kernel's argument bundles."""

import math
from collections.abc import Container
from dataclasses import astuple, replace
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fused_moe.config import lora as adapter_tiles
from fused_moe.config.config import (
    GROUP,
    Config,
    Step,
    Tile,
    can_sweep,
    few_tokens,
    hidden_group,
    power_of_two,
    step,
    strip,
)
from fused_moe.core.spec import FACTORS, INPUTS, PARAMETERS, Spec, Tensors, matrix_of
from fused_moe.core.views import join, rows_apart
from fused_moe.formats.packed import PLANES, Format, Packed
from fused_moe.kernels import bundles
from fused_moe.runtime.scratch import SPANS, eight_bit_banks


class Static(NamedTuple):
    """The kernel's last arguments, which change only with the parameters and the config."""

    layer: bundles.Layer
    tiling: bundles.Tiling
    gate_map: Any
    up_map: Any
    down_map: Any


def inputs(tensors: Tensors) -> bundles.Inputs:
    views: list[Any] = [_tokens(tensors[name]) if name in tensors else None for name in (*INPUTS, "valid")]
    return bundles.Inputs(*views, *_constants("valid" in tensors))


def static(spec: Spec, tensors: Tensors, chosen: Config, tokens: int, looped: bool) -> Static:
    options, shape, groups = spec.options, spec.shape, spec.options.groups
    eight_bit = eight_bit_banks(spec, chosen)
    steps, config = _steps(spec, chosen, eight_bit), usable(spec, tensors, chosen)[0]
    parameters = _parameters(spec, tensors)
    woven, halves = _weave(spec, parameters, config)
    for prefix, dtype in eight_bit.items():
        names = parameters.keys() & {prefix + role for role in ("gate", "up", "down")}
        parameters |= {name: parameters[name].view(dtype) for name in names}

    def matrix(name: str) -> Any:
        if name not in parameters:
            return None
        plain = _matrix(parameters[name], PARAMETERS[name], steps.get(name, Step(0, 1)))
        held = matrix_of(options, tensors, name)
        return _packed(plain, held, steps[name]) if isinstance(held, Packed) else plain

    def adapter(name: str) -> Any:
        if name not in dict(spec.ranks) or (name == "router" and name not in parameters):
            return None
        return _adapter(spec, tensors, chosen, name, eight_bit)

    def bank(prefix: str, experts: int, width: int, choices: int) -> Any:
        names = ("gate", "up", "down", "gate_bias", "up_bias", "down_bias")
        group = hidden_group(config) * (prefix in eight_bit)
        constants = _constants(experts, width, choices, group)
        if prefix:  # a shared expert has few items, so it is neither woven nor swept
            constants += _constants(False, 0, 1, 1)
        else:
            constants += _constants(woven, halves, config.gate_up_sweep, config.down_sweep)
        constants += _constants(*(adapter_tiles.shrinks(spec, config, prefix + name) for name in names[1:3]))
        constants += _constants(adapter_tiles.low_columns(spec, prefix, prefix in eight_bit)[1])
        adapters = [adapter(prefix + name) for name in names[:3]]
        return bundles.Bank(*(matrix(prefix + name) for name in names), *adapters, *constants)

    constants = _constants(options.norm == "layer", options.norm_epsilon, options.norm_offset)
    norm = bundles.Norm(matrix("norm_weight"), matrix("norm_bias"), *constants)
    router = bundles.Router(
        *map(matrix, ("router", "router_bias", "select_bias", "expert_scale", "expert_map")),
        *map(adapter, ["router"]),
        *_constants(spec.routed, options.top_k, options.score),
        *_constants(options.renormalize, options.epsilon, options.scale),
        *_constants(*((groups.count, groups.keep, groups.best) if groups else (None, None, None))),
    )
    layer = bundles.Layer(
        tl.constexpr(shape.hidden),
        norm,
        router,
        bank("", shape.experts, shape.width, shape.top_k),
        bank("shared_", 1, shape.shared_width, 1),
        matrix("shared_router"),
        adapter("shared_router"),
        bundles.Activation(*_constants(*astuple(options.activation))),
        _controls(spec),
        *_constants(options.weight_on_input, options.residual, GROUP * bool(eight_bit), spec.has_holes),
    )
    gate_up_rows = config.gate_up.n * (2 if woven else 1)
    down_rows = config.down.n // (2 if steps["down"].halved else 1)
    maps = [
        _map(parameters.get(name), rows, steps[name].columns, halves * (name == "up")) if config.tma else None
        for name, rows in (("gate", gate_up_rows), ("up", gate_up_rows), ("down", down_rows))
    ]
    return Static(layer, _tiling(spec, config, tokens, looped), *maps)


def usable(spec: Spec, tensors: Tensors, chosen: Config) -> tuple[Config, dict[str, str]]:
    """The config that a call runs, and the reason for each field in which it differs from `chosen`.

    The registry chooses for the plain layer of a shape, and this one may not be able to use all of that.
    """
    parameters, eight_bit = _parameters(spec, tensors), eight_bit_banks(spec, chosen)
    steps, formats = _steps(spec, chosen, eight_bit), spec.formats
    config, reasons = chosen, {}

    def change(name: str, value: Any, reason: str) -> None:
        nonlocal config
        if getattr(config, name) != value:
            config, reasons[name] = replace(config, **{name: value}), reason

    if any(parameters[name].dtype != spec.dtype for name in parameters.keys() & {"router", "shared_router"}):
        n, k, stages = astuple(config.router)
        tile = Tile(n, max(16, k // 4), 2 * stages)
        change("router", tile, "an fp32 router is split into three parts in registers, in shorter steps")
    if not eight_bit:
        change(
            "eight_bit", False, f"the experts' codes differ, or their scales change within {GROUP} columns"
        )
    if "down" in spec.reduced:
        change("direct", False, "down has a reduced rank")
    elif "down" in parameters and parameters["down"].stride(-1) != 1:
        change("direct", False, "down is transposed, so a strip of it would use part of each sector")
    if not _weave(spec, parameters, config)[0]:
        change("woven", False, _why_unwoven(spec))
    for name, roles in (("gate_up_sweep", ("gate", "up")), ("down_sweep", ("down",))):
        present = parameters.keys() & roles
        plain = len(present) == 1 and present.isdisjoint(formats)
        late = all(_is_late(formats.get(role), steps[role]) for role in present)
        if spec.ranks:
            change(name, 1, "an adapter waits within each block")
        elif not can_sweep(plain, "" in eight_bit or late, steps[roles[-1]]):
            change(name, 1, "a sweep needs one matrix of floats, or steps that scale their sums")
    if not any(_has_map(parameters.get(name)) for name in ("gate", "up", "down")):
        change("tma", False, "no expert matrix has contiguous rows of 8 bits or more that start on 16 bytes")
    return config, reasons


def _parameters(spec: Spec, tensors: Tensors) -> dict[str, Tensor]:
    """Those that the kernel reads."""
    unread = spec.reduced | ({"router"} if spec.source != "router" else set())
    return {name: tensors[name] for name in PARAMETERS if name in tensors and name not in unread}


def _constants(*values: object) -> list[Any]:
    return [None if value is None else tl.constexpr(value) for value in values]


def _controls(spec: Spec) -> bundles.Controls:
    options = spec.options
    return bundles.Controls(
        *_constants(spec.real, spec.identities, options.null_experts, options.prune_below),
        *_constants(options.prune_renormalize, *spec.capacity.as_integer_ratio(), options.batch_invariant),
    )


def _tiling(spec: Spec, config: Config, tokens: int, looped: bool) -> bundles.Tiling:
    def tile(tile: Tile) -> bundles.Tile:
        return bundles.Tile(*_constants(tile.n, tile.k, tile.stages))

    # Top-k gives each row a warp. Beyond that, more rows cost registers and the square of their pairs.
    if few := few_tokens(config, tokens):
        select_rows = max(config.warps, few)
    else:
        roomy = spec.routed <= 256 and config.warps * power_of_two(spec.shape.top_k) <= 64
        select_rows = config.warps * (2 if roomy else 1)
    return bundles.Tiling(
        *_constants(few, few == 1 and not spec.has_holes),
        *_constants(config.rows, 0 if few else config.tail, strip(config, spec.shape, tokens)),
        *map(tile, (config.gate_up, config.down, config.router)),
        *_constants(config.router_rows, adapter_tiles.router_parts(spec, config), config.fma),
        *_constants(select_rows, SPANS, config.group),
        *_constants(32 * config.warps, config.prefetch, config.pdl, config.ahead, looped),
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
    return bundles.Tokens(tensor, col, sizes, strides, tl.constexpr(len(sizes)))


def _aligned(tensor: Tensor) -> bool:
    starts = (tensor.data_ptr(), *(stride * tensor.element_size() for stride in tensor.stride()[:-1]))
    return tensor.stride(-1) == 1 and all(start % 16 == 0 for start in starts)


def _steps(spec: Spec, config: Config, eight_bit: Container[str]) -> dict[str, Step]:
    """The K step of each expert matrix. Gate and up share theirs."""
    steps: dict[str, Step] = {}
    codes = {name: format.code for name, format in spec.formats.items()}
    for prefix in ("", "shared_"):
        products = (("gate", "up"), config.gate_up, GROUP), (("down",), config.down, hidden_group(config))
        for roles, tile, group in products:
            names = [prefix + role for role in roles]
            present = [codes.get(name, "") for name in names if name in spec.names]
            chosen = Step(group, 1) if prefix in eight_bit else step(config, tile, spec.shape, present)
            steps |= dict.fromkeys(names, chosen)
        # Decoded weights and 8-bit sums need registers of their own at each step.
        down = prefix + "down"
        if (
            down in codes
            and steps[down].slices == 1
            and config.down.n == 256
            and spec.shape.hidden % 256 == 0
        ):
            steps[down] = steps[down]._replace(halved=True)
    return steps


def _matrix(tensor: Tensor, axes: str, step: Step) -> bundles.Matrix:
    strides = tensor.stride() if axes[0] == "E" else (0, *tensor.stride())
    return bundles.Matrix(
        tensor, *_constants(*(*strides, 0)[:3], _aligned(tensor), step.columns, step.slices, step.halved, 0)
    )


def _adapter(spec: Spec, tensors: Tensors, config: Config, name: str, eight_bit: Container[str]) -> Any:
    a, b, scales = (tensors[key] for key in FACTORS[name])
    prefix, axes = "shared_" * name.startswith("shared_"), PARAMETERS[name]
    product = [name] if name.endswith(("down", "router")) else [prefix + "gate", prefix + "up"]
    size = max(tensors[FACTORS[each][0]].element_size() for each in product if each in tensors)
    step = adapter_tiles.expand_step(spec, config, name)
    return bundles.Adapter(
        _matrix(a.select(-3, 0), axes, Step(0, 1))._replace(ptr=a),
        _matrix(b.select(-3, 0), axes, Step(step, 1))._replace(ptr=b),
        _matrix(scales, "A", Step(0, 1)),
        bundles.Tile(*_constants(*astuple(adapter_tiles.shrink_tile(spec, config, name, size)))),
        *_constants(*(each.stride(-3) * (len(scales) > 1) for each in (a, b)), len(scales), b.shape[-1]),
        *_constants(adapter_tiles.low_columns(spec, prefix, prefix in eight_bit)[0].get(name, 0)),
        *_constants(
            prefix not in eight_bit and not spec.formats.keys().isdisjoint(product), name in spec.reduced
        ),
        *_constants(adapter_tiles.is_early(spec, config, name)),
    )


def _packed(codes: bundles.Matrix, packed: Packed, step: Step) -> bundles.Packed:
    format, layouts = packed.format, packed.format.layouts()

    def plane(name: str) -> Any:
        if name not in packed.planes:
            return bundles.NoPlane(*_constants(False, 0))
        tensor, layout = packed.planes[name], layouts.get(name)
        block = (layout.rows, layout.cols, layout.groups) if layout else (1, format.k, 0)
        kind = _kind(getattr(format, name, "float32"))
        strides = (0, *tensor.stride())[-3:]
        return bundles.Plane(
            tensor, *_constants(*strides, format.sharing(name), *block, name in format.early(), kind)
        )

    # Were codes that are all positive not centred, the rounding of their scales would count twice.
    lopsided = format.code.startswith("uint") and format.mins and not (format.zeros or format.zero)
    tail = _constants(format.zero, 1 << format.bits - 1 if lopsided else 0, format.grouped)
    tail += _constants(_is_late(format, step), _run(format, step), format.bits, 1)
    return bundles.Packed(*codes[:-1], tl.constexpr(_kind(format.code)), *map(plane, PLANES[1:]), *tail)


def _run(format: Format, step: Step) -> int:
    """The columns of a step that share every factor."""
    return math.gcd(step.columns, *(each.cols for each in format.layouts().values() if each.cols < format.k))


def _is_late(format: Format | None, step: Step) -> bool:
    if format is None or not (step.late and format.grouped) or "mins" in format.early():
        return False
    return _run(format, step) * step.slices >= step.columns


def _kind(name: str) -> int:
    """The kernel's number for a code or a dtype."""
    name = name.removeprefix("float8_")
    return next(number for number, kind in enumerate(bundles.KINDS) if kind and name.startswith(kind))


def _weave(spec: Spec, parameters: dict[str, Tensor], config: Config) -> tuple[bool, int]:
    """Replace gate and up by their common matrix where that pays. Says if it did, and gives `Bank.halves`.

    If they alternate in its contiguous axis, as in gpt-oss, each alone would need 2-byte loads.
    """
    if "gate" not in parameters or not spec.formats.keys().isdisjoint(("gate", "up")):
        return False, 0
    gate, up = parameters["gate"], parameters["up"]
    wanted = config.woven and "up" not in dict(spec.ranks)  # an adapter's sums have another layout
    if halves := rows_apart(gate, up) * wanted:
        experts, width, hidden = up.shape
        both = gate.as_strided((experts, halves + width, hidden), gate.stride())
    elif (joined := join(gate, up)) and joined[0].stride(1) == 1 and joined[1] == slice(0, None, 2):
        both = joined[0]
    else:
        return False, 0
    parameters["up"] = both
    del parameters["gate"]
    return True, halves


def _why_unwoven(spec: Spec) -> str:
    if "gate" not in spec.names:
        return "the layer has no gate"
    if not spec.formats.keys().isdisjoint(("gate", "up")):
        return "gate or up is quantised"
    if "up" in dict(spec.ranks):
        return "gate and up have low-rank factors"
    return "gate and up are not cut, in that order, from one tensor of contiguous rows"


def _has_map(tensor: Tensor | None) -> bool:
    """Whether TMA can load a matrix. Nibbles lie in strips, not rows."""
    return (
        tensor is not None and tensor.dtype != torch.int32 and _aligned(tensor) and min(tensor.stride()) > 0
    )


def _map(tensor: Tensor | None, rows: int, inner: int, halves: int) -> Any:
    if tensor is None or not _has_map(tensor) or rows > 256:
        return None
    block = [1, rows, inner]
    if halves:
        (experts, span, hidden), (across, step, _) = tensor.shape, tensor.stride()
        tensor = tensor.as_strided((experts, span - halves, 2, hidden), (across, step, halves * step, 1))
        block = [1, rows // 2, 2, inner]
    return TensorDescriptor(tensor, list(tensor.shape), list(tensor.stride()), block)
