"""The connections to the controller: a private socket file on one node, and TCP between nodes.

Messages are pickles, so nothing is read from a TCP peer until it has proved that it knows the
secret. The traffic is not encrypted, just as torch.distributed's is not.
"""

import os
import socket
import struct
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, answer_challenge, deliver_challenge
from typing import Any

from seqcheck.core.errors import CannotCheck

LOOPBACK = "127.0.0.1"
SECRET = "SEQCHECK_SECRET"
CONTROLLER = "SEQCHECK_CONTROLLER"
_HANDSHAKE_SECONDS = 10


def secret() -> bytes:
    """Return the secret that all nodes share, from the environment."""
    if len(given := os.environ.get(SECRET, "")) < 16:
        raise CannotCheck(
            f"Nodes recognise each other by a secret. Set {SECRET} to the same 16 or more random "
            "characters on every node, as `openssl rand -hex 16` prints."
        )
    return given.encode()


def endpoint(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise CannotCheck(f"Bad endpoint {text!r}. Write it as HOST:PORT, such as node0:29400.")
    return host, int(port)


def connect(address: str) -> Connection:
    """Connect to the controller, at a socket file's path or at HOST:PORT."""
    if os.path.isabs(address):
        return Client(address)
    connection = _as_connection(socket.create_connection(endpoint(address), _HANDSHAKE_SECONDS))
    answer_challenge(connection, secret())
    deliver_challenge(connection, secret())
    return connection


def accept(listener: socket.socket) -> Connection | None:
    """Return the next peer, or None if the listener timed out or the peer lacked the secret."""
    try:
        accepted, _ = listener.accept()
    except TimeoutError:
        return None
    if listener.family == socket.AF_UNIX:
        accepted.setblocking(True)
        return Connection(accepted.detach())
    with accepted:
        connection = _as_connection(accepted.dup())
        _limit_reads(accepted, _HANDSHAKE_SECONDS)
        try:
            deliver_challenge(connection, secret())
            answer_challenge(connection, secret())
        except (AuthenticationError, AssertionError, EOFError, OSError):
            connection.close()
            return None
        _limit_reads(accepted, 0)
    return connection


def answer(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return what a command returns, or else its `CannotCheck`, to be sent to the controller."""
    try:
        return function(*arguments)
    except CannotCheck as error:
        return error


def obey(connection: Connection, server: object) -> None:
    """Answer the controller's commands until it sends None. Each names a method of `server`."""
    while command := connection.recv():
        connection.send(answer(getattr(server, command[0]), *command[1:]))


def own_address(connection: Connection) -> str:
    """Return this end's address, at which the controller's other peers can reach it."""
    with socket.socket(fileno=os.dup(connection.fileno())) as view:
        return LOOPBACK if view.family == socket.AF_UNIX else str(view.getsockname()[0])


def _as_connection(peer: socket.socket) -> Connection:
    peer.setblocking(True)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return Connection(peer.detach())


def _limit_reads(peer: socket.socket, seconds: int) -> None:
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))
