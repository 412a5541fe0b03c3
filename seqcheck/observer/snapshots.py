"""Keeps a paused copy of the process, from which the job can be run again without its imports.

The copy is made as late as a fork is safe: before there is a thread, a child, a process group or
a CUDA context. For each rerun it forks again, and the child goes on from that point.
"""

from __future__ import annotations

import ctypes
import fcntl
import glob
import importlib
import json
import multiprocessing
import os
import random
import select
import signal
import stat
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from .imports import is_importing
from .patches import Patch
from .ranks import is_distributed

_MOST_SNAPSHOTS = 6
_MOST_MEMORY = 4 << 30
"""A copy of a larger process would cost too much memory, once the original changes its pages."""
_OMP_PAUSE_SOFT = 1
_PR_SET_PDEATHSIG = 1


class Snapshots:
    """A snapshot reads requests from the pipe `prefix.pipe`, and `prefix.snapshot` has its process
    id, and what the job had written to `{output}` by then.

    In a rerun, `resume` is called with the request, and then the job goes on.
    """

    def __init__(self, prefix: str, resume: Callable[[dict[str, Any]], None]) -> None:
        self._prefix = prefix
        self._resume = resume
        self._owner = os.getpid()
        self._pid: int | None = None
        self._left = _MOST_SNAPSHOTS

    def watch(self) -> None:
        """Take a snapshot as the model is built, and before what would make a later one unsafe.

        None is taken as a thread starts: its starter may hold a lock that a fork waits for.
        """

        def before(original: Any, *args: Any, **kwargs: Any) -> Any:
            self.take()
            return original(*args, **kwargs)

        def at_first_layer(*_: Any) -> None:
            if self._left == _MOST_SNAPSHOTS:
                self.take()

        register_module_module_registration_hook(at_first_layer)
        Patch(torch.utils.data.DataLoader, "_get_iterator", before)
        if torch.distributed.is_available():
            Patch(torch.distributed.distributed_c10d, "rendezvous", before)

    def take(self) -> None:
        """Replace the snapshot with a new one, if that is safe now."""
        if not self._left or is_importing() or os.getpid() != self._owner:
            return
        self._left -= 1
        with suppress(OSError):  # Without a snapshot, the command is started again.
            if _can_fork():
                self._replace()

    def _replace(self) -> None:
        self.drop()
        folder = glob.escape(os.environ.get("SEQCHECK_OUTPUT", os.devnull))
        output = glob.glob(f"{folder}/**", recursive=True)
        state = random.getstate()  # A fork seeds it afresh.
        os.mkfifo(f"{self._prefix}.pipe")
        reader, writer = os.pipe()
        middle = _fork()
        if middle:
            os.close(writer)
            self._pid = int(os.read(reader, 32) or 0)
            os.close(reader)
            os.waitpid(middle, 0)
            with open(f"{self._prefix}.snapshot", "w") as file:
                json.dump({"pid": self._pid, "output": output}, file)
            return
        self._left = 0
        self._become_snapshot(writer)
        random.setstate(state)

    def _become_snapshot(self, writer: int) -> None:
        """Serve requests, and return only in a rerun."""
        try:
            # The snapshot must be no child of the job's, which may wait for those or kill them.
            os.setsid()
            if _fork():
                os._exit(0)
            requests = os.open(f"{self._prefix}.pipe", os.O_RDONLY | os.O_NONBLOCK)
            offsets = _part_from_files(but=(requests, writer))
            os.write(writer, str(os.getpid()).encode())
            os.close(writer)
            request = self._serve(requests)
            for descriptor, offset in offsets.items():
                os.lseek(descriptor, offset, os.SEEK_SET)
            self._resume(request)
        except BaseException:
            os._exit(1)

    def _serve(self, requests: int) -> dict[str, Any]:
        """Fork a child for each request, and return in the child. A closed pipe ends it all."""
        while not select.select([requests], [], [], 1)[0]:
            if not os.path.exists(f"{self._prefix}.pipe"):
                os._exit(0)
        os.set_blocking(requests, True)
        with os.fdopen(requests) as lines:
            for line in lines:
                request: dict[str, Any] = json.loads(line)
                if not request:  # It asks to end a rerun that has ended.
                    continue
                self._import_the_rest()
                child = _fork()
                if not child:
                    os.setsid()
                    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
                    return request
                _wait_for(child, requests)
                open(request["ended"], "w").close()
        os._exit(0)

    def _import_the_rest(self) -> None:
        """Import the parts of installed packages that the job went on to import."""
        path = f"{self._prefix}.modules"
        if not os.path.exists(path):
            return
        state = torch.get_rng_state()
        with open(path) as file:
            for name in file.read().split():
                package = sys.modules.get(name.partition(".")[0])
                if name not in sys.modules and "-packages" in str(getattr(package, "__file__", "")):
                    with suppress(Exception):
                        importlib.import_module(name)
        os.remove(path)
        torch.set_rng_state(state)

    def close(self) -> None:
        """Take no more snapshots, since the job has begun to train."""
        self._left = 0

    def note_modules(self) -> None:
        if self._pid:
            with open(f"{self._prefix}.modules", "w") as file:
                file.write("\n".join(list(sys.modules)))

    def drop(self) -> None:
        if self._pid:
            with suppress(OSError):
                os.kill(self._pid, signal.SIGKILL)
                os.remove(f"{self._prefix}.snapshot")
                os.remove(f"{self._prefix}.pipe")
        self._pid = None


def _is_harmless(thread: Any) -> bool:
    return type(thread).__module__ == "tqdm._monitor"


def _can_fork() -> bool:
    if sys.platform != "linux" or is_distributed():
        return False
    with open("/proc/self/statm") as file:
        memory = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    others = [each for each in threading.enumerate() if each is not threading.main_thread()]
    has_gpu = torch.version.cuda is not None and torch.cuda._initialized
    is_alone = all(map(_is_harmless, others)) and not multiprocessing.active_children()
    return is_alone and not has_gpu and memory < _MOST_MEMORY


def _fork() -> int:
    # A child would wait for ever for GNU OpenMP's threads, which a fork does not copy.
    with suppress(AttributeError):
        ctypes.CDLL(None).omp_pause_resource_all(_OMP_PAUSE_SOFT)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def _wait_for(child: int, requests: int) -> None:
    """Wait until a rerun ends, or a line or the end of the pipe says to end it."""
    while not select.select([requests], [], [], 0.005)[0]:
        if os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            break
    for kill in (os.killpg, os.kill):
        with suppress(OSError):
            kill(child, signal.SIGKILL)
    os.waitpid(child, 0)


def _part_from_files(but: tuple[int, ...]) -> dict[int, int]:
    """Stop sharing open files with the original, and return the offsets of those that are read.

    A file that is read is opened anew. Pipes, sockets and logs lead nowhere from here on.
    """
    offsets = {}
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            mode = os.fstat(descriptor).st_mode
            is_read = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if descriptor in (*but, nowhere):
                continue
            if stat.S_ISREG(mode) and is_read:
                offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
                own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                os.dup2(own, descriptor)
                os.close(own)
            elif stat.S_ISREG(mode) or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
                os.dup2(nowhere, descriptor)
    return offsets
