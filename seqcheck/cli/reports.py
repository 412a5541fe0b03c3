"""`seqcheck report`, and what the commands that read reports share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from seqcheck.core import files
from seqcheck.core.errors import CannotCheck
from seqcheck.core.report import Report
from seqcheck.report import junit, markdown, terminal
from seqcheck.report.console import echo, note
from seqcheck.upgrades.selection import overview_of

only_option = click.option(
    "--only", multiple=True, metavar="N|RULE", help="Only the Nth finding, or those of this rule."
)
target_option = click.option(
    "--target", metavar="FILE.py:NAME", help="Allow importing this target of your own."
)
code_option = click.option(
    "--set", "code", multiple=True, metavar="checkout=PATH", help="Allow importing this checkout."
)


def output_option(name: str, what: str) -> Callable[[Any], Any]:
    return click.option(
        f"--{name}", f"{name}_path", type=Path, metavar="FILE", help=f"Write {what} here."
    )


def out_option(what: str) -> Callable[[Any], Any]:
    return click.option(
        "--out",
        type=Path,
        default=Path("seqcheck-results"),
        metavar="DIR",
        help=f"Where {what} are written. Default: seqcheck-results.",
    )


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path]) -> None:
    """No output may replace a report that is read, or another output."""
    taken = {path.resolve() for path in inputs}
    for path in filter(None, outputs):
        files.check_writable(path)
        if path.resolve() in taken and (path.is_file() or not path.exists()):
            raise CannotCheck(
                f"{path} is named twice, and would be overwritten. Name another file."
            )
        taken.add(path.resolve())


@click.command()
@click.argument("reports", type=Path, nargs=-1, required=True, metavar="REPORT.json...")
@output_option("html", "one self-contained page")
@output_option("markdown", "a summary for a pull request or a job")
@output_option("junit", "JUnit XML")
@click.option("--partial", is_flag=True, help="These are only some of a matrix's shards.")
def report(
    reports: Sequence[Path],
    html_path: Path | None,
    markdown_path: Path | None,
    junit_path: Path | None,
    partial: bool,
) -> None:
    """Merge reports, and write them for people and for CI. With no FILE, print their findings.

    The exit code is that of the merged report.
    """
    from seqcheck.report import html  # Imported late: other commands do not need jinja2.

    outputs = (
        (html_path, html.page),
        (markdown_path, markdown.summary),
        (junit_path, junit.document),
    )
    check_outputs((path for path, _ in outputs), reports)
    shown = overview_of({str(path): Report.load(path).as_stored() for path in reports})
    shown = replace(shown, partial=partial)
    if not any(path for path, _ in outputs):
        terminal.show_findings(shown.results)
        terminal.show_tallies(shown.results)
    for path, render in outputs:
        if path:
            files.write_text(path, render(shown))
            note(f"Wrote {path}")
    echo(
        f"{shown.verdict}.", (" ", terminal.tally(shown.results)) if shown.results else "", err=True
    )
    click.get_current_context().exit(shown.merged.exit_code)
