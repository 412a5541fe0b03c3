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

from packaging.specifiers import Specifier

from seqcheck.core.errors import CannotCheck
from seqcheck.environments import uv
from seqcheck.environments.activating import HIDDEN, OVERLAY
from seqcheck.environments.hiding import hidden_by, modules_of
from seqcheck.environments.pins import (
    ANY_PYTHON,
    FOR_A_GPU,
    Pins,
    installed_in,
    name_of,
    requirements,
    versions_of,
)

_PACKAGES = "site-packages"
"""dill pickles a module from a folder of any other name by value, and then `datasets` crashes."""
_LEFT_OUT = "left-out.txt"
_CACHE_VERSION = 1
"""Part of every cache key. Raise it when the same request should give other packages."""


@dataclass(frozen=True)
class Environment:
    """The user's own environment, with an optional overlay: a folder of pinned packages."""

    pins: Pins = ()
    overlay: Path | None = None
    libraries: tuple[str, ...] = ()
    """The target's other libraries, which are installed as of the latest pin's release date."""

    def variables(self, *, on_gpu: bool = False) -> dict[str, str]:
        """Return the environment variables that make a process use the overlay."""
        paths = [str(self.overlay)] if self.overlay else []
        paths += [
            os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p
        ]
        ours = str(Path(__file__).parents[2])
        if ours not in (*site.getsitepackages(), site.getusersitepackages()):
            paths.append(ours)
        hidden = hidden_by(self.overlay, on_gpu) if self.overlay else {}
        return {
            "PYTHONPATH": os.pathsep.join(paths),
            OVERLAY: str(self.overlay or ""),
            HIDDEN: " ".join(sorted(set(hidden).union(*map(modules_of, hidden.values())))),
        }

    def notes(self, *, on_gpu: bool) -> list[str]:
        """Return what the environment lacks that a plain installation would have."""
        if not self.overlay:
            return []
        hidden = ", ".join(hidden_by(self.overlay, on_gpu))
        left_out = self.overlay.with_name(_LEFT_OUT)
        unbuilt = left_out.read_text() if left_out.exists() else ""
        notes = {
            f"these installed packages do not fit the pins, and were hidden: {hidden}": hidden,
            f"these dependencies are compiled for a GPU, and were left out: {unbuilt}": unbuilt,
        }
        return [note for note, names in notes.items() if names]


def cache_folder() -> Path:
    if chosen := os.environ.get("SEQCHECK_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "seqcheck"


def environment(
    pins: Pins,
    libraries: Iterable[str],
    announce: Callable[[str], None],
    *,
    own_numpy: bool = False,
) -> Environment:
    """Install the pins, with the other libraries and all dependencies as of the latest pin.

    With `own_numpy`, NumPy is one of those, since an old pyarrow or numba cannot be loaded beside a
    new one. That suits a command. seqcheck's own workers have imported the user's NumPy already.
    """
    if not pins:
        return Environment()
    unpinned = sorted({*libraries} - {name_of(pin) for pin in pins})
    platform = (sys.implementation.cache_tag, sysconfig.get_platform())
    request = [_CACHE_VERSION, pins, unpinned, *platform]
    if own_numpy:
        request.append("numpy")
    digest = hashlib.sha256(json.dumps(request).encode()).hexdigest()[:12]
    final = cache_folder() / "environments" / f"{pins[0].replace('==', '-')}-{digest}"
    if not final.is_dir():
        from filelock import FileLock

        announce(f"installing {', '.join(pins)}")
        try:
            final.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{final}.lock"):
                if not final.is_dir():
                    _build(pins, unpinned, final, own_numpy)
        except OSError as error:
            raise CannotCheck(
                f"Cannot build an environment in {final.parent}: {error.strerror}. "
                "Set SEQCHECK_CACHE to a folder with room that you can write to."
            ) from None
    return Environment(pins, final / _PACKAGES, tuple(unpinned))


def as_of_latest(pins: Pins) -> tuple[str, str]:
    """Return uv's arguments for the index as it was when the latest of the pins came out."""
    dates = [uv.released(pin) for pin in pins]
    if None in dates:
        raise CannotCheck(
            "The package index gives no upload times, so dependencies cannot be resolved as of "
            f"{pins[0]}. Use an index that serves the JSON simple API."
        )
    # An index may round a time down, and a release's files arrive over some minutes.
    return "--exclude-newer", (max(filter(None, dates)) + timedelta(hours=1)).isoformat()


def _confirm(pins: Pins, overlay: Path) -> None:
    """Raise unless each pin was installed. uv obeys a user's overrides, even against a pin."""
    found = {name: each.version for name, each in installed_in(overlay).items()}
    for name, wanted in versions_of(pins).items():
        if name not in found or not Specifier(f"=={wanted}").contains(
            found[name], prereleases=True
        ):
            raise CannotCheck(
                f"{name}=={wanted} was asked for, and uv installed {found.get(name, 'none')}. "
                f"Take {name} out of UV_OVERRIDE, UV_EXCLUDE and your uv.toml."
            )


def _left_out(overlay: Path) -> list[str]:
    """Return the GPU packages that the overlay's packages require."""
    declared = (r for each in installed_in(overlay).values() for r in requirements(each.requires))
    return sorted({r.name for r in declared if "extra" not in str(r.marker)} & {*FOR_A_GPU})


def _build(pins: Pins, unpinned: list[str], final: Path, own_numpy: bool) -> None:
    """Install into a scratch folder and then rename it, so an interrupted build is never used."""
    for abandoned in final.parent.glob(f"{final.name}.partial-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    work = final.with_name(f"{final.name}.partial-{os.getpid()}")
    work.mkdir()
    try:
        without_dependencies = [pin for pin in (*pins, *unpinned) if name_of(pin) in ANY_PYTHON]
        with_dependencies = [pin for pin in (*pins, *unpinned) if pin not in without_dependencies]
        install = ("install", "--target", work / _PACKAGES)
        as_of = as_of_latest(pins)
        if with_dependencies:
            flags = (*(uv.WITH_NUMPY if own_numpy else uv.WITHOUT_SHARED), *as_of)
            uv.run(*install, *flags, *with_dependencies, wanted=" with ".join(pins))
            (work / _LEFT_OUT).write_text(", ".join(_left_out(work / _PACKAGES)))
        for pin in without_dependencies:
            lock = uv.lock(pin, ANY_PYTHON[name_of(pin)], *as_of)
            uv.run(*install, "-r", "pylock.toml", wanted=pin, files={"pylock.toml": lock})
        _confirm(pins, work / _PACKAGES)
        work.rename(final)
    finally:
        shutil.rmtree(work, ignore_errors=True)
