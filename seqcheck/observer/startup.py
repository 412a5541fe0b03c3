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
"""The environment variable that holds the arguments of `start`, as JSON."""
INTACT = "intact"
"""The name of a file beside the events, which exists for as long as no event has been lost."""
_LOST_PEER = re.compile(
    r"(?i)connection (closed|reset)|broken pipe|socket closed|remote process|failed to recv"
    r"|timed out waiting|ncclRemoteError|collective operation timeout"
)


def at_startup() -> None:
    """Arrange to start the observer once torch is imported. `sitecustomize` calls this."""
    if VARIABLE in os.environ:
        settings = json.loads(os.environ[VARIABLE])
        _after_import("torch", lambda: start(**settings))


def start(folder: str, steps: int | None, end_ids: list[int], wants_text: bool) -> None:
    """Attach the observer, and append its events to this process's own file in `folder`.

    Each event is written as it happens, because the process may be killed.
    """

    def emit(event: dict[str, Any]) -> None:
        append("jsonl", json.dumps(event) + "\n")

    def append(suffix: str, text: str) -> None:
        try:
            with open(os.path.join(folder, f"{os.getpid()}.{suffix}"), "a") as file:
                file.write(text)
        except OSError:
            # Signal the lost event by removing a file, which works even on a full disk.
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
    """Emit the error that is ending the process, if any.

    It is read from `sys.last_value`, which is set whichever exception hook has printed it.
    """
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
    """Call `then` as soon as the module `name` has been imported.

    Importing torch at startup would slow every helper process, and would come before the
    environment variables that a script sets for torch.
    """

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
