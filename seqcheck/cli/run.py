"""`seqcheck run`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from seqcheck.cli.common import (
    allow_host_option,
    allow_write_option,
    command_option,
    json_option,
    keep_text_option,
    pins_option,
    require_option,
    strict_option,
)
from seqcheck.cli.recording import ReportOnDisk
from seqcheck.command import runner
from seqcheck.core.errors import CannotCheck
from seqcheck.core.options import parse_setting
from seqcheck.core.report import Report
from seqcheck.core.result import COMMAND, Result
from seqcheck.report import console, data_summary, terminal


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, metavar="-- COMMAND...")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Choose the records' format, or declare a policy.",
)
@click.option(
    "--steps", type=click.IntRange(1), metavar="N", help="End the command after N optimizer steps."
)
@click.option(
    "--vary",
    multiple=True,
    metavar="NAME=A,B",
    help="Run with each value as {NAME}. The same rows must give the same update.",
)
@command_option("--versus", "Another split of the same job, to compare.")
@pins_option
@click.option("--known", type=Path, metavar="FILE", help="Findings that you have accepted.")
@click.option("--seed", type=int, default=0, metavar="N", help="Seed of the records. Default: 0.")
@click.option(
    "--deadline",
    type=click.FloatRange(0, 1e6, min_open=True),
    metavar="SECONDS",
    help=f"The time that the command may take. Default: {runner.DEADLINE:g}.",
)
@allow_write_option
@allow_host_option
@keep_text_option
@require_option
@strict_option
@json_option
def run(
    command: Sequence[str],
    settings: Sequence[str],
    vary: Sequence[str],
    json_path: Path | None,
    **options: Any,
) -> None:
    """Run any training COMMAND, unmodified, and check what its gradient trains.

    In its words, {model} becomes a tiny model's folder, {data} a JSONL file of prompts and
    completions, {data_folder} its folder, {output} a scratch folder, and {config:FILE} a copy of
    FILE with those filled in. Without them, the command keeps its own model and data.

    Its changes to other files do not last, and it can publish nothing.
    """
    name = runner.name_of(command or ["the command"])
    blank = Result(target=name, rule="no-crash", status="error", kind=COMMAND)
    recording = ReportOnDisk(Report(results=()), {name: blank}, json_path)
    with recording, console.progress() as progress:
        report = runner.run(
            command,
            settings=dict(map(parse_setting, settings)),
            vary=dict(map(_values, vary)),
            announce=lambda step: progress(step, 0, 0),
            **options,
        )
        recording.finish(report)
    if report.views:
        console.echo(data_summary.views(report.views))
    terminal.show_findings(report.results)
    terminal.show_tallies(report.results)
    click.get_current_context().exit(report.exit_code)


def _values(text: str) -> tuple[str, list[str]]:
    name, equals, values = text.partition("=")
    if not (equals and name.isidentifier()):
        raise CannotCheck(f"Bad --vary {text!r}. Write it as NAME=A,B, such as batch=4,2.")
    return name, values.split(",")
