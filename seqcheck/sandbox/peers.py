"""The servers to which a command may send whatever it likes: its own, and those that the user
has allowed."""

import ipaddress
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil


class Peers:
    """It is made in the process that starts the command, whose descendants are the command's."""

    def __init__(self, allowed: Sequence[tuple[str, int | None]]) -> None:
        self._allowed = allowed
        self._addresses = [(each, port) for host, port in self._allowed for each in _resolve(host)]
        self.own_ports: set[int] = set()
        self.refused: dict[str, None] = {}

    def is_open(self, host: str, port: int) -> bool:
        if (host, port) in self._allowed or (host, None) in self._allowed:
            return True
        for address in _resolve(host):
            if (address, port) in self._addresses or (address, None) in self._addresses:
                return True
            if _is_local(address) and self._is_own(port):
                return True
        return False

    def refuse_connection(self, address: str, port: int) -> None:
        """Note it, unless nobody listens there, as when a rank is ready before its rendezvous."""
        if not _is_local(address) or port in _listening(psutil.net_connections("tcp")):
            self.refuse(address, port)

    def refuse(self, host: str, port: int) -> None:
        self.refused[f"[{host}]:{port}" if ":" in host else f"{host}:{port}"] = None

    def _is_own(self, port: int) -> bool:
        if port not in self.own_ports:
            for process in psutil.Process(os.getpid()).children(recursive=True):
                with suppress(psutil.Error):
                    self.own_ports |= _listening(process.net_connections("tcp"))
        return port in self.own_ports


def _listening(connections: Sequence[Any]) -> set[int]:
    return {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}


def _resolve(host: str) -> set[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return set()
    addresses = (ipaddress.ip_address(each[4][0]) for each in found)
    return {str(getattr(address, "ipv4_mapped", None) or address) for address in addresses}


def _is_local(address: str) -> bool:
    """Only this machine's own addresses can be bound."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True
