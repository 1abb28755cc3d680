"""Acting on a module once the program has imported it, and importing one beside signal handlers."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_actions: dict[str, list[Callable[[Any], object]]] = {}


def after_import(name: str, action: Callable[[Any], object]) -> None:
    """Call `action(module)` now if the module is loaded, and otherwise when its code has run."""
    if sys.modules.get(name):
        action(sys.modules[name])
        return
    _actions.setdefault(name, []).append(action)
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


def was_overlooked(error: ModuleNotFoundError) -> bool:
    """Whether the module is there after all, so that importing it again will work.

    If a signal's handler raises an OSError, such as TimeoutError, while Python looks for a module's file,
    Python swallows it and concludes that there is no such file.
    """
    importlib.invalidate_caches()
    try:
        return bool(error.name and importlib.util.find_spec(error.name))
    except (ImportError, ValueError):
        return False


class _Watcher:
    """A finder that lets the other finders find a module, and only listens."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _actions:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                if spec.loader:
                    _listen_to(spec.loader)
                return spec
        return None


def _listen_to(loader: Any) -> None:
    execute = loader.exec_module

    def execute_then_act(module: ModuleType) -> None:
        execute(module)
        for action in _actions.pop(module.__name__, ()):  # An archive has one loader for all its modules.
            action(module)

    loader.exec_module = execute_then_act


_watcher = _Watcher()
