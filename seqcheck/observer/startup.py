"""Starts the observer in a process of a command, as soon as that process has imported torch."""

from __future__ import annotations

import atexit
import json
import os
import sys
import time
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any

VARIABLE = "SEQCHECK_OBSERVER"
"""It holds the arguments of `start`, as JSON."""


def at_startup() -> None:
    """What `sitecustomize` calls."""
    if VARIABLE in os.environ:
        settings = json.loads(os.environ[VARIABLE])
        _after_import("torch", lambda: start(**settings))


def start(folder: str, steps: int | None, end_ids: list[int], wants_text: bool) -> None:
    """Each process appends its events to a file of its own, as they happen: it may be killed."""

    def emit(event: dict[str, Any]) -> None:
        with open(os.path.join(folder, f"{os.getpid()}.jsonl"), "a") as file:
            file.write(json.dumps(event) + "\n")

    def stop() -> None:
        emit({"event": "stopped"})
        open(os.path.join(folder, f"{os.getpid()}.stopped"), "w").close()
        # Exiting could break a collective that a slower rank is still in. seqcheck ends them all.
        while True:
            time.sleep(60)

    try:
        from .heads import Reader
        from .observer import Observer
        from .passes import Passes
        from .patches import Reporter, run_eagerly, watch_loaders
        from .steps import Steps

        emit({"event": "started"})
        report = Reporter(emit)
        passes = Passes(report, Reader(), end_ids=end_ids, wants_text=wants_text)
        observer = Observer(report, passes, Steps(report, (steps, stop) if steps else None))
        observer.attach()
        run_eagerly(emit)
        watch_loaders(emit)
        atexit.register(observer.finish)
    except Exception as error:
        emit({"event": "trouble", "message": f"{type(error).__name__}: {error}"})


def _after_import(name: str, then: Callable[[], None]) -> None:
    """Importing torch at once would slow every helper process, and come before the variables
    that a script sets for it."""

    class Finder:
        @staticmethod
        def find_spec(fullname: str, path: Any = None, target: Any = None) -> Any:
            spec: Any = PathFinder.find_spec(fullname, path) if fullname == name else None
            if spec is None or spec.loader is None:
                return None
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                del spec.loader.exec_module
                execute(module)
                sys.meta_path.remove(Finder)
                then()

            spec.loader.exec_module = exec_module
            return spec

    sys.meta_path.insert(0, Finder)
