"""The fork server: a process that imports a target once, and then forks ranks on demand.

With the `fork` launcher one server forks all ranks. Under torchrun each rank has a server of its
own. Either way, restarting after a crash costs a fork and not a launch. The launched process is a
parent server, which imports no target: it forks a new server for each library, so that one launch
serves them all.
"""

import gc
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib import metadata
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from seqcheck.core.errors import CannotCheck, SetupFailed
from seqcheck.core.observation import Crash
from seqcheck.environments.hiding import hide
from seqcheck.ranks import channel
from seqcheck.ranks.launchers import last_lines
from seqcheck.ranks.lifetime import die_with_parent, kill_tree
from seqcheck.ranks.rank import LOG_RESET_SIZE, RankSetup, run_rank
from seqcheck.targets.driver import Driver, Job


class ForkServer:
    def __init__(self, folder: Path) -> None:
        self.folder, self.connection = folder, channel.connect()
        self.driver: Callable[[], Driver] | None = None
        self.children: dict[int, int] = {}
        self.setups: dict[int, RankSetup] = {}

    def serve(self) -> None:
        """Run the controller's commands, each of which names a method, until it disconnects."""
        self.connection.send(int(os.environ.get("RANK", 0)))
        with suppress(EOFError, ConnectionError):
            while True:
                command, *arguments = self.connection.recv()
                self.connection.send(getattr(self, command)(*arguments))
        self.reap()

    def new_server(self) -> None:
        """In a parent server: replace the child server with one that has imported no target."""
        self.reap()
        self.children[0] = self._fork_child(lambda: ForkServer(self.folder).serve())

    def load(self, job: Job, distributed: bool, preload: bool) -> Any:
        """The target's spec, or the error that kept it from loading. Without `preload`, this
        process imports nothing, and each rank loads the target for itself."""
        from seqcheck.targets.catalogue import load

        if not preload:
            self.driver, (ours, theirs) = partial(load, job), Pipe()
            pid = self._fork_child(lambda: theirs.send(self.load(job, distributed, True)))
            theirs.close()
            try:
                return ours.recv()
            finally:
                os.waitpid(pid, 0)
        try:
            driver = load(job)
            if distributed or driver.spec.needs_ranks:
                from seqcheck.ranks import collective_hooks  # noqa: F401
        except CannotCheck as error:
            return error
        except Exception as error:
            traceback.print_exc()
            crash = Crash.of(error)
            return SetupFailed(
                f"{job.target} could not be set up. {crash.message} ({crash.frames[-1]})"
            )
        self.driver = lambda: driver
        # Garbage collection in a child would write to every object's header, and copy every page.
        gc.freeze()
        return driver.spec

    def layouts(self, address: str, kind: str | None) -> Any:
        from seqcheck.targets.user.loading import as_target, default_layouts, import_target

        try:
            return default_layouts(as_target(import_target(address), kind))
        except CannotCheck as error:
            return error

    def fork(self, ranks: list[int], size: int, distributed: bool, logs: Path | None) -> Any:
        assert self.driver is not None
        self.setups = {
            r: RankSetup(r, size, distributed, self.folder, logs or self.folder) for r in ranks
        }
        for rank, setup in self.setups.items():
            try:
                setup.log.parent.mkdir(parents=True, exist_ok=True)
                setup.log.touch()
                setup.stack.write_bytes(b"")
            except OSError as error:
                return SetupFailed(f"Cannot write {error.filename}: {error.strerror}.")
            self.children[rank] = self._fork_child(partial(run_rank, self.driver, setup))
        return self.children

    def reap(self) -> dict[int, int]:
        """Kill the children, and return their exit codes."""
        for pid in self.children.values():
            kill_tree(pid)
        codes = {
            r: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for r, pid in self.children.items()
        }
        self.children = {}
        return codes

    def stacks(self, running: list[int]) -> dict[int, str]:
        """The stack of each running rank, and of any rank that died of a fatal signal."""
        for rank in self.children.keys() & running:
            os.kill(self.children[rank], signal.SIGUSR1)
        if running:
            time.sleep(0.3)
        return {
            rank: setup.stack.read_text(errors="replace") for rank, setup in self.setups.items()
        }

    def output(self) -> dict[int, list[str]]:
        return {rank: last_lines(setup.log, 3) for rank, setup in self.setups.items()}

    def kill_flooding(self, limit: int) -> dict[int, list[str]]:
        """Kill the ranks that have printed over `limit` bytes, and return their last lines."""
        floods = {}
        for rank, setup in self.setups.items():
            if setup.log.exists() and setup.log.stat().st_size > LOG_RESET_SIZE + limit:
                kill_tree(self.children[rank])
                floods[rank] = last_lines(setup.log, 1)
                os.truncate(setup.log, LOG_RESET_SIZE)
        return floods

    def _fork_child(self, run: Callable[[], None]) -> int:
        parent = os.getpid()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        if pid := os.fork():
            return pid
        try:
            die_with_parent(parent)
            self.connection.close()
            run()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def main() -> None:
    die_with_parent()
    hide(os.environ.get("SEQCHECK_HIDDEN", "").split())
    # With the default threshold, the collector scans torch's objects many times during import.
    gc.set_threshold(50_000)
    # Trainers ask for the same few versions some 30 times a case, and each lookup parses a README.
    metadata.version = cache(metadata.version)
    if "RANK" in os.environ:
        import torch.distributed  # noqa: F401
    ForkServer(Path(sys.argv[1])).serve()
    os._exit(0)


if __name__ == "__main__":
    main()
