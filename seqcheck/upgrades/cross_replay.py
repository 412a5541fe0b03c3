"""Replays each side's witnesses on the other, so that a diff does not depend on search luck."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from seqcheck.core.case import Value
from seqcheck.core.report import Report
from seqcheck.core.result import Result
from seqcheck.environments.pins import Pins, name_of, parse_pins
from seqcheck.report.replays import code_settings
from seqcheck.search.replay import replay_each
from seqcheck.search.session import Session
from seqcheck.targets import catalogue
from seqcheck.targets.driver import versions
from seqcheck.upgrades.diffing import is_refusal, same_witness, scope_for, subsumes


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
    scope = scope_for(report.results, other.results)
    groups: dict[tuple[str, Pins], list[Result]] = {}
    for theirs in other.results:
        if not (theirs.witness and (theirs.is_finding or is_refusal(theirs))):
            continue
        # Match by target and cell, not by rule: the finding's rule may have no result on our side.
        ours = [r for r in report.results if scope(r)[:2] == scope(theirs)[:2]]
        ours = [r for r in ours if r.layout == theirs.layout]
        if not ours or any(same_witness(r, theirs) and scope(r) == scope(theirs) for r in ours):
            continue
        if (pins := pins_of(ours[0])) is not None:
            groups.setdefault((ours[0].target, pins), []).append(theirs)
    added = []
    for (target, pins), group in groups.items():
        replayed = replay_each(session, group, target=target, pins=pins, code=code)
        for theirs, result in zip(group, replayed, strict=True):
            result = replace(result, layout=theirs.layout, cell=theirs.cell)
            matching = [r for r in report.results if scope(r) == scope(result)]
            if not any(
                r.status == result.status != "passed" and subsumes(r, result) for r in matching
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
