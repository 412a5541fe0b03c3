"""Sorts the fields of an installed release's config into searched, excluded and unknown."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, replace

from seqcheck.core.options import Option, Options
from seqcheck.core.spec import TargetSpec

UNSET = "<unset>"
"""The value that means "leave it at its own default". A real default need not be plain data."""


def with_fields(
    spec: TargetSpec, names: Iterable[str], options: type[Options], reasons: Mapping[str, str]
) -> TargetSpec:
    """Return the spec with the config's fields, `names`, sorted into excluded and unknown ones.

    `reasons` maps each reason for an exclusion to field names, with spaces between. A field of
    `options` counts as searched, though some layouts may not offer it. An unknown field becomes an
    option that only `--set` changes.
    """
    why = {name: reason for reason, these in reasons.items() for name in these.split()}
    searched = {field.name for field in fields(options)} | {o.name for o in spec.options}
    others = [name for name in dict.fromkeys(names) if name not in searched and name[0] != "_"]
    unknown = tuple(name for name in others if name not in why)
    return replace(
        spec,
        options=(*spec.options, *(Option(name, (UNSET,), open=True) for name in unknown)),
        excluded={name: why[name] for name in others if name in why},
        unclassified=unknown,
    )


def unknown_settings(spec: TargetSpec, given: Mapping[str, object]) -> dict[str, object]:
    """Return the values that a case gives to fields that seqcheck does not know."""
    return {name: given[name] for name in spec.unclassified if name in given}
