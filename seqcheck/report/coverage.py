"""What a run did not cover, as one list of gaps that the user can close."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from seqcheck.core.explain import listed, one_line
from seqcheck.core.report import RAN, Report, is_unfinished
from seqcheck.core.result import IN_PART, NOT_JUDGED, NOT_TRIED, Result, group_by
from seqcheck.report.verdict import links_of
from seqcheck.targets import catalogue

UNFINISHED = "unfinished"
_NEVER_APPLIED = "never applied"
_JUDGED_IN_PART = "judged in part"
_REMEDIES = {
    "not read": "If a key holds labels, name it with --set labels_key=NAME, and others likewise.",
    "not classified": "These config fields kept their defaults. Try --set NAME=VALUE.",
    "never varied": "Try other values with --set NAME=VALUE.",
}
_WORST_FIRST = (
    UNFINISHED, NOT_JUDGED, "left out", NOT_TRIED, _JUDGED_IN_PART, "not read", "not classified",
    _NEVER_APPLIED, "never varied",
)  # fmt: skip


@dataclass(frozen=True)
class Gap:
    """One thing that was not covered."""

    kind: str
    names: tuple[str, ...]
    """The links, rules, parameters, keys or cells that it is about."""
    message: str = ""
    """Its first line gives the reason or the remedy. Further lines are detail."""
    places: tuple[str, ...] = field(default=(), compare=False)
    """Its targets or cells, if the report has others too."""

    def line(self, most: int = 100) -> str:
        """Return the gap in one line, with at most so many names."""
        where = f" in {listed(self.places, most)}" if self.places else ""
        names = f"{listed(self.names, most)}. " if self.names else ""
        first = self.message.partition("\n")[0]
        if self.kind == NOT_TRIED and not where:
            return first
        return f"{self.kind}{where}: {names}{first}".rstrip()

    @property
    def is_untried_setting(self) -> bool:
        return self.kind in (_NEVER_APPLIED, "never varied")

    @property
    def details(self) -> list[str]:
        return self.message.splitlines()[1:]


def is_gap(result: Result) -> bool:
    """True if the result is shown among the gaps, and not as a skip or an error of its own."""
    return result.cause in (NOT_JUDGED, NOT_TRIED, IN_PART)


def gaps(report: Report) -> list[Gap]:
    """Return each gap once, with all of its places. The worst come first."""
    places: dict[Gap, list[str]] = defaultdict(list)
    for target, own in by_target(report.results).items():
        for gap, results in _of_results(own, with_search=not report.data):
            places[gap] += [result.place for result in results if is_gap(result)] or [target]
    everywhere = {result.place for result in report.results}
    targets = {result.target for result in report.results}
    found = [
        gap if {*at} == everywhere or {*at} == targets else replace(gap, places=tuple(at))
        for gap, at in places.items()
    ]
    if waiting := tuple(result.place for result in report.results if is_unfinished(result)):
        found.append(Gap(UNFINISHED, waiting))
    if report.left_out:
        found.append(Gap("left out", tuple(report.left_out)))
    return sorted(found, key=lambda gap: _WORST_FIRST.index(gap.kind))


def _of_results(
    results: Sequence[Result], *, with_search: bool
) -> Iterator[tuple[Gap, Sequence[Result]]]:
    """Yield one target's gaps, each with its results. Results with one message are one gap.

    A search's remedies name flags of `seqcheck check`, which a preflight does not have.
    """
    missed = [*filter(is_gap, results), *(_never_applied(results) if with_search else ())]
    for message, group in group_by(missed, lambda result: result.message).items():
        causes = {result.cause for result in group}
        if NOT_JUDGED in causes:
            yield Gap(NOT_JUDGED, tuple(links_of(group)), message), group
        elif NOT_TRIED in causes:
            yield Gap(NOT_TRIED, (), message), group
        else:
            kind = _JUDGED_IN_PART if IN_PART in causes else _NEVER_APPLIED
            yield Gap(kind, tuple(dict.fromkeys(r.rule for r in group)), message), group
    if with_search:
        for gap in blind_spots(results):
            yield gap, results


def blind_spots(results: Sequence[Result]) -> Iterator[Gap]:
    """Yield the gaps in one target's keys, config fields and parameters."""
    # Only the user's own code can have its keys named.
    own = [result for result in results if result.target not in catalogue.built_ins()]
    kinds = {
        "not read": [key for result in own for key in result.unread],
        "not classified": [name for result in results for name in result.unclassified],
        "never varied": _never_varied(results),
    }
    for kind, names in kinds.items():
        if names:
            yield Gap(kind, tuple(dict.fromkeys(names)), _REMEDIES[kind])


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


def as_text(report: Report) -> str:
    """Return every gap with its detail, and then the notes."""
    lines = []
    for gap in gaps(report):
        lines += [gap.line(), *(f"  {detail}" for detail in gap.details)]
    return "\n".join(map(one_line, [*lines, *all_notes(report.results)]))


def by_target(results: Iterable[Result]) -> dict[str, list[Result]]:
    return group_by(results, lambda result: result.target)


def _never_applied(results: Sequence[Result]) -> list[Result]:
    """Return the results that give a remedy for a rule which applied in no layout."""
    applied = {result.rule for result in results if result.status in RAN}
    return [
        r for r in results if r.status == "inconclusive" and r.message and r.rule not in applied
    ]


def _never_varied(results: Sequence[Result]) -> list[str]:
    """Return the parameters that kept one value within each search, and from search to search."""
    values = defaultdict(set)
    for result in results:
        for name in result.unvaried:
            values[name].add(repr(result.settings.get(name, ...)))
    return [name for name, seen in values.items() if len(seen) == 1]
