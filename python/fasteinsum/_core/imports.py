"""Waits for a module that the program may import later, and never imports it itself."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[], None]]] = {}


class _Finder:
    """Finds what the other finders would, and has its loader report back."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        others = (finder for finder in sys.meta_path if finder is not cls and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            spec.loader = _ReportingLoader(spec.loader)
        return spec  # type: ignore[no-any-return]


class _ReportingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        spec: Any = module.__spec__
        module.__loader__ = spec.loader = self._loader
        self._loader.exec_module(module)
        actions = _waiting.pop(spec.name, [])
        _leave_if_idle()
        for action in actions:
            action()


def _leave_if_idle() -> None:
    # A new list, since another thread's import may be walking the old one.
    if not _waiting:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not _Finder]


def when_imported(name: str, action: Callable[[], None]) -> None:
    """Runs the action now if the module is loaded, and otherwise as soon as it is."""
    if sys.modules.get(name) is not None:
        return action()
    _waiting.setdefault(name, []).append(action)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def stop_waiting(name: str) -> None:
    _waiting.pop(name, None)
    _leave_if_idle()
