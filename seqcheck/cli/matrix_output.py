"""What `seqcheck matrix` prints: the plan, its cells while they run, and the summary at the end."""

import math
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from seqcheck.core.explain import explain, listed, one_line, plural, releases
from seqcheck.core.layout import Layout
from seqcheck.matrix.plan import Planned
from seqcheck.matrix.runner import CellOutcome
from seqcheck.report import console, terminal
from seqcheck.report.console import Activity, Styled, echo
from seqcheck.report.overview import Overview, skips

PROGRESS_LINES = 5
LONGEST_PAUSE = 300
"""Seconds between a log's lines, at most. CI services end a job after ten silent minutes."""
MOST_KNOWN = 2
"""With more known findings than this, only the page explains them."""


def show_plan(cells: Sequence[Planned]) -> None:
    console.table([("CELL", "TARGET", "PINS", "LAYOUT", "EXPECTS", "PLAN"), *map(_plan_row, cells)])


def _plan_row(planned: Planned) -> tuple[str, ...]:
    cell = planned.cell
    expects = list(dict.fromkeys(f"finds {expected.rule}" for expected in cell.finds))
    if cell.refuses is not None:
        expects.append("refuses")
    if cell.passes:
        more = f" and {len(cell.passes) - 1} more" if len(cell.passes) > 1 else ""
        expects.append(f"passes {cell.passes[0]}{more}")
    points = f"x {len(cell.points)} settings" if len(cell.points) > 1 else ""
    return (
        cell.name,
        cell.subject,
        " ".join(cell.pins) or "installed",
        " ".join(filter(None, (_layouts(cell.layouts), points, cell.launcher))) or "default",
        ", ".join(expects) or "passes",
        _plan_text(planned),
    )


def _plan_text(planned: Planned) -> str:
    reasons = " ".join(dict.fromkeys(skip.message for skip in planned.skips))
    if planned.error:
        return f"error: {planned.error}"
    if not planned.runs:
        return f"skipped: {reasons}"
    return f"runs, with {len(planned.skips)} skipped: {reasons}" if reasons else "runs"


class CellProgress:
    """Prints a line for each cell that ends unexpectedly, and a few more to show how far it is."""

    def __init__(self, cells: int) -> None:
        self._whole = Activity("", total=cells)
        self._running: dict[str, Activity] = {}

    def step(self, cell: str, doing: str, done: int = 0, total: int = 0) -> None:
        before = self._running.get(cell, Activity(""))
        self._running[cell] = replace(before, text=f"  {cell}: {doing}", done=done, total=total)

    def finish(self, outcome: CellOutcome) -> None:
        self._running.pop(outcome.planned.name, None)
        self._whole = replace(self._whole, done=self._whole.done + 1)
        stride = math.ceil(self._whole.total / PROGRESS_LINES)
        if outcome.unexpected or self._whole.done % stride == 0:
            time = _time(outcome)
            start = f"[{self._counts()}] {one_line(outcome.planned.name)}: "
            echo(start, _verdict(outcome), f" ({time})" if time else "", err=True)

    def live(self) -> AbstractContextManager[object]:
        """Show the running cells while the block runs. A log gets them all in one line."""
        return console.live(self._bars if sys.stderr.isatty() else self._line, LONGEST_PAUSE)

    def _bars(self) -> list[Activity]:
        return [replace(self._whole, text=self._counts()), *self._running.values()]

    def _line(self) -> list[Activity]:
        text = f"[{self._counts()}] {listed(self._running, 2)}"
        return [replace(self._whole, text=text.rstrip(), total=0)]

    def _counts(self) -> str:
        done = self._whole.done
        running = len(self._running)
        return f"{done} done, {running} running, {self._whole.total - done - running} left"


def show_summary(outcomes: Sequence[CellOutcome], shown: Overview, **files: Path) -> None:
    """Print a row for each cell, then the findings, the gaps, the verdict and the files."""
    found = Counter(
        cell for group in shown.findings for cell in {r.cell for r in group if r.is_finding}
    )
    sharing = Counter(release for outcome in outcomes for release in _releases(outcome))
    rows = [
        (
            outcome.planned.name,
            _layouts({result.layout for result in outcome.results}),
            _rarest(_releases(outcome), sharing),
            _verdict(outcome),
            str(found[outcome.planned.name] or ""),
            _time(outcome),
        )
        for outcome in outcomes
    ]
    echo()
    console.table([("CELL", "LAYOUT", "RELEASES", "VERDICT", "FOUND", "TIME"), *rows], fitted=True)
    echo()
    _show_findings(shown)
    _show_skips(outcomes, shown)
    terminal.show_gaps(shown.merged, "on the page", of_matrix=True)
    terminal.show_verdict(shown.merged)
    for name, path in files.items():
        echo(f"{name + ':':<8}{one_line(path)}")


def _show_findings(shown: Overview) -> None:
    """Explain each finding once. The worst come last, where a terminal still shows them."""
    known = [group for group in shown.findings if group[0].known and not group[0].stale]
    others = [group for group in shown.findings if not group[0].known or group[0].stale]
    if len(known) > MOST_KNOWN:
        rules = listed(group[0].rule for group in known)
        console.wrapped(f"KNOWN {rules}. The page explains these {len(known)} findings.")
        known = []
    for first, *rest in (*known, *others):
        terminal.show_explained(explain(first, rest, console.width()))


def _show_skips(outcomes: Sequence[CellOutcome], shown: Overview) -> None:
    """Say what did not run and what did. Refusals that are no surprise are only counted."""
    unforeseen = skips(
        result
        for outcome in outcomes
        for result in outcome.results
        if outcome.planned.cell.refuses is None and not result.trigger
    )
    for reason, places in unforeseen.items():
        console.wrapped(f"Skipped in {listed(places)}. {reason}")
    counts = {
        "stand-in": len({name for result in shown.results for name in result.stand_ins}),
        "refusal": len(shown.skips.keys() - unforeseen.keys()),
    }
    more = " and ".join(plural(count, noun) for noun, count in counts.items() if count)
    console.wrapped(f"{shown.extent}." + (f" The page names {more}." if more else ""))


def _layouts(layouts: Collection[Layout]) -> str:
    return f"{len(layouts)} layouts" if len(layouts) > 1 else "".join(map(str, layouts))


def _releases(outcome: CellOutcome) -> list[str]:
    return [text.replace(" ", "==", 1) for text in max(map(releases, outcome.results), key=len)]


def _rarest(own: Sequence[str], sharing: Counter[str]) -> str:
    """Return the release that the fewest cells share, and a count of the cell's others."""
    rarest = min(own, key=sharing.__getitem__, default="installed")
    return f"{rarest} +{len(own) - 1}" if len(own) > 1 else rarest


def _time(outcome: CellOutcome) -> str:
    if outcome.seconds is None:
        return "kept" if outcome.planned.runs else ""
    return f"{outcome.seconds:.0f} s"


def _verdict(outcome: CellOutcome) -> Styled:
    if outcome.unexpected:
        return Styled("UNEXPECTED", "red")
    if outcome.planned.cell.refuses or any(r.status != "skipped" for r in outcome.results):
        return Styled("as expected", "green")
    return Styled("skipped", "yellow")
