"""`seqcheck script`."""

from collections.abc import Sequence
from pathlib import Path

import click

from seqcheck.cli.common import deadline_option, pins_option
from seqcheck.cli.reports import only_option, out_option
from seqcheck.core import files
from seqcheck.core.errors import SetupFailed, Unsupported
from seqcheck.core.explain import visible
from seqcheck.core.report import Report
from seqcheck.environments.pins import parse_pins
from seqcheck.report import terminal
from seqcheck.report.changes import heading
from seqcheck.search.session import Session
from seqcheck.upgrades.selection import replayable


@click.command()
@click.argument("report", type=Path, metavar="REPORT.json")
@only_option
@pins_option
@out_option("the scripts")
@deadline_option
def script(
    report: Path, only: Sequence[str], pins: Sequence[str], out: Path, deadline: float | None
) -> None:
    """For each finding in a built-in target, write a script that shows it without seqcheck.

    Each script is run, here or on the releases given with --with, and must fail as the finding
    does. Exits 0 if all do, and 2 otherwise.
    """
    from seqcheck.scripts import making  # Imported late, so that other commands start sooner.

    findings, pinned = replayable(Report.load(report), report, only), parse_pins(pins)
    files.check_writable(out / "finding.py")
    shown = 0
    with terminal.progress() as progress, Session(deadline=deadline, progress=progress) as session:
        for number, finding in findings.items():
            try:
                made = making.make(session, finding, pinned)
            except (SetupFailed, Unsupported) as error:
                outcome = f"No script. {error}"
            else:
                path = out / f"finding_{number}_{finding.rule.replace('-', '_')}.py"
                files.write_text(path, made.text)
                progress(f"running {path}", 0, 0)
                shows, ending = making.failure_of(made, path)
                shown += shows
                outcome = f"{path} {'shows it' if shows else 'does NOT show it'}. {ending}"
            click.echo(visible(f"{number}. {heading(finding)}\n   {outcome}"))
    click.get_current_context().exit(0 if shown == len(findings) else 2)
