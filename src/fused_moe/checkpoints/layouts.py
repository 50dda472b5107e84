"""How a model stores a layer's tensors, and the views that turn them into ours."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from fused_moe.core.roles import GATE_UP, ROUTED, SHARED, halves_of, role_of
from fused_moe.core.spec import Shape
from fused_moe.core.views import split


def is_per_expert(role: str) -> bool:
    """Whether its first axis is that of the routed experts."""
    return role_of(role).per_expert


def is_shared(role: str) -> bool:
    """Whether it is the shared expert's."""
    return role_of(role).bank is SHARED


def is_matrix(role: str) -> bool:
    """An expert's or a router's, so that a file may hold it quantised."""
    return bool(role_of(role).rank)


def stored_names(template: str, experts: int) -> list[str]:
    """One name, or one for each expert if the template has "{}"."""
    return [template.format(expert) for expert in range(experts)] if "{}" in template else [template]


@dataclass(frozen=True)
class Layout:
    """The names and the shapes of a block's tensors. A role is a key of `ROLES` or of `GATE_UP`."""

    prefix: str  # the block's place in a decoder layer; empty if its tensors lie directly in that
    names: Mapping[str, str]  # role -> name in the block; with "{}" where each expert has its own tensor
    transposed: tuple[str, ...] = ()  # roles stored as [E, in, out]
    interleaved: bool = False  # gate at even places and up at odd ones, not in halves
    flat: bool = False  # the expert axis is merged into the next one
    padded: bool = False  # gate and up have an unused matrix for each identity expert
    identities: int = 0  # the router's rows beyond the experts; `views` does not need it
    rowed: tuple[str, ...] = ()  # vectors stored as [1, n]
    latent: int = 0  # the routed experts' hidden size, if it is not the model's
    vocabulary: int = 0  # the rows of a hash table

    @property
    def gated(self) -> bool:
        """Whether the experts have a gate."""
        return any(ROUTED.gate in halves_of(role) for role in self.names)

    def but(self, prefix: str | None = None, **names: str) -> "Layout":
        """With another prefix, or with these roles added or renamed."""
        return replace(self, prefix=prefix or self.prefix, names={**self.names, **names})

    def unfused(self) -> "Layout":
        """With a Linear for each matrix of each expert, as most quantisers leave a model."""
        names = {role: name for role, name in self.names.items() if not is_per_expert(role)}
        held = [name for role in self.names if is_per_expert(role) for name in halves_of(role)]
        owner = self.names["down"].partition(".")[0]  # a layout with no prefix may name the block here
        start = "" if self.prefix or owner == "experts" else f"{owner}."
        names |= {role: start + name for role, name in _LINEARS.items() if role in held}
        return Layout(self.prefix, names, padded=self.padded, rowed=self.rowed)

    def in_layer(self, beside: Mapping[str, str]) -> dict[str, str]:
        """Each role's name from the decoder layer on, with those that lie `beside` the block."""
        start = self.prefix and f"{self.prefix}."
        return {role: start + name for role, name in self.names.items()} | dict(beside)

    def count(self, role: str, experts: int) -> int:
        """How many matrices are stored for a role."""
        if not is_per_expert(role):
            return 1
        return experts + self.identities if self.padded and role != "down" else experts

    def dims(self, role: str, shape: Shape) -> list[int]:
        """A role's sizes in our order of axes."""
        both = len(halves_of(role))
        sizes = {"E": self.count(role, shape.experts), "R": shape.experts + self.identities, "1": 1}
        sizes |= {"H": shape.hidden, "I": both * shape.width, "S": both * shape.shared_width}
        sizes |= {"L": self.latent, "V": self.vocabulary, "K": shape.top_k}
        if self.latent and is_per_expert(role):
            sizes["H"] = self.latent
        return [sizes[axis] for axis in role_of(role).axes]

    def stored_shape(self, role: str, shape: Shape) -> list[int]:
        """The shape of each of a role's stored tensors."""
        dims = self.dims(role, shape)
        if role in self.transposed:
            dims[1:] = dims[2], dims[1]
        if role in self.rowed:
            dims.insert(0, 1)
        if self.flat and is_per_expert(role):
            dims[:2] = [dims[0] * dims[1]]
        return dims[1:] if "{}" in self.names[role] else dims

    def views(self, stored: Mapping[str, Tensor], experts: int) -> dict[str, Tensor]:
        """Stacked tensors by role, as views by their names in a layer. Nothing is copied."""
        views = {}
        for role, tensor in stored.items():
            if self.flat and is_per_expert(role):
                tensor = tensor.unflatten(0, (experts, -1))
            if role in self.transposed:
                tensor = tensor.mT
            if role in self.rowed:
                tensor = tensor[0]
            if role in GATE_UP:
                gate, up = GATE_UP[role]
                tensor = tensor[:experts] if self.padded else tensor
                views[gate], views[up] = split(tensor, self.interleaved, 1 if is_per_expert(role) else 0)
            else:
                views[role] = tensor
        return views


_LINEARS = {matrix: f"experts.{{}}.{matrix}_proj.weight" for matrix in ROUTED.matrices}
_LINEARS |= {f"{matrix}_bias": f"experts.{{}}.{matrix}_proj.bias" for matrix in ROUTED.matrices}
