"""Turns a cell's `versions` into one set of pins for each release, with the trainer held fixed."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from seqcheck.command.workspace import files_named
from seqcheck.core.errors import CannotCheck
from seqcheck.environments import declared
from seqcheck.environments.declared import Declaration
from seqcheck.environments.pins import Pins, name_of, parse_pins
from seqcheck.matrix.definition import Cell, combinations
from seqcheck.matrix.version_checks import VersionCheck, own_files, version_checks

GATES = {"accelerate": ("1.4.0", "1.9.0", "1.10.1", "1.11.0", "1.12.0")}
"""Both sides of each release that added names which trainers read. Accelerate 1.10 added
`parallelism_config`, and 1.12 its `sp_*` attributes. 1.4 was TRL's floor up to trl 1.15."""
_STACK = ("trl", "peft", "transformers", "deepspeed", "accelerate", "datasets")
"""Each library is built on those after it."""


def releases(cell: Cell, libraries: set[str]) -> Iterator[tuple[dict[str, str], Pins]]:
    """Yield each combination of the cell's versions, with all the pins that it runs on."""
    if isinstance(cell.versions, dict):
        yield from _combined(cell, cell.versions, libraries)
        return
    packages = {check.package for check in _checks(cell)} | GATES.keys() & libraries
    packages -= {*map(name_of, cell.pins)}
    if not packages:
        raise CannotCheck(
            f"{cell.subject} compares the version of no package that could be varied. "
            'Name one, as in versions = { accelerate = "gates" }.'
        )
    for package in sorted(packages):
        yield from _combined(cell, {package: "gates"}, libraries)


def _combined(
    cell: Cell, versions: Mapping[str, str | list[str]], libraries: set[str]
) -> Iterator[tuple[dict[str, str], Pins]]:
    """Yield each combination of releases. The libraries that are built on them are held fixed."""
    varied = {str(canonicalize_name(name)): words for name, words in versions.items()}
    if both := varied.keys() & map(name_of, cell.pins):
        raise CannotCheck(f"{both.pop()} is in both `pins` and `versions`. Keep one.")
    dependents = {name for package in varied for name in _dependents(package)}
    held = declared.resolved_versions(cell.pins, (dependents & libraries) - varied.keys())
    fixed = (*cell.pins, *(f"{name}=={version}" for name, version in held.items()))
    choices = {name: _releases(name, words, cell, fixed) for name, words in varied.items()}
    for chosen in combinations(choices):
        yield chosen, parse_pins([*fixed, *(f"{name}=={v}" for name, v in chosen.items())])


def _checks(cell: Cell, *packages: str) -> list[VersionCheck]:
    """Return the version comparisons in the source of the cell's target or command."""
    if cell.command:
        scripts = [f for f in files_named(cell.command, Path(cell.directory)) if f.suffix == ".py"]
        sources = [each for script in scripts for each in own_files(str(script))]
    elif cell.built_in:
        sources = [Path(inspect.getfile(cell.built_in.load))]
    else:
        sources = own_files(cell.location)
    return version_checks(sources, packages)


def conflict(cell: Cell, pins: Pins) -> str | None:
    """Return a message if a pin is outside a range that the target or another pin declares."""
    found = (d.conflict(pin) for pin in pins for d in _declarations(cell, pins, name_of(pin)))
    return next(filter(None, found), None)


def _dependents(package: str) -> tuple[str, ...]:
    return _STACK[: _STACK.index(package)] if package in _STACK else ()


def _declarations(cell: Cell, pins: Sequence[str], package: str) -> list[Declaration]:
    """Return what the user's project, and each pin that is built on the package, declare."""
    own = declared.of_own_code(cell.location) if cell.location else None
    others = [declared.of_release(pin) for pin in pins if name_of(pin) in _dependents(package)]
    return [own, *others] if own else others


def _releases(package: str, given: str | list[str], cell: Cell, pins: Sequence[str]) -> list[str]:
    """Return the releases that the words of `versions` stand for, in order."""
    words = [given] if isinstance(given, str) else given
    if "gates" in words:
        words = ["floor", *GATES.get(package, ()), "newest", *(w for w in words if w != "gates")]
        for check in _checks(cell, package):
            if check.package == package:
                for side in ("<", ">=", ">") if check.changes_after else ("<", ">="):
                    words += declared.nearest(package, side, check.release)
    found = set()
    for word in words:
        if word == "floor":
            floors = [f for d in _declarations(cell, pins, package) if (f := d.floor(package))]
            if floors:
                found.add(max(floors))
            elif "gates" not in given:
                raise CannotCheck(
                    f"Neither the target's package nor a pin gives {package} a floor."
                )
            continue
        try:
            found.add(Version(declared.newest(package) if word == "newest" else word))
        except InvalidVersion:
            raise CannotCheck(
                f"{word!r} is no release of {package}. Give a version, floor, newest or gates."
            ) from None
    return [_full_version(version) for version in sorted(found)]


def _full_version(version: Version) -> str:
    """Return 1.4 as 1.4.0, which is how the release names itself."""
    short = str(version) == version.base_version and len(version.release) < 3
    return f"{version.major}.{version.minor}.0" if short else str(version)
