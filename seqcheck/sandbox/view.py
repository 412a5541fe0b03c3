"""A private view of the whole file system, in which every change succeeds and none lasts.

Each mount is covered by an overlay, whose upper layer takes the command's changes. A user who is
not root may not overlay a folder that has mounts beneath it. Such a folder is rebuilt in memory,
and its entries are covered one by one.
"""

import os
import shutil
import stat
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from seqcheck.sandbox import linux

_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_PRIVATE = 0x40000
_MNT_DETACH = 2
_MOUNT_SETATTR = 442
_AT_RECURSIVE = 0x8000
_READ_ONLY = struct.pack("4Q", 1, 0, 0, 0)
_PR_CAPBSET_DROP = 24
_WAYS_OUT = (18, 19, 21)
"""CAP_SYS_CHROOT, CAP_SYS_PTRACE and CAP_SYS_ADMIN, with which root could reach the real files."""
_KERNEL = (Path("/proc"), Path("/sys"), Path("/dev"))
_SHARED_MEMORY = Path("/dev/shm")
_LARGEST_COPY = 1 << 20
"""In a rebuilt folder, a file of more bytes is read-only."""


class PrivateView:
    """A tree of overlay mounts that mirrors the file system.

    Building one moves this process into a mount namespace of its own, and raises OSError if the
    system forbids that. The process keeps the real files: only a child that calls `enter` gets the
    view.

    `folder` is empty, and takes the layers. `writable` paths stay real. `used` paths are those
    that the command is likely to write beneath.
    """

    def __init__(self, folder: Path, writable: Sequence[Path], used: Sequence[Path]) -> None:
        self._is_privileged = _unshare()
        self._mounts = linux.mounts()
        self._used = used
        self._disk = folder
        self._memory = folder / "memory"
        self._root = self._memory / "root"
        self._layers: dict[Path, Path] = {}
        """For each folder with an overlay, its upper layer."""
        self._rebuilt: list[Path] = []
        self._root.mkdir(parents=True)
        linux.call("mount", "tmpfs", self._memory, "tmpfs", 0, "mode=700")
        self._root.mkdir()
        self._cover(Path("/"))
        for path in sorted(filter(os.path.exists, writable)):
            self._bind(path)

    def replace(self, file: Path, other: Path) -> None:
        """Show `other` in place of a file."""
        linux.call("mount", other, self._inside(file), None, _MS_BIND, None)

    def enter(self) -> None:
        """Give this process, and all that it starts, the view."""
        folder = os.getcwd()
        os.chroot(self._root)
        os.chdir(folder)
        for capability in _WAYS_OUT:
            linux.call("prctl", _PR_CAPBSET_DROP, capability, 0, 0, 0)

    def changes(self) -> Iterator[tuple[Path, Path]]:
        """Yield each path that was added, changed or deleted, with the file of its new state.

        A folder is yielded only if it is new.
        """
        for folder, layer in self._layers.items():
            yield from _changes_in(folder, layer, os.listdir(layer))
        for folder in self._rebuilt:
            seen = self._inside(folder)
            with suppress(OSError):
                yield from _changes_in(
                    folder, seen, list({*os.listdir(seen)} - {*os.listdir(folder)})
                )

    def close(self) -> None:
        linux.call("umount2", self._memory, _MNT_DETACH)

    def _inside(self, path: Path) -> Path:
        return self._root / path.relative_to("/")

    def _cover(self, path: Path) -> None:
        """Make `path` and the mounts beneath it appear in the view."""
        if path in _KERNEL:
            self._bind(path)
            if _SHARED_MEMORY.parent == path and _SHARED_MEMORY.is_dir():
                self._cover(_SHARED_MEMORY)
            return
        beneath = {point for point in self._mounts if path in point.parents}
        # Opening an automounter's folder would wait for a mount that cannot arrive here.
        if self._mounts.get(path) == "autofs" or not path.is_dir():
            self._bind(path, read_only=True)
        elif self._overlay(path):
            for point in sorted(beneath):
                if beneath.isdisjoint(point.parents) and os.path.exists(point):
                    self._cover(point)
        elif beneath:
            self._rebuild(path)
        elif not self._layers and self._mounts.get(path, "") in ("", "tmpfs"):
            raise OSError("overlay mounts are not allowed")
        else:
            self._bind(path, read_only=True)

    def _overlay(self, path: Path) -> bool:
        """Try to cover a folder with an overlay, and return whether that worked."""
        # Shared memory must stay memory. Some file systems, such as a container's, hold no layer.
        places = [self._disk, self._memory]
        if linux.is_in_memory(path, self._mounts):
            places = [self._memory]
        for place in places:
            layer = place / f"{len(self._layers)}-{len(self._rebuilt)}"
            try:
                self._mount_overlay(path, layer / "upper", layer / "work")
            except OSError:
                shutil.rmtree(layer, ignore_errors=True)
                continue
            self._layers[path] = layer / "upper"
            return True
        return False

    def _mount_overlay(self, path: Path, upper: Path, work: Path) -> None:
        work.mkdir(parents=True)
        # In a user namespace, a folder of another owner or group cannot be copied up when it is
        # first written beneath, so those that lead to the usual places are made beforehand.
        leading = {folder for used in self._used for folder in (used, *used.parents)}
        for folder in sorted({path, *leading}):
            if folder.is_relative_to(path) and os.path.isdir(folder):
                self._make_like(folder, upper / folder.relative_to(path))
        with ExitStack() as opened:
            # Without `volatile`, each unmount would flush the whole disk.
            options = ["volatile", "redirect_dir=on" if self._is_privileged else "userxattr"]
            for name, folder in (("lowerdir", path), ("upperdir", upper), ("workdir", work)):
                # A name could hold a comma or a colon.
                descriptor = os.open(folder, os.O_PATH)
                opened.callback(os.close, descriptor)
                options.append(f"{name}=/proc/self/fd/{descriptor}")
            linux.call("mount", "overlay", self._inside(path), "overlay", 0, ",".join(options))

    def _make_like(self, real: Path, folder: Path) -> None:
        """Make a folder with the mode of a real one, and its owner if that is allowed."""
        status = real.stat()
        folder.mkdir(exist_ok=True)
        folder.chmod(stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
        if self._is_privileged:
            with suppress(OSError):
                os.chown(folder, status.st_uid, status.st_gid)

    def _rebuild(self, folder: Path) -> None:
        """Make a folder anew in memory, and reproduce each of its entries there."""
        if not os.access(folder, os.R_OK | os.X_OK):
            self._bind(folder, read_only=True)
            return
        self._rebuilt.append(folder)
        # A mount of its own, since the folder may lie in an overlay.
        linux.call("mount", "tmpfs", self._inside(folder), "tmpfs", 0, None)
        self._make_like(folder, self._inside(folder))
        for entry in folder.iterdir():
            with suppress(FileNotFoundError):  # Another program has just removed it.
                self._reproduce(entry)

    def _reproduce(self, path: Path) -> None:
        """Put one entry of a rebuilt folder into the view. Sockets and devices are left out."""
        copy = self._inside(path)
        if os.path.islink(path):
            copy.symlink_to(os.readlink(path))
        elif os.path.isdir(path):
            copy.mkdir()
            self._cover(path)
        elif os.path.isfile(path) and os.access(path, os.R_OK):
            if path.stat().st_size <= _LARGEST_COPY:
                shutil.copy2(path, copy)
            else:
                copy.touch()
                self._bind(path, read_only=True)

    def _bind(self, path: Path, *, read_only: bool = False) -> None:
        """Show the real `path`, with the mounts beneath it, at its place in the view."""
        target = self._inside(path)
        linux.call("mount", path, target, None, _MS_BIND | _MS_REC, None)
        if read_only:
            size = len(_READ_ONLY)
            linux.call("syscall", _MOUNT_SETATTR, -1, target, _AT_RECURSIVE, _READ_ONLY, size)


def _unshare() -> bool:
    """Enter a new mount namespace. Return whether that took no new user namespace."""
    user = os.geteuid()
    group = os.getegid()
    is_privileged = True
    try:
        linux.call("unshare", _CLONE_NEWNS)
    except PermissionError:
        is_privileged = False
        linux.call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    linux.call("mount", None, "/", None, _MS_REC | _MS_PRIVATE, None)
    return is_privileged


def _changes_in(folder: Path, layer: Path, names: list[str]) -> Iterator[tuple[Path, Path]]:
    """Yield the changes among and beneath the named entries of the layer that covers `folder`."""
    for name in sorted(names):
        real = folder / name
        changed = layer / name
        is_folder = changed.is_dir() and not changed.is_symlink()
        if not is_folder or not os.path.lexists(real):
            yield real, changed
        if is_folder:
            with suppress(PermissionError):
                yield from _changes_in(real, changed, os.listdir(changed))
