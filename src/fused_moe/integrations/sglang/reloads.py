"""Keeps a weight update from mixing a checkpoint's order with the kernel's.

SGLang allows updates of some tensors only, and updates with no processing afterwards. Neither can be right
for parameters that were repacked in place, so both raise.
"""

import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any


class Reloads:
    """Follows the loads into one layer's expert parameters."""

    def __init__(self, parameters: Callable[[], Iterable[Any]]) -> None:
        self._parameters = parameters
        self._lock = threading.Lock()  # some models load from several threads
        self._repacked = self._open = False
        self._loaded: set[Hashable] = set()
        self._whole: set[Hashable] = set()  # what the last complete load brought

    def begin(self) -> None:
        """An update starts. It may pass this layer by."""
        self._open = True

    def note(self, parameter: Any, *piece: Hashable) -> None:
        """Call this before a loader writes a piece of a parameter."""
        with self._lock:
            ours = list(self._parameters())
            place = next((place for place, each in enumerate(ours) if each is parameter), None)
            if place is None:
                return
            if self._repacked and not self._open:
                raise RuntimeError(
                    "fused_moe has repacked these experts, so update them from disk, or between"
                    " begin_weight_update and end_weight_update"
                )
            if self._repacked and not self._loaded:
                for each in ours:  # loaders skip the padding, which now holds other bytes
                    each.data.zero_()
            self._loaded.add((place, *piece))

    def finish(self, repack: Callable[[], bool]) -> None:
        """After a load or an update. `repack` returns whether it changed the order."""
        loaded, self._loaded, self._open = self._loaded, set(), False
        if self._repacked and not loaded:
            return
        if self._repacked and not loaded >= self._whole:
            raise RuntimeError(
                f"the update brought {len(loaded)} of a layer's {len(self._whole)} expert tensors; fused_moe"
                " repacks them in place, so send all of a layer's experts or none"
            )
        self._repacked, self._whole = repack(), loaded
