"""Makes `experts_implementation="fused_moe"` known to transformers, without importing it."""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_REGISTRY = "transformers.integrations.moe"


def register() -> None:
    """Register now if transformers' registry is loaded, and otherwise when it is."""
    if _REGISTRY in sys.modules:
        _register_in(sys.modules[_REGISTRY])
    elif not any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())


def _register_in(registry: ModuleType) -> None:
    from fused_moe.integrations.transformers.experts import experts_forward

    # A version of transformers without this registry must still import.
    if (interface := getattr(registry, "ExpertsInterface", None)) is not None:
        interface.register("fused_moe", experts_forward)


class _Watcher(MetaPathFinder):
    """transformers has no entry point for plugins, so this waits for the import of that one module."""

    _searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name != _REGISTRY or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Registering(spec, spec.loader)
        return spec


class _Registering(Loader):
    def __init__(self, spec: ModuleSpec, loader: Loader) -> None:
        self._spec, self._loader = spec, loader

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        _register_in(module)
        # A new list, since another thread's import may be walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if not isinstance(finder, _Watcher)]
