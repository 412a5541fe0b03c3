"""What `seqcheck matrix` prints: the plan, its cells while they run, and the summary at the end."""

import sys
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from seqcheck.core.explain import explain, listed, one_line, releases
from seqcheck.core.layout import Layout
from seqcheck.matrix.plan import Planned
from seqcheck.matrix.runner import CellOutcome
from seqcheck.report import console, terminal
from seqcheck.report.console import Activity, Styled, echo
from seqcheck.report.overview import Overview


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
    """Prints a line for each cell that ends. In a log, it also prints one for each that starts."""

    def __init__(self, cells: int) -> None:
        self._whole = Activity("", total=cells)
        self._running: dict[str, Activity] = {}

    def step(self, cell: str, doing: str, done: int, total: int) -> None:
        before = self._running.get(cell)
        self._running[cell] = replace(
            before or Activity(""), text=f"  {cell}: {doing}", done=done, total=total
        )
        if before is None and not sys.stderr.isatty():
            self._say(cell, "started")

    def finish(self, outcome: CellOutcome) -> None:
        self._running.pop(outcome.planned.name, None)
        self._whole = replace(self._whole, done=self._whole.done + 1)
        time = _time(outcome)
        self._say(outcome.planned.name, (_verdict(outcome), f" ({time})" if time else ""))

    def steps(self) -> list[Activity]:
        return [replace(self._whole, text=self._counts()), *self._running.values()]

    def _counts(self) -> str:
        done = self._whole.done
        running = len(self._running)
        return f"{done} done, {running} running, {self._whole.total - done - running} left"

    def _say(self, cell: str, what: console.Text) -> None:
        echo(f"[{self._counts()}] {one_line(cell)}: ", what, err=True)


def show_summary(outcomes: Sequence[CellOutcome], shown: Overview, **files: Path) -> None:
    """Print a row for each cell, then each finding once, the gaps, the verdict and the files."""
    found = Counter(
        cell for group in shown.findings for cell in {r.cell for r in group if r.is_finding}
    )
    rows = [
        (
            outcome.planned.defined_name,
            _layouts({result.layout for result in outcome.results}),
            _releases(outcome),
            _verdict(outcome),
            str(found[outcome.planned.name] or ""),
            _time(outcome),
        )
        for outcome in outcomes
    ]
    echo()
    console.table([("CELL", "LAYOUT", "RELEASES", "VERDICT", "FOUND", "TIME"), *rows], fitted=True)
    echo()
    # The worst come last, where a terminal still shows them.
    for first, *others in sorted(shown.findings, key=lambda group: not group[0].known):
        terminal.show_explained(explain(first, others, console.width()))
    for reason, places in shown.skips.items():
        console.wrapped(f"Skipped in {listed(places)}. {reason}")
    terminal.show_coverage(shown.results)
    if shown.left_out:
        console.wrapped(f"Cells that were left out: {listed(shown.left_out)}.")
    echo()
    echo(Styled(f"{shown.verdict}.", "red" if shown.merged.exit_code else "green", bold=True))
    console.wrapped(f"{shown.extent}.")
    for name, path in files.items():
        echo(f"{name + ':':<8}{one_line(path)}")


def _layouts(layouts: Collection[Layout]) -> str:
    return f"{len(layouts)} layouts" if len(layouts) > 1 else "".join(map(str, layouts))


def _releases(outcome: CellOutcome) -> str:
    """Return the cell's releases. With `versions`, only the target's library and those varied."""
    named = [text.partition(" ")[::2] for text in max(map(releases, outcome.results), key=len)]
    if varied := outcome.planned.cell.versions:
        named = named[:1] + [pair for pair in named[1:] if pair[0] in varied]
    return " ".join(map("==".join, named)) or "installed"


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
