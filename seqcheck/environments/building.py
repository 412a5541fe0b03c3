"""Builds and caches the folder of packages for a set of pins, and finds what it must hide."""

import hashlib
import json
import os
import shutil
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import Specifier

from seqcheck.core.errors import CannotCheck
from seqcheck.environments import uv
from seqcheck.environments.activating import HIDDEN, OVERLAY
from seqcheck.environments.pins import (
    ANY_PYTHON,
    ML_LIBRARIES,
    SHARED,
    Pins,
    installed_in,
    name_of,
    requirements,
    versions_of,
)

_PACKAGES = "site-packages"
"""dill pickles a module from a folder of any other name by value, and then `datasets` crashes."""
_CACHE_VERSION = 1
"""Part of every cache key. Raise it when the same request should give other packages."""
_VERSION_SENSITIVE = {"torch", "huggingface-hub", *ML_LIBRARIES.values()}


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
        hidden = _too_new(self.overlay, on_gpu) if self.overlay else []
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
    pins: Pins, libraries: Iterable[str], announce: Callable[[str], None]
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


def _build(pins: Pins, unpinned: list[str], final: Path) -> None:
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
            flags = (*uv.WITHOUT_SHARED, *as_of)
            uv.run(*install, *flags, *with_dependencies, wanted=" with ".join(pins))
        for pin in without_dependencies:
            lock = uv.lock(pin, ANY_PYTHON[name_of(pin)], *as_of)
            uv.run(*install, "-r", "pylock.toml", wanted=pin, files={"pylock.toml": lock})
        _confirm(pins, work / _PACKAGES)
        work.rename(final)
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _too_new(overlay: Path, on_gpu: bool) -> list[str]:
    """Return the installed modules that must be hidden from the overlay's libraries.

    They are the libraries' optional dependencies that depend on such libraries in turn. For
    example, an old transformers breaks on a new `kernels`. On a GPU, kernels and engines are under
    test, so those that fit the overlay stay visible.
    """
    pinned = installed_in(overlay)
    sensitive = pinned.keys() & _VERSION_SENSITIVE
    optional = [r for name in sensitive for r in requirements(pinned[name].requires)]
    hidden = set()
    for name in {r.name for r in optional} - pinned.keys() - {*SHARED}:
        with suppress(metadata.PackageNotFoundError):
            installed = metadata.distribution(name)
            needs = [
                r
                for r in requirements(installed.requires)
                if "extra" not in str(r.marker) and r.name in _VERSION_SENSITIVE
            ]
            accepted = [r for r in optional if r.name == name]
            if needs and not (on_gpu and _fits(installed, needs, accepted, pinned)):
                hidden |= {
                    file.parts[0]
                    for file in installed.files or ()
                    if file.parts[1:] == ("__init__.py",)
                }
    return sorted(hidden)


def _fits(
    installed: metadata.Distribution,
    needs: list[Requirement],
    accepted: list[Requirement],
    pinned: dict[str, metadata.Distribution],
) -> bool:
    """True if the overlay replaces nothing that a package needs, as with one built for torch alone,
    or if the package and the overlay declare ranges that admit each other."""
    replaced = [r for r in needs if r.name in pinned]
    if not replaced:
        return True
    # A need with no range, as peft's of transformers, says nothing of old releases.
    admits = all(r.specifier and _admits(r, pinned[r.name]) for r in replaced)
    return admits and all(_admits(r, installed) for r in accepted)


def _admits(requirement: Requirement, distribution: metadata.Distribution) -> bool:
    return requirement.specifier.contains(distribution.version, prereleases=True)
