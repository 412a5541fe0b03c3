"""The running fork servers, on one node or several, and how the controller waits for them."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from seqcheck.core.errors import CannotCheck, SetupFailed
from seqcheck.environments.building import Environment
from seqcheck.processes import channel, user_files
from seqcheck.processes.fork_server import serve_as_parent
from seqcheck.processes.hardware import Hardware
from seqcheck.processes.launchers import CopiedServer, LaunchPlan, NodeLauncher
from seqcheck.processes.lifetime import how_it_ended, other_threads
from seqcheck.processes.nodes import Announce, Nodes
from seqcheck.targets.driver import Job

LEAST_IMPORT_SECONDS = 60.0
FIRST_NOTICE_SECONDS = 5
START_DEADLINE = 600.0
"""Seconds for a launch and its imports. Many ranks importing on few cores need minutes."""
LOG_LIMIT = 64 << 20
"""Bytes that a target may print in one case, or as it is imported."""


def import_limit(deadline: float) -> float:
    """Return the seconds that imports may take. A short deadline must leave time for torch."""
    return max(LEAST_IMPORT_SECONDS, 5 * deadline)


def timed_wait(what: str, announce: Announce) -> Callable[[], float]:
    """Return a function that gives the time waited so far, and announces it when it has doubled."""
    began = time.monotonic()
    notice = FIRST_NOTICE_SECONDS

    def seconds() -> float:
        nonlocal notice
        waited = time.monotonic() - began
        if waited > notice:
            announce(f"still waiting for {what}, {notice} s")
            notice *= 2
        return waited

    return seconds


def _unless_error(answer: Any) -> Any:
    """Return a server's answer, or raise it if it is an error."""
    if isinstance(answer, CannotCheck):
        raise answer
    return answer


class Launch:
    """One launch: parent servers, each with a child server for the current library."""

    def __init__(
        self,
        plan: LaunchPlan,
        environment: Environment,
        hardware: Hardware,
        nodes: Nodes | None,
        code: Any = None,
        original: "Launch | None" = None,
    ) -> None:
        """`nodes` is given if the launch spans several. A forked launch inherits `code`. With an
        `original`, the one server is a fork of that launch's."""
        self.plan = plan
        self.hardware = hardware
        self._nodes = nodes
        self._launcher = launcher = CopiedServer() if original else NodeLauncher()
        self._listener = nodes.listener if nodes else socket.socket(socket.AF_UNIX)
        self._parent_servers: list[Connection] = []
        self._servers: list[Connection] = []
        self._library: object = None
        self._overlay: Environment | None = None
        self._pretends = False
        self.preloads = True
        """Whether the servers import the target. Otherwise each rank does, whenever it starts."""
        self.lost_threads = other_threads() if code is not None else []
        """The controller's other threads, which `code` lacks in the fork."""
        try:
            if not nodes:
                self._listener.bind(launcher.socket_file)
                self._listener.listen(1024)
                self._listener.settimeout(0.2)
            if original:
                launcher.adopt(*original.ask("fork_copy", launcher.folder, launcher.socket_file))
            elif plan.forked:
                launcher.fork(partial(serve_as_parent, launcher.folder, launcher.socket_file, code))
            else:
                addresses = nodes.start(plan, environment) if nodes else None
                launcher.start(plan, environment, hardware.gpus, addresses)
            self._parent_servers = self.accept((plan.ranks or 1) * plan.nodes)
        except OSError as error:
            self.close()
            raise SetupFailed(f"Cannot start ranks in {launcher.folder}: {error}.") from None
        except BaseException:
            self.close()
            raise

    def copy(self) -> "Launch":
        """Return a launch whose server has all that this one's has imported."""
        copy = Launch(self.plan, Environment(), self.hardware, None, original=self)
        copy._servers = copy._parent_servers
        return copy

    def use_library(
        self, library: object, overlay: Environment | None = None, needs_gpus: bool = False
    ) -> None:
        """Start new child servers, unless the running ones are for this library and overlay.

        A server keeps what it has imported and patched, so libraries cannot share one. `overlay`
        replaces the environment that was launched, which must then have no pins.
        """
        served = (self._library, self._overlay, self._pretends)
        if not self._servers or (library, overlay, needs_gpus) != served:
            self._overlay = overlay
            self._pretends = needs_gpus
            self._renew_servers()
            user_files.forget(self._launcher.folder)
            self._library = library
            self.preloads = True

    def load(self, job: Job, distributed: bool) -> Any:
        """Have the servers load the job. Return its spec, or None if the ranks must build it."""
        spec = self.ask("load", job, distributed, self.preloads)[0]
        if self.plan.device == "cpu" or not self.preloads or all(self.ask("forks_have_gpu")):
            return spec
        self.preloads = False
        self._renew_servers()
        return self.load(job, distributed)

    def import_torch(self) -> None:
        """Import torch's slow parts once, for all the libraries that this launch will serve."""
        if self.plan.device == "cpu":  # They might initialise CUDA, which no fork could then use.
            self._ask(self._parent_servers, "import_torch")

    def _renew_servers(self) -> None:
        for server in self._servers:
            server.close()
        self._servers = []
        on_gpu = self.plan.device == "cuda"
        variables = self._overlay.variables(on_gpu=on_gpu) if self._overlay else {}
        self._ask(self._parent_servers, "new_server", variables, self._pretends)
        self._servers = self.accept(len(self._parent_servers))

    def user_files(self) -> dict[str, str]:
        """Return the digest of each file of the user's that has run since `use_library`."""
        return user_files.listed(self._launcher.folder)

    def import_target(self, address: str, deadline: float, announce: Announce) -> None:
        """Have each server import a user's target, which may exit, crash or hang as it does."""
        if not self.preloads:
            return
        for server in self._servers:
            server.send(("import_target", address))
        waited = timed_wait(f"the import of {address}", announce)

        def fail(problem: str) -> NoReturn:
            heading = f"{address.rpartition(':')[0]} does not import. {problem}"
            raise CannotCheck(self._with_output(heading))

        for server, parent in zip(self._servers, self._parent_servers, strict=True):
            # A child that the target started may keep a dead server's connection open.
            while not (answered := server.poll(0.2)) and not self._ask([parent], "ended")[0]:
                if waited() > import_limit(deadline):
                    fail(
                        "It was still running at the limit. If it is merely slow, raise --deadline."
                    )
                if self._launcher.log.stat().st_size > LOG_LIMIT:
                    fail(f"It printed more than {LOG_LIMIT >> 20} MB.")
            with suppress(EOFError, ConnectionError):
                if answered:
                    self.preloads &= _unless_error(server.recv())
                    continue
            (codes,) = self._ask([parent], "reap")
            fail(f"Its process {how_it_ended(codes[0])}.")
        if not self.preloads:
            self._renew_servers()

    def accept(self, count: int) -> list[Connection]:
        """Return the next connections, in the order of the rank that each sends first."""
        deadline = time.monotonic() + START_DEADLINE
        connections: list[Connection] = []
        while len(connections) < count:
            if connection := channel.accept(self._listener):
                connections.append(connection)
            else:
                self._check_alive(deadline)
        return sorted(connections, key=self.receive)

    def receive(self, connection: Connection) -> Any:
        """Return the next message of a server or a rank."""
        deadline = time.monotonic() + START_DEADLINE
        try:
            while not connection.poll(0.2):
                self._check_alive(deadline)
            return connection.recv()
        except (EOFError, ConnectionError):
            raise self._failure("ended before it was ready") from None

    def ask(self, *command: Any) -> list[Any]:
        """Call a method of every `ForkServer`, given its name and arguments. Return the answers."""
        return self._ask(self._servers, *command)

    def _ask(self, servers: list[Connection], *command: Any) -> list[Any]:
        try:
            for server in servers:
                server.send(command)
        except ConnectionError:
            raise self._failure("ended") from None
        answers = [self.receive(server) for server in servers]
        return list(map(_unless_error, answers))

    def by_rank(self, *command: Any) -> dict[int, Any]:
        """Like `ask`, for commands that each server answers with a dict of its own ranks."""
        return {rank: value for answer in self.ask(*command) for rank, value in answer.items()}

    def _check_alive(self, deadline: float) -> None:
        """Raise `SetupFailed` if a launcher has ended, or the deadline has passed."""
        if (code := self._launcher.exit_code()) is not None:
            raise self._failure(f"ended with exit code {code}")
        if self._nodes and (failure := self._nodes.launcher_failure()):
            raise SetupFailed(failure)
        if time.monotonic() > deadline:
            raise self._failure(f"was not ready after {START_DEADLINE:.0f} s")

    def _failure(self, what: str) -> SetupFailed:
        launcher = "accelerate launch" if self.plan.accelerate_config else "torchrun"
        who = launcher if self.plan.ranks else "The worker process"
        return SetupFailed(self._with_output(f"{who} {what}."))

    def _with_output(self, heading: str) -> str:
        output = self._launcher.output()
        return "\n".join([f"{heading} Its last output:", *output]) if output else heading

    def kill(self) -> None:
        """End the processes, and leave the connections to any thread that waits on them."""
        self._launcher.close()

    def close(self) -> None:
        self.kill()
        for connection in (*self._servers, *self._parent_servers):
            connection.close()
        if self._nodes:
            self._nodes.stop()
        else:
            self._listener.close()
