"""Starts the observer in a process of a command, as soon as that process has imported torch."""

from __future__ import annotations

import atexit
import json
import os
import re
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import PathFinder
from typing import Any

VARIABLE = "SEQCHECK_OBSERVER"
"""It holds the arguments of `start`, as JSON."""
INTACT = "intact"
"""A file beside the events, which is there for as long as none has been lost."""
_LOST_PEER = re.compile(
    r"(?i)connection (closed|reset)|broken pipe|socket closed|remote process|failed to recv"
    r"|timed out waiting|ncclRemoteError|collective operation timeout"
)


def at_startup() -> None:
    """What `sitecustomize` calls."""
    if VARIABLE in os.environ:
        settings = json.loads(os.environ[VARIABLE])
        _after_import("torch", lambda: start(**settings))


def start(folder: str, steps: int | None, end_ids: list[int], wants_text: bool) -> None:
    """Each process appends its events to a file of its own, as they happen: it may be killed."""

    def emit(event: dict[str, Any]) -> None:
        append("jsonl", json.dumps(event) + "\n")

    def append(suffix: str, text: str) -> None:
        try:
            with open(os.path.join(folder, f"{os.getpid()}.{suffix}"), "a") as file:
                file.write(text)
        except OSError:
            # Removing a file is the one sign that a full disk still allows.
            with suppress(OSError):
                os.remove(os.path.join(folder, INTACT))

    def stop() -> None:
        emit({"event": "stopped"})
        append("stopped", "")
        # Exiting could break a collective that a slower rank is still in. seqcheck ends them all.
        while True:
            time.sleep(60)

    atexit.register(_report_crash, emit)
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


def _report_crash(emit: Callable[[dict[str, Any]], None]) -> None:
    """Python keeps the error that ends a process, whichever hook has printed it."""
    error = getattr(sys, "last_value", None)
    frames = traceback.extract_tb(error.__traceback__) if error else None
    if error is None or not frames:
        return
    last = frames[-1]
    emit(
        {
            "event": "crash",
            "time": time.time(),
            "own_rank": os.environ.get("RANK"),
            "error": type(error).__name__,
            "place": f"{os.path.basename(last.filename)}:{last.lineno}",
            "traceback": "".join(
                traceback.format_exception(type(error), error, error.__traceback__)
            ),
            "lost_peer": isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error))),
        }
    )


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
