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
from pathlib import Path

from seqcheck.core.errors import CannotCheck
from seqcheck.environments import uv
from seqcheck.environments.hiding import too_new
from seqcheck.environments.pins import ANY_PYTHON, SHARED, name_of

_PACKAGES = "site-packages"
"""dill pickles a module from a folder of any other name by value, and then `datasets` crashes."""
_RECIPE = 1
"""Part of every cache key. Raise it when the same request should give other packages."""


@dataclass(frozen=True)
class Environment:
    """The user's own environment, with an overlay of pinned packages before it or without."""

    pins: tuple[str, ...] = ()
    overlay: Path | None = None
    companions: tuple[str, ...] = ()

    def variables(self) -> dict[str, str]:
        """What a process needs in its environment to run in this one."""
        paths = [str(self.overlay)] if self.overlay else []
        paths += [
            os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p
        ]
        ours = str(Path(__file__).parents[2])
        if ours not in (*site.getsitepackages(), site.getusersitepackages()):
            paths.append(ours)
        hidden = too_new(self.overlay) if self.overlay else []
        return {"PYTHONPATH": os.pathsep.join(paths), "SEQCHECK_HIDDEN": " ".join(hidden)}


def cache_folder() -> Path:
    if chosen := os.environ.get("SEQCHECK_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "seqcheck"


def environment(
    pins: tuple[str, ...], companions: Iterable[str], announce: Callable[[str], None]
) -> Environment:
    """The pins, with the companions and all dependencies as they were on the day of the latest."""
    if not pins:
        return Environment()
    unpinned = sorted({*companions} - {name_of(pin) for pin in pins})
    request = [_RECIPE, pins, unpinned, sys.implementation.cache_tag, sysconfig.get_platform()]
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
            "The package index gives no upload times, so companions cannot be resolved as of "
            f"{pins[0]}. Use an index that serves the JSON simple API."
        )
    # An index may round a time down, and a release's files arrive over some minutes.
    return "--exclude-newer", (max(filter(None, dates)) + timedelta(hours=1)).isoformat()


def _build(pins: tuple[str, ...], unpinned: list[str], final: Path) -> None:
    """The folder gets its name only when it is whole, so an interrupted build is never used."""
    for abandoned in final.parent.glob(f"{final.name}.partial-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    work = final.with_name(f"{final.name}.partial-{os.getpid()}")
    work.mkdir()
    try:
        alone = [pin for pin in (*pins, *unpinned) if name_of(pin) in ANY_PYTHON]
        together = [pin for pin in (*pins, *unpinned) if pin not in alone]
        (work / "excludes.txt").write_text("\n".join(SHARED))
        where = ("install", "--target", f"built/{_PACKAGES}")
        as_of = as_of_latest(pins, work)
        if together:
            wanted = " with ".join(pins)
            uv.run(
                *where, "--excludes", "excludes.txt", *as_of, *together, wanted=wanted, folder=work
            )
        for pin in alone:
            (work / "pylock.toml").write_text(uv.lock(pin, work, ANY_PYTHON[name_of(pin)], *as_of))
            uv.run(*where, "-r", "pylock.toml", wanted=pin, folder=work)
        (work / "built").rename(final)
    finally:
        shutil.rmtree(work, ignore_errors=True)
