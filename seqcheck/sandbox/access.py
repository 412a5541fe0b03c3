"""What a command is allowed to do for real, and the account of what it tried."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from seqcheck.core.errors import CannotCheck
from seqcheck.core.files import PathLike


class Unprotected(Exception):
    """The system does not offer this way of protecting files. Nothing has been started."""


@dataclass(frozen=True, kw_only=True)
class Access:
    """The paths that a command may change, and the hosts to which it may send.

    The paths are absolute, and hold no link.
    """

    paths: tuple[Path, ...] = ()
    hosts: tuple[tuple[str, int | None], ...] = ()
    caches: tuple[Path, ...] = ()
    """Folders to which the command may add files, beside the usual caches of downloads."""
    replaced: tuple[tuple[Path, Path], ...] = ()
    """Files, each with another that a private view shows in its place."""

    @classmethod
    def of(cls, paths: Iterable[PathLike], hosts: Iterable[str]) -> "Access":
        """Read the values of `--allow-write` and `--allow-host`."""
        return cls(paths=tuple(map(_path, paths)), hosts=tuple(map(_host, hosts)))


def _path(given: PathLike) -> Path:
    # An unset shell variable would otherwise open the whole working folder.
    if not os.fspath(given) or "\0" in os.fspath(given):
        raise CannotCheck(f"Cannot allow writes to {os.fspath(given)!r}. Name a file or a folder.")
    return Path(os.path.realpath(os.path.expanduser(given)))


def _host(text: str) -> tuple[str, int | None]:
    with suppress(ValueError):
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.netloc == text and "@" not in text:
            return parts.hostname, parts.port
    raise CannotCheck(f"Cannot allow the host {text!r}. Write HOST or HOST:PORT, as in node2:8000.")


@dataclass(frozen=True, kw_only=True)
class Account:
    """What the sandbox saw of a command."""

    discarded: tuple[Path, ...] = ()
    """The user's files and folders that the command changed in its private view."""
    refused_paths: tuple[Path, ...] = ()
    refused_hosts: tuple[str, ...] = ()
    exit_codes: dict[int, int] | None = None
    """The code of each process that exited by itself, by pid. None if the system does not tell."""
