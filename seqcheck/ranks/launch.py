"""A set of running hosts, on one node or several, and how the controller talks to them."""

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
        self, start: LaunchPlan, place: Environment, hardware: Hardware, nodes: Nodes | None
    ) -> None:
        """`nodes` is given if the launch spans them."""
        self.start, self.hardware, self._nodes = start, hardware, nodes
        self._starter = NodeLauncher()
        self._listener = nodes.listener if nodes else socket.socket(socket.AF_UNIX)
        self._launched: list[Connection] = []
        self._hosts: list[Connection] = []
        self._library: object = None
        try:
            if not nodes:
                self._listener.bind(str(self._starter.folder / "socket"))
                self._listener.listen(1024)
                self._listener.settimeout(0.2)
            meeting = nodes.begin(start, place) if nodes else None
            self._starter.begin(start, place, ",".join(hardware.gpus), meeting)
            self._launched = self._greeted()
        except OSError as error:
            self.close()
            raise SetupFailed(f"Cannot start ranks in {self._starter.folder}: {error}.") from None
        except BaseException:
            self.close()
            raise

    def turn_to(self, library: object) -> None:
        """A host keeps what it has imported and patched, so each library gets new ones."""
        if not self._hosts or library != self._library:
            for host in self._hosts:
                host.close()
            self._hosts = self._launched
            self.ask(("renew",))
            self._hosts, self._library = self._greeted(), library

    def _greeted(self) -> list[Connection]:
        deadline = time.monotonic() + START_DEADLINE
        count = (self.start.ranks or 1) * self.start.nodes
        connections = [self.accept(deadline) for _ in range(count)]
        return sorted(connections, key=lambda host: self.receive(host, deadline))

    def accept(self, deadline: float) -> Connection:
        while (connection := channel.accept(self._listener)) is None:
            self._check(deadline)
        return connection

    def receive(self, connection: Connection, deadline: float) -> Any:
        try:
            while not connection.poll(0.2):
                self._check(deadline)
            return connection.recv()
        except (EOFError, ConnectionError):
            raise self._failure("ended before it was ready") from None

    def ask(self, *commands: tuple[Any, ...]) -> list[Any]:
        """Send each host its command, or all of them the same one, and return their answers."""
        try:
            for host, command in zip(self._hosts, commands * len(self._hosts), strict=False):
                host.send(command)
        except ConnectionError:
            raise self._failure("ended") from None
        deadline = time.monotonic() + START_DEADLINE
        answers = [self.receive(host, deadline) for host in self._hosts]
        for answer in answers:
            if isinstance(answer, CannotCheck):
                raise answer
        return answers

    def by_rank(self, *commands: tuple[Any, ...]) -> dict[int, Any]:
        """The same, where each host answers for its own ranks."""
        return {rank: value for answer in self.ask(*commands) for rank, value in answer.items()}

    def _check(self, deadline: float) -> None:
        if (code := self._starter.exit_code()) is not None:
            raise self._failure(f"ended with exit code {code}")
        if self._nodes and (trouble := self._nodes.trouble()):
            raise SetupFailed(trouble)
        if time.monotonic() > deadline:
            raise self._failure(f"was not ready after {START_DEADLINE:.0f} s")

    def _failure(self, what: str) -> SetupFailed:
        launcher = "accelerate launch" if self.start.accelerate_config else "torchrun"
        who, output = launcher if self.start.ranks else "The worker process", self._starter.output()
        return SetupFailed(
            "\n".join([f"{who} {what}." + " Its last output:" * bool(output), *output])
        )

    def close(self) -> None:
        self._starter.close()
        for connection in (*self._hosts, *self._launched):
            connection.close()
        if self._nodes:
            self._nodes.end()
        else:
            self._listener.close()
