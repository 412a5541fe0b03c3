"""Runs code as soon as a module has been imported, without importing it."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from typing import Any


class ImportWatcher:
    """A finder that leaves the finding to the others, and calls `then` after the module has run."""

    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
        self._name = name
        self._then = then
        self._is_asking = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            specs = (finder.find_spec(name, path) for finder in sys.meta_path)
            spec: Any = next(filter(None, specs), None)
        finally:
            self._is_asking = False
        if spec is None:
            return None
        if spec.loader is None:  # A namespace package has no code to wait for.
            sys.meta_path.remove(self)
            self._then(None)
            return spec
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            vars(spec.loader).pop("exec_module", None)
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self._then(module)

        spec.loader.exec_module = exec_module
        return spec


def is_importing() -> bool:
    """Return whether this thread is running the top level of a module that is being imported."""
    frames = traceback.walk_stack(None)
    return any(frame.f_code.co_name == "_find_and_load" for frame, _ in frames)


def after_import(name: str, then: Callable[[Any], None]) -> None:
    """Call `then` with a module: now if it has been imported, and else as soon as it is.

    Several calls for one module are answered in their order.
    """
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, ImportWatcher(name, then))
