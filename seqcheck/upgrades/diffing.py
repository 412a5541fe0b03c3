"""Sorts the results of two reports into what broke, what was fixed and what is not known.

A search can miss a finding, so its absence proves nothing. Only a witness run on both sides does.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import PurePath

from packaging.version import InvalidVersion, Version

from seqcheck.core.case import Value
from seqcheck.core.report import RAN, Report
from seqcheck.core.result import Result
from seqcheck.environments.pins import versions_of
from seqcheck.report.changes import Change, Changes
from seqcheck.search.replay import NOT_OFFERED
from seqcheck.targets import catalogue
from seqcheck.upgrades.selection import code_settings

_MISSED = "Both sides ran the same code, and one search missed it."
Scope = Callable[[Result], tuple[Hashable, ...]]


def diff(old: Report, new: Report) -> Changes:
    scope = scope_for(old.results, new.results)
    sides: dict[object, tuple[list[Result], list[Result]]] = defaultdict(lambda: ([], []))
    for side, report in enumerate((old, new)):
        for result in report.results:
            sides[scope(result)][side].append(result)
    # A job that could not run has one result, which applies to all its rules.
    stopped = {
        (scope(r)[0], r.cell, r.layout): r for r in new.results if r.status in ("error", "skipped")
    }
    changes: list[Change] = []
    for before, after in sides.values():
        changes += _of_new_findings(before, after)
        changes += _of_old_findings(before, after)
        changes += _new_refusals(before, after)
        for passed in {r.layout: r for r in before if r.status == "passed"}.values():
            on_layout = [r for r in after if r.layout == passed.layout or same_witness(r, passed)]
            if not any(r.status in RAN and not _only_replayed(r, passed) for r in on_layout):
                why = next(
                    iter(on_layout), stopped.get((scope(passed)[0], passed.cell, passed.layout))
                )
                changes.append(Change("coverage lost", passed, _now_is(why)))
    errors = {r.message: r for r in new.results if r.status == "error"}
    changes += [Change("to note", error) for error in errors.values()]
    checked = not errors and any(result.status in RAN for result in new.results)
    return Changes(tuple(changes), _versions(old, new), checked)


def _only_replayed(result: Result, passed: Result) -> bool:
    """True if one replayed witness passes where a whole search did, which does not match it."""
    return result.status == "passed" and bool(result.witness) and not passed.witness


def _of_new_findings(before: Sequence[Result], after: Sequence[Result]) -> Iterator[Change]:
    for result in (r for r in after if r.is_finding):
        reruns = [r for r in before if same_witness(r, result)]
        cleared = [r for r in reruns if r.status == "passed" or r.cause == NOT_OFFERED]
        matching = reruns if cleared else reruns + [r for r in before if subsumes(r, result)]
        # An accepted finding does not stand for what it has grown into.
        earlier = [r for r in matching if r.is_finding and not (r.known and result.grown)]
        added = set(result.rows).difference(*(r.rows for r in earlier))
        if any(r.status in ("failed", result.status) for r in earlier) and not added:
            note = "It is a warning." if result.status == "warned" else ""
            yield Change("still failing", result, note)
            continue
        if cleared:
            passed = cleared[0].status == "passed"
            note = (
                "Its witness passes on the old side." if passed else _now_is(cleared[0], "It was")
            )
        elif earlier:
            note = "It affects more records." if added else "It was only a warning."
        elif any(same_code(r, result) for r in before):
            yield Change("still failing", result, _MISSED)
            continue
        elif reruns:
            note = _now_is(reruns[0], "On the old side its witness is")
        else:
            note = "Its witness was not run on the old side." if result.witness else ""
        yield Change(
            "broke" if result.status == "failed" and not result.known else "to note", result, note
        )


def _of_old_findings(before: Sequence[Result], after: Sequence[Result]) -> Iterator[Change]:
    for result in (r for r in before if r.is_finding):
        reruns = [r for r in after if same_witness(r, result)]
        on_layout = [r for r in after if r.layout == result.layout]
        if any(r.status == "passed" for r in reruns):
            yield Change("fixed", result, "Its witness passes.")
        elif refused := [r for r in reruns if r.cause == NOT_OFFERED]:
            yield Change("fixed", result, _now_is(refused[0]))
        elif any(r.is_finding and (r in reruns or subsumes(r, result)) for r in after):
            continue  # _of_new_findings lists it.
        elif any(same_code(r, result) for r in after):
            yield Change("still failing", result, _MISSED)
        elif not any(r.status in RAN for r in reruns or on_layout):
            yield Change("unconfirmed", result, _now_is(next(iter(reruns or on_layout), None)))
        elif result.witness is None:
            yield Change("fixed", result)  # It came from no search, so nothing was left to chance.
        else:
            yield Change("unconfirmed", result, "The new search may have missed it.")


def is_refusal(result: Result) -> bool:
    """True for a search's result about options that the target refused."""
    return result.status == "skipped" and bool(result.witness) and result.cause != NOT_OFFERED


def _new_refusals(before: Sequence[Result], after: Sequence[Result]) -> Iterator[Change]:
    """Yield lost coverage for options that used to run and are now refused."""
    for result in filter(is_refusal, after):
        reruns = [r for r in before if same_witness(r, result)]
        on_layout = [r for r in before if r.layout == result.layout]
        known = any(is_refusal(r) and subsumes(r, result) for r in on_layout)
        ran = any(r.status == "passed" and not same_code(r, result) for r in reruns or on_layout)
        if ran and (reruns or not known):
            yield Change("coverage lost", result, _now_is(result))


def _now_is(result: Result | None, start: str = "It is now") -> str:
    if result is None:
        return "It is missing from the new report."
    status = "an error" if result.status == "error" else result.status
    return f"{start} {status}. {' '.join(result.message.split())[:200]}".strip()


def _versions(old: Report, new: Report) -> dict[str, tuple[str, str]]:
    before = _releases(old)
    after = _releases(new)
    return {
        name: (before.get(name, "none"), after.get(name, "none"))
        for name in sorted(before.keys() | after.keys())
        if before.get(name) != after.get(name)
    }


def _releases(report: Report) -> dict[str, str]:
    found: dict[str, set[str]] = defaultdict(set)
    for result in report.results:
        for name, version in (versions_of(result.pins) | result.versions).items():
            found[name].add(version)
    return {name: ", ".join(sorted(versions, key=_sort_key)) for name, versions in found.items()}


def _sort_key(version: str) -> Version:
    try:
        return Version(version)
    except InvalidVersion:
        return Version("0")


def scope_for(old: Sequence[Result], new: Sequence[Result]) -> Scope:
    """Return a key function that matches results by target, cell, rule, device and settings."""
    before, after = ({result.target for result in side} for side in (old, new))
    shared_targets = before & after
    one_each = len(before) == len(after) == 1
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
    """True if the causes agree, apart from a crash's function, which a release may rename."""
    causes = {result.cause.partition(" in ")[0] for result in (one, other)}
    return len(causes - {""}) < 2


def subsumes(one: Result, other: Result) -> bool:
    """True if a search that had found `one` would treat `other` as a duplicate of it."""
    covered = all(
        name in other.trigger and _same_choice(value, other.trigger[name])
        for name, value in one.trigger.items()
    )
    if one.witness is None and not same_cause(one, other):
        return False
    same_trigger = len(one.trigger) == len(other.trigger)
    return one.layout == other.layout and covered and (same_trigger or same_cause(one, other))


def _same_choice(one: Value, other: Value) -> bool:
    """True for equal values and any two integers: the size that shows a fault depends on rows."""
    return one == other or type(one) is type(other) is int


def same_code(one: Result, other: Result) -> bool:
    """True if both ran the same libraries. A user's file or a checkout has no version to tell."""
    built_in = catalogue.built_ins().get(one.target)
    if not (built_in and built_in.libraries) or code_settings(one) or code_settings(other):
        return False
    named = built_in.libraries[0] in one.versions
    return named and (one.versions, one.pins) == (other.versions, other.pins)
