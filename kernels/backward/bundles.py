"""The backward kernel's own arguments. The rules in `kernels.bundles` hold here too.

`d_name` is the loss's gradient with respect to `name`. A `product` is a matrix's result, before any bias.
"""

from typing import NamedTuple

import triton.language as tl

from ..bundles import Adapter, Matrix, Tile, Transposed


class Rows(NamedTuple):
    """A tensor that has a row for each pair, or one for each token."""

    ptr: tl.tensor
    row: tl.constexpr  # strides
    col: tl.constexpr
    columns: tl.constexpr
    pairs: tl.constexpr  # that share each row


class Several(NamedTuple):
    """Bundles of one kind. A bare tuple of them would not end with a constant."""

    each: tl.tuple
    length: tl.constexpr


class Term(NamedTuple):
    """Gradients times a matrix."""

    rows: Rows
    matrix: Transposed
    tma: tl.constexpr  # the matrix's place in `Job.tma`, or -1


class Shrink(NamedTuple):
    """`low = scale * (rows . A)`. For gradients the adapter is transposed, so its A is the layer's B."""

    rows: Rows
    low: Rows
    adapter: Adapter
    rank: tl.constexpr
    choices: tl.constexpr  # of each token


class Pullback(NamedTuple):
    """The gradient of a linear map's input: the sum of its terms, and of its adapters' `low . B`."""

    terms: Several
    shrinks: Several
    tile: Tile
    columns: tl.constexpr


class Outer(NamedTuple):
    """A parameter's gradient: for each expert, `left.T @ right` over its pairs."""

    left: Rows
    right: Rows  # None is a column of ones
    gradient: Matrix  # [expert, left's column, right's column]
    adapter: Adapter  # of a factor, which has a gradient for each slot
    tile: Tile  # n columns of `right`, and k pairs in a step
    m: tl.constexpr  # columns of `left` in a block
    columns: tl.constexpr  # of `right`
    blocks: tl.constexpr  # of m by n, in an expert's gradient
    sweep: tl.constexpr  # blocks in an item
    items: tl.constexpr  # of all the experts and slots
    ragged: tl.constexpr  # some blocks reach past its edge
    choices: tl.constexpr  # of each token
    slot: tl.constexpr  # stride
    slots: tl.constexpr
    experts: tl.constexpr  # 0 for the shared one


class Bank(NamedTuple):
    """What flows back through the routed experts, or through the shared one."""

    gate: Rows  # the products that the forward pass saved
    up: Rows
    gate_bias: Matrix
    up_bias: Matrix
    down_bias: Matrix  # as [expert, 1, hidden], if the routing weights need it
    weights: Rows  # the shared expert's; the routed ones' are in the scratch
    d_y: Rows
    d_activations: Rows
    d_gate: Rows  # of the products
    d_up: Rows
    d_gate_bias: Rows  # where they differ from those, as under `weight_on_input`
    d_up_bias: Rows
    d_weights: Rows  # terms that the caller adds: one for each block of the intermediate, then down's bias
    intermediate: Rows  # times the routing weight
    down: Pullback
    gate_up: Pullback
    first_shrinks: Several  # of x and d_y; each is `Several` that differ only in their pointers
    second_shrinks: Several  # of the intermediate, d_gate and d_up
    bias_tile: Tile
    width: tl.constexpr  # 0 in an absent bank
    weight_on_input: tl.constexpr
    interleaved: tl.constexpr  # `d_up` has twice the columns: gate, up, gate, up...
