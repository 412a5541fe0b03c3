"""Starts the observer in a process of a command, as soon as that process has imported torch."""

from __future__ import annotations

import atexit
import json
import os
import random
import re
import sys
import time
import traceback
import zlib
from collections.abc import Callable
from typing import Any

from .files import append
from .imports import after_import

VARIABLE = "SEQCHECK_OBSERVER"
"""The environment variable that holds the observer's settings, as JSON."""
_LOST_PEER = re.compile(
    r"(?i)connection (closed|reset)|broken pipe|socket closed|remote process|failed to recv"
    r"|timed out waiting|ncclRemoteError|collective operation timeout"
)


def at_startup(on_rerun: Callable[[], None] = lambda: None) -> None:
    """Arrange to start the observer once torch is imported.

    Importing torch now would slow every helper process, and would come before the environment
    variables that a script sets for torch. `on_rerun` is called in each rerun that is forked.
    """
    if VARIABLE in os.environ:
        settings = json.loads(os.environ[VARIABLE])
        seed = _seed(settings["folder"], settings.pop("base_seed"), settings.pop("seeds"))
        after_import("torch", lambda _: start(seed=seed, on_rerun=on_rerun, **settings))


def _seed(folder: str, base: int, seeds: dict[str, int]) -> int:
    """Seed the global generators, so that a job which sets no seed trains the same every time.

    No two processes of a first run get the same seed, as they would not by themselves. A rerun is
    given the first run's seeds, by rank.
    """
    rank = os.environ.get("RANK", "0")
    seed = seeds.get(rank, zlib.crc32(f"{base} {rank} {_turn(folder, rank)}".encode()))
    random.seed(seed)
    after_import("numpy.random", lambda module: module.seed(seed))
    return seed


def _turn(folder: str, rank: str) -> int:
    """Return how many processes of this rank have started before this one."""
    turn = 0
    while True:
        try:
            with open(os.path.join(folder, f"{zlib.crc32(rank.encode())}-{turn}.seed"), "x"):
                return turn
        except FileExistsError:
            turn += 1
        except OSError:
            return os.getpid()


def start(**settings: Any) -> None:
    """Attach the observer. The settings are the arguments of `process.Process`."""
    folder = settings["folder"]

    def emit(event: dict[str, Any]) -> None:
        append(folder, "jsonl", json.dumps(event) + "\n")

    try:
        from .process import Process

        process = Process(**settings)
        atexit.register(_report_crash, process.emit)
        process.start()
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
