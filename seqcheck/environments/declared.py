"""The version ranges that releases, and the user's own package, declare as requirements.

Answers from the index are cached, so a matrix that was planned once can be planned again offline.
"""

import hashlib
import json
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from seqcheck.core import files
from seqcheck.core.errors import CannotCheck
from seqcheck.environments import releases, uv
from seqcheck.environments.building import as_of_latest, cache_folder
from seqcheck.environments.pins import (
    Pins,
    installed_in,
    name_of,
    requirements,
    versions_of,
)


@dataclass(frozen=True)
class Declaration:
    """One package's requirements. Those of its extras count where it has no plain one."""

    owner: str
    texts: tuple[str, ...]

    def ranges(self, package: str) -> list[SpecifierSet]:
        """Return the ranges declared for a package. A release need be in only one of them."""
        about = [r for r in requirements(self.texts) if r.name == package]
        plain = [r for r in about if "extra" not in str(r.marker)]
        plain = [r for r in plain if not r.marker or r.marker.evaluate()]
        return [requirement.specifier for requirement in plain or about]

    def conflict(self, pin: str) -> str | None:
        """Return a sentence on the range that excludes this release, if one does."""
        package, _, version = pin.partition("==")
        ranges = self.ranges(package)
        if not ranges or any(Version(version).base_version in allowed for allowed in ranges):
            return None
        return f"{self.owner} declares {package}{ranges[0]}."

    def floor(self, package: str) -> Version | None:
        """Return the oldest release of a package that any declared range starts at."""
        bounds = [
            [Version(s.version.rstrip(".*")) for s in allowed if s.operator in (">=", "~=", "==")]
            for allowed in self.ranges(package)
        ]
        return min((max(lower) for lower in bounds if lower), default=None)


def of_release(pin: str) -> Declaration:
    """Return the requirements of a release, from the installed copy or else from the index."""

    def ask() -> list[str]:
        with tempfile.TemporaryDirectory() as folder:
            uv.run("install", "--no-deps", "--target", folder, pin, wanted=pin)
            found = installed_in(Path(folder)).values()
            return [text for distribution in found for text in distribution.requires or ()]

    name, _, version = pin.partition("==")
    is_installed = _installed(name) == version
    texts = metadata.requires(name) if is_installed else _cached(["requires", pin], ask)
    return Declaration(f"{name} {version}", tuple(texts or ()))


def of_own_code(location: str) -> Declaration | None:
    """Return the requirements in a file's nearest pyproject.toml, or of a module's package."""
    if not Path(location).is_file():
        if names := metadata.packages_distributions().get(location.partition(".")[0]):
            return Declaration(names[0], tuple(metadata.requires(names[0]) or ()))
        return None
    for folder in Path(location).resolve().parents:
        if (folder / "pyproject.toml").is_file():
            project = files.read_toml(folder / "pyproject.toml", "project file").get("project", {})
            extras = [
                f"{text.partition(';')[0]}; extra == '{extra}'"
                for extra, texts in project.get("optional-dependencies", {}).items()
                for text in texts
            ]
            texts = (*project.get("dependencies", ()), *extras)
            return Declaration(project.get("name", folder.name), texts)
    return None


def newest(package: str) -> str:
    return _cached(["newest", package], lambda: [str(releases.latest(package))], refresh=True)[0]


def nearest(package: str, side: str, release: str) -> list[str]:
    """Return the closest release on one side (`<`, `>=` or `>`) of this one, in a list, or `[]`."""

    def ask() -> list[str]:
        return [str(found)] if (found := releases.nearest(package, side, release)) else []

    return _cached(["nearest", package, side, release], ask, refresh=True)


def resolved_versions(pins: Pins, libraries: Iterable[str]) -> dict[str, str]:
    """Return the releases of these libraries that a check with these pins would run on."""
    wanted = sorted({*libraries} - {name_of(pin) for pin in pins})

    def ask() -> list[str]:
        flags = ("--no-header", "--no-annotate", *uv.WITHOUT_SHARED, *as_of_latest(pins))
        asked = {"wanted.in": "\n".join([*pins, *wanted])}
        return uv.run("compile", "wanted.in", *flags, wanted=pins[0], files=asked).split()

    if not pins:
        return {name: _installed(name) or newest(name) for name in wanted}
    resolved = _cached(["companions", *pins, *wanted], ask) if wanted else []
    return versions_of(pin for pin in resolved if name_of(pin) in wanted)


def _installed(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _cached(query: list[str], ask: Callable[[], list[str]], *, refresh: bool = False) -> list[str]:
    """Return the stored answer to a query, or else ask the index and store its answer.

    With `refresh`, for what a new release could change, a stored answer serves only offline.
    """
    asked = json.dumps([*query, sys.implementation.cache_tag]).encode()
    file = cache_folder() / "index" / f"{hashlib.sha256(asked).hexdigest()[:16]}.json"
    answer = None
    with suppress(CannotCheck, KeyError):
        answer = list(files.read_json(file, "cached answer")["answer"])
    if answer is None or refresh:
        try:
            answer = ask()
            with suppress(CannotCheck):  # A cache that was built ahead may be read-only.
                files.write_json(file, {"question": query, "answer": answer})
        except CannotCheck:
            if answer is None:
                raise
    return answer
