"""Decides which changes in a private view last: downloads, and what the user has allowed."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path


def settle(changes: Iterable[tuple[Path, Path]], lasting: Collection[Path]) -> list[Path]:
    """Move the new files under `lasting` out of the view, and return the changes that are lost.

    Only changes that a user would miss are returned, with a folder standing for all that is in it.
    """
    missed: dict[Path, None] = {}
    leading = {folder for path in lasting for folder in path.parents}
    for real, changed in changes:
        is_lasting = any(path in lasting for path in (real, *real.parents))
        is_new = not os.path.lexists(real)
        if is_new and (is_lasting or _is_installed_bytecode(real)):
            _keep(changed, real)
        elif not is_lasting and real not in leading and _would_be_missed(real):
            missed[real] = None
    return [path for path in missed if missed.keys().isdisjoint(path.parents)]


def _is_installed_bytecode(path: Path) -> bool:
    """Return whether the path is the bytecode of an installed module.

    It is kept because some installers compile nothing, and compiling torch takes seconds.
    """
    if not path.match("__pycache__/*.pyc") or "site-packages" not in path.parts:
        return False
    return path.parent.with_name(f"{path.name.partition('.')[0]}.py").exists()


def _would_be_missed(path: Path) -> bool:
    """Return whether the user would care about a change to this path.

    Libraries leave files of their own in hidden and temporary folders, which do not count.
    """
    if "__pycache__" in path.parts:
        return False
    if path.is_relative_to(Path.cwd()):
        return True
    is_temporary = not os.path.lexists(path) and path.is_relative_to(tempfile.gettempdir())
    return not is_temporary and not any(part.startswith(".") for part in path.parts)


def _keep(changed: Path, real: Path) -> None:
    """Move an entry out of the view. A file is renamed last, so no reader sees a part of it."""
    real.parent.mkdir(parents=True, exist_ok=True)
    if changed.is_symlink() or changed.is_file():
        partial = real.with_name(f".seqcheck-{os.getpid()}.partial")
        try:
            shutil.move(changed, partial)
            partial.replace(real)
        finally:
            partial.unlink(missing_ok=True)
    elif changed.is_dir():
        real.mkdir(exist_ok=True)
