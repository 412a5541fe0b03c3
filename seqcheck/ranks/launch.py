"""The running fork servers, on one node or several, and how the controller talks to them."""

import socket
import time
from multiprocessing.connection import Connection
from typing import Any

from seqcheck.core.errors import CannotCheck, SetupFailed
from seqcheck.environments.building import Environment
from seqcheck.ranks import channel
from seqcheck.ranks.hardware import Hardware
from seqcheck.ranks.launchers import LaunchPlan, NodeLauncher
from seqcheck.ranks.nodes import Nodes

START_DEADLINE = 600.0
"""Seconds for a launch and its imports. Many ranks importing on few cores need minutes."""


class Launch:
    def __init__(
        self, plan: LaunchPlan, environment: Environment, hardware: Hardware, nodes: Nodes | None
    ) -> None:
        """`nodes` is given if the launch spans several nodes."""
        self.plan, self.hardware, self._nodes = plan, hardware, nodes
        self._launcher = NodeLauncher()
        self._listener = nodes.listener if nodes else socket.socket(socket.AF_UNIX)
        self._parent_servers: list[Connection] = []
        self._servers: list[Connection] = []
        self._library: object = None
        try:
            if not nodes:
                self._listener.bind(str(self._launcher.folder / "socket"))
                self._listener.listen(1024)
                self._listener.settimeout(0.2)
            addresses = nodes.start(plan, environment) if nodes else None
            self._launcher.start(plan, environment, ",".join(hardware.gpus), addresses)
            self._parent_servers = self._accept_servers()
        except OSError as error:
            self.close()
            raise SetupFailed(f"Cannot start ranks in {self._launcher.folder}: {error}.") from None
        except BaseException:
            self.close()
            raise

    def use_library(self, library: object) -> None:
        """A fork server keeps what it has imported and patched, so each library gets new ones."""
        if not self._servers or library != self._library:
            for server in self._servers:
                server.close()
            self._servers = self._parent_servers
            self.ask(("new_server",))
            self._servers, self._library = self._accept_servers(), library

    def _accept_servers(self) -> list[Connection]:
        """One connection for each server, in the order of the ranks that they send first."""
        deadline = time.monotonic() + START_DEADLINE
        count = (self.plan.ranks or 1) * self.plan.nodes
        connections = [self.accept(deadline) for _ in range(count)]
        return sorted(connections, key=lambda server: self.receive(server, deadline))

    def accept(self, deadline: float) -> Connection:
        while (connection := channel.accept(self._listener)) is None:
            self._check_alive(deadline)
        return connection

    def receive(self, connection: Connection, deadline: float) -> Any:
        try:
            while not connection.poll(0.2):
                self._check_alive(deadline)
            return connection.recv()
        except (EOFError, ConnectionError):
            raise self._failure("ended before it was ready") from None

    def ask(self, *commands: tuple[Any, ...]) -> list[Any]:
        """Send each server its command, or all of them the same one, and return their answers."""
        try:
            for server, command in zip(self._servers, commands * len(self._servers), strict=False):
                server.send(command)
        except ConnectionError:
            raise self._failure("ended") from None
        deadline = time.monotonic() + START_DEADLINE
        answers = [self.receive(server, deadline) for server in self._servers]
        for answer in answers:
            if isinstance(answer, CannotCheck):
                raise answer
        return answers

    def by_rank(self, *commands: tuple[Any, ...]) -> dict[int, Any]:
        """Like `ask`, for commands that each server answers with a dict of its own ranks."""
        return {rank: value for answer in self.ask(*commands) for rank, value in answer.items()}

    def _check_alive(self, deadline: float) -> None:
        if (code := self._launcher.exit_code()) is not None:
            raise self._failure(f"ended with exit code {code}")
        if self._nodes and (failure := self._nodes.launcher_failure()):
            raise SetupFailed(failure)
        if time.monotonic() > deadline:
            raise self._failure(f"was not ready after {START_DEADLINE:.0f} s")

    def _failure(self, what: str) -> SetupFailed:
        launcher = "accelerate launch" if self.plan.accelerate_config else "torchrun"
        who, output = launcher if self.plan.ranks else "The worker process", self._launcher.output()
        heading = f"{who} {what}. Its last output:" if output else f"{who} {what}."
        return SetupFailed("\n".join([heading, *output]))

    def close(self) -> None:
        self._launcher.close()
        for connection in (*self._servers, *self._parent_servers):
            connection.close()
        if self._nodes:
            self._nodes.stop()
        else:
            self._listener.close()
