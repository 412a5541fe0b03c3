"""When results from two runs are about the same thing."""

from collections.abc import Callable, Hashable, Sequence
from pathlib import PurePath

from seqcheck.core.case import Value
from seqcheck.core.result import Result
from seqcheck.regressions.selection import code_settings
from seqcheck.targets import catalogue

Scope = Callable[[Result], tuple[Hashable, ...]]


def scope_for(old: Sequence[Result], new: Sequence[Result]) -> Scope:
    """What a result is about, less its layout and all that an upgrade changes."""
    before, after = ({result.target for result in side} for side in (old, new))
    shared_targets, one_each = before & after, len(before) == len(after) == 1
    shared_cells = {result.cell for result in old} & {result.cell for result in new}

    def scope(result: Result) -> tuple[Hashable, ...]:
        target = result.target
        if ":" in target and target not in shared_targets:
            # The user's code may have been run from another folder, or renamed.
            target = "" if one_each else PurePath(target).name
        places = code_settings(result)
        settings = sorted((k, repr(v)) for k, v in result.settings.items() if k not in places)
        cell = result.cell if result.cell in shared_cells else None
        return target, cell, result.rule, result.device, *settings

    return scope


def same_witness(one: Result, other: Result) -> bool:
    return one.witness is not None and one.witness == other.witness


def same_cause(one: Result, other: Result) -> bool:
    """A crash's cause names the function that raised, which a release may rename."""
    causes = {result.cause.partition(" in ")[0] for result in (one, other)}
    return len(causes - {""}) < 2


def accounts_for(one: Result, other: Result) -> bool:
    """Whether a search that had found `one` would not have reported `other` as well."""
    covered = all(
        name in other.trigger and _same_choice(value, other.trigger[name])
        for name, value in one.trigger.items()
    )
    if one.witness is None and not same_cause(one, other):
        return False
    same_trigger = len(one.trigger) == len(other.trigger)
    return one.layout == other.layout and covered and (same_trigger or same_cause(one, other))


def _same_choice(one: Value, other: Value) -> bool:
    """Which size shows a fault depends on the rows that happened to be drawn."""
    return one == other or type(one) is type(other) is int


def same_code(one: Result, other: Result) -> bool:
    """Whether both ran the same libraries. Of a user's file or a checkout, no report can say."""
    built_in = catalogue.built_ins().get(one.target)
    if not (built_in and built_in.libraries) or code_settings(one) or code_settings(other):
        return False
    named = built_in.libraries[0] in one.versions
    return named and (one.versions, one.pins) == (other.versions, other.pins)
