"""Several nodes: the first runs the controller, and the others start ranks when it asks."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection
from typing import Any

from seqcheck.core.errors import CannotCheck, SetupFailed
from seqcheck.core.version import __version__
from seqcheck.environments import building
from seqcheck.environments.building import Environment
from seqcheck.processes import channel
from seqcheck.processes.hardware import Cluster, Hardware
from seqcheck.processes.launchers import Addresses, LaunchPlan, NodeLauncher

Announce = Callable[[str], None]
"""Shows the user a step that takes a while."""
JOIN_DEADLINE = 600.0
_ANSWER_DEADLINE = 1800.0


class Nodes:
    """The controller's side. It listens on the endpoint's own address, and on no other."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        channel.secret()
        try:
            self.listener = socket.create_server(channel.endpoint(cluster.endpoint), backlog=1024)
        except OSError as error:
            raise CannotCheck(
                f"Cannot listen on {cluster.endpoint}: {error.strerror}. Give --rdzv-endpoint this "
                "node's address and a free port."
            ) from None
        self.listener.settimeout(0.2)
        self._store: Any = None
        self._others: dict[int, Connection] = {}
        deadline = time.monotonic() + JOIN_DEADLINE
        while absent := set(range(1, cluster.nodes)) - self._others.keys():
            if time.monotonic() > deadline:
                raise CannotCheck(
                    f"Node {min(absent)} did not join at {cluster.endpoint} in "
                    f"{JOIN_DEADLINE:.0f} s. Check that it runs, with the same {channel.SECRET}."
                )
            if connection := channel.accept(self.listener):
                number, version = connection.recv()
                if number not in absent or version != __version__:
                    raise CannotCheck(
                        f"A node joined as number {number}, with seqcheck {version}. Each needs a "
                        f"--node-rank of its own, and seqcheck {__version__}."
                    )
                self._others[number] = connection

    def start(self, plan: LaunchPlan, environment: Environment) -> Addresses:
        """Have the other nodes start their ranks, and return the addresses for this node's own."""
        from torch.distributed import TCPStore

        # torchrun would host the rendezvous's store on every interface, so host it here on one.
        address = self.listener.getsockname()[0]
        bound = socket.create_server((address, 0), backlog=1024)
        port = bound.getsockname()[1]
        self._store = TCPStore(
            address, port, is_master=True, wait_for_workers=False, master_listen_fd=bound.detach()
        )
        addresses = Addresses(self.cluster.endpoint, f"{address}:{port}", address)
        self._ask("start", plan, environment, addresses)
        return addresses

    def launcher_failure(self) -> str | None:
        """Return how the launcher of another node ended, if one has."""
        return self._ask("launcher_failure")

    def stop(self) -> None:
        with suppress(CannotCheck):
            self._ask("stop")
        self._store = None

    def close(self) -> None:
        for connection in self._others.values():
            with connection, suppress(OSError):
                connection.send(None)
        self.listener.close()

    def _ask(self, *command: Any) -> str | None:
        """Send every other node a command, and return the first message that any answers with."""
        answers = {}
        try:
            for number in self._others:
                self._others[number].send(command)
            for number, connection in self._others.items():
                if not connection.poll(_ANSWER_DEADLINE):
                    raise TimeoutError
                answers[number] = connection.recv()
        except (EOFError, OSError):
            raise SetupFailed(f"Node {number} no longer answers.") from None
        for number, answer in answers.items():
            if isinstance(answer, CannotCheck):
                raise SetupFailed(f"On node {number}: {answer}")
        return next((f"On node {number}, {text}" for number, text in answers.items() if text), None)


def serve(cluster: Cluster, number: int, announce: Announce) -> None:
    """The main loop of every node but the first. It returns when the controller has finished."""
    connection = _connect_to_first_node(cluster)
    connection.send((number, __version__))
    announce(f"node {number} has joined {cluster.endpoint}")
    node = _Node(channel.own_address(connection), announce)
    try:
        channel.obey(connection, node)
    except (EOFError, OSError):
        raise CannotCheck("The first node went away before the matrix was finished.") from None
    finally:
        node.stop()


@dataclass
class _Node:
    """The commands that the controller sends to another node."""

    address: str
    announce: Announce
    launcher: NodeLauncher | None = None

    def start(self, plan: LaunchPlan, wanted: Environment, addresses: Addresses) -> None:
        """Build this node's own copy of the environment, and start its ranks."""
        built = building.environment(wanted.pins, wanted.libraries, self.announce)
        self.launcher = NodeLauncher()
        gpus = Hardware.here(plan.device).gpus
        self.launcher.start(plan, built, gpus, replace(addresses, own_address=self.address))

    def launcher_failure(self) -> str | None:
        if self.launcher is None or (code := self.launcher.exit_code()) is None:
            return None
        return "\n".join([f"torchrun ended with exit code {code}.", *self.launcher.output()])

    def stop(self) -> None:
        if self.launcher:
            self.launcher.close()
            self.launcher = None


def _connect_to_first_node(cluster: Cluster) -> Connection:
    channel.secret()
    deadline = time.monotonic() + JOIN_DEADLINE
    while True:
        try:
            return channel.connect(cluster.endpoint)
        except (AuthenticationError, AssertionError):
            raise CannotCheck(f"{cluster.endpoint} does not share this {channel.SECRET}.") from None
        except (EOFError, OSError) as error:
            if time.monotonic() > deadline or isinstance(error, socket.gaierror):
                raise CannotCheck(
                    f"Cannot reach the first node at {cluster.endpoint}: {error}."
                ) from None
            time.sleep(0.5)
