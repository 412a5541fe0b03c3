"""The servers to which a command may send anything: its own, and those that the user allows."""

import ipaddress
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil


class Peers:
    """Decides which servers are open to a command, and lists those that were refused.

    Make it in the process that starts the command, since that process's descendants are taken for
    the command's.
    """

    def __init__(self, allowed: Sequence[tuple[str, int | None]]) -> None:
        self._allowed = {(name, port) for host, port in allowed for name in (host, *_resolve(host))}
        """Each allowed host, by its name and by its addresses. A port of None stands for any."""
        self.own_ports: set[int] = set()
        self.refused: dict[str, None] = {}

    def is_open(self, host: str, port: int) -> bool:
        """Return whether the user has allowed the server, or the command itself runs it."""
        return self._is_allowed(host, port) or any(
            self._is_allowed(address, port) or (_is_local(address) and self._is_own(port))
            for address in _resolve(host)
        )

    def _is_allowed(self, host: str, port: int) -> bool:
        return (host, port) in self._allowed or (host, None) in self._allowed

    def refuse_connection(self, address: str, port: int) -> None:
        """List a refused connection, unless it is to a local port on which nothing listens.

        A rank that is ready before its rendezvous makes such connections, and then tries again.
        """
        if not _is_local(address) or port in _listening(psutil.net_connections("tcp")):
            self.refuse(address, port)

    def refuse(self, host: str, port: int) -> None:
        self.refused[f"[{host}]:{port}" if ":" in host else f"{host}:{port}"] = None

    def _is_own(self, port: int) -> bool:
        """Return whether one of the command's processes listens on the port, or has done so."""
        if port not in self.own_ports:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    self.own_ports |= _listening(process.net_connections("tcp"))
        return port in self.own_ports


def _listening(connections: Sequence[Any]) -> set[int]:
    return {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}


def _resolve(host: str) -> set[str]:
    """Return a host's addresses, with an IPv4-mapped address in its IPv4 form."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return set()
    addresses = (ipaddress.ip_address(each[4][0]) for each in found)
    return {str(getattr(address, "ipv4_mapped", None) or address) for address in addresses}


def _is_local(address: str) -> bool:
    """Return whether the address is this machine's, by trying to bind a socket to it."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True
