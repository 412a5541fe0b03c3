"""Finds the installed packages that must be hidden from an overlay's libraries."""

from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from seqcheck.environments.pins import ML_LIBRARIES, SHARED, installed_in, requirements

_VERSION_SENSITIVE = {"torch", "huggingface-hub", *ML_LIBRARIES.values()}
Distributions = dict[str, metadata.Distribution]


@cache
def hidden_by(overlay: Path, on_gpu: bool) -> Distributions:
    """Return the installed packages that the overlay would break, or that would break it."""
    pinned = installed_in(overlay)
    # Where a package is installed twice, the first is the one that is imported.
    everything = reversed(list(metadata.distributions()))
    installed = {canonicalize_name(each.name or ""): each for each in everything}
    others = {str(n): d for n, d in installed.items() if n not in pinned and n not in SHARED}
    hidden = _too_new(pinned, others, on_gpu) | _unwanted(pinned, others)
    needs = {name: _needs(each) for name, each in others.items()}
    while broken := {
        name
        for name in others.keys() - hidden
        for need in needs[name]
        if need.name in hidden or (need.name in pinned and not _admits(need, pinned[need.name]))
    }:
        hidden |= broken
    return {name: others[name] for name in sorted(hidden)}


def modules_of(distribution: metadata.Distribution) -> set[str]:
    files = distribution.files or ()
    return {file.parts[0] for file in files if file.parts[1:] == ("__init__.py",)}


def _needs(distribution: metadata.Distribution) -> list[Requirement]:
    """Return the requirements without which a package cannot be used here."""
    declared = requirements(distribution.requires)
    return [each for each in declared if not each.marker or each.marker.evaluate({"extra": ""})]


def _too_new(pinned: Distributions, others: Distributions, on_gpu: bool) -> set[str]:
    """Return the optional dependencies of the pinned libraries that depend on such libraries.

    For example, an old transformers breaks on a new `kernels`. On a GPU, kernels and engines are
    under test, so those that fit the overlay stay visible.
    """
    sensitive = pinned.keys() & _VERSION_SENSITIVE
    optional = [each for name in sensitive for each in requirements(pinned[name].requires)]
    hidden = set()
    for name in {each.name for each in optional} & others.keys():
        needs = [each for each in _needs(others[name]) if each.name in _VERSION_SENSITIVE]
        accepted = [each for each in optional if each.name == name]
        if needs and not (on_gpu and _fits(others[name], needs, accepted, pinned)):
            hidden.add(name)
    return hidden


def _unwanted(pinned: Distributions, others: Distributions) -> set[str]:
    """Return the trainer libraries that a pinned package would use, but in another release."""
    unwanted = set()
    for each in pinned.values():
        declared = requirements(each.requires)
        for name in {need.name for need in declared} & others.keys() & _VERSION_SENSITIVE:
            if not any(_admits(need, others[name]) for need in declared if need.name == name):
                unwanted.add(name)
    return unwanted


def _fits(
    installed: metadata.Distribution,
    needs: list[Requirement],
    accepted: list[Requirement],
    pinned: Distributions,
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
