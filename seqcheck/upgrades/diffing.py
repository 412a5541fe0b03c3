"""Sorts the results of two reports into what broke, what was fixed and what is not known.

A search can miss a finding, so its absence proves nothing. Only a witness that was run on both
sides does, and `with_witnesses_of` runs them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath

from seqcheck.core.case import Value
from seqcheck.core.report import RAN, Report, is_unfinished
from seqcheck.core.result import COMMAND, Result, group_by
from seqcheck.core.trained import RULE
from seqcheck.environments.pins import Pins, name_of, parse_pins, versions_of
from seqcheck.report.changes import Change, Changes
from seqcheck.report.overview import in_release_order
from seqcheck.report.replays import code_settings
from seqcheck.search.replay import GONE, NOT_OFFERED, clears, replay_each, same_cause
from seqcheck.search.session import Session
from seqcheck.targets import catalogue
from seqcheck.targets.driver import versions
from seqcheck.upgrades.what_changed import changes_between, why_not_compared

_MISSED = "Both sides ran the same code, and one search missed it."
Scope = tuple[object, ...]


def diff(old: Report, new: Report) -> Changes:
    """Return what changed from the old report to the new one."""
    if old.data and new.data:  # A preflight's settings follow its config, and may be what changed.
        old, new = (
            replace(each, results=tuple(replace(r, settings={}) for r in each.results))
            for each in (old, new)
        )
    scope = _scope_for(old.results, new.results)
    # A snapshot's results are about its own file. The two reports are compared directly.
    old_results = group_by((r for r in old.results if r.rule != RULE), scope)
    new_results = group_by((r for r in new.results if r.rule != RULE), scope)
    # A job that could not run has one result, which applies to all its rules.
    stopped = {
        (scope(r)[0], r.cell, r.layout): r for r in new.results if r.status in ("error", "skipped")
    }
    changes = [Change("changed", result) for result in changes_between(old, new)]
    for key in old_results | new_results:
        before = old_results[key]
        after = new_results[key]
        changes += [_of_new_finding(result, before) for result in _findings(after)]
        changes += _of_old_findings(before, after)
        changes += _new_refusals(before, after)
        for passed in {r.layout: r for r in before if r.status == "passed"}.values():
            on_layout = [r for r in after if r.layout == passed.layout or _same_witness(r, passed)]
            if not any(r.status in RAN and not _only_replayed(r, passed) for r in on_layout):
                why = next(iter(on_layout), stopped.get((key[0], passed.cell, passed.layout)))
                if not _is_moot(passed, why, new):
                    changes.append(Change("coverage lost", passed, _now_is(why)))
    errors = {r.message: r for r in new.results if r.status == "error"}
    changes += [Change("to note", error) for error in errors.values()]
    checked = not errors and any(result.status in RAN for result in new.results)
    sides = {"old": old, "new": new}
    unfinished = [side for side, report in sides.items() if any(map(is_unfinished, report.results))]
    moved = _differing(_releases(old), _releases(new))
    return Changes(changes, moved, checked, unfinished, why_not_compared(old, new))


def _is_moot(passed: Result, why: Result | None, new: Report) -> bool:
    """True if a user's job still runs, and no longer has what a rule is about, such as padding."""
    is_own_job = new.data is not None or passed.kind == COMMAND
    alike = (r for r in new.results if (r.target, r.layout) == (passed.target, passed.layout))
    has_nothing = why is None or (why.status == "inconclusive" and not why.message)
    if new.data is not None and why is not None:
        has_nothing = why.status == "inconclusive"
    return is_own_job and has_nothing and any(result.status in RAN for result in alike)


def _findings(results: Sequence[Result]) -> list[Result]:
    """Return one side's findings, less those that a replay met by chance and a search has too."""
    own = [r for r in results if r.is_finding and not r.message.startswith(GONE)]
    met = [r for r in results if r.message.startswith(GONE)]
    return own + [r for r in met if not any(_same_fault(other, r) for other in own)]


def _only_replayed(result: Result, passed: Result) -> bool:
    """True if `result` is the pass of one witness, where `passed` was that of a whole search."""
    return result.status == "passed" and bool(result.witness) and not passed.witness


def _of_new_finding(result: Result, before: Sequence[Result]) -> Change:
    """Classify a finding of the new side, given the old side's results for its rule."""
    reruns = [r for r in before if _same_witness(r, result)]
    cleared = [r for r in reruns if clears(r, result) or r.cause == NOT_OFFERED]
    matching = [r for r in (reruns if cleared else before) if _same_fault(r, result)]
    # An accepted finding does not stand for what it has grown into.
    earlier = [r for r in matching if not (r.known and result.grown)]
    added = set(result.rows).difference(*(r.rows for r in earlier))
    if any(r.status in ("failed", result.status) for r in earlier) and not added:
        note = "It is a warning." if result.status == "warned" else ""
        return Change("still failing", result, note)
    if cleared and cleared[0].is_finding:
        note = "On the old side its witness shows only another fault."
    elif cleared:
        passed = cleared[0].status == "passed"
        note = "Its witness passes on the old side." if passed else _now_is(cleared[0], "It was")
    elif earlier:
        note = "It affects more records." if added else "It was only a warning."
    elif any(_same_code(r, result) for r in before):
        return Change("still failing", result, _MISSED)
    elif reruns:
        note = _now_is(reruns[0], "On the old side its witness is")
    else:
        note = "Its witness was not run on the old side." if result.witness else ""
    return Change("broke" if result.is_new_failure else "to note", result, note)


def _of_old_findings(before: Sequence[Result], after: Sequence[Result]) -> Iterator[Change]:
    """Classify the old side's findings that the new side does not have."""
    for result in _findings(before):
        reruns = [r for r in after if _same_witness(r, result)]
        on_layout = [r for r in after if r.layout == result.layout]
        if any(r.status == "passed" for r in reruns):
            yield Change("fixed", result, "Its witness passes.")
        elif any(clears(r, result) for r in reruns):
            yield Change("fixed", result, "Its witness now shows only another fault.")
        elif refused := [r for r in reruns if r.cause == NOT_OFFERED]:
            yield Change("fixed", result, _now_is(refused[0]))
        elif any(_same_fault(r, result) for r in after):
            continue  # `_of_new_finding` lists it.
        elif any(_same_code(r, result) for r in after):
            yield Change("still failing", result, _MISSED)
        elif not any(r.status in RAN for r in reruns or on_layout):
            yield Change("unconfirmed", result, _now_is(next(iter(reruns or on_layout), None)))
        elif result.witness is None or (result.kind == COMMAND and not result.trigger):
            # It came from no search, or from a command's first run, so nothing was left to chance.
            yield Change("fixed", result)
        elif any(r.is_finding for r in reruns):
            yield Change("unconfirmed", result, "Another fault on its witness may hide it.")
        else:
            yield Change("unconfirmed", result, "The new search may have missed it.")


def _is_refusal(result: Result) -> bool:
    """True for a search's result about options that the target refused."""
    return result.status == "skipped" and bool(result.witness) and result.cause != NOT_OFFERED


def _new_refusals(before: Sequence[Result], after: Sequence[Result]) -> Iterator[Change]:
    """Yield lost coverage for options that used to run and are now refused."""
    for result in filter(_is_refusal, after):
        reruns = [r for r in before if _same_witness(r, result)]
        on_layout = [r for r in before if r.layout == result.layout]
        known = any(_is_refusal(r) and _subsumes(r, result) for r in on_layout)
        ran = any(r.status == "passed" and not _same_code(r, result) for r in reruns or on_layout)
        if ran and (reruns or not known):
            yield Change("coverage lost", result, _now_is(result))


def _now_is(result: Result | None, start: str = "It is now") -> str:
    if result is None:
        return "It is missing from the new report."
    status = "an error" if result.status == "error" else result.status
    return f"{start} {status}. {' '.join(result.message.split())[:200]}".strip()


def _differing(old: dict[str, str], new: dict[str, str]) -> dict[str, tuple[str, str]]:
    """Return the packages whose releases differ, with the old and the new."""
    return {
        name: (old.get(name, "none"), new.get(name, "none"))
        for name in sorted(old | new)
        if old.get(name) != new.get(name)
    }


def _releases(report: Report) -> dict[str, str]:
    """Return the releases of each package that a report's results ran on."""
    found = defaultdict(set)
    for result in report.results:
        for name, version in (versions_of(result.pins) | result.versions).items():
            found[name].add(version)
    return {name: ", ".join(sorted(each, key=in_release_order)) for name, each in found.items()}


def _scope_for(old: Sequence[Result], new: Sequence[Result]) -> Callable[[Result], Scope]:
    """Return a key function that matches results by target, cell, rule, device and settings."""
    old_targets = {result.target for result in old}
    new_targets = {result.target for result in new}
    shared_targets = old_targets & new_targets
    one_each = len(old_targets) == len(new_targets) == 1
    shared_cells = {result.cell for result in old} & {result.cell for result in new}

    def scope(result: Result) -> Scope:
        target = result.target
        if ":" in target and target not in shared_targets:
            # The user's code may have been run from another folder, or renamed.
            target = "" if one_each else PurePath(target).name
        paths = code_settings(result)
        settings = sorted((k, repr(v)) for k, v in result.settings.items() if k not in paths)
        cell = result.cell if result.cell in shared_cells else None
        return target, cell, result.rule, result.device, *settings

    return scope


def _same_witness(one: Result, other: Result) -> bool:
    return one.witness is not None and one.witness == other.witness


def _same_fault(one: Result, other: Result) -> bool:
    """True if `one` is a finding that stands for `other`: by its witness, or by its trigger."""
    is_rerun = _same_witness(one, other) and same_cause(one, other)
    return one.is_finding and (is_rerun or _subsumes(one, other))


def _subsumes(one: Result, other: Result) -> bool:
    """True if a search that had found `one` would treat `other` as a duplicate of it."""
    # Any two integers count as equal, since the size that shows a fault depends on the rows.
    covered = one.trigger.keys() <= other.trigger.keys() and all(
        value == other.trigger[name] or type(value) is type(other.trigger[name]) is int
        for name, value in one.trigger.items()
    )
    refused_alike = _is_refusal(one) and len(one.trigger) == len(other.trigger)
    return one.layout == other.layout and covered and (refused_alike or same_cause(one, other))


def _same_code(one: Result, other: Result) -> bool:
    """True if both ran the same releases. It is never so for a user's file or a checkout."""
    built_in = catalogue.built_ins().get(one.target)
    if not (built_in and built_in.libraries) or code_settings(one) or code_settings(other):
        return False
    named = built_in.libraries[0] in one.versions
    return named and (one.versions, one.pins) == (other.versions, other.pins)


def with_witnesses_of(
    session: Session,
    report: Report,
    other: Report,
    pins_of: Callable[[Result], Pins | None],
    code: Mapping[str, Value] | None = None,
) -> Report:
    """Return the report, with a result for each witness of `other` that it has not already run.

    `pins_of` gives the environment that one of the report's results came from, or None if that
    may not be run. The caller must make sure that the result's target is safe to import.
    """
    scope = _scope_for(report.results, other.results)
    groups = defaultdict(list)
    for theirs in other.results:
        if not (theirs.witness and (theirs.is_finding or _is_refusal(theirs))):
            continue
        # Match by target and cell, not by rule: the finding's rule may have no result on our side.
        place = scope(theirs)[:2]
        ours = [r for r in report.results if r.layout == theirs.layout and scope(r)[:2] == place]
        reruns = [r for r in ours if _same_witness(r, theirs) and scope(r) == scope(theirs)]
        # A finding of another cause on the same witness says nothing of this one.
        if not ours or any(not r.is_finding or same_cause(r, theirs) for r in reruns):
            continue
        if (pins := pins_of(ours[0])) is not None:
            groups[ours[0].target, pins].append(theirs)
    added = []
    for (target, pins), group in groups.items():
        replayed = replay_each(session, group, target=target, pins=pins, code=code)
        for theirs, result in zip(group, replayed, strict=True):
            result = replace(result, layout=theirs.layout, cell=theirs.cell)
            matching = [r for r in report.results if scope(r) == scope(result)]
            if clears(result, theirs) or not any(
                r.status == result.status and _subsumes(r, result) for r in matching
            ):
                added.append(result)
    return replace(report, results=(*report.results, *added))


def recorded_pins(result: Result) -> Pins | None:
    """Return the pins that rebuild a stored result's environment, or None if that is not safe.

    It is safe if they name only a built-in target's own libraries.
    """
    built_in = catalogue.built_ins().get(result.target)
    if built_in is None or code_settings(result) or result.device != "cpu":
        return None
    libraries = built_in.needs(result.layout, result.settings)
    if result.pins:
        pins = parse_pins(result.pins)
        return pins if all(name_of(pin) in libraries for pin in pins) else None
    recorded = {name: result.versions[name] for name in libraries if name in result.versions}
    if len(recorded) < len(libraries):
        return None
    if recorded == versions(*libraries):
        return ()
    return parse_pins(f"{name}=={version}" for name, version in recorded.items())
