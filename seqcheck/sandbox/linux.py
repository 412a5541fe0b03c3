"""The calls of Linux's C library that Python's `os` lacks."""

import ctypes
import os
import re
from functools import cache
from pathlib import Path


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: object) -> int:
    """Call a C function, and raise its error. Integers are passed at full width."""
    converted = [_as_argument(argument) for argument in arguments]
    result: int = getattr(_libc(), name)(*converted)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def _as_argument(value: object) -> object:
    if isinstance(value, int):
        return ctypes.c_ulong(value)
    if isinstance(value, str | Path):
        return os.fsencode(value)
    return value


def mounts() -> dict[Path, str]:
    """Return each mount point with the type of its file system."""
    found = {}
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        _, point, kind = line.split(b" ")[:3]
        point = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), point)
        found[Path(os.fsdecode(point))] = kind.decode()
    return found


def is_in_memory(path: Path, mounted: dict[Path, str]) -> bool:
    """Return whether the mount that holds the path is a tmpfs."""
    kinds = (mounted[point] for point in (path, *path.parents) if point in mounted)
    return next(kinds, "") == "tmpfs"
