"""Starts a command under all the protections that the system has, and accounts for what it did."""

import errno
import os
import re
import socket
import struct
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from threading import Thread

from seqcheck.sandbox import keeping, libraries, system_calls
from seqcheck.sandbox.access import Access, Account, Unprotected
from seqcheck.sandbox.gateway import Gateway
from seqcheck.sandbox.peers import Peers
from seqcheck.sandbox.system_calls import SystemCall
from seqcheck.sandbox.view import PrivateView
from seqcheck.sandbox.writes import Writes

_NAME_SERVICE = 53


class Sandbox:
    """The protections around one command.

    Make it in a process of its own, which has no other thread and no other child. `folder` is
    empty, and is the sandbox's own. With `has_view` the command gets a private view of the files,
    and otherwise its changes are refused.
    """

    def __init__(self, folder: Path, access: Access, has_view: bool) -> None:
        self._folder = folder
        self._scratch = folder / "scratch"
        self._scratch.mkdir()
        self._access = access
        self._writable = [self._scratch, *access.paths]
        self._has_view = has_view and Path("/") not in access.paths
        self._is_refusing = not has_view and Path("/") not in access.paths
        self._view: PrivateView | None = None
        self.exit_codes: dict[int, int] | None = None
        self._obstacle = ""

    def start(
        self, words: Sequence[str], variables: Mapping[str, str]
    ) -> "subprocess.Popen[bytes]":
        """Start the command, with its output in a pipe."""
        if sys.platform != "linux" and (self._has_view or self._is_refusing):
            raise Unprotected("it is not Linux")
        if self._access.replaced and not self._has_view:
            raise Unprotected("only a private view can show one file in place of another")
        # `env HF_HOME=cache python train.py` moves a cache too.
        assigned = dict(word.split("=", 1) for word in words if re.match(r"[A-Z_]+=", word))
        self._caches = [*libraries.download_caches({**variables, **assigned}), *self._access.caches]
        self._writes = Writes(self._writable, self._caches)
        self._peers = Peers(self._access.hosts)
        gateway = Gateway(self._peers, self._scratch)
        variables = {
            **variables,
            **gateway.variables(),
            **libraries.offline_trackers(self._scratch),
        }
        if self._is_refusing:
            variables |= libraries.builds_in(self._scratch)
        if self._has_view:
            self._view = self._build_view(words)
            for file, other in self._access.replaced:
                self._view.replace(file, other)
        ours, theirs = socket.socketpair()
        # The listener starts first, since a program that cannot be loaded must be allowed to exit.
        listening = Thread(target=self._listen, args=(ours,), daemon=True)
        listening.start()
        try:
            with theirs:
                process = subprocess.Popen(
                    words,
                    env=variables,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    preexec_fn=lambda: self._confine(theirs),
                )
        except subprocess.SubprocessError:
            listening.join()
            raise Unprotected(self._obstacle) from None
        Thread(target=gateway.serve_forever, daemon=True).start()
        return process

    def _build_view(self, words: Sequence[str]) -> PrivateView:
        """Build the view, ready for writes to the usual folders and those in the command."""
        named = [word.rpartition("=")[2] for word in words]
        used = [os.path.realpath(path) for path in (".", os.path.expanduser("~"), *named)]
        try:
            return PrivateView(
                self._folder / "view",
                self._writable,
                [*map(Path, used), *self._writable, *self._caches],
            )
        except OSError as error:
            raise Unprotected(error.strerror or str(error)) from None

    def _confine(self, parent: socket.socket) -> None:
        """Enter the view, install the filter, and send the filter's listener to the parent.

        This runs in the command's first process, just before its program is loaded.
        """
        if sys.platform != "linux":
            return
        is_needed = True
        try:
            if self._view:
                self._view.enter()
            # A view is safe with no filter, and the gateway serves what obeys its variables.
            is_needed = self._is_refusing
            listener = system_calls.install(on_files=self._is_refusing)
            socket.send_fds(parent, [b"listener"], [listener])
        except OSError as error:
            if is_needed:
                parent.send((error.strerror or str(error)).encode())
                raise

    def _listen(self, child: socket.socket) -> None:
        """Answer the filter's questions, or else note why the child could not be confined."""
        with child:
            message, listeners, _, _ = socket.recv_fds(child, 1000, 1)
        if listeners:
            self.exit_codes = {}
            system_calls.answer(listeners[0], self._decide)
        else:
            self._obstacle = message.decode()

    def _decide(self, call: SystemCall) -> int:
        """Return 0 to allow a system call, or else an errno. An exit's code is noted."""
        effect = call.signature.effect
        if effect == "exit":
            status = Path(f"/proc/{call.thread}/status").read_bytes()
            process = int(status.partition(b"\nTgid:")[2].split()[0])
            assert self.exit_codes is not None
            self.exit_codes[process] = call.arguments[0] & 255
            return 0
        if effect in ("connect", "bind"):
            return self._decide_on_socket(call)
        return max(self._writes.decide(effect, path) for path in call.paths())

    def _decide_on_socket(self, call: SystemCall) -> int:
        """Return 0 to allow a `bind` or a `connect`, or else an errno."""
        address = call.read(call.arguments[1], min(call.arguments[2], 128)).ljust(28, b"\0")
        (family,) = struct.unpack_from("H", address)
        name = address[2:].partition(b"\0")[0]
        if family == socket.AF_UNIX and name and self._is_refusing:
            if call.signature.effect == "bind":
                return self._writes.decide("make", call.path(name))
            # A daemon, such as Docker's, could write on the command's behalf.
            is_own = self._writes.is_own(call.path(name))
            return 0 if is_own else errno.ECONNREFUSED
        if call.signature.effect == "bind" or family not in (socket.AF_INET, socket.AF_INET6):
            return 0
        (port,) = struct.unpack_from("!H", address, 2)
        host = socket.inet_ntop(family, address[4:8] if family == socket.AF_INET else address[8:24])
        host = host.removeprefix("::ffff:")
        # A UDP socket is connected to look a name up, or to learn this machine's own address.
        own_socket = f"/proc/{call.thread}/fd/{call.arguments[0]}"
        protocol = os.getxattr(own_socket, "system.sockprotoname")
        if protocol.startswith(b"UDP") or port == _NAME_SERVICE or self._peers.is_open(host, port):
            return 0
        self._peers.refuse_connection(host, port)
        return errno.ECONNREFUSED

    def finish(self) -> Account:
        """Keep the downloads and drop the rest. Call it once every process has ended."""
        discarded = []
        self._writes.remove_scratch()
        if self._view:
            discarded = keeping.settle(self._view.changes(), {*self._caches, *self._writable})
            self._view.close()
        return Account(
            discarded=tuple(discarded),
            refused_paths=tuple(self._writes.refused),
            refused_hosts=tuple(self._peers.refused),
            exit_codes=self.exit_codes,
        )
