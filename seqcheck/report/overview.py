"""What all output formats share: the verdict, the grid of versions and layouts, the findings."""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from seqcheck.core import downstream
from seqcheck.core.explain import grouped, releases, status_word
from seqcheck.core.layout import Layout
from seqcheck.core.report import Report, is_unfinished, unfinished
from seqcheck.core.result import Result

WORST_FIRST = ("FAILED", "ERROR", "WARNED", "KNOWN", "STALE", "PASSED", "SKIPPED", "INCONCLUSIVE")


def counts(results: Iterable[Result]) -> dict[str, int]:
    """How many results have each status, the worst first."""
    counted = Counter(map(status_word, results))
    return {word.lower(): counted[word] for word in WORST_FIRST if counted[word]}


def spell_counts(results: Iterable[Result]) -> str:
    return ", ".join(f"{number} {word}" for word, number in counts(results).items())


def plural(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def listed(names: Iterable[str], most: int = 8) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - most:,} more" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + more


@dataclass(frozen=True)
class GridRow:
    target: str
    releases: str
    cell: str
    by_layout: dict[Layout, list[Result]]


@dataclass(frozen=True)
class Overview:
    """Several reports merged. `replays` maps each finding's `id()` to its replay command."""

    reports: Mapping[str, Report]
    replays: Mapping[int, str] = field(default_factory=dict)
    partial: bool = False
    """The user knows that these are only some of a matrix's shards."""

    @cached_property
    def left_out(self) -> dict[str, str]:
        """The cells that some report left out and none holds, each with the flag that did so."""
        held = {r.cell for report in self.reports.values() for r in report.results if r.cell}
        held |= {name.rpartition("[")[0] for name in held}  # A cell with `versions`.
        pairs = [pair for report in self.reports.values() for pair in report.left_out.items()]
        # If both flags left a cell out, "shard" sorts last, and is the one that is kept.
        return {cell: flag for cell, flag in sorted(pairs, key=lambda p: p[1]) if cell not in held}

    @cached_property
    def merged(self) -> Report:
        """A result that several reports hold is counted once. A missing shard is unfinished."""
        distinct: dict[str, Result] = {}
        for report in self.reports.values():
            for result in report.results:
                distinct.setdefault(repr(result), result)
        why = "It is in a shard whose report is missing. Add that report, or pass --partial."
        missing = [
            unfinished(Result(target="matrix", rule="no-crash", status="error", cell=cell), why)
            for cell, flag in self.left_out.items()
            if flag == "shard" and not self.partial
        ]
        return Report(results=(*distinct.values(), *missing))

    @property
    def results(self) -> Sequence[Result]:
        return self.merged.results

    @property
    def verdict(self) -> str:
        failures = self.merged.failures
        if waiting := [result for result in self.results if is_unfinished(result)]:
            noun = "cell" if all(result.cell for result in waiting) else "check"
            so_far = f", and {plural(len(failures), 'failure')} so far" if failures else ""
            return f"Unfinished: {plural(len(waiting), noun)} with no verdict{so_far}"
        if failures:
            return plural(len(failures), "failure")
        if self.merged.exit_code:
            errors = sum(result.status == "error" for result in self.results)
            return f"Could not check: {plural(errors, 'error') if errors else 'nothing ran'}"
        known = any(result.known and result.status == "failed" for result in self.results)
        if self.left_out:
            others = plural(len(self.left_out), "cell")
            return f"No {'new ' if known else ''}failures in a part of the matrix, without {others}"
        return "No new failures" if known else "Nothing failed"

    @cached_property
    def layouts(self) -> list[Layout]:
        used = {result.layout for result in self.results}
        return sorted(used, key=lambda layout: (layout.world_size, str(layout)))

    @cached_property
    def grid(self) -> list[GridRow]:
        def named(result: Result) -> tuple[object, ...]:
            return result.target, result.cell, *releases(result)

        # Runs with the same target, cell and pins are labelled with the versions that differ.
        seen: dict[object, set[str]] = defaultdict(set)
        for result in self.results:
            for name, version in (*result.versions.items(), ("on", result.device)):
                seen[named(result), name].add(version)
        rows: dict[tuple[str, str, str], GridRow] = {}
        for result in self.results:
            facts = (*result.versions.items(), ("on", result.device))
            differing = [" ".join(fact) for fact in facts if len(seen[named(result), fact[0]]) > 1]
            key = (result.target, ", ".join(releases(result) + differing), result.cell or "")
            row = rows.setdefault(key, GridRow(*key, {}))
            row.by_layout.setdefault(result.layout, []).append(result)
        return sorted(rows.values(), key=lambda row: row.target)

    @cached_property
    def findings(self) -> list[list[Result]]:
        """The results to explain, grouped by cause, with the worst first."""
        noteworthy: dict[object, list[Result]] = {}
        for r in self.results:
            if r.stale or r.status not in ("passed", "inconclusive"):
                # Reports from different environments may have the same pins: none.
                noteworthy.setdefault((*r.versions.items(), r.device), []).append(r)
        groups = [group for results in noteworthy.values() for group in grouped(results)]
        return sorted(groups, key=lambda group: WORST_FIRST.index(status_word(group[0])))

    @cached_property
    def replayed(self) -> list[tuple[Result | None, Result]]:
        """Pairs of a finding (None if it is not in these reports) and the replay in which its
        witness passes or is refused. Results of other rules on that witness are left out."""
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
