"""Sorts the fields of an installed release's config into searched, excluded and unknown."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import MISSING, Field, fields, replace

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
        library_defaults=_defaults(names, searched),
        unclassified=unknown,
    )


def _defaults(config: Iterable[str], names: Collection[str]) -> dict[str, str]:
    """Return the defaults of these fields, if the config maps its names to a dataclass's fields."""
    if not isinstance(config, Mapping):
        return {}
    found = {}
    for name, each in config.items():
        if name in names and isinstance(each, Field):
            made = each.default if each.default_factory is MISSING else each.default_factory()
            # A release may turn one choice into a list of one, or into an enum.
            value = made[0] if isinstance(made, list) and len(made) == 1 else made
            found[name] = str(getattr(value, "value", value))
    return found


def unknown_settings(spec: TargetSpec, given: Mapping[str, object]) -> dict[str, object]:
    """Return the values that a case gives to fields that seqcheck does not know."""
    return {name: given[name] for name in spec.unclassified if name in given}
