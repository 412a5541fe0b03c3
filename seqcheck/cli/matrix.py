"""`seqcheck matrix`."""

from dataclasses import replace
from pathlib import Path

import click

from seqcheck import storage
from seqcheck.checking.session import Session
from seqcheck.cli.common import deadline_option, finish, json_option
from seqcheck.matrix import definition, runner
from seqcheck.matrix.definition import Cell
from seqcheck.render import terminal
from seqcheck.result import Report

_HEADER = ("CELL", "TARGET", "PINS", "LAYOUT", "EXPECTS")


@click.command()
@click.argument("file", type=Path, default=definition.DEFAULT)
@click.option("--list", "only_list", is_flag=True, help="Show the plan, and start nothing.")
@click.option("--only", metavar="PATTERN", help="Run the cells whose names contain or match this.")
@click.option(
    "--out",
    type=Path,
    default=Path("seqcheck-results"),
    metavar="DIR",
    help="Where report.json is kept up to date. Default: seqcheck-results.",
)
@click.option("--seed", type=int, metavar="N", help="Use this seed in every cell.")
@deadline_option
@json_option
def matrix(
    file: Path,
    only_list: bool,
    only: str | None,
    out: Path,
    seed: int | None,
    deadline: float | None,
    json_path: Path | None,
) -> None:
    """Run the cells of a matrix FILE, and hold each to what the file expects of it."""
    cells = runner.select(definition.load(file), only)
    if seed is not None:
        cells = [replace(cell, seed=seed) for cell in cells]
    if only_list:
        terminal.show_table([_HEADER, *map(_plan, cells)])
        return
    storage.check_writable(out / "report.json")
    outcomes: list[runner.Outcome] = []
    with terminal.progress() as progress, Session(deadline=deadline, progress=progress) as session:
        for outcome in runner.run(session, cells):
            outcomes.append(outcome)
            report = Report(
                seed=cells[0].seed,
                results=tuple(result for done in outcomes for result in done.results),
            )
            report.save(out / "report.json")
            click.echo(
                f"[{len(outcomes)}/{len(cells)}] {outcome.cell.name}: {_verdict(outcome)}", err=True
            )
    click.echo()
    terminal.show_findings([result for outcome in outcomes for result in outcome.surprises])
    rows = [
        (*_plan(o.cell), terminal.tally(o.results), f"{o.seconds:.0f} s", _verdict(o))
        for o in outcomes
    ]
    terminal.show_table([(*_HEADER, "RESULTS", "TIME", "VERDICT"), *rows])
    click.echo(f"\nReport: {json_path or out / 'report.json'}")
    finish(report, json_path)


def _plan(cell: Cell) -> tuple[str, ...]:
    expects = [f"finds {expected.rule}" for expected in cell.finds] + [
        f"passes {rule}" for rule in cell.passes
    ]
    layouts = (
        f"{len(cell.layouts)} layouts" if len(cell.layouts) > 1 else "".join(map(str, cell.layouts))
    )
    points = f"x {len(cell.points)} settings" * (len(cell.points) > 1)
    layout = " ".join(filter(None, (layouts, points, cell.launcher)))
    return (
        cell.name,
        cell.target or "",
        " ".join(cell.pins) or "installed",
        layout or "default",
        ", ".join(expects) or "passes",
    )


def _verdict(outcome: runner.Outcome) -> str:
    return (
        click.style("UNEXPECTED", fg="red")
        if outcome.surprises
        else click.style("as expected", fg="green")
    )
