"""What a run did not cover, and how to change that. Every output format ends with it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from seqcheck.core.explain import listed, one_line
from seqcheck.core.report import RAN
from seqcheck.core.result import Result, group_by
from seqcheck.report.overview import Overview

_REMEDIES = {
    "never varied": "Try another value with --set NAME=VALUE, or several with "
    "Target(options={NAME: [...]}).",
    "not read": "Give the key a usual name, or name it with --set labels_key=NAME or the like.",
    "not classified": "seqcheck does not know these config fields, so they kept their defaults. "
    "Try another value with --set NAME=VALUE.",
}


def gaps(results: Iterable[Result]) -> dict[str, dict[str, list[str]]]:
    """Return, for each target, the names under each kind of gap, such as "never applied"."""
    found: dict[str, dict[str, list[str]]] = {}
    for target, own in by_target(results).items():
        kinds = {
            "never applied": [r.rule for r in _never_applied(own)],
            "never varied": _never_varied(own),
            "not read": [key for r in own for key in r.unread],
            "not classified": [name for r in own for name in r.unclassified],
        }
        for kind, names in kinds.items():
            if names:
                found.setdefault(target, {})[kind] = list(dict.fromkeys(names))
    return found


def remedies(results: Sequence[Result]) -> list[tuple[str, str]]:
    """Return pairs of a gap and the way to close it. Rules with the same need share a pair."""
    pairs = [
        (", ".join(dict.fromkeys(r.rule for r in group)), message)
        for message, group in group_by(_never_applied(results), lambda r: r.message).items()
        if message
    ]
    kinds = {kind for of_target in gaps(results).values() for kind in of_target}
    return pairs + [(kind, how) for kind, how in _REMEDIES.items() if kind in kinds]


def notes(results: Sequence[Result]) -> Iterator[str]:
    """Yield how many pairs of one target's options were covered, and how its code was read."""
    searches = {(r.cell, r.layout, repr(r.settings)): r.pairs for r in results if r.pairs}
    if total := sum(total for _, total in searches.values()):
        covered = sum(covered for covered, _ in searches.values())
        yield f"pairs of option values covered: {covered:,} of {total:,}"
    if readings := dict.fromkeys(reading for result in results for reading in result.readings):
        yield f"read: {'; '.join(readings)}"


def all_notes(results: Iterable[Result]) -> list[str]:
    return [f"{target}: {n}" for target, own in by_target(results).items() for n in notes(own)]


def gap_lines(results: Sequence[Result], *, with_remedies: bool = True) -> Iterator[str]:
    """Yield each target's gaps, and then their remedies, as plain text."""
    for target, kinds in gaps(results).items():
        yield f"Not covered in {target}:"
        for kind, names in kinds.items():
            yield f"  {kind}: {', '.join(names)}"
    if with_remedies and (pairs := remedies(results)):
        yield "To cover more:"
        for gap, how in pairs:
            yield f"  {gap}: {how}"


def as_text(shown: Overview) -> str:
    """Return the cells that were left out, the notes, the gaps and their remedies."""
    lines = [f"cells that were left out: {listed(shown.left_out)}"] if shown.left_out else []
    lines += [*all_notes(shown.results), *gap_lines(shown.results)]
    return "\n".join(map(one_line, lines))


def by_target(results: Iterable[Result]) -> dict[str, list[Result]]:
    return group_by(results, lambda result: result.target)


def _never_applied(results: Sequence[Result]) -> list[Result]:
    """Return the inconclusive results of rules that applied to their target in no layout."""
    applied = {(r.target, r.rule) for r in results if r.status in RAN}
    return [r for r in results if r.status == "inconclusive" and (r.target, r.rule) not in applied]


def _never_varied(results: Sequence[Result]) -> list[str]:
    """Return the parameters that kept one value within each search, and from search to search."""
    values = defaultdict(set)
    for result in results:
        for name in result.unvaried:
            values[name].add(repr(result.settings.get(name, ...)))
    return [name for name, seen in values.items() if len(seen) == 1]
