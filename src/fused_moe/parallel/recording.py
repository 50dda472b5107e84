"""What a model's routers chose: exact counts, and a sample of whole routes."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fused_moe.checkpoints.routes import read_routes
from fused_moe.checkpoints.safetensors.reader import open_file
from fused_moe.checks import blaming, require
from fused_moe.core.files import Kind, Source, local_path, replacing, require_chart, save_figure
from fused_moe.core.spec import MAX_EXPERTS

VERSION = "1"
SAMPLE = 8192
_KEY = "fused_moe_recording"
_RECORDING = Kind("recording", lambda path: _KEY in (open_file(path).metadata() or {}))
# Axes: L layers, E experts, M = L - 1, S sampled tokens, K experts per token, R ranks that recorded.
_AXES = {"counts": "LE", "routes": "LSK", "sampled": "R", "together": "LEE", "successive": "MEE"}


@dataclass(frozen=True, eq=False)
class Recording:
    """Integer tensors on the CPU.

    counts      [L, E]          tokens that chose each expert
    routes      [L, S, k]       a uniform sample of tokens, rank by rank and in order; -1 is no expert
    sampled     [ranks]         how many of those each rank held
    together    [L, E, E]       tokens that chose both experts; the diagonal is zero
    successive  [L - 1, E, E]   tokens that chose the row's expert, and the column's in the next layer

    A recording made from routes alone has no `together` and `successive`.
    """

    counts: Tensor
    routes: Tensor
    sampled: Tensor
    together: Tensor | None = None
    successive: Tensor | None = None

    def __post_init__(self) -> None:
        sizes: dict[str, int] = {}
        for name, tensor in self._tensors.items():
            whole = tensor.dtype in (torch.int16, torch.int32, torch.int64)
            require(whole, f"{name} must be signed integers; got {tensor.dtype}")
            axes = _AXES[name]
            fits = tensor.ndim == len(axes) and all(
                sizes.setdefault(axis, size) == size for axis, size in zip(axes, tensor.shape, strict=True)
            )
            require(fits, f"{name} has the shape {list(tensor.shape)}, which does not fit the other tensors")
            sizes["M"] = sizes["L"] - 1
            require(name == "routes" or not (tensor < 0).any(), f"{name} holds a negative count")
        require(self.routes.numel() and self.counts.any(), "no token was recorded")
        require(self.experts <= MAX_EXPERTS, f"a layer may have at most {MAX_EXPERTS} experts")
        known = self.routes.min() >= -1 and self.routes.max() < self.experts
        require(known, f"routes names an expert that is not among the {self.experts}")
        require(self.sampled.sum() == sizes["S"], f"sampled must add up to the {sizes['S']} routes")

    @property
    def layers(self) -> int:
        """The number of MoE layers."""
        return self.counts.shape[0]

    @property
    def experts(self) -> int:
        """The number of experts in each layer."""
        return self.counts.shape[1]

    @property
    def _tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    def sources(self, ranks: int) -> Tensor:
        """The rank of each sampled token: its own if as many ranks recorded, or else each rank in turn."""
        if len(self.sampled) == ranks:
            return torch.repeat_interleave(self.sampled.long())
        return torch.arange(self.routes.shape[1], device="cpu") % ranks

    def pairs(self, layer: int, following: bool = False) -> Tensor:
        """A layer of `together`, or of `successive`; counted on the sample if the recording has none."""
        if (counted := self.successive if following else self.together) is not None:
            return counted[layer]
        table = self.counts.new_zeros(self.experts + 1, self.experts + 1, dtype=torch.int64)
        first, second = (self.routes[each].long() % len(table) for each in (layer, layer + following))
        count_pairs(table, first, second)
        return (table if following else table.fill_diagonal_(0))[:-1, :-1]

    @classmethod
    def from_routes(cls, ids: Tensor, experts: int | None = None, sample: int = SAMPLE) -> Self:
        """Count ids [layers, tokens, k]. `experts` defaults to one more than the highest id."""
        require(ids.ndim == 3 and ids.numel(), f"ids must be [layers, tokens, k]; got {list(ids.shape)}")
        require(not ids.is_floating_point(), f"ids must be integers; got {ids.dtype}")
        ids, highest = ids.cpu(), int(ids.max())
        experts = highest + 1 if experts is None else experts
        require(highest < experts, f"the routes name expert {highest}, but there are {experts} experts")
        require(1 <= experts <= MAX_EXPERTS, f"a layer must have 1 to {MAX_EXPERTS} experts; got {experts}")
        counts = [
            (each.long().clamp(min=-1) + 1).flatten().bincount(minlength=experts + 1)[1:] for each in ids
        ]
        routes = ids[:, thin(ids.shape[1], sample)].long().clamp(min=-1).short()
        return cls(torch.stack(counts), routes, torch.tensor([routes.shape[1]], device="cpu"))

    @classmethod
    def load(cls, path: Source, experts: int | None = None) -> Self:
        """Read a saved recording, or a file of routes such as `fused-moe bench --routing` takes."""
        path = local_path(path)
        require(path.is_file(), f"there is no file {path}")
        with open_file(path) as file:
            version = (file.metadata() or {}).get(_KEY)
            tensors = {name: file.get_tensor(name) for name in _AXES if version and name in file.keys()}  # noqa: SIM118
        ids = read_routes(path) if version is None else None
        with blaming(path):
            if ids is not None:
                return cls.from_routes(ids, experts)
            require(version == VERSION, f"its version is {version!r}, and this release reads {VERSION!r}")
            for name in ("counts", "routes", "sampled"):
                require(name in tensors, f"it has no {name}")
            recording = cls(**tensors)
            require(
                experts in (None, recording.experts), f"it has {recording.experts} experts, not {experts}"
            )
            return recording

    def save(self, path: Source) -> None:
        """Write a safetensors file for `load`. It replaces only a recording."""
        from safetensors.torch import save_file

        tensors = {name: tensor.contiguous() for name, tensor in self._tensors.items()}
        with replacing(path, _RECORDING) as draft:
            save_file(tensors, draft, {_KEY: VERSION})

    def draw(self, path: Source, layer: int = 0) -> None:
        """Write heat maps of every layer's load and of one layer's pairs, as PNG, SVG or PDF."""
        last = self.layers - 1
        require(type(layer) is int and 0 <= layer <= last, f"layer must be 0 to {last}; got {layer!r}")
        require_chart(local_path(path), "a heat map")
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        here = f"expert of layer {layer}"
        loads = self.counts.double()
        panels = [
            ("Load", loads / loads.mean(1, keepdim=True), "expert", "layer", "times the layer's mean"),
            ("Chosen together", self.pairs(layer), here, here, "tokens"),
        ]
        if layer < last:
            successive = self.pairs(layer, following=True)
            panels.append(
                ("Chosen in succession", successive, f"expert of layer {layer + 1}", here, "tokens")
            )
        figure = Figure(figsize=(5.5 * len(panels), 4.5), layout="constrained")
        for axes, (title, values, x, y, unit) in zip(figure.subplots(1, len(panels)), panels, strict=True):
            image = axes.imshow(values.numpy(), aspect="auto", cmap="Blues", vmin=0, interpolation="nearest")
            axes.set(title=title, xlabel=x, ylabel=y)
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            figure.colorbar(image, label=unit)
        save_figure(figure, path, dpi=150)


def count_pairs(table: Tensor, first: Tensor, second: Tensor) -> None:
    """Add one to `table` for each pair of a token's ids in `first` and in `second`, with no host sync."""
    cells = (first[:, :, None] * len(table) + second[:, None, :]).flatten()
    table.view(-1).index_add_(0, cells, table.new_ones(()).expand(cells.shape))


def thin(total: int, kept: int) -> Tensor:
    """At most `kept` positions below `total`, in order. They are random, as a stride could meet a period."""
    order = torch.randperm(total, generator=torch.Generator().manual_seed(0), device="cpu")
    return order[:kept].sort().values
