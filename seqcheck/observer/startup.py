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
from typing import Any

from .imports import after_import

VARIABLE = "SEQCHECK_OBSERVER"
"""The environment variable that holds the arguments of `start`, as JSON."""
INTACT = "intact"
"""The name of a file beside the events, which exists for as long as no event has been lost."""
_LOST_PEER = re.compile(
    r"(?i)connection (closed|reset)|broken pipe|socket closed|remote process|failed to recv"
    r"|timed out waiting|ncclRemoteError|collective operation timeout"
)


def at_startup() -> None:
    """Arrange to start the observer once torch is imported.

    Importing torch now would slow every helper process, and would come before the environment
    variables that a script sets for torch.
    """
    if VARIABLE in os.environ:
        settings = json.loads(os.environ[VARIABLE])
        after_import("torch", lambda _: start(**settings))


def append(folder: str, suffix: str, text: str) -> None:
    """Add text to a file of this process's own."""
    try:
        with open(os.path.join(folder, f"{os.getpid()}.{suffix}"), "a") as file:
            file.write(text)
    except OSError:
        # Signal the loss by removing a file, which works even on a full disk.
        with suppress(OSError):
            os.remove(os.path.join(folder, INTACT))


def start(folder: str, steps: int | None, end_ids: list[int], wants_text: bool) -> None:
    """Attach the observer, and append its events to this process's own file in `folder`.

    Each event is written as it happens, because the process may be killed.
    """

    def emit(event: dict[str, Any]) -> None:
        append(folder, "jsonl", json.dumps(event) + "\n")

    def stop() -> None:
        emit({"event": "stopped"})
        append(folder, "stopped", "")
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
