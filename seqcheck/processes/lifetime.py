"""Forks child processes, and makes sure that none of them outlives seqcheck."""

import ctypes
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress

import psutil

from seqcheck.core.errors import CannotCheck

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_OMP_PAUSE_SOFT = 1


def require_fork() -> None:
    if not hasattr(os, "fork"):
        raise CannotCheck("This check forks worker processes, which needs Linux, macOS or WSL.")


def fork(run: Callable[[], object]) -> int:
    """Call `run` in a child process, which then exits, and return the child's process id."""
    parent = os.getpid()
    flush_output()
    # A child would wait for ever for GNU OpenMP's threads, which a fork does not copy. This ends
    # them, and the parent's next parallel operation starts new ones.
    with suppress(AttributeError):
        ctypes.CDLL(None).omp_pause_resource_all(_OMP_PAUSE_SOFT)
    # Python 3.12 warns of a fork in any process that has threads, such as a progress bar's.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if pid:
        return pid
    try:
        die_with_parent(parent)
        # Ctrl-C then reaches only the controller, and what the child starts can be found by group.
        os.setsid()
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, signal.SIG_DFL)
        _stop_preempting()
        run()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        flush_output()
    finally:
        os._exit(1)


def _stop_preempting() -> None:
    """Keep the threads of this process and its descendants from taking a busy core as they wake.

    gloo's reading thread would take the core of a thread that holds the lock it needs, and then
    spin. With few cores, that more than doubles the time of a collective.
    """
    with suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def interrupt_on_signals() -> None:
    """Turn a request to end into KeyboardInterrupt, so that children are killed, the report is
    written and scratch folders are removed. A signal that is ignored, as by nohup, stays so."""
    known = (getattr(signal, name, None) for name in ("SIGTERM", "SIGHUP", "SIGQUIT"))
    numbers = [each for each in known if each and signal.getsignal(each) != signal.SIG_IGN]

    def interrupt(*_: object) -> None:
        for number in numbers:  # They often come twice, and a second would cut the clean-up short.
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    for number in numbers:
        signal.signal(number, interrupt)


def other_threads() -> list[str]:
    """Return the names of the threads that a fork would not copy, and that code might wait for."""
    others = (t for t in threading.enumerate() if t is not threading.current_thread())
    return [thread.name for thread in others if type(thread).__module__ != "tqdm._monitor"]


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # A target may have closed or replaced it.
            stream.flush()


def die_with_parent(parent: int | None = None, how: signal.Signals | None = None) -> None:
    """Have Linux end this process when its parent ends, even by SIGKILL.

    Elsewhere a process ends when it finds its connection to the controller closed.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(how or signal.SIGKILL))
    if parent is not None and os.getppid() != parent:
        os._exit(1)


def adopt_orphans() -> None:
    """Become the parent of whatever a target leaves running, and kill it all on SIGTERM."""

    def end(*_: object) -> None:
        kill_descendants()
        os._exit(1)

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, end)
    die_with_parent(how=signal.SIGTERM)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants() -> None:
    """Kill all of this process's descendants, and wait until none is left."""
    with suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                _kill(psutil.Process().children(recursive=True))
                os.waitpid(-1, 0)


def kill_descendants_but(spared: set[int]) -> None:
    """Kill this process's other descendants. They are left for `kill_descendants` to wait for."""
    killed = set(spared)
    while found := [p for p in psutil.Process().children(recursive=True) if p.pid not in killed]:
        _kill(found)
        killed.update(process.pid for process in found)


def kill_tree(pid: int) -> None:
    """Kill a process of ours and its descendants, which may have process groups of their own."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        _kill([*root.children(recursive=True), root])


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def how_it_ended(code: int) -> str:
    """Return an exit code in words, such as `was killed by SIGSEGV`."""
    if code >= 0:
        return f"exited with code {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"
