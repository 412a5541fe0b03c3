"""The terminal: a progress line while a check runs, then its findings and its tally."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import click

from seqcheck.core.explain import explain, grouped, subject
from seqcheck.core.result import Result
from seqcheck.report.overview import counts, visible

_COLOURS = {
    "FAILED": "red",
    "ERROR": "red",
    "WARNED": "yellow",
    "STALE": "yellow",
    "KNOWN": "cyan",
    "PASSED": "green",
}


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """A live bar on a terminal. In a log, one line for each slow step."""
    if not sys.stderr.isatty():
        logged = set()

        def log(step: str, done: int, total: int) -> None:
            if not total and step not in logged:
                logged.add(step)
                click.echo(f"{step} ...", err=True)

        yield log
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    text, count = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[count]}")
    columns = (SpinnerColumn(), text, BarColumn(), count, TimeElapsedColumn())
    # The console keeps the real stderr, since the target's own output is discarded as it runs.
    with Progress(*columns, console=Console(file=sys.stderr), transient=True) as bar:
        task = bar.add_task("starting", total=None, count="")

        def update(step: str, done: int, total: int) -> None:
            bar.update(
                task,
                description=step,
                completed=done,
                total=total + 1,
                count=f"{done}/{total}" if total else "",
            )

        yield update


def show_findings(results: Sequence[Result], *, everything: bool = False) -> None:
    noteworthy = [
        r for r in results if everything or r.stale or r.status not in ("passed", "inconclusive")
    ]
    for first, *others in grouped(noteworthy):
        word, rest = explain(first, others).split(" ", 1)
        if first.known and not first.stale:
            rest = rest.splitlines()[0] + (f"\n{visible(first.reason)}" if first.reason else "")
        click.echo(f"{click.style(word, fg=_COLOURS.get(word), bold=True)} {rest}\n")


def tally(results: Sequence[Result]) -> str:
    return ", ".join(
        click.style(f"{number} {word}", fg=_COLOURS.get(word.upper()))
        for word, number in counts(results).items()
    )


def show_tallies(results: Sequence[Result]) -> None:
    by_subject: dict[str, list[Result]] = {}
    for result in results:
        by_subject.setdefault(visible(subject(result)), []).append(result)
    for name, group in by_subject.items():
        cases = max(result.cases for result in group)
        click.echo(f"{name}: {tally(group)}" + (f", in {cases} cases" if cases > 1 else ""))
        if unapplied := dict.fromkeys(r.rule for r in group if r.status == "inconclusive"):
            click.echo(f"  never applied: {visible(', '.join(unapplied))}")
        for stand_in in group[0].stand_ins:
            click.echo(f"  stand-in: {visible(stand_in)}")


def show_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [
        max(len(click.unstyle(text)) for text in column) for column in zip(*rows, strict=True)
    ]
    for row in rows:
        cells = (
            text + " " * (width - len(click.unstyle(text)))
            for text, width in zip(row, widths, strict=True)
        )
        click.echo("  ".join(cells).rstrip())
