"""The fork server: a process that imports a target once, and then forks ranks on demand.

With the `fork` launcher one server forks all ranks. Under torchrun each rank has a server of its
own. Either way, restarting after a crash costs a fork and not a launch. The launched process is a
parent server, which imports no target: it forks a new server for each library and set of pins, so
that one launch serves them all.
"""

import gc
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib import import_module, metadata
from itertools import takewhile
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from seqcheck.core.errors import CannotCheck, SetupFailed
from seqcheck.core.observation import Crash, short_path
from seqcheck.environments.activating import activate
from seqcheck.processes import channel, lifetime, user_files
from seqcheck.processes.launchers import last_lines
from seqcheck.processes.rank import CASE_HEADING, LOG_RESET_SIZE, RankSetup, run_rank
from seqcheck.stand_ins import device
from seqcheck.targets import catalogue
from seqcheck.targets.driver import Driver, Job
from seqcheck.targets.target import TAKE_ROWS
from seqcheck.targets.user import loading
from seqcheck.targets.user.probes import Probe

_GC_THRESHOLD = 50_000
"""With the default, the garbage collector scans torch's objects many times during import."""


class ForkServer:
    """Each public method is a command that the controller may send."""

    def __init__(self, folder: Path, controller: str, code: Any = None) -> None:
        """`code` is a user's target that came with a fork of the controller."""
        self.folder = folder
        self.controller = controller
        self.code = code
        self.connection = channel.connect(controller)
        self.number = int(os.environ.get("RANK", 0))
        """Under torchrun, the one rank that this server forks."""
        self.driver: Driver | None = None
        """The job's driver, unless the ranks must build it."""
        self.children: dict[int, int] = {}
        self.exit_codes: dict[int, int] = {}
        self.setups: dict[int, RankSetup] = {}
        self.kept: dict[int, int] = {}
        """How many bytes of each rank's log have been kept."""

    def serve(self) -> None:
        """Run the controller's commands until it disconnects, and then kill every child."""
        with suppress(EOFError, ConnectionError):
            self.connection.send(self.number)
            channel.obey(self.connection, self)
        self.reap()
        lifetime.kill_descendants()

    def import_torch(self) -> None:
        """In a parent server: import the parts of torch that every trainer library does."""
        for module in ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"):
            with suppress(Exception):  # The library's own import will say what is wrong.
                import_module(module)

    def new_server(self, variables: dict[str, str], needs_gpus: bool) -> None:
        """In a parent server: replace the child server with one that has imported no target."""

        def serve() -> None:
            os.environ.update(variables)
            activate()
            if needs_gpus:
                device.pretend()
            # Trainers look the same few packages up some 30 times a case, and parse their READMEs.
            metadata.version = cache(metadata.version)
            metadata.metadata = cache(metadata.metadata)
            ForkServer(self.folder, self.controller, self.code).serve()

        self.reap()
        lifetime.kill_descendants()
        gc.freeze()
        self.children[0] = self._fork_child(serve)

    def fork_copy(self, folder: Path, controller: str) -> int:
        """Fork a server that has this one's imports, and return its process id."""
        return self._fork_child(lambda: ForkServer(folder, controller).serve())

    def import_target(self, address: str) -> bool:
        """Import a user's target, and return whether ranks can still be forked from here."""
        if self.code is not None:
            return True
        del sys.argv[1:]  # A training script may parse them as it is imported.
        self.code = loading.import_target(address)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        cuda = sys.modules.get("torch.cuda")
        return not (lifetime.other_threads() or (cuda and cuda.is_initialized()))

    def outline(self, job: Job, preload: bool) -> Any:
        """Return the outline of a user's target. Without `preload`, a child imports it."""
        if not preload:
            return self._in_child(self.outline, job, True)
        self.import_target(job.target)
        return loading.outline(self.code, job.kind)

    def load(self, job: Job, distributed: bool, preload: bool) -> Any:
        """Prepare to fork ranks for a job, and return the target's spec.

        Return None if the ranks must build the driver. That is so for a collator, which has to be
        called to learn its spec, and without `preload`, when this process imports nothing.
        """
        self.job = job
        self.driver = self._preload(distributed) if preload else None
        # Garbage collection in a child would write to every object's header, and copy every page.
        gc.freeze()
        return self.driver and self.driver.spec

    def forks_have_gpu(self) -> Any:
        """Return whether a fork can use CUDA, by trying. An import may have initialised it."""
        return self._in_child(device.can_initialise)

    def _preload(self, distributed: bool) -> Driver | None:
        """Import the job's target, and return its driver unless the ranks must build it."""
        job = self.job
        try:
            if not catalogue.built_in(job.target):
                self.import_target(job.target)
                target = loading.as_target(self.code, job.kind)
                loading.import_ahead(target)
                if target.kind in TAKE_ROWS:
                    return None
            driver = self._build_driver(None)
            if distributed or driver.spec.needs_ranks:
                from seqcheck.processes import collective_hooks  # noqa: F401
            return driver
        except CannotCheck:
            raise
        except Exception as error:
            traceback.print_exc()
            crash = Crash.of(error)
            raise SetupFailed(
                f"{job.target} could not be set up. {crash.message} ({crash.frames[-1]})"
            ) from None

    def _in_child(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return the result of a call that is made in a fork, and so leaves no trace here."""
        ours, theirs = Pipe()
        pid = self._fork_child(lambda: theirs.send(channel.answer(function, *arguments)))
        theirs.close()
        try:
            return ours.recv()
        finally:
            os.waitpid(pid, 0)

    def _build_driver(self, probe: Probe | None) -> Driver:
        if catalogue.built_in(self.job.target):
            return catalogue.load(self.job)
        self.import_target(self.job.target)
        return catalogue.user_driver(self.code, self.job, probe)

    def fork(self, size: int, one_each: bool, distributed: bool, logs: Path | None) -> None:
        """Fork a world's ranks, or with `one_each` this server's own."""
        ranks = [self.number] if one_each else range(size)
        self.setups = {r: RankSetup(r, size, distributed, self.folder, logs) for r in ranks}
        self.kept = dict.fromkeys(ranks, 0)
        for rank, setup in self.setups.items():
            try:
                if logs:
                    logs.mkdir(parents=True, exist_ok=True)
                    (logs / setup.log.name).touch()
                setup.log.write_bytes(b"")
                setup.stack.write_bytes(b"")
            except OSError as error:
                raise SetupFailed(f"Cannot write {error.filename}: {error.strerror}.") from None
            self.children[rank] = self._fork_child(
                partial(run_rank, self.driver, self._build_driver, setup, self.controller)
            )

    def ended(self) -> dict[int, int]:
        """Return the exit codes of the children that have ended."""
        self._wait(os.WNOHANG)
        return self.exit_codes

    def seconds(self) -> dict[int, float]:
        """Return the time that each rank has spent in the target, in its current case."""
        return {rank: setup.stopwatch.seconds() for rank, setup in self.setups.items()}

    def reap(self) -> dict[int, int]:
        """Kill the children and what they have started, and return their exit codes."""
        ended = self.ended()
        for rank, pid in self.children.items():
            if rank not in ended:
                lifetime.kill_tree(pid)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
        self._wait(0)
        self._keep_logs(has_ended=True)
        codes = self.exit_codes
        self.children = {}
        self.exit_codes = {}
        return codes

    def _keep_logs(self, *, has_ended: bool) -> None:
        for rank in self.setups.keys() & self.children:  # A child may also be a server.
            with suppress(OSError):  # The verdict does not rest on a log.
                self.kept[rank] = self.setups[rank].keep_log(self.kept[rank], has_ended=has_ended)

    def _wait(self, flags: int) -> None:
        for rank in self.children.keys() - self.exit_codes:
            pid, status = os.waitpid(self.children[rank], flags)
            if pid:
                self.exit_codes[rank] = os.waitstatus_to_exitcode(status)

    def stacks(self, running: list[int]) -> dict[int, tuple[str, ...]]:
        """Return the stack of each running rank, and of any rank that died of a fatal signal."""
        asked = (self.children.keys() - self.exit_codes) & {*running}
        for rank in asked:
            os.kill(self.children[rank], signal.SIGUSR1)
        for _ in range(100 if asked else 0):
            begun = all(self.setups[rank].stack.stat().st_size for rank in asked)
            time.sleep(0.01)
            if begun:
                break
        return {rank: _frames(setup.stack) for rank, setup in self.setups.items()}

    def output(self) -> dict[int, list[str]]:
        """Return the last lines that each rank printed in its latest case."""
        lines = {rank: last_lines(setup.log, 3)[::-1] for rank, setup in self.setups.items()}
        return {
            rank: [*takewhile(lambda line: not line.startswith(CASE_HEADING), last)][::-1]
            for rank, last in lines.items()
        }

    def trim_logs(self, limit: int, kill: bool) -> dict[int, list[str]]:
        """Cut the logs of ranks that have printed over `limit` bytes. Return their last lines."""
        floods = {}
        for rank, setup in self.setups.items():
            if setup.log.exists() and setup.log.stat().st_size > LOG_RESET_SIZE + limit:
                if kill:
                    lifetime.kill_tree(self.children[rank])
                floods[rank] = last_lines(setup.log, 1)
                os.truncate(setup.log, LOG_RESET_SIZE)
        self._keep_logs(has_ended=False)  # So an interrupted run has them too.
        return floods

    def _fork_child(self, run: Callable[[], None]) -> int:
        def start() -> None:
            self.connection.close()
            run()

        return lifetime.fork(start)


def _frames(dump: Path) -> tuple[str, ...]:
    """Return the three innermost frames of faulthandler's dump, with the outermost first."""
    frames = re.findall(r'File "(.+)", line (\d+) in (.+)', dump.read_text(errors="replace"))
    return tuple(
        f"{short_path(file)}:{line} in {name}" for file, line, name in reversed(frames[:3])
    )


def serve_as_parent(folder: Path, controller: str, code: Any = None) -> None:
    """Run the parent server of a launch, which outlives each library's server."""
    lifetime.adopt_orphans()
    user_files.start_listing(folder)
    gc.set_threshold(_GC_THRESHOLD)
    ForkServer(folder, controller, code).serve()


def main() -> None:
    lifetime.die_with_parent()
    if "RANK" in os.environ:
        gc.set_threshold(_GC_THRESHOLD)
        import torch.distributed  # noqa: F401
    if device.rehearsing():
        device.pretend()
    serve_as_parent(Path(sys.argv[1]), os.environ[channel.CONTROLLER])
    os._exit(0)


if __name__ == "__main__":
    main()
