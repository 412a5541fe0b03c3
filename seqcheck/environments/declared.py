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
from packaging.utils import canonicalize_name
from packaging.version import Version

from seqcheck.core import files
from seqcheck.core.errors import CannotCheck
from seqcheck.environments import releases, uv
from seqcheck.environments.building import as_of_latest, cache_folder
from seqcheck.environments.pins import (
    SHARED,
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
        about = [r for r in requirements(self.texts) if canonicalize_name(r.name) == package]
        plain = [r for r in about if "extra" not in str(r.marker)]
        plain = [r for r in plain if not r.marker or r.marker.evaluate()]
        return [requirement.specifier for requirement in plain or about]

    def conflict(self, pin: str) -> str | None:
        package, _, version = pin.partition("==")
        ranges = self.ranges(package)
        if not ranges or any(Version(version).base_version in allowed for allowed in ranges):
            return None
        return f"{self.owner} declares {package}{ranges[0]}."

    def floor(self, package: str) -> Version | None:
        bounds = [
            [Version(s.version.rstrip(".*")) for s in allowed if s.operator in (">=", "~=", "==")]
            for allowed in self.ranges(package)
        ]
        return min((max(lower) for lower in bounds if lower), default=None)


def of_release(pin: str) -> Declaration:
    def ask(work: Path) -> list[str]:
        uv.run("install", "--no-deps", "--target", "alone", pin, wanted=pin, folder=work)
        found = installed_in(work / "alone").values()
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
    return _latest_answer(["newest", package], lambda _: [str(releases.latest(package))])[0]


def nearest(package: str, side: str, release: str) -> list[str]:
    """Return the closest release on one side (`<`, `>=` or `>`) of this one, in a list, or `[]`."""

    def ask(_: Path) -> list[str]:
        return [str(found)] if (found := releases.nearest(package, side, release)) else []

    return _latest_answer(["nearest", package, side, release], ask)


def _latest_answer(query: list[str], ask: Callable[[Path], list[str]]) -> list[str]:
    """Ask the index what a new release could change, and use the cache only if that fails."""
    try:
        return _cached(query, ask, refresh=True)
    except CannotCheck:
        if not _cache_file(query).is_file():
            raise
        return _cached(query, lambda _: [])


def resolved_versions(pins: Pins, libraries: Iterable[str]) -> dict[str, str]:
    """Return the releases of these libraries that a check with these pins would run on."""
    wanted = sorted({*libraries} - {name_of(pin) for pin in pins})

    def ask(work: Path) -> list[str]:
        (work / "wanted.in").write_text("\n".join([*pins, *wanted]))
        (work / "excludes.txt").write_text("\n".join(SHARED))
        plain = ("--no-header", "--no-annotate", "--excludes", "excludes.txt")
        as_of = as_of_latest(pins, work)
        return uv.run("compile", "wanted.in", *plain, *as_of, wanted=pins[0], folder=work).split()

    if not pins:
        return {name: _installed(name) or newest(name) for name in wanted}
    resolved = _cached(["companions", *pins, *wanted], ask) if wanted else []
    return versions_of(pin for pin in resolved if name_of(pin) in wanted)


def _installed(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _cache_file(query: list[str]) -> Path:
    asked = json.dumps([*query, sys.implementation.cache_tag]).encode()
    return cache_folder() / "index" / f"{hashlib.sha256(asked).hexdigest()[:16]}.json"


def _cached(
    query: list[str], ask: Callable[[Path], list[str]], *, refresh: bool = False
) -> list[str]:
    file = _cache_file(query)
    if not refresh:
        with suppress(CannotCheck, KeyError):
            return list(files.read_json(file, "cached answer")["answer"])
    with tempfile.TemporaryDirectory() as work:
        answer = ask(Path(work))
    with suppress(CannotCheck):  # A cache that was built ahead may be read-only.
        files.write_json(file, {"question": query, "answer": answer})
    return answer
