"""Registers with a library's module when that is imported, since importing it here would be slow."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action` with the module now if it is loaded, and otherwise when it is."""
    if name in sys.modules:
        action(sys.modules[name])
    elif not any(isinstance(finder, _Watcher) and finder.name == name for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher(MetaPathFinder):
    """Waits for the import of one module."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self.name, self.action, self._searching = name, action, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Acting(spec, spec.loader, self)
        return spec


class _Acting(Loader):
    def __init__(self, spec: ModuleSpec, loader: Loader, watcher: _Watcher) -> None:
        self._spec, self._loader, self._watcher = spec, loader, watcher

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._watcher.action(module)
        # A new list, since another thread's import may be walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self._watcher]
