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
"""The stopwatches by process and thread, since a target may start more of either."""


class Stopwatch:
    """A stopwatch in shared memory. A parent can read it even while its fork is stuck in C."""

    def __init__(self) -> None:
        # The state is one number, so that a reader never sees half an update. While the stopwatch
        # runs, the number is the time at which it would have read 0. While it is stopped, the
        # number is minus its reading.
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
        """Within the block, count the time that this thread spends in `counted` blocks.

        The time that imports take is left out.
        """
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
    """Count the block as the target's own time or, given False, leave it out of that."""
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
