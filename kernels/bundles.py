"""The kernel's arguments. A `tl.constexpr` field is compiled in, and an absent option is None.

A pair is one of a token's top-k choices: pair = token * top_k + choice. A tile is up to `block_m` pairs that
chose one expert, and a bank is a set of experts of one size: the routed ones, or the shared one.

Three rules keep bundles whole under Triton 3.6:

* Pass a bundle on, but never assign it to a variable. That turns its constants into tensors.
* A bundle that holds a None or a string cannot be compared with None, so `Bank` and `Norm` are
  always there, and the kinds of codes and planes are numbers.
* A bundle of bundles ends with a constant. Otherwise a loop can lose the inner ones' constants.
"""

from typing import NamedTuple

import triton.language as tl

# The kinds of codes and of a plane's values. 0 is none.
KINDS = ("", "uint", "int8", "e4m3", "e2m1", "e8m0", "float16", "bfloat16", "float32", "lut")
UNSIGNED, INT8, E4M3, E2M1, E8M0, FLOAT16, BFLOAT16, FLOAT32, LUT = map(tl.constexpr, range(1, len(KINDS)))


class Tokens(NamedTuple):
    """An input with one row for each token."""

    ptr: tl.tensor
    col: tl.tensor  # stride
    sizes: tl.tuple  # of the leading dimensions, inner first; the last is unused
    strides: tl.tuple
    ndim: tl.constexpr


class Matrix(NamedTuple):
    """A parameter [expert, row, col] and its strides. A missing axis has stride 0."""

    ptr: tl.tensor
    expert: tl.constexpr
    row: tl.constexpr
    col: tl.constexpr
    line_bytes: tl.constexpr  # of a row or a strip of fragments, if contiguous and aligned to 16; or else 0
    step: tl.constexpr  # of the K loop, in columns; 0 leaves it to the tile
    split_k: tl.constexpr  # if above 1, so many warps each multiply a slice of the step's columns
    as_halves: tl.constexpr  # multiply a block as two halves, so that one is decoded while the other runs
    code: tl.constexpr  # 0 for floats; see Packed


class Plane(NamedTuple):
    """A quantised matrix's high bits, or a value for each of its blocks. Strides as in `Matrix`."""

    ptr: tl.tensor
    expert: tl.constexpr
    row: tl.constexpr
    col: tl.constexpr
    experts: tl.constexpr  # that share each of its matrices
    rows: tl.constexpr  # of a block
    cols: tl.constexpr
    per_word: tl.constexpr  # blocks side by side in each 32-bit word; 0 if the plane is row-major
    per_step: tl.constexpr  # it changes along a row, so the K loop applies it, and not the epilogue
    kind: tl.constexpr


class NoPlane(NamedTuple):
    """Stands for None, which would keep a `Packed` from being compared with None."""

    per_step: tl.constexpr
    kind: tl.constexpr  # 0


class Packed(NamedTuple):
    """A quantised matrix. It starts as the `Matrix` of its codes: rows of bytes, or fragments of nibbles."""

    ptr: tl.tensor
    expert: tl.constexpr
    row: tl.constexpr
    col: tl.constexpr
    line_bytes: tl.constexpr
    step: tl.constexpr
    split_k: tl.constexpr
    as_halves: tl.constexpr
    code: tl.constexpr
    tokens: tl.constexpr  # as in `Step`
    high: Plane
    scales: Plane
    zeros: Plane
    mins: Plane
    outer_scales: Plane
    outer_mins: Plane
    gains: Plane
    order: Plane  # [expert, 1, inner] the column of x that each column multiplies
    spans: Plane  # [expert, 1, 2] where its matrices start and end in `high`, if experts differ in width
    shared_order: tl.constexpr  # gate and up have equal orders
    copy: tl.constexpr  # the column of `Scratch.low` from which x lies in that order; -1 if it does not
    table: tl.constexpr  # as from `tables.encode`
    code_bits: tl.constexpr  # of each code, in the plane at `ptr`
    zero: tl.constexpr
    center: tl.constexpr  # a further zero point, which the mins make up for
    grouped: tl.constexpr  # some scale or min changes along a row
    scales_sums: tl.constexpr  # a warp's step has one scale for each row, which multiplies the step's sums
    run: tl.constexpr  # columns that share every factor
    parts: tl.constexpr  # as in `Step`
    headroom: tl.constexpr  # as in `Format`, or 0 if no FMA decodes the codes, or none scales them
    bits: tl.constexpr
    experts: tl.constexpr  # 1, as in a Plane


class Held(NamedTuple):
    """What a K loop holds for a `Packed`. It has no constants, so it may be assigned."""

    gain: tl.tensor  # that each row's scales get
    span: tl.tuple  # as from `folded.span`
    sides: tl.tensor  # as from `lanes.sides`


class Transposed(NamedTuple):
    """A matrix whose rows are the inner dimension. To the K loop it is a `Matrix` of floats."""

    ptr: tl.tensor
    stored: Matrix  # or a Packed
    step: tl.constexpr
    split_k: tl.constexpr
    as_halves: tl.constexpr
    code: tl.constexpr


class Block(NamedTuple):
    """Rows [row, row + n) of one expert's matrix, which is [rows, inner]."""

    expert: tl.tensor
    row: tl.tensor
    n: tl.constexpr
    rows: tl.constexpr
    inner: tl.constexpr
    gate_to_up: tl.constexpr = 0  # type: ignore[assignment]  # as in `Bank`
    # If not 0, the block stacks so many rows of several experts. `expert` is then [n, 1], with -1 for none.
    stacked: tl.constexpr = 0  # type: ignore[assignment]
    rounded: tl.constexpr = False  # type: ignore[assignment]  # fp32 weights are rounded to the tokens' type
    transposed: tl.constexpr = False  # type: ignore[assignment]  # the matrix is a `Transposed`
    whole: tl.constexpr = False  # type: ignore[assignment]  # decoded weights take their rows' factors too
    narrow: tl.constexpr = False  # type: ignore[assignment]  # as `folded.is_narrow` has found


class Tile(NamedTuple):
    n: tl.constexpr
    k: tl.constexpr
    stages: tl.constexpr


class Adapter(NamedTuple):
    """The low-rank updates of one matrix, one in each slot. `a` and `b` are those of the first."""

    a: Matrix  # [expert, rank, inner]
    b: Matrix  # [expert, rows, rank]
    scales: Matrix  # [slot]
    tile: Tile  # of the product with A
    a_slot: tl.constexpr  # strides
    b_slot: tl.constexpr
    slots: tl.constexpr
    rank: tl.constexpr
    parts: tl.constexpr  # of the product with A, which lie side by side
    column: tl.constexpr  # its first in `Scratch.low`
    decoded: tl.constexpr  # its matrix is quantised, and is decoded to 16 bits
    alone: tl.constexpr  # the matrix itself is None
    waits_first: tl.constexpr  # a down item waits for the product with A before its K loop, not after


class Bank(NamedTuple):
    """Experts of one intermediate size, `width`, which is 0 in an absent bank."""

    gate: Matrix
    up: Matrix
    down: Matrix
    gate_bias: Matrix
    up_bias: Matrix
    down_bias: Matrix
    gate_adapter: Adapter  # of the same rank as up's
    up_adapter: Adapter
    down_adapter: Adapter
    experts: tl.constexpr
    width: tl.constexpr
    choices: tl.constexpr  # of each token
    scale_group: tl.constexpr  # columns of the intermediate that share a scale; 0 if it is not quantised
    interleaved: tl.constexpr  # `up` is read as twice the rows: gate, up, gate, up...
    gate_to_up: tl.constexpr  # rows from a gate row to its up row in memory; 0 if they alternate there too
    chained: tl.constexpr  # a gate/up item goes on to multiply its columns of the intermediate by down
    slices: tl.constexpr  # partial outputs of a pair: one from each chained item, or else 1
    up_shrinks: tl.constexpr  # items of each tile that multiply by the A of gate and up
    down_shrinks: tl.constexpr
    up_copies: tl.constexpr  # items of each tile that reorder the input of gate and up
    down_copies: tl.constexpr
    low_columns: tl.constexpr  # of `Scratch.low`


class Router(NamedTuple):
    """A field with an option's name holds that option."""

    matrix: Matrix
    bias: Matrix
    select_bias: Matrix
    expert_scale: Matrix
    expert_map: Matrix
    adapter: Adapter
    experts: tl.constexpr
    top_k: tl.constexpr
    score: tl.constexpr
    renormalize: tl.constexpr
    epsilon: tl.constexpr
    scale: tl.constexpr
    groups: tl.constexpr
    groups_kept: tl.constexpr
    groups_best: tl.constexpr


class Controls(NamedTuple):
    """Each is 0 when it is off, except `real`. A field with an option's name holds that option."""

    real: tl.constexpr  # experts that have weights, here or elsewhere
    identities: tl.constexpr  # there are some, and this launch adds their outputs
    null_experts: tl.constexpr
    prune_below: tl.constexpr
    prune_renormalize: tl.constexpr
    capacity: tl.constexpr  # pairs that an expert takes for every `capacity_tokens` tokens
    capacity_tokens: tl.constexpr
    batch_invariant: tl.constexpr  # a token's bits must not depend on the tiling


class Activation(NamedTuple):
    function: tl.constexpr
    alpha: tl.constexpr
    limit: tl.constexpr
    up_offset: tl.constexpr
    clamp_after: tl.constexpr
    softcap: tl.constexpr
    up_softcap: tl.constexpr


class Norm(NamedTuple):
    weight: Matrix
    bias: Matrix
    centered: tl.constexpr
    epsilon: tl.constexpr
    offset: tl.constexpr


class Layer(NamedTuple):
    hidden: tl.constexpr
    norm: Norm
    router: Router
    routed: Bank
    shared: Bank
    shared_router: Matrix
    shared_router_adapter: Adapter
    activation: Activation
    controls: Controls
    weight_on_input: tl.constexpr
    residual: tl.constexpr
    scale_group: tl.constexpr  # as in `Bank`, for the input
    masked: tl.constexpr  # a pair can be empty


class Tiling(NamedTuple):
    few_tokens: tl.constexpr  # most tokens of the few-token schedule; 0 selects the many-token one
    single_token: tl.constexpr  # its experts are distinct, so each of its pairs is a tile
    block_m: tl.constexpr  # pairs in a tile
    tail_m: tl.constexpr  # a tile with at most so many pairs runs at this size
    direct_n: tl.constexpr  # output columns of an item that does down and the combine; 0 if they are apart
    gate_up: Tile
    down: Tile
    router: Tile
    router_m: tl.constexpr  # tokens in an item of the router's product
    router_split: tl.constexpr  # parts of a logit; under an adapter, the second half of them are its own
    fma_n: tl.constexpr  # if not 0, so many logits are an item, which posts them in the mailbox
    select_m: tl.constexpr  # tokens in a step of top-k
    spans: tl.constexpr  # most items of the select and assign phases
    group_m: tl.constexpr  # tiles that walk the weight rows together, to share them in L2
    threads: tl.constexpr
    prefetch: tl.constexpr
    pdl: tl.constexpr
    draw_ahead: tl.constexpr  # a program draws its next ticket before its work
    chunked: tl.constexpr  # there can be several chunks


class Inputs(NamedTuple):
    x: Tokens
    logits: Tokens
    ids: Tokens
    weights: Tokens
    adapters: Tokens  # each token's slot; 0 if absent
    protect: Tokens
    valid: Tokens
    padded: tl.constexpr  # `valid` counts the tokens before the padding


class Outputs(NamedTuple):
    """Contiguous results. Under a norm, `normed` is `y` unless the caller wants it kept."""

    y: tl.tensor
    logits: tl.tensor
    ids: tl.tensor
    weights: tl.tensor
    normed: tl.tensor
    activations: tl.tensor
    products: tl.tensor  # [pair, gate then up] before any routing weight or bias, for the backward pass
    shared_products: tl.tensor
    dropped: tl.tensor
    trace: tl.tensor


class Scratch(NamedTuple):
    """Memory that each chunk of tokens reuses. No phase relies on what it held before."""

    counters: tl.tensor  # [chunk - 1, sync.COUNTERS]; the first chunk's are among the semaphores
    logits: tl.tensor  # [token, split, expert]
    shared_logits: tl.tensor  # [token]
    ids: tl.tensor  # [pair] the expert here, or a negative number
    weights: tl.tensor  # [pair]
    positions: tl.tensor  # [pair] how many earlier pairs have the same span and expert
    counts: tl.tensor  # [span, expert]
    tile_experts: tl.tensor  # [tile]
    tile_sizes: tl.tensor  # [tile]
    tile_ready: tl.tensor  # [tile] finished gate/up items
    tile_pairs: tl.tensor  # [tile, row], or -1
    expert_starts: tl.tensor  # [expert] its first place in `tile_pairs`; only the backward pass has these two
    expert_sizes: tl.tensor
    intermediate: tl.tensor  # [pair, width]
    partial: tl.tensor  # [pair, slice, hidden]
    shared_intermediate: tl.tensor
    shared_partial: tl.tensor
    x_codes: tl.tensor  # [token, hidden], in 8 bits like `intermediate` where activations are quantised
    x_scales: tl.tensor  # [token, group]
    intermediate_scales: tl.tensor
    shared_intermediate_scales: tl.tensor
    low: tl.tensor  # [pair, column] copies of inputs, then the products with each A
    shared_low: tl.tensor


class Descriptors(NamedTuple):
    """For TMA loads of the routed experts' matrices."""

    gate: tl.tensor_descriptor
    up: tl.tensor_descriptor
    down: tl.tensor_descriptor


class Job(NamedTuple):
    inputs: Inputs
    outputs: Outputs
    scratch: Scratch
    layer: Layer
    tiling: Tiling
    tma: Descriptors
    semaphores: tl.tensor
    traced: tl.constexpr


class Chunk(NamedTuple):
    """The tokens that share the scratch at one time. Tokens and pairs count from its start."""

    first: tl.tensor
    tokens: tl.tensor
    live: tl.tensor  # tokens before the padding
    counters: tl.tensor
    next_counters: tl.tensor  # the following chunk's, which this one clears
    all_live: tl.tensor  # in the whole call


class Item(NamedTuple):
    index: tl.tensor  # within its phase
    record: tl.tensor  # its row of the trace


class Routes(NamedTuple):
    """How a bank's pairs fall into tiles. The few-token schedule holds the vectors in registers."""

    tiles: tl.tensor
    ready: tl.tensor  # counters of finished gate/up items
    ids: tl.tensor
    weights: tl.tensor
    places: tl.tuple  # see `assign.place_few`
