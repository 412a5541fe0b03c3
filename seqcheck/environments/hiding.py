"""Finds the installed optional packages that old pinned releases would import, and break on."""

from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from seqcheck.environments.pins import ML_LIBRARIES, SHARED, requirements

_VERSION_SENSITIVE = {"torch", "huggingface-hub", *ML_LIBRARIES.values()}
_GPU_KERNELS = ("transformer-engine", "flash-attn")
"""These are built for the installed torch, which no pin replaces. On a GPU they are under test."""


def too_new(overlay: Path, on_gpu: bool = False) -> list[str]:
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
        if on_gpu and name.startswith(_GPU_KERNELS):
            continue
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
