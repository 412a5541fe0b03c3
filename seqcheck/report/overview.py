"""What all output formats share: the verdict, the grid of versions and layouts, the findings."""

import re
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from seqcheck.core import downstream
from seqcheck.core.explain import grouped, plural, releases, remark, status_word
from seqcheck.core.layout import Layout
from seqcheck.core.options import spell
from seqcheck.core.report import LeftOut, Report, unfinished
from seqcheck.core.result import NOT_USED, Result, group_by
from seqcheck.report.coverage import is_gap
from seqcheck.report.replays import numbered, replay_command
from seqcheck.report.verdict import Verdict, verdict_of

WORST_FIRST = ("FAILED", "ERROR", "WARNED", "KNOWN", "STALE", "PASSED", "SKIPPED", "INCONCLUSIVE")


def counts(results: Iterable[Result]) -> dict[str, int]:
    """Return how many results have each status, the worst first."""
    counted = Counter(map(status_word, results))
    return {word.lower(): counted[word] for word in WORST_FIRST if counted[word]}


def spell_counts(results: Iterable[Result]) -> str:
    return ", ".join(f"{number} {word}" for word, number in counts(results).items())


def in_release_order(text: str) -> str:
    """Return a sort key under which numbers compare by value, so that 1.9 comes before 1.10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(9), text)


def _is_noteworthy(result: Result) -> bool:
    """True if the result is listed among the findings."""
    is_error = result.status == "error" and not is_gap(result)
    return result.is_finding or result.stale or is_error or result.cause == NOT_USED


def skips(results: Iterable[Result]) -> dict[str, list[str]]:
    """Return each reason for a skip or a refusal, with its cells or targets."""
    reasons: dict[str, list[str]] = {}
    for r in results:
        if r.status == "skipped" and not (_is_noteworthy(r) or is_gap(r)):
            reason = r.message.partition("\n")[0]
            when = f"When {spell(r.trigger)}: " if r.trigger else ""
            reasons.setdefault(when + reason, []).append(r.place)
    return reasons


def _ran_on(result: Result) -> tuple[tuple[str, str], ...]:
    """Return each package with its version, and then the word "on" with the device."""
    return *result.versions.items(), ("on", result.device)


@dataclass(frozen=True)
class GridRow:
    """The results of one target on one set of releases."""

    target: str
    releases: str
    by_layout: dict[Layout, list[Result]]

    @property
    def cells(self) -> list[str]:
        return [r.cell for results in self.by_layout.values() for r in results if r.cell]


@dataclass(frozen=True)
class Overview:
    """Several reports, merged for display."""

    reports: Mapping[str, Report]
    """The reports by their paths."""
    partial: bool
    """The user knows that these are only some of a matrix's shards."""

    @cached_property
    def _replays(self) -> dict[int, str]:
        return {
            id(result): replay_command(path, result, "--only", str(number))
            for path, report in self.reports.items()
            for number, result in numbered(report).items()
            if result.witness
        }

    def replay(self, result: Result) -> str | None:
        """Return the command that replays a finding, if it has a witness."""
        return self._replays.get(id(result))

    @cached_property
    def _distinct(self) -> list[Result]:
        """The reports' results. One that several reports hold is counted once."""
        results = (result for report in self.reports.values() for result in report.results)
        return [same[0] for same in group_by(results, repr).values()]

    @cached_property
    def left_out(self) -> LeftOut:
        """The cells that some report left out and none holds, each with the flag that did so."""
        held = {result.cell for result in self._distinct if result.cell}
        held |= {name.rpartition("[")[0] for name in held}  # A cell with `versions`.
        pairs = [pair for report in self.reports.values() for pair in report.left_out.items()]
        # If both flags left a cell out, "shard" sorts last, and is the one that is kept.
        return {cell: flag for cell, flag in sorted(pairs, key=lambda p: p[1]) if cell not in held}

    @cached_property
    def merged(self) -> Report:
        """One report of all results, in which each cell of a missing shard is unfinished.

        It is a preflight's if all the reports are.
        """
        why = "It is in a shard whose report is missing. Add that report, or pass --partial."
        missing = [
            unfinished("matrix", why, cell=cell)
            for cell, flag in self.left_out.items()
            if flag == "shard" and not self.partial
        ]
        summaries = [report.data for report in self.reports.values()]
        data = summaries[0] if summaries and all(summaries) else None
        waiting = {result.cell for result in missing}
        left_out = {cell: flag for cell, flag in self.left_out.items() if cell not in waiting}
        return Report(results=(*self._distinct, *missing), data=data, left_out=left_out)

    @property
    def results(self) -> Sequence[Result]:
        return self.merged.results

    @cached_property
    def verdict(self) -> Verdict:
        return verdict_of(self.merged)

    @cached_property
    def layouts(self) -> list[Layout]:
        used = {result.layout for result in self.results}
        return sorted(used, key=lambda layout: (layout.world_size, str(layout)))

    @property
    def extent(self) -> str:
        """How much ran, and on what."""
        ran = [result for result in self.results if result.cases] or self.results
        cells = len({result.cell for result in self.results} - {None})
        text = f"{plural(cells, 'cell')} of " if cells else ""
        text += plural(len({result.target for result in self.results}), "target")
        if devices := dict.fromkeys(result.device for result in ran):
            text += f" on {' and '.join(devices)}"
        backends = dict.fromkeys(result.backend for result in ran if result.backend)
        return text + (f", with {' and '.join(backends)}" if backends else "")

    @cached_property
    def grid(self) -> list[GridRow]:
        """A row for each target and set of releases, whichever cells ran on those."""
        # A result that did not run has no versions, so it joins the row of the rest of its cell.
        ran = {(r.target, r.cell, r.pins): r for r in self.results if r.versions}
        runs = [r if r.versions else ran.get((r.target, r.cell, r.pins), r) for r in self.results]
        # Runs with the same target and pins are labelled with the versions that differ.
        seen: dict[object, set[str]] = defaultdict(set)
        for run in runs:
            for name, version in _ran_on(run):
                seen[run.target, *releases(run), name].add(version)
        rows: dict[tuple[str, str], GridRow] = {}
        for result, run in zip(self.results, runs, strict=True):
            named = releases(run)
            differing = [
                f"{name} {version}"
                for name, version in _ran_on(run)
                if len(seen[run.target, *named, name]) > 1
            ]
            key = (run.target, ", ".join(named + differing))
            row = rows.setdefault(key, GridRow(*key, {}))
            row.by_layout.setdefault(result.layout, []).append(result)
        return sorted(rows.values(), key=lambda row: (row.target, in_release_order(row.releases)))

    @cached_property
    def findings(self) -> list[list[Result]]:
        """Each finding once, with its results from every cell and release. The worst are first."""
        # Group by versions first, since reports from different environments may all have no pins.
        by_run = group_by(filter(_is_noteworthy, self.results), _ran_on)
        findings: dict[object, list[Result]] = {}
        for group in (group for results in by_run.values() for group in grouped(results)):
            r = group[0]
            cause = r.cause if r.witness and r.cause else r.message
            key = (r.target, r.rule, status_word(r), remark(r), cause, repr(r.trigger))
            findings.setdefault(key, []).extend(group)
        return sorted(
            findings.values(), key=lambda g: (WORST_FIRST.index(status_word(g[0])), not g[0].table)
        )

    @cached_property
    def skips(self) -> dict[str, list[str]]:
        return skips(self.results)

    @cached_property
    def replayed(self) -> list[tuple[Result | None, Result]]:
        """Pairs of a finding and the replay in which its witness passes or is refused.

        The finding is None if it is not in these reports. Results of other rules on the same
        witness are left out.
        """
        # For each witness and rule, where its findings are among the results.
        found: dict[tuple[str, str], dict[str, list[int]]] = defaultdict(dict)
        for at, result in enumerate(self.results):
            # On every release some recorded downstream call warns, so those are not listed.
            expected = result.rule == downstream.RULE and result.status == "warned"
            if result.is_finding and result.witness and not expected:
                found[result.target, result.witness.key].setdefault(result.rule, []).append(at)
        pairs: list[tuple[Result | None, Result]] = []
        for at, result in enumerate(self.results):
            if result.witness and result.status in ("passed", "skipped"):
                sources = found[result.target, result.witness.key]
                if places := sources.get(result.rule):
                    # Several releases may share a witness, and a replay follows its own source.
                    pairs.append((self.results[places[max(bisect(places, at) - 1, 0)]], result))
                if not sources and result.status == "passed" and result.rule != downstream.RULE:
                    pairs.append((None, result))
        return pairs
