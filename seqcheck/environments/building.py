"""Builds and caches the folder of packages for a set of pins."""

import hashlib
import json
import os
import shutil
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from importlib import metadata
from pathlib import Path

from packaging.specifiers import Specifier
from packaging.utils import canonicalize_name

from seqcheck.core.errors import CannotCheck
from seqcheck.environments import uv
from seqcheck.environments.activating import HIDDEN, OVERLAY
from seqcheck.environments.hiding import too_new
from seqcheck.environments.pins import ANY_PYTHON, SHARED, name_of, versions_of

_PACKAGES = "site-packages"
"""dill pickles a module from a folder of any other name by value, and then `datasets` crashes."""
_CACHE_VERSION = 1
"""Part of every cache key. Raise it when the same request should give other packages."""


@dataclass(frozen=True)
class Environment:
    """The user's own environment, with an optional overlay: a folder of pinned packages."""

    pins: tuple[str, ...] = ()
    overlay: Path | None = None
    libraries: tuple[str, ...] = ()
    """The target's other libraries, which are installed as of the latest pin's release date."""

    def variables(self, *, on_gpu: bool = False) -> dict[str, str]:
        """The environment variables that make a process use the overlay."""
        paths = [str(self.overlay)] if self.overlay else []
        paths += [
            os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p
        ]
        ours = str(Path(__file__).parents[2])
        if ours not in (*site.getsitepackages(), site.getusersitepackages()):
            paths.append(ours)
        hidden = too_new(self.overlay, on_gpu) if self.overlay else []
        return {
            "PYTHONPATH": os.pathsep.join(paths),
            OVERLAY: str(self.overlay or ""),
            HIDDEN: " ".join(hidden),
        }


def cache_folder() -> Path:
    if chosen := os.environ.get("SEQCHECK_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "seqcheck"


def environment(
    pins: tuple[str, ...], libraries: Iterable[str], announce: Callable[[str], None]
) -> Environment:
    """Install the pins, with the other libraries and all dependencies as of the latest pin."""
    if not pins:
        return Environment()
    unpinned = sorted({*libraries} - {name_of(pin) for pin in pins})
    platform = (sys.implementation.cache_tag, sysconfig.get_platform())
    request = [_CACHE_VERSION, pins, unpinned, *platform]
    digest = hashlib.sha256(json.dumps(request).encode()).hexdigest()[:12]
    final = cache_folder() / "environments" / f"{pins[0].replace('==', '-')}-{digest}"
    if not final.is_dir():
        from filelock import FileLock

        announce(f"installing {', '.join(pins)}")
        try:
            final.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{final}.lock"):
                if not final.is_dir():
                    _build(pins, unpinned, final)
        except OSError as error:
            raise CannotCheck(
                f"Cannot build an environment in {final.parent}: {error.strerror}. "
                "Set SEQCHECK_CACHE to a folder with room that you can write to."
            ) from None
    return Environment(pins, final / _PACKAGES, tuple(unpinned))


def as_of_latest(pins: tuple[str, ...], work: Path) -> tuple[str, str]:
    """uv's arguments for the index as it was when the latest of the pins came out."""
    dates = [uv.released(pin, work, ANY_PYTHON.get(name_of(pin))) for pin in pins]
    if None in dates:
        raise CannotCheck(
            "The package index gives no upload times, so dependencies cannot be resolved as of "
            f"{pins[0]}. Use an index that serves the JSON simple API."
        )
    # An index may round a time down, and a release's files arrive over some minutes.
    return "--exclude-newer", (max(filter(None, dates)) + timedelta(hours=1)).isoformat()


def _confirm(pins: tuple[str, ...], overlay: Path) -> None:
    """uv obeys a user's overrides and excludes, even against a pin."""
    found: dict[str, str] = {
        canonicalize_name(d.name): d.version for d in metadata.distributions(path=[str(overlay)])
    }
    for name, wanted in versions_of(pins).items():
        if name not in found or not Specifier(f"=={wanted}").contains(
            found[name], prereleases=True
        ):
            raise CannotCheck(
                f"{name}=={wanted} was asked for, and uv installed {found.get(name, 'none')}. "
                f"Take {name} out of UV_OVERRIDE, UV_EXCLUDE and your uv.toml."
            )


def _build(pins: tuple[str, ...], unpinned: list[str], final: Path) -> None:
    """The folder is renamed only once it is complete, so an interrupted build is never used."""
    for abandoned in final.parent.glob(f"{final.name}.partial-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    work = final.with_name(f"{final.name}.partial-{os.getpid()}")
    work.mkdir()
    try:
        without_dependencies = [pin for pin in (*pins, *unpinned) if name_of(pin) in ANY_PYTHON]
        with_dependencies = [pin for pin in (*pins, *unpinned) if pin not in without_dependencies]
        (work / "excludes.txt").write_text("\n".join(SHARED))
        install = ("install", "--target", f"built/{_PACKAGES}")
        as_of = as_of_latest(pins, work)
        if with_dependencies:
            flags = ("--excludes", "excludes.txt", *as_of)
            uv.run(*install, *flags, *with_dependencies, wanted=" with ".join(pins), folder=work)
        for pin in without_dependencies:
            (work / "pylock.toml").write_text(uv.lock(pin, work, ANY_PYTHON[name_of(pin)], *as_of))
            uv.run(*install, "-r", "pylock.toml", wanted=pin, folder=work)
        _confirm(pins, work / "built" / _PACKAGES)
        (work / "built").rename(final)
    finally:
        shutil.rmtree(work, ignore_errors=True)
