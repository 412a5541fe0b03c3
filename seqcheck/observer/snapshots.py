"""Keeps paused copies of the process, from which the job can be run again without its imports.

A copy is made only while a fork is safe: before there is a thread, a child, a process group or a
CUDA context. For each rerun it forks again, and the child goes on from that point.
"""

from __future__ import annotations

import ctypes
import fcntl
import gc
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
from multiprocessing import synchronize, util
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from .files import FIRST, LAST, UNREAD
from .imports import is_importing
from .patches import Patch
from .ranks import is_distributed

_MOST_SNAPSHOTS = 8
_READS = frozenset(("open", "os.listdir", "os.scandir", "glob.glob"))
_MOST_MEMORY = 4 << 30
"""A copy of a larger process would cost too much memory, once the original changes its pages."""
_OMP_PAUSE_SOFT = 1
_PR_SET_PDEATHSIG = 1


class Snapshots:
    """Keeps a snapshot for each moment that `files` names. `inputs` are the generated folders.

    One reads requests from the pipe `prefix.MOMENT.pipe`. `prefix.MOMENT.snapshot` has its process
    id, and what the job had written to `{output}` by then. In a rerun, `resume` is called with the
    request, and then the job goes on.
    """

    def __init__(
        self, prefix: str, inputs: list[str], resume: Callable[[dict[str, Any]], None]
    ) -> None:
        self._prefix = prefix
        self._unread = tuple(inputs)
        self._resume = resume
        self._owner = os.getpid()
        self._pids: dict[str, int] = {}
        self._left = _MOST_SNAPSHOTS
        self._has_layers = False

    def watch(self) -> None:
        """Take a snapshot as the model is built, and before what would make a later one unsafe.

        None is taken as a thread starts: its starter may hold a lock that a fork waits for.
        """

        def before(original: Any, *args: Any, **kwargs: Any) -> Any:
            self.take()
            return original(*args, **kwargs)

        def at_first_layer(*_: Any) -> None:
            if not self._has_layers and not is_importing():
                self._has_layers = True
                self.take()

        def before_reading(event: str, args: tuple[Any, ...]) -> None:
            if event in _READS and (unread := self._unread) and str(args[0]).startswith(unread):
                self._unread = ()
                if not is_importing():
                    self._take(UNREAD)

        register_module_module_registration_hook(at_first_layer)
        Patch(torch.utils.data.DataLoader, "_get_iterator", before)
        if torch.distributed.is_available():
            Patch(torch.distributed.distributed_c10d, "rendezvous", before)
        if self._unread:
            sys.addaudithook(before_reading)
            self._take(FIRST)

    def take(self) -> None:
        """Replace the latest snapshot with a new one, if that is safe now."""
        if not is_importing():
            self._take(UNREAD if self._unread else LAST)

    def _take(self, moment: str) -> None:
        if self._left and os.getpid() == self._owner:
            self._left -= 1
            with suppress(OSError):  # Without a snapshot, the command is started again.
                if _can_fork():
                    self._replace(moment)

    def _replace(self, moment: str) -> None:
        self._drop(moment)
        path = f"{self._prefix}.{moment}"
        folder = glob.escape(os.environ.get("SEQCHECK_OUTPUT", os.devnull))
        output = glob.glob(f"{folder}/**", recursive=True)
        state = random.getstate()  # A fork seeds it afresh.
        os.mkfifo(f"{path}.pipe")
        reader, writer = os.pipe()
        middle = _fork()
        if middle:
            os.close(writer)
            self._pids[moment] = int(os.read(reader, 32) or 0)
            os.close(reader)
            os.waitpid(middle, 0)
            with open(f"{path}.snapshot", "w") as file:
                json.dump({"pid": self._pids[moment], "output": output}, file)
            return
        self._left = 0
        self._pids = {}
        self._become_snapshot(moment, writer)
        random.setstate(state)

    def _become_snapshot(self, moment: str, writer: int) -> None:
        """Serve requests, and return only in a rerun."""
        pipe = f"{self._prefix}.{moment}.pipe"
        try:
            # The snapshot must be no child of the job's, which may wait for those or kill them.
            os.setsid()
            if _fork():
                os._exit(0)
            requests = os.open(pipe, os.O_RDWR)  # It is a writer too, so that the pipe never ends.
            offsets = _part_from_files(but=(requests, writer))
            os.write(writer, str(os.getpid()).encode())
            os.close(writer)
            _await_request(requests, pipe, self._is_needless)
            self._import_the_rest(is_early=moment == FIRST)
            gc.freeze()  # A collection would copy every page, and slow each rerun's exit.
            request = _serve(requests, pipe)
            for descriptor, offset in offsets.items():
                os.lseek(descriptor, offset, os.SEEK_SET)
            _renew_locks()
            self._resume(request)
        except BaseException:
            os._exit(1)

    def _is_needless(self) -> bool:
        """True once the original has ended without training, as a worker that maps data does."""
        has_ended = not os.path.exists(f"/proc/{self._owner}")
        return has_ended and not os.path.exists(f"{self._prefix}.trains")

    def _import_the_rest(self, *, is_early: bool) -> None:
        """Import the installed modules that the job went on to import.

        An early snapshot takes only torch's, since a script may yet set up the other packages.
        """
        state = torch.get_rng_state()
        with suppress(OSError), open(f"{self._prefix}.modules") as file:
            for name in file.read().split():
                if name not in sys.modules and (name.startswith("torch.") or not is_early):
                    with suppress(Exception):
                        importlib.import_module(name)
        torch.set_rng_state(state)

    def close(self) -> None:
        """Take no more snapshots, since the job has begun to train."""
        self._left = 0

    def note_modules(self) -> None:
        if self._pids:
            with suppress(OSError), open(f"{self._prefix}.modules", "w") as file:
                file.write("\n".join(filter(_is_installed, list(sys.modules))))

    def drop(self) -> None:
        for moment in list(self._pids):
            self._drop(moment)

    def _drop(self, moment: str) -> None:
        if pid := self._pids.pop(moment, None):
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.remove(f"{self._prefix}.{moment}.snapshot")
                os.remove(f"{self._prefix}.{moment}.pipe")


def _is_installed(name: str) -> bool:
    package = getattr(sys.modules.get(name.partition(".")[0]), "__dict__", {})
    return "-packages" in str(package.get("__file__")) and "__main__" not in name


def keep_modules() -> None:
    """Let a process end sooner, by keeping Python from freeing what its modules hold."""
    held = [dict(getattr(module, "__dict__", {})) for module in list(sys.modules.values())]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))
    gc.freeze()


def _renew_locks() -> None:
    """Replace the locks that processes share, such as tqdm's. A rerun may be killed holding one."""
    for each in list(util._afterfork_registry.values()):  # type: ignore[attr-defined]
        lock: Any = each
        is_lock = isinstance(each, (synchronize.Lock, synchronize.RLock))
        if is_lock and not lock._semlock._is_mine():
            lock.__init__(ctx=multiprocessing.get_context("fork"))


def _await_request(requests: int, pipe: str, is_needless: Callable[[], bool] = bool) -> None:
    while not select.select([requests], [], [], 1)[0]:
        if not os.path.exists(pipe) or is_needless():
            os._exit(0)


def _serve(requests: int, pipe: str) -> dict[str, Any]:
    """Fork a child for each request, and return in the child. An empty request ends a child."""
    # Unbuffered, so that `select` sees each line that has not been read.
    with os.fdopen(requests, "rb", buffering=0) as lines:
        while True:
            _await_request(requests, pipe)
            request: dict[str, Any] = json.loads(lines.readline())
            if not request:
                continue
            child = _fork()
            if not child:
                os.setsid()
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
                return request
            os.symlink(str(_wait_for(child, requests)), request["ended"])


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


def _wait_for(child: int, requests: int) -> int:
    """Return a rerun's exit code, once it ends or a request says to end it."""
    while not select.select([requests], [], [], 0.005)[0]:
        if os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            break
    for kill in (os.killpg, os.kill):
        with suppress(OSError):
            kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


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
