"""The tensors that hold one quantised matrix: found by their names, and checked as they are taken."""

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fused_moe.checkpoints.safetensors.reader import Reader
from fused_moe.checks import require

# What each suffix means, whoever wrote it.
_PARTS = {
    **dict.fromkeys(("weight", "weight_packed", "qweight", "q_weight", "blocks"), "codes"),
    **dict.fromkeys(("weight_scale", "weight_scale_inv", "scales"), "scales"),  # "inv" multiplies too
    **dict.fromkeys(("scale", "q_scale", "weight.absmax"), "scales"),
    **dict.fromkeys(("weight_zero_point", "qzeros"), "zeros"),
    **dict.fromkeys(("weight_g_idx", "g_idx"), "groups"),
    **dict.fromkeys(("weight_scale_2", "q_scale_max"), "multiplier"),
    "weight_global_scale": "divisor",
    "bias": "bias",
    "q_groups": "group_widths",
    "q_invperm": "places",
    "weight.quant_map": "table",
    "weight.nested_absmax": "nested_scales",
    "weight.nested_quant_map": "nested_table",
    **{f"weight.quant_state.bitsandbytes__{kind}": "state" for kind in ("nf4", "fp4")},
}
# The config gives the shape, and activations are scaled by their own values, not by a calibration's.
# q_perm follows from q_invperm.
_UNUSED = (
    "weight_shape",
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "activation_scale",
    "q_perm",
)


def find_parts(name: str, present: Container[str], reserved: Container[str]) -> dict[str, str]:
    """The stored tensors of the matrix that would be `name` in 16 bits, by their meanings."""
    found: dict[str, str] = {}
    for suffix in (*_PARTS, *_UNUSED):
        if name.endswith(".weight"):
            spellings = [name.removesuffix("weight") + suffix]
        else:  # a parameter of its own, such as gate_up_proj
            spellings = [f"{name}_{suffix}", name + f"_{suffix}".removeprefix("_weight")]
        for spelling in spellings:
            if spelling in present and spelling not in reserved:
                found.setdefault(_PARTS.get(suffix, suffix), spelling)
    quantized = "scales" in found or found.get("codes", name) != name
    return {"codes": name} | (found if quantized else {})


@dataclass
class Parts:
    """One matrix [n, k]. Its tensors may hold `count` experts, of which this is number `index`."""

    reader: Reader
    names: Mapping[str, str]
    n: int
    k: int
    device: torch.device
    index: int = 0
    count: int = 1
    transposed: bool = False
    _taken: set[str] = field(default_factory=set)

    def dtype(self, part: str) -> torch.dtype | None:
        """None if there is no such part."""
        return self.reader.dtypes[self.names[part]] if part in self.names else None

    def take(self, part: str, dtypes: Collection[torch.dtype], *shape: int) -> Tensor:
        """As `read`, but on the device."""
        return self.read(part, dtypes, *shape).to(self.device)

    def _name(self, part: str, dtypes: Collection[torch.dtype]) -> str:
        require(part in self.names, f"{self.names['codes']} lacks its {part}, which the config calls for")
        name, dtype, allowed = self.names[part], self.dtype(part), " or ".join(map(str, dtypes))
        require(dtype in dtypes, f"{name} is {dtype}, but the config makes it {allowed}")
        self._taken.add(part)
        return name

    def flat(self, part: str, dtypes: Collection[torch.dtype], nbytes: int | None = None) -> Tensor:
        """A whole tensor of any shape, for all its experts, still backed by its file."""
        whole = self.reader.piece(name := self._name(part, dtypes)).flatten()
        require(nbytes in (None, whole.nbytes), f"{name} has {whole.nbytes} bytes, but should have {nbytes}")
        return whole

    def read(self, part: str, dtypes: Collection[torch.dtype], *shape: int) -> Tensor:
        """A part as it lies in the file. Writers differ in where they put dimensions of size one."""
        stored = self.reader.shapes[name := self._name(part, dtypes)]
        wanted = shape[::-1] if self.transposed else shape
        count = self.count if _squeezed(stored) else 1  # one number may serve every expert
        each = [stored[0] / count, *stored[1:]] if stored else []
        expected = [self.count] * (self.count > 1) + list(wanted)
        require(
            _squeezed(each) == _squeezed(wanted), f"{name} is {stored}, but the config makes it {expected}"
        )
        piece = self.reader.piece(name, self.index % count, count).reshape(wanted)
        return piece.permute(*reversed(range(piece.ndim))) if self.transposed else piece

    def finish(self) -> None:
        """A part that went unread would change the result."""
        for part, name in self.names.items():
            known = part in self._taken or part in _UNUSED
            require(known, f"the checkpoint holds {name}, which its config has no place for")


def _squeezed(shape: Collection[float]) -> list[float]:
    return [size for size in shape if size != 1]
