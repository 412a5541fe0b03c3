"""Finds the installed optional packages that old pinned releases would import, and break on."""

from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from seqcheck.environments.pins import ML_LIBRARIES, SHARED, requirements

_VERSION_SENSITIVE = {"torch", "huggingface-hub", *ML_LIBRARIES.values()}


def too_new(overlay: Path, on_gpu: bool = False) -> list[str]:
    """The installed modules that are optional dependencies of the overlay's libraries, and that
    depend on such libraries in turn. For example, an old transformers breaks on a new `kernels`.

    On a GPU, kernels and engines are under test, so those that fit the overlay are not among them.
    """
    pinned: dict[str, metadata.Distribution] = {
        canonicalize_name(d.name): d for d in metadata.distributions(path=[str(overlay)])
    }
    optional = [
        r for name in pinned.keys() & _VERSION_SENSITIVE for r in requirements(pinned[name])
    ]
    hidden = set()
    for name in {_name(r) for r in optional} - pinned.keys() - {*SHARED}:
        with suppress(metadata.PackageNotFoundError):
            installed = metadata.distribution(name)
            needs = [
                r
                for r in requirements(installed)
                if "extra" not in str(r.marker) and _name(r) in _VERSION_SENSITIVE
            ]
            accepted = [r for r in optional if _name(r) == name]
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
    replaced = [r for r in needs if _name(r) in pinned]
    if not replaced:
        return True
    # A need with no range, as peft's of transformers, says nothing of old releases.
    admits = all(r.specifier and _admits(r, pinned[_name(r)]) for r in replaced)
    return admits and all(_admits(r, installed) for r in accepted)


def _admits(requirement: Requirement, distribution: metadata.Distribution) -> bool:
    return requirement.specifier.contains(distribution.version, prereleases=True)


def _name(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)
