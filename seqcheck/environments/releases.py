"""Asks the package index which releases there are. Yanked ones and pre-releases are left out."""

import sys
import tomllib
from collections.abc import Iterable
from pathlib import Path

from packaging.utils import InvalidName, canonicalize_name
from packaging.version import Version

from seqcheck.core.errors import CannotCheck
from seqcheck.environments import uv
from seqcheck.environments.pins import ANY_PYTHON, Pins, parse_pins

OUR_PYTHON = "{}.{}".format(*sys.version_info)
LATER_PYTHON = f"3.{sys.version_info.minor + 3}"
"""For listing the releases that need a later Python than ours too."""


def between(package: str, oldest: Version, newest: Version) -> list[Version]:
    """Return the two given releases and all between them, in order."""
    found = {oldest, newest}
    for python in (OUR_PYTHON, LATER_PYTHON):
        release = oldest
        while following := _resolve(f"{package}>{release},<{newest}", python, "lowest"):
            found.add(release := following)
    return sorted(found)


def nearest(package: str, side: str = "", release: str = "") -> Version | None:
    """Return the closest release on one side (`<`, `>=` or `>`) of this one, or else the newest."""
    python = ANY_PYTHON.get(package, OUR_PYTHON)
    return _resolve(f"{package}{side}{release}", python, "lowest" if ">" in side else "highest")


def latest(package: str) -> Version:
    if release := nearest(package):
        return release
    raise CannotCheck(f"The package index has no release of {package} for Python {OUR_PYTHON}.")


def _resolve(requirement: str, python: str, resolution: str) -> Version | None:
    """Return the lowest or highest release that meets a requirement, or None.

    uv cannot list releases, but only uv knows the user's indexes, so each is resolved in turn.
    """
    try:
        lock = uv.lock(requirement, python, "--resolution", resolution, "--prerelease", "disallow")
    except CannotCheck as error:
        if "No solution found" in str(error) or "There is no release" in str(error):
            return None
        raise
    return Version(tomllib.loads(lock)["packages"][0]["version"])


def unpack(pin: str, folder: Path) -> Path:
    """Return `folder` with one release's own files, for reading, whatever Python it needs."""
    install = ("install", "--target", folder.absolute(), "--no-deps", pin)
    for later in range(4):
        try:
            uv.run(*install, "--python-version", f"3.{sys.version_info.minor + later}", wanted=pin)
            break
        except CannotCheck as error:
            if "Python" not in str(error) or later == 3:
                raise
    return folder


def pins_from(texts: Iterable[str]) -> Pins:
    """Return the pins for what `--with` is given: pins, bare names and requirements files."""
    pins: list[str] = []
    for text in texts:
        is_file = text.lower().endswith((".txt", ".in"))
        pins += _in_file(Path(text)) if is_file else [pinned(text)]
    return parse_pins(pins)


def _in_file(file: Path) -> list[str]:
    """Return the newest release that meets each line, but for packages that cannot be pinned."""
    if not file.is_file():
        raise CannotCheck(f"There is no requirements file {file}.")
    flags = ("--no-deps", "--no-header", "--no-annotate", *uv.WITHOUT_SHARED)
    pins = uv.run("compile", file.absolute(), *flags, wanted=f"what {file} lists").splitlines()
    if not pins:
        raise CannotCheck(f"{file} lists no package that can be pinned.")
    return pins


def pinned(text: str) -> str:
    """Return a pin as it is, and a bare name as a pin of its newest release."""
    try:
        name = canonicalize_name(text, validate=True)
    except InvalidName:
        return text
    return f"{name}=={latest(name)}"
