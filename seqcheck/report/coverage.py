"""What a run did not cover, and how to change that. Every output format ends with it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from seqcheck.core.explain import listed, one_line
from seqcheck.core.report import RAN
from seqcheck.core.result import Result
from seqcheck.report.overview import Overview

_REMEDIES = {
    "never varied": "Try another value with --set NAME=VALUE, or several with "
    "Target(options={NAME: [...]}).",
    "not read": "Give the key a usual name, or name it with --set labels_key=NAME or the like.",
    "not classified": "seqcheck does not know these config fields, so they kept their defaults. "
    "Try another value with --set NAME=VALUE.",
}


def gaps(results: Iterable[Result]) -> dict[str, dict[str, list[str]]]:
    """For each target, the names under each kind of gap, such as "never applied"."""
    found = {}
    for target, own in _by_target(results).items():
        kinds = {
            "never applied": list(dict.fromkeys(r.rule for r in _never_applied(own))),
            "never varied": _never_varied(own),
            "not read": list(dict.fromkeys(key for r in own for key in r.unread)),
            "not classified": list(dict.fromkeys(n for r in own for n in r.unclassified)),
        }
        if any(kinds.values()):
            found[target] = {kind: names for kind, names in kinds.items() if names}
    return found


def remedies(results: Sequence[Result]) -> list[tuple[str, str]]:
    """Pairs of a gap and the way to close it. Rules that need the same thing share a pair."""
    rules: dict[str, dict[str, None]] = defaultdict(dict)
    for result in _never_applied(results):
        if result.message:
            rules[result.message][result.rule] = None
    pairs = [(", ".join(names), message) for message, names in rules.items()]
    kinds = {kind for of_target in gaps(results).values() for kind in of_target}
    return pairs + [(kind, how) for kind, how in _REMEDIES.items() if kind in kinds]


def notes(results: Sequence[Result]) -> list[str]:
    """How far the searches of one target crossed its options, and how its code was read."""
    searches = {(r.cell, r.layout, repr(r.settings)): r.pairs for r in results if r.pairs}
    covered, total = (sum(pairs[index] for pairs in searches.values()) for index in (0, 1))
    found = [f"pairs of option values covered: {covered:,} of {total:,}"] if total else []
    readings = dict.fromkeys(reading for result in results for reading in result.readings)
    return found + ([f"read: {'; '.join(readings)}"] if readings else [])


def all_notes(results: Iterable[Result]) -> list[str]:
    return [f"{target}: {n}" for target, own in _by_target(results).items() for n in notes(own)]


def lines(shown: Overview) -> list[str]:
    """The gaps and their remedies, as plain text."""
    found = [f"cells that were left out: {listed(shown.left_out)}"] if shown.left_out else []
    found += all_notes(shown.results)
    for target, kinds in gaps(shown.results).items():
        found += [target, *(f"  {kind}: {', '.join(names)}" for kind, names in kinds.items())]
    if pairs := remedies(shown.results):
        found += ["To cover more:", *(f"  {gap}: {how}" for gap, how in pairs)]
    return list(map(one_line, found))


def _by_target(results: Iterable[Result]) -> dict[str, list[Result]]:
    found: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        found[result.target].append(result)
    return found


def _never_applied(results: Sequence[Result]) -> list[Result]:
    """A rule that applied to a target in any layout is no gap."""
    applied = {(r.target, r.rule) for r in results if r.status in RAN}
    return [r for r in results if r.status == "inconclusive" and (r.target, r.rule) not in applied]


def _never_varied(results: Sequence[Result]) -> list[str]:
    """A matrix can vary a parameter from one search to the next."""
    values: dict[str, set[str]] = defaultdict(set)
    for result in results:
        for name in result.unvaried:
            values[name].add(repr(result.settings.get(name, ...)))
    return [name for name, seen in values.items() if len(seen) == 1]
