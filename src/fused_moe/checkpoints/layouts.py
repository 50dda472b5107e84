"""How a model stores a layer's tensors, and the views that turn them into ours."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from fused_moe.core.spec import PARAMETERS, Shape
from fused_moe.core.views import split


def axes(role: str) -> str:
    return PARAMETERS[role.replace("gate_up", "up").removesuffix("_scales")]


def is_per_expert(role: str) -> bool:
    return axes(role).startswith("E")


@dataclass(frozen=True)
class Layout:
    """A role is a tensor's name in `spec`, or such a name with "gate_up" where one tensor holds both."""

    prefix: str  # the block's place in a decoder layer
    names: Mapping[str, str]  # role -> name in the block; with "{}" where each expert has its own tensor
    transposed: tuple[str, ...] = ()  # roles stored as [E, in, out]
    interleaved: bool = False  # gate at even places and up at odd ones, not in halves
    flat: bool = False  # the expert axis is merged into the next one
    padded: bool = False  # gate and up have an unused place for each identity expert; `views` needs none
    identities: int = 0  # the router's rows beyond the experts

    def but(self, prefix: str | None = None, **names: str) -> "Layout":
        return replace(self, prefix=prefix or self.prefix, names={**self.names, **names})

    def unfused(self) -> "Layout":
        """With a Linear for each matrix of each expert, as most quantisers leave a model."""
        names = {role: name for role, name in self.names.items() if not is_per_expert(role)}
        for role in filter(is_per_expert, self.names):
            matrices, bias, _ = role.partition("_bias")
            kind = "bias" if bias else "weight"
            names |= {one + bias: f"experts.{{}}.{one}_proj.{kind}" for one in matrices.split("_")}
        return Layout(self.prefix, names, padded=self.padded)

    def count(self, role: str, experts: int) -> int:
        """How many matrices are stored for a role."""
        if not is_per_expert(role):
            return 1
        return experts + self.identities if self.padded and role != "down" else experts

    def dims(self, role: str, shape: Shape) -> list[int]:
        both = 2 if "gate_up" in role else 1
        sizes = {"E": self.count(role, shape.experts), "R": shape.experts + self.identities, "1": 1}
        sizes |= {"H": shape.hidden, "I": both * shape.width, "S": both * shape.shared_width}
        return [sizes[axis] for axis in axes(role)]

    def stored_shape(self, role: str, shape: Shape) -> list[int]:
        dims = self.dims(role, shape)
        if role in self.transposed:
            dims[1:] = dims[2], dims[1]
        if self.flat and is_per_expert(role):
            dims[:2] = [dims[0] * dims[1]]
        return dims[1:] if "{}" in self.names[role] else dims

    def views(self, stored: Mapping[str, Tensor], experts: int) -> dict[str, Tensor]:
        """Stacked tensors by role, as views by their names in `spec`. Nothing is copied."""
        views = {}
        for role, tensor in stored.items():
            if self.flat and is_per_expert(role):
                tensor = tensor.unflatten(0, (experts, -1))
            if self.padded and "gate_up" in role:
                tensor = tensor[:experts]
            if role in self.transposed:
                tensor = tensor.mT
            if "gate_up" not in role:
                views[role] = tensor
                continue
            gate, up = split(tensor, self.interleaved, 1 if is_per_expert(role) else 0)
            views[role.replace("gate_up", "gate")], views[role.replace("gate_up", "up")] = gate, up
        return views
