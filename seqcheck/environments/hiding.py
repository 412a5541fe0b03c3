"""Hides installed optional packages from old pinned releases, which would import them and break."""

import sys
from collections.abc import Collection
from contextlib import suppress
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from seqcheck.environments.pins import ML_LIBRARIES, SHARED, requirements

_VERSION_SENSITIVE = {"torch", "huggingface-hub", *ML_LIBRARIES.values()}


def too_new(overlay: Path) -> list[str]:
    """The installed modules that are optional dependencies of the overlay's libraries, and that
    depend on such libraries in turn. For example, an old transformers breaks on a new `kernels`."""
    pinned = {canonicalize_name(d.name): d for d in metadata.distributions(path=[str(overlay)])}
    optional = {
        canonicalize_name(requirement.name)
        for name in pinned.keys() & _VERSION_SENSITIVE
        for requirement in requirements(pinned[name])
    }
    hidden = set()
    for name in optional - pinned.keys() - {*SHARED}:
        with suppress(metadata.PackageNotFoundError):
            installed = metadata.distribution(name)
            needs = {
                canonicalize_name(r.name)
                for r in requirements(installed)
                if "extra" not in str(r.marker)
            }
            if needs & _VERSION_SENSITIVE:
                hidden |= {
                    file.parts[0]
                    for file in installed.files or ()
                    if file.parts[1:] == ("__init__.py",)
                }
    return sorted(hidden)


def hide(modules: Collection[str]) -> None:
    """Make these top-level modules look as if they were not installed."""

    class Finder(PathFinder):
        @classmethod
        def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> Any:
            return None if fullname in modules else super().find_spec(fullname, path, target)

    sys.meta_path[:] = [Finder if finder is PathFinder else finder for finder in sys.meta_path]
