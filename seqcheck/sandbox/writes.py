"""Where there is no private view: decides which changes to files a command may make."""

import errno
import os
import shutil
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from seqcheck.sandbox.system_calls import Effect

_SHARED_SCRATCH = (Path("/tmp"), Path("/var/tmp"), Path("/dev/shm"))
"""Programs name these outright. They may add entries to them, which are removed afterwards."""


class Writes:
    """A command may change what is under a `writable` path, add to `caches`, and change whatever
    it has itself added."""

    def __init__(self, writable: Sequence[Path], caches: Sequence[Path]) -> None:
        self._writable = {*writable}
        self._caches = {*caches}
        self._leading = {folder for path in (*writable, *caches) for folder in path.parents}
        self._added: set[Path] = set()
        self.refused: dict[Path, None] = {}

    def decide(self, effect: Effect, path: Path) -> int:
        """Return 0 to allow a call on this real path, or else an errno."""
        if self.is_own(path) or _changes_nothing(effect, path):
            return 0
        is_new = not os.path.lexists(path)
        if is_new and effect == "make" and path in self._leading:
            return 0
        in_cache = not self._caches.isdisjoint((path, *path.parents))
        if is_new and (in_cache or path.parent in _SHARED_SCRATCH):
            self._added.add(path)
            return 0
        if in_cache and path.is_file() and not path.stat().st_size:
            return 0  # A download takes the lock that an earlier one left.
        self.refused[path] = None
        return errno.EACCES

    def is_own(self, path: Path) -> bool:
        above = (path, *path.parents)
        return not (self._writable.isdisjoint(above) and self._added.isdisjoint(above))

    def remove_scratch(self) -> None:
        for path in self._added:
            if path.parent in _SHARED_SCRATCH and path not in self._caches:
                shutil.rmtree(path, ignore_errors=True)
                with suppress(OSError):
                    path.unlink()


def _changes_nothing(effect: Effect, path: Path) -> bool:
    """Whether the call fails by itself, or writes to a device, a pipe or the kernel."""
    if path.is_relative_to("/proc"):
        return True
    if not os.path.lexists(path):
        return effect in ("remove", "change")
    if effect == "open":
        mode = path.lstat().st_mode
        return stat.S_ISCHR(mode) or stat.S_ISFIFO(mode) or stat.S_ISDIR(mode)
    return effect == "make"
