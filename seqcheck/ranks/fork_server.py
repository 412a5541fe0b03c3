"""The process that imports a target once, and then forks ranks from that warm state on demand.

A plain start has one host for all ranks, and torchrun has one for each rank. Either way a crash
costs a fork, and not a launch. The process that was launched imports no target itself: it forks a
new host for each library, so that one launch serves them all.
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
from seqcheck.ranks.lifetime import die_with_parent, end_tree
from seqcheck.ranks.rank import LOG_KEPT, RankSetup, live
from seqcheck.targets.driver import Driver, Job


class ForkServer:
    def __init__(self, folder: Path) -> None:
        self.folder, self.connection = folder, channel.connect()
        self.driver: Callable[[], Driver] | None = None
        self.children: dict[int, int] = {}
        self.setups: dict[int, RankSetup] = {}

    def serve(self) -> None:
        self.connection.send(int(os.environ.get("RANK", 0)))
        with suppress(EOFError, ConnectionError):
            while True:
                command, *arguments = self.connection.recv()
                self.connection.send(getattr(self, command)(*arguments))
        self.reap()

    def renew(self) -> None:
        self.reap()
        self.children[0] = self._forked(lambda: ForkServer(self.folder).serve())

    def load(self, job: Job, distributed: bool, warm: bool) -> Any:
        """The target's spec, or what kept it from loading. Unless `warm`, this process imports
        nothing, and each rank loads the target for itself."""
        from seqcheck.targets.catalogue import load

        if not warm:
            self.driver, (ours, theirs) = partial(load, job), Pipe()
            pid = self._forked(lambda: theirs.send(self.load(job, distributed, True)))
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
        # A collection in a child would write to every object's header, and so copy every page.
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
            self.children[rank] = self._forked(partial(live, self.driver, setup))
        return self.children

    def reap(self) -> dict[int, int]:
        """End the children, and return their exit codes."""
        for pid in self.children.values():
            end_tree(pid)
        codes = {
            r: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for r, pid in self.children.items()
        }
        self.children = {}
        return codes

    def stacks(self, running: list[int]) -> dict[int, str]:
        """Where the running ranks are now, and where any other was when it faulted."""
        for rank in self.children.keys() & running:
            os.kill(self.children[rank], signal.SIGUSR1)
        time.sleep(0.3 * bool(running))
        return {
            rank: setup.stack.read_text(errors="replace") for rank, setup in self.setups.items()
        }

    def output(self) -> dict[int, list[str]]:
        return {rank: last_lines(setup.log, 3) for rank, setup in self.setups.items()}

    def flooding(self, limit: int) -> dict[int, list[str]]:
        """The ranks that have printed over the limit, with their last line. They are ended."""
        floods = {}
        for rank, setup in self.setups.items():
            if setup.log.exists() and setup.log.stat().st_size > LOG_KEPT + limit:
                end_tree(self.children[rank])
                floods[rank] = last_lines(setup.log, 1)
                os.truncate(setup.log, LOG_KEPT)
        return floods

    def _forked(self, life: Callable[[], None]) -> int:
        parent = os.getpid()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        if pid := os.fork():
            return pid
        try:
            die_with_parent(parent)
            self.connection.close()
            life()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def main() -> None:
    die_with_parent()
    hide(os.environ.get("SEQCHECK_HIDDEN", "").split())
    # The default would walk all of torch's objects again and again as it loads.
    gc.set_threshold(50_000)
    # Trainers ask for the same few versions some 30 times a case, and each answer parses a README.
    metadata.version = cache(metadata.version)
    if "RANK" in os.environ:
        import torch.distributed  # noqa: F401
    ForkServer(Path(sys.argv[1])).serve()
    os._exit(0)


if __name__ == "__main__":
    main()
