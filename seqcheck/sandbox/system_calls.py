"""Has Linux ask seqcheck before a command connects, exits or changes a file (seccomp).

This guards against accidents in any language. It is no defence against a program that sets out to
escape, which could change a call's arguments after they have been read.
"""

import ctypes
import errno
import fcntl
import os
import platform
import select
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from seqcheck.sandbox import linux

Effect = Literal["open", "make", "remove", "change", "move", "bind", "connect", "exit"]


@dataclass(frozen=True)
class Signature:
    """What a system call does, and which of its arguments name the files."""

    effect: Effect
    x86_64: int
    aarch64: int | None
    """The call's number on each machine, or None where the machine lacks the call."""
    paths: tuple[tuple[int | None, int | None], ...] = ()
    """For each file, the argument with a descriptor, and the one with a name relative to it."""
    flags: int | None = None
    """The argument with the flags of `open`."""


_NAME = ((None, 0),)
_NAME_AT = ((0, 1),)
_DESCRIPTOR = ((0, None),)
_TWO_NAMES = ((None, 0), (None, 1))
_TWO_NAMES_AT = ((0, 1), (2, 3))
_ALWAYS = {
    "connect": Signature("connect", 42, 203),
    "exit_group": Signature("exit", 231, 94),
}
_ON_FILES = {
    "open": Signature("open", 2, None, _NAME, flags=1),
    "openat": Signature("open", 257, 56, _NAME_AT, flags=2),
    "creat": Signature("open", 85, None, _NAME),
    "mkdir": Signature("make", 83, None, _NAME),
    "mkdirat": Signature("make", 258, 34, _NAME_AT),
    "mknod": Signature("make", 133, None, _NAME),
    "mknodat": Signature("make", 259, 33, _NAME_AT),
    "symlink": Signature("make", 88, None, ((None, 1),)),
    "symlinkat": Signature("make", 266, 36, ((1, 2),)),
    "rmdir": Signature("remove", 84, None, _NAME),
    "unlink": Signature("remove", 87, None, _NAME),
    "unlinkat": Signature("remove", 263, 35, _NAME_AT),
    # A hard link would let the file be changed under its new name.
    "link": Signature("move", 86, None, _TWO_NAMES),
    "linkat": Signature("move", 265, 37, _TWO_NAMES_AT),
    "rename": Signature("move", 82, None, _TWO_NAMES),
    "renameat": Signature("move", 264, 38, _TWO_NAMES_AT),
    "renameat2": Signature("move", 316, 276, _TWO_NAMES_AT),
    "truncate": Signature("change", 76, 45, _NAME),
    "chmod": Signature("change", 90, None, _NAME),
    "fchmod": Signature("change", 91, 52, _DESCRIPTOR),
    "fchmodat": Signature("change", 268, 53, _NAME_AT),
    "fchmodat2": Signature("change", 452, 452, _NAME_AT),
    "chown": Signature("change", 92, None, _NAME),
    "fchown": Signature("change", 93, 55, _DESCRIPTOR),
    "lchown": Signature("change", 94, None, _NAME),
    "fchownat": Signature("change", 260, 54, _NAME_AT),
    "utime": Signature("change", 132, None, _NAME),
    "utimes": Signature("change", 235, None, _NAME),
    "futimesat": Signature("change", 261, None, _NAME_AT),
    "utimensat": Signature("change", 280, 88, _NAME_AT),
    "setxattr": Signature("change", 188, 5, _NAME),
    "lsetxattr": Signature("change", 189, 6, _NAME),
    "fsetxattr": Signature("change", 190, 7, _DESCRIPTOR),
    "removexattr": Signature("change", 197, 14, _NAME),
    "lremovexattr": Signature("change", 198, 15, _NAME),
    "fremovexattr": Signature("change", 199, 16, _DESCRIPTOR),
    "bind": Signature("bind", 49, 200),
}
_IO_URING_SETUP = 425
_OPENAT2 = 437
_NEWEST_READ = 462
"""The number of the newest call that was considered for the table. A later call, or one of the two
above, could change a file unseen, so the filter reports it absent and programs use an older one."""
_MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}
"""For each machine: seccomp's id for it, and the number of the `seccomp` call."""
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_GREATER = 0x25
_IF_ANY_BIT = 0x45
_RETURN = 0x06
_ALLOW = 0x7FFF0000
_ASK = 0x7FC00000
_ABSENT = 0x00050000 | errno.ENOSYS
_PR_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER = 1
_NEW_LISTENER = 8 | 4
"""NEW_LISTENER, with SPEC_ALLOW so that the filter does not turn on a slow Spectre mitigation."""
_UNINTERRUPTED = 32
_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_QUESTION = struct.Struct("QIIiIQ6Q")
_AT_FDCWD = -100
_MOST_STEPS = 4096


@dataclass(frozen=True)
class SystemCall:
    """A call that a thread of the command is waiting in."""

    thread: int
    signature: Signature
    arguments: tuple[int, ...]

    def read(self, address: int, size: int) -> bytes:
        """Return bytes from the calling thread's memory."""
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)

    def paths(self) -> Iterator[Path]:
        """Yield the real paths of the files that the call names."""
        for descriptor, name in self.signature.paths:
            number = _AT_FDCWD
            if descriptor is not None:
                number = ctypes.c_int(self.arguments[descriptor]).value
            text = b""
            if name is not None and self.arguments[name]:
                text = self.read(self.arguments[name], 4096).partition(b"\0")[0]
            yield self.path(text, number)

    def path(self, name: bytes, descriptor: int = _AT_FDCWD) -> Path:
        """Return the real path that `name` has for the calling thread.

        Links are followed by hand. One such as /dev/stdout leads through /proc/self, which
        `realpath` would take for seqcheck's process.
        """
        process = Path(f"/proc/{self.thread}")
        start = process / ("cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}")
        left = list((start / os.fsdecode(name)).parts)
        follows_last = self.signature.effect in ("open", "change", "connect")
        real = Path("/")
        for _ in range(_MOST_STEPS):
            if not left:
                return real
            part = left.pop(0)
            step = real.parent if part == ".." else real / part
            if step in (Path("/proc/self"), Path("/proc/thread-self")):
                real = process
            elif (left or follows_last) and os.path.islink(step):
                left[:0] = step.readlink().parts
            else:
                real = step
        raise OSError(errno.ELOOP, "too many links")


def install(*, on_files: bool) -> int:
    """Filter this process and all that it starts. Return the descriptor to `answer` on."""
    if platform.machine() not in _MACHINES:
        raise OSError(f"seqcheck does not know the system calls of {platform.machine()}")
    machine, seccomp = _MACHINES[platform.machine()]
    program = b"".join(struct.pack("HBBI", *step) for step in _program(machine, on_files))
    code = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    linux.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    with suppress(OSError):  # Linux 5.19 added the flag _UNINTERRUPTED.
        flags = _NEW_LISTENER | _UNINTERRUPTED
        return linux.call("syscall", seccomp, _SET_MODE_FILTER, flags, header)
    return linux.call("syscall", seccomp, _SET_MODE_FILTER, _NEW_LISTENER, header)


def _by_number(on_files: bool) -> dict[int, Signature]:
    """Return the calls to ask about, by their number on this machine."""
    signatures = (_ALWAYS | _ON_FILES if on_files else _ALWAYS).values()
    return {number: each for each in signatures if (number := getattr(each, platform.machine()))}


def _program(machine: int, on_files: bool) -> Iterator[tuple[int, int, int, int]]:
    """Yield classic BPF: an operation, the steps to skip if true and if false, and an operand."""
    yield _LOAD, 0, 0, 4
    yield _IF_EQUAL, 1, 0, machine
    yield _RETURN, 0, 0, _ABSENT if on_files else _ALLOW
    yield _LOAD, 0, 0, 0
    unread = [(_IF_EQUAL, _IO_URING_SETUP)]
    if on_files:
        unread += [(_IF_EQUAL, _OPENAT2), (_IF_GREATER, _NEWEST_READ)]
    for comparison, number in unread:
        yield comparison, 0, 1, number
        yield _RETURN, 0, 0, _ABSENT
    for number, signature in _by_number(on_files).items():
        if signature.flags is None:
            yield _IF_EQUAL, 0, 1, number
            yield _RETURN, 0, 0, _ASK
        else:
            yield _IF_EQUAL, 0, 4, number
            yield _LOAD, 0, 0, 16 + 8 * signature.flags
            yield _IF_ANY_BIT, 0, 1, _WRITING
            yield _RETURN, 0, 0, _ASK
            yield _RETURN, 0, 0, _ALLOW
    yield _RETURN, 0, 0, _ALLOW


def answer(listener: int, decide: Callable[[SystemCall], int]) -> None:
    """Answer calls until no process is left. `decide` returns 0 to allow one, or else an errno."""
    signatures = _by_number(on_files=True)
    waiting = select.poll()
    waiting.register(listener, select.POLLIN)
    while waiting.poll()[0][1] & select.POLLIN:
        question = bytearray(_QUESTION.size)
        with suppress(FileNotFoundError, InterruptedError):  # The caller was interrupted or killed.
            fcntl.ioctl(listener, _RECEIVE, question)
            key, thread, _, number, _, _, *arguments = _QUESTION.unpack(question)
            try:
                error = decide(SystemCall(thread, signatures[number], tuple(arguments)))
            except (OSError, OverflowError):  # What cannot be read is not allowed.
                error = errno.EACCES
            fcntl.ioctl(listener, _SEND, struct.pack("QqiI", key, 0, -error, not error))
