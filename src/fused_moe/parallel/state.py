"""A split layer's parameters and buffers, under the names and shapes that they have in one process."""

from collections.abc import Iterator, MutableMapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from fused_moe.parallel.partitions import Partition

if TYPE_CHECKING:
    from fused_moe.parallel.parts import Part


class Split(NamedTuple):
    """A tensor that differs from rank to rank."""

    partition: Partition
    suffix: str = ""  # if it is no slice of the whole: the ranks' are then laid end to end, under this name

    def part(self, tensor: Tensor) -> "Part":
        """The local tensor as a part of the whole."""
        from fused_moe.parallel.parts import Part  # DTensor is slow to import

        return Part(tensor.flatten() if self.suffix else tensor, self.partition)


def _restore_part(*arguments: Any) -> Tensor:
    from fused_moe.parallel.parts import restore_part

    return restore_part(*arguments)


# `torch.load` may then rebuild a part, and imports DTensor only when it meets one.
torch.serialization.add_safe_globals([(_restore_part, "fused_moe.parallel.parts.restore_part")])


class SplitDict(MutableMapping[str, Any]):
    """Stands in for a module's `_parameters` or `_buffers`. It reads and writes those of the local layer."""

    def __init__(self, local: dict[str, Any], splits: dict[str, Split], hidden: tuple[str, ...]) -> None:
        self._local, self._splits = local, splits
        self._renamed = {name + split.suffix: name for name, split in splits.items() if split.suffix}
        self._hidden = {*hidden, *self._renamed.values()}
        self._parts: dict[str, Part] = {}  # an optimiser knows a parameter by its identity

    def to_local(self, key: str, value: Any, prefix: str = "") -> dict[str, Any]:
        """What the local layer holds if this holds `value`."""
        name = self._renamed.get(key, key)
        if name not in self._splits or not isinstance(value, Tensor):
            return {name: value}
        local = self[key].local_of(value, prefix + key)
        if name == key:
            return {name: local}
        return {name: local.view_as(self._local[name])} if name in self._local else {}

    def follow(self) -> None:
        """After the local layer was moved or cast: an optimiser may hold the parts."""
        for key in self._parts:
            self.get(key)

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        tensor = self._local.get(name := self._renamed.get(key, key))
        if tensor is None and name != key:  # a narrow slice may need no gains, where the others do
            tensor = self._local["packing"].new_empty(0, dtype=torch.int32)
        if tensor is None or name not in self._splits:
            return tensor
        part = self._parts.get(key)
        if part is None or part.to_local() is not tensor:
            part = self._parts[key] = self._splits[name].part(tensor)
        part._partition = self._splits[name].partition  # one that was assigned may have come from a file
        return part.follow()

    def __setitem__(self, key: str, value: Any) -> None:
        for name, local in self.to_local(key, value).items():
            if isinstance(value, nn.Parameter) and not isinstance(local, nn.Parameter):
                problem = "a rank keeps only a part of it, so the Parameter that was given would never train"
                raise ValueError(f"cannot replace {key} of a split layer: {problem}; use load_state_dict")
            self._local[name] = local
            if name in self._splits and getattr(value, "_local_tensor", None) is local:
                self._parts[key] = value

    def __delitem__(self, key: str) -> None:
        raise ValueError(f"cannot remove or parametrise {key} of a split layer")

    def __contains__(self, key: object) -> bool:
        return key in self._renamed or (key in self._local and key not in self._hidden)

    def __iter__(self) -> Iterator[str]:
        return iter([*(name for name in self._local if name not in self._hidden), *self._renamed])

    def __len__(self) -> int:
        return sum(1 for _ in self)
