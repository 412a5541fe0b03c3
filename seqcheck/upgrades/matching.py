"""Matches the results of two runs to each other."""

from collections.abc import Callable, Hashable, Sequence
from pathlib import PurePath

from seqcheck.core.case import Value
from seqcheck.core.result import Result
from seqcheck.targets import catalogue
from seqcheck.upgrades.selection import code_settings

Scope = Callable[[Result], tuple[Hashable, ...]]


def scope_for(old: Sequence[Result], new: Sequence[Result]) -> Scope:
    """A key to match results by: target, cell, rule, device and settings. No layout or version."""
    before, after = ({result.target for result in side} for side in (old, new))
    shared_targets, one_each = before & after, len(before) == len(after) == 1
    shared_cells = {result.cell for result in old} & {result.cell for result in new}

    def scope(result: Result) -> tuple[Hashable, ...]:
        target = result.target
        if ":" in target and target not in shared_targets:
            # The user's code may have been run from another folder, or renamed.
            target = "" if one_each else PurePath(target).name
        paths = code_settings(result)
        settings = sorted((k, repr(v)) for k, v in result.settings.items() if k not in paths)
        cell = result.cell if result.cell in shared_cells else None
        return target, cell, result.rule, result.device, *settings

    return scope


def same_witness(one: Result, other: Result) -> bool:
    return one.witness is not None and one.witness == other.witness


def same_cause(one: Result, other: Result) -> bool:
    """A crash's cause names the function that raised, which a release may rename."""
    causes = {result.cause.partition(" in ")[0] for result in (one, other)}
    return len(causes - {""}) < 2


def subsumes(one: Result, other: Result) -> bool:
    """Whether a search that had found `one` would treat `other` as a duplicate of it."""
    covered = all(
        name in other.trigger and _same_choice(value, other.trigger[name])
        for name, value in one.trigger.items()
    )
    if one.witness is None and not same_cause(one, other):
        return False
    same_trigger = len(one.trigger) == len(other.trigger)
    return one.layout == other.layout and covered and (same_trigger or same_cause(one, other))


def _same_choice(one: Value, other: Value) -> bool:
    """Any two integers match, since the size that shows a fault depends on the generated rows."""
    return one == other or type(one) is type(other) is int


def same_code(one: Result, other: Result) -> bool:
    """Whether both ran the same libraries. Reports do not version a user's file or a checkout."""
    built_in = catalogue.built_ins().get(one.target)
    if not (built_in and built_in.libraries) or code_settings(one) or code_settings(other):
        return False
    named = built_in.libraries[0] in one.versions
    return named and (one.versions, one.pins) == (other.versions, other.pins)
