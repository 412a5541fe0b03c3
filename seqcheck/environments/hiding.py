"""Keeps today's optional packages away from the old releases that would pick them up."""

import sys
from collections.abc import Collection
from contextlib import suppress
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from seqcheck.environments.pins import FAMILY, SHARED, requirements

_COUPLING = {"torch", "huggingface-hub", *FAMILY.values()}


def too_new(overlay: Path) -> list[str]:
    """The installed modules that the overlay's libraries use if they find them, and that in turn
    depend on such libraries. An old transformers breaks on today's `kernels`, for one."""
    pinned = {canonicalize_name(d.name): d for d in metadata.distributions(path=[str(overlay)])}
    optional = {
        canonicalize_name(requirement.name)
        for name in pinned.keys() & _COUPLING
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
            if needs & _COUPLING:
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
