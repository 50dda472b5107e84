"""Every tensor that a call can have, described once. Look a name up here; do not take it apart."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from fused_moe.formats.packed import PLANES


class Stage(Enum):
    """Where a tensor or an option acts, which decides how a layer can be split over ranks."""

    INPUT = auto()  # it comes with each call
    ROUTING = auto()  # in choosing and weighing experts
    EXPERTS = auto()  # inside the routed experts, so it goes wherever they go
    TOKEN = auto()  # once for each token, beside the routed experts


class Dtype(Enum):
    """The dtypes that a tensor may have."""

    FLOAT = auto()
    LIKE_X = auto()
    LIKE_X_OR_FP32 = auto()
    INTEGER = auto()
    BOOL = auto()
    PLANE = auto()  # its matrix's format decides


@dataclass(frozen=True)
class Bank:
    """The names of the routed experts' matrices, or of the shared expert's."""

    prefix: str
    gate: str
    up: str
    down: str

    @property
    def matrices(self) -> tuple[str, str, str]:
        """Gate, up and down."""
        return self.gate, self.up, self.down


ROUTED = Bank("", "gate", "up", "down")
SHARED = Bank("shared_", "shared_gate", "shared_up", "shared_down")
BANKS = (ROUTED, SHARED)


@dataclass(frozen=True)
class Role:
    """What one tensor is.

    Axes: R experts that the router knows, E experts held here, H hidden size, I intermediate size, S that of
    the shared expert, K experts per token, A adapter slots; adapters' ranks are in lower case. An input also
    has the call's leading dimensions. R counts null and identity experts, except in `expert_map`.
    """

    name: str
    axes: str
    stage: Stage
    dtype: Dtype = Dtype.FLOAT
    needs: tuple[str, ...] = ()  # the tensors without which it means nothing
    bank: Bank | None = None
    rank: str = ""  # of a matrix that takes adapters: the axis of their rank, which gate and up share
    quantizable: bool = False
    exact: bool = False  # rounding it would change the routes, so a change of dtype leaves it alone
    matrix: str = ""  # of an adapter's factor or a quantised plane: the matrix that it belongs to
    part: str = ""  # and which one it is

    @property
    def per_expert(self) -> bool:
        """Whether expert parallelism cuts it, along its first axis."""
        return self.axes.startswith("E")

    @property
    def sliced(self) -> tuple[str, int] | None:
        """The axis that tensor parallelism cuts, and its dimension counted from the end."""
        return next(
            ((axis, self.axes.index(axis) - len(self.axes)) for axis in "IS" if axis in self.axes), None
        )


def _matrix(name: str, axes: str, bank: Bank, rank: str, *needs: str) -> Role:
    stage = Stage.EXPERTS if bank is ROUTED else Stage.TOKEN
    return Role(name, axes, stage, Dtype.LIKE_X, needs, bank, rank, quantizable=True)


_INPUTS = (
    Role("x", "H", Stage.INPUT),
    Role("logits", "R", Stage.INPUT),
    Role("ids", "K", Stage.INPUT, Dtype.INTEGER, ("weights",)),
    Role("weights", "K", Stage.INPUT, needs=("ids",)),
    Role("adapters", "1", Stage.INPUT, Dtype.INTEGER),
    Role("protect", "1", Stage.INPUT, Dtype.BOOL),
    Role("valid", "", Stage.INPUT, Dtype.INTEGER),  # one count for the whole call
)
# In the order of a layer's `parameters()`, by which a stored optimiser finds them.
_PARAMETERS = (
    _matrix("up", "EIH", ROUTED, "u", "x", "down"),
    _matrix("gate", "EIH", ROUTED, "u"),
    _matrix("down", "EHI", ROUTED, "d", "up"),
    Role("router", "RH", Stage.ROUTING, Dtype.LIKE_X_OR_FP32, ("x",), rank="r"),
    Role("router_bias", "R", Stage.ROUTING),
    Role("select_bias", "R", Stage.ROUTING, exact=True),
    Role("expert_scale", "R", Stage.ROUTING, exact=True),
    Role("expert_map", "R", Stage.ROUTING, Dtype.INTEGER, ("up",), exact=True),
    Role("gate_bias", "EI", Stage.EXPERTS, needs=("gate",), bank=ROUTED),
    Role("up_bias", "EI", Stage.EXPERTS, bank=ROUTED),
    Role("down_bias", "EH", Stage.EXPERTS, bank=ROUTED),
    _matrix("shared_up", "SH", SHARED, "s", "shared_down", "up"),
    _matrix("shared_gate", "SH", SHARED, "s", "shared_up"),
    _matrix("shared_down", "HS", SHARED, "t", "shared_up"),
    Role("shared_router", "1H", Stage.TOKEN, Dtype.LIKE_X_OR_FP32, ("shared_up",), SHARED, rank="g"),
    Role("norm_weight", "H", Stage.TOKEN, needs=("up",)),
    Role("norm_bias", "H", Stage.TOKEN, needs=("norm_weight",)),
)
_BY_NAME = {role.name: role for role in _PARAMETERS}

MATRICES = (*ROUTED.matrices, *SHARED.matrices)  # the experts', which may be quantised
ROUTERS = ("router", "shared_router")
RANKS = {
    name: _BY_NAME[name].rank
    for bank, router in zip(BANKS, ROUTERS, strict=True)
    for name in (*bank.matrices, router)
}
# An adapter adds `scale * (x . A) . B` to its matrix's product. A matrix with no columns leaves only that.
FACTORS = {matrix: tuple(f"{matrix}_lora_{part}" for part in ("a", "b", "scale")) for matrix in RANKS}
PLANE_NAMES = {
    matrix: {plane: matrix if plane == "codes" else f"{matrix}_{plane}" for plane in PLANES}
    for matrix in MATRICES
}


def _factors(matrix: Role) -> Iterator[Role]:
    lead, (rows, columns), (a, b, scale) = matrix.axes[:-2], tuple(matrix.axes[-2:]), FACTORS[matrix.name]
    needs = (matrix.name, a, b, scale)
    factor = Role("", "", matrix.stage, Dtype.LIKE_X_OR_FP32, needs, matrix.bank, matrix=matrix.name)
    yield replace(factor, name=a, part="a", axes=f"{lead}A{matrix.rank}{columns}")
    yield replace(factor, name=b, part="b", axes=f"{lead}A{rows}{matrix.rank}")
    yield replace(factor, name=scale, part="scale", axes="A", dtype=Dtype.FLOAT, exact=True)


def _planes(matrix: Role) -> Iterator[Role]:
    """Those beside the codes, which have the matrix's own name. They follow its axes, in blocks."""
    for plane, name in PLANE_NAMES[matrix.name].items():
        if name != matrix.name:
            yield Role(
                name, matrix.axes, matrix.stage, Dtype.PLANE, bank=matrix.bank, matrix=matrix.name, part=plane
            )


_FACTORS = [role for name in RANKS for role in _factors(_BY_NAME[name])]
_PLANES = [role for name in MATRICES for role in _planes(_BY_NAME[name])]
ROLES = {role.name: role for role in (*_INPUTS, *_PARAMETERS, *_FACTORS, *_PLANES)}

# Names, with their axes
INPUTS = {role.name: role.axes for role in _INPUTS if role.axes}  # those with a row for each token
ADAPTERS = {role.name: role.axes for role in _FACTORS}
PARAMETERS = {role.name: role.axes for role in _PARAMETERS} | ADAPTERS
OUTPUTS = {"y": "H", "logits": "R", "ids": "K", "weights": "K", "normed": "H", "activations": "KI"}
# Outputs for the backward pass alone: any gate's product, then up's. P and Q are their widths together.
SAVED = {"products": "KP", "shared_products": "Q"}
OUTPUTS |= SAVED

HELD = tuple(name for name, role in ROLES.items() if role.stage is not Stage.INPUT)  # by a layer
EXACT = tuple(name for name, role in ROLES.items() if role.exact)
# Models often store gate and up as one tensor: its name, such as "gate_up_bias" -> those of its halves
GATE_UP = {
    f"{bank.gate}_up{suffix}": (bank.gate + suffix, bank.up + suffix)
    for bank in BANKS
    for suffix in ("", "_bias", "_scales")
    if bank.up + suffix in ROLES
}
# What a model's block may hold beside one launch. L is the width of latent experts, and V the vocabulary.
OUTSIDE = {
    role.name: role
    for role in (
        Role("latent_in", "LH", Stage.TOKEN, Dtype.LIKE_X, rank="l"),
        Role("latent_norm", "L", Stage.TOKEN),
        Role("latent_out", "HL", Stage.TOKEN, Dtype.LIKE_X, rank="l"),
        Role("router_norm", "H", Stage.ROUTING),
        Role("hash_table", "VK", Stage.ROUTING, Dtype.INTEGER, exact=True),
    )
}


def halves_of(name: str) -> tuple[str, ...]:
    """The names of the tensors that a stored one holds: gate and up, or only itself."""
    return GATE_UP.get(name, (name,))


def role_of(name: str) -> Role:
    """As `ROLES[name]`, but a tensor that holds both gate and up has the role of up."""
    return OUTSIDE.get(name) or ROLES[halves_of(name)[-1]]
