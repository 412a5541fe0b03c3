"""Measures a target's own time, which is all that a deadline counts."""

import mmap
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_in_use: dict[tuple[int, int], "Stopwatch"] = {}
"""By process and thread, since a target may start others of either."""


class Stopwatch:
    """A process that makes one before it forks can read it, even while the child is stuck in C."""

    def __init__(self) -> None:
        # One number, so that a reader never sees half an update. While it runs, that is the time
        # at which it would have read 0. While it stands, it is minus its reading.
        self._shared: Any = memoryview(mmap.mmap(-1, 8)).cast("d")

    @property
    def running(self) -> bool:
        return bool(self._shared[0] > 0)

    def seconds(self) -> float:
        value: float = self._shared[0]
        return time.monotonic() - value if value > 0 else -value

    def set(self, seconds: float, running: bool) -> None:
        self._shared[0] = time.monotonic() - seconds if running else -seconds

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Let it run wherever this thread is in a `counted` block, and is not importing."""
        # Python has no public hook for the end of an import. `import` and `import_module` both
        # call this function for a module that is not loaded yet.
        machinery: Any = sys.modules["_frozen_importlib"]
        find_and_load = machinery._find_and_load

        def uncounted(*arguments: Any) -> Any:
            with counted(False):
                return find_and_load(*arguments)

        machinery._find_and_load = uncounted
        _in_use[_thread()] = self
        try:
            yield
        finally:
            _in_use.pop(_thread(), None)
            machinery._find_and_load = find_and_load
            self.set(0, running=False)


@contextmanager
def counted(counts: bool = True) -> Iterator[None]:
    """Marks the target's own code, or with False, what it is not to blame for."""
    if not (stopwatch := _in_use.get(_thread())):
        yield
        return
    before = stopwatch.running
    stopwatch.set(stopwatch.seconds(), counts)
    try:
        yield
    finally:
        if _thread() in _in_use:
            stopwatch.set(stopwatch.seconds(), before)


def _thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()
