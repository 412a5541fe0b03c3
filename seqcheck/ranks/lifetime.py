"""Makes sure that no child process outlives seqcheck."""

import ctypes
import os
import signal
import sys
from contextlib import suppress

import psutil

_PR_SET_PDEATHSIG = 1


def die_with_parent(parent: int | None = None, how: signal.Signals = signal.SIGKILL) -> None:
    """Have Linux end this process when its parent ends, even by SIGKILL.

    Elsewhere a process ends when it finds its connection to the controller closed.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(how))
    if parent is not None and os.getppid() != parent:
        os._exit(1)


def kill_tree(pid: int) -> None:
    """Kill a process of ours and its descendants, which may have process groups of their own."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
