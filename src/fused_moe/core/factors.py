"""One matrix's low-rank update, and the ways in which PEFT lays it out."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_moe.core.roles import GATE_UP


class Factors(NamedTuple):
    """The update `scale * b @ a`. Both have a leading axis of experts if the matrix has one."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float

    @property
    def rank(self) -> int:
        """With any padding."""
        return self.a.shape[-2]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the matrix that it updates."""
        return (*self.b.shape[:-1], self.a.shape[-1])

    @property
    def is_finite(self) -> bool:
        """Whether neither factor holds NaN or infinity."""
        return bool(self.a.isfinite().all() and self.b.isfinite().all())

    def transposed(self) -> "Factors":
        """The update of the transposed matrix."""
        return Factors(self.b.mT, self.a.mT, self.scale)

    def padded(self, rank: int) -> "Factors":
        """The same update with a larger rank."""
        more = rank - self.rank
        return Factors(F.pad(self.a, (0, 0, 0, more)), F.pad(self.b, (0, more)), self.scale)

    def rescaled(self, scale: float) -> "Factors":
        """The same update with another scale."""
        return self if scale == self.scale else Factors(self.a, self.b.float() * (self.scale / scale), scale)


def unstack(flat: Factors, experts: int, grouped: bool = False) -> Factors:
    """Views for a stack. An expert has a run of A's rows, and every Eth column of B or, `grouped`, a run."""
    b = flat.b.unflatten(1, (experts, -1)) if grouped else flat.b.unflatten(1, (-1, experts)).mT
    return Factors(flat.a.unflatten(0, (experts, -1)), b.transpose(0, 1), flat.scale)


def restack(each: Factors) -> Factors:
    """The inverse of `unstack`."""
    return Factors(each.a.flatten(0, 1), each.b.permute(1, 2, 0).flatten(1), each.scale)


def split_rows(flat: Factors, experts: int) -> Factors:
    """Views of the factors of one matrix that holds all the experts' rows."""
    return Factors(flat.a.expand(experts, -1, -1), flat.b.unflatten(0, (experts, -1)), flat.scale)


def by_matrix(role: str, factors: Factors, interleaved: bool) -> dict[str, Factors]:
    """Views by their matrices' names. Gate and up share the A of a "gate_up"."""
    if role not in GATE_UP:
        return {role: factors}
    b = factors.b
    halves = (b[..., ::2, :], b[..., 1::2, :]) if interleaved else b.tensor_split(2, -2)
    names = GATE_UP[role]
    return {name: Factors(factors.a, half, factors.scale) for name, half in zip(names, halves, strict=True)}


def unshared(halves: dict[str, Factors]) -> dict[str, Factors]:
    """Each of `by_matrix`'s results less the ranks that only the other uses, as `fuse` leaves them."""
    if len(halves) == 1:
        return halves
    used = {name: half.b.flatten(0, -2).any(0) for name, half in halves.items()}
    idle = ~torch.stack(list(used.values())).any(0)  # these may yet be trained
    kept = {name: used[name] | idle for name in halves}
    return {
        name: Factors(a[..., kept[name], :], b[..., kept[name]], scale) if kept[name].any() else halves[name]
        for name, (a, b, scale) in halves.items()
    }


def fuse(gate: Factors, up: Factors, interleaved: bool) -> Factors:
    """The inverse of `by_matrix`. Unless they share A, that takes the sum of their ranks."""
    gate = gate.rescaled(up.scale)
    a, halves = up.a, [gate.b, up.b]
    if not torch.equal(gate.a, up.a):
        a, halves = torch.cat([gate.a, up.a], -2), [F.pad(gate.b, (0, up.rank)), F.pad(up.b, (gate.rank, 0))]
    return Factors(a, torch.stack(halves, -2 if interleaved else -3).flatten(-3, -2), up.scale)
