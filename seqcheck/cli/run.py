"""`seqcheck run`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from seqcheck.cli.common import (
    ReportOnDisk,
    allow_host_option,
    allow_write_option,
    check_outputs,
    command_option,
    count_option,
    file_option,
    flag,
    gpus_option,
    json_option,
    keep_text_option,
    known_option,
    pins_option,
    repeatable,
    require_option,
    seconds_option,
    set_option,
    strict_option,
)
from seqcheck.command import runner, variants
from seqcheck.core.errors import CannotCheck
from seqcheck.core.report import unfinished
from seqcheck.core.result import COMMAND
from seqcheck.processes.hardware import DEVICES
from seqcheck.report import data_summary, terminal
from seqcheck.report.console import echo, progress


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, metavar="-- COMMAND...")
@set_option(
    "settings", metavar="KEY=VALUE", help="Choose the records' format, or declare a policy."
)
@count_option("--steps", help="End the command after N optimizer steps.")
@click.option(
    "--reruns/--no-reruns",
    default=None,
    help="Run the job again, to test its gradient and attention. Default: if its model is small.",
)
@repeatable(
    "--vary",
    metavar="NAME=A,B",
    help="Run with each value as {NAME}. The same rows must give the same update.",
)
@command_option("--versus", "Another split of the same job, to compare.")
@click.option(
    "--device",
    type=click.Choice(DEVICES),
    help="Hide the GPUs, require them, or pretend them on the CPU. Default: as the machine is.",
)
@gpus_option
@pins_option
@known_option
@click.option("--seed", default=0, metavar="N", help="Seed of the records. Default: 0.")
@count_option("--max-examples", help="Cases to run, the first among them. Default: 20, or fewer.")
@click.option("--budget", type=float, metavar="SECONDS", help="Run further cases for this long.")
@seconds_option(
    "--deadline", help=f"The time that the command may take. Default: {runner.DEADLINE:g}."
)
@file_option("--snapshot", help="Fail if what is trained differs from this file.")
@flag("--update-snapshot", help="Write that file anew.")
@allow_write_option
@allow_host_option
@keep_text_option
@click.option("--tokenizer", metavar="NAME", help="Show your own rows as text, with this one.")
@require_option
@strict_option
@json_option
def run(command: Sequence[str], vary: Sequence[str], json_path: Path | None, **options: Any) -> int:
    """Run any training COMMAND, unmodified, and check what its gradient trains.

    In its words, {model} becomes a tiny model's folder, {data} a JSONL file of prompts and
    completions, {data_folder} its folder, {output} a scratch folder, and {config:FILE} a copy of
    FILE with those filled in. {data:FORM} has the records as json, parquet, txt, bin or megatron.
    Without them, the command keeps its own model and data.

    Its changes to other files do not last, and it can publish nothing.
    """
    check_outputs([json_path], *filter(None, [options["snapshot"]]))
    name = variants.name_of(command or ["the command"])
    recording = ReportOnDisk({name: unfinished(name, kind=COMMAND)}, json_path)
    with recording, progress() as announce:
        report = runner.run(command, vary=dict(map(_values, vary)), _announce=announce, **options)
        recording.finish(report)
    if report.views:
        data_summary.show_views(report.views)
        echo()
    terminal.show_report(report)
    return report.exit_code


def _values(text: str) -> tuple[str, list[str]]:
    name, equals, values = text.partition("=")
    if not (equals and name.isidentifier()):
        raise CannotCheck(f"Bad --vary {text!r}. Write it as NAME=A,B, such as batch=4,2.")
    return name, values.split(",")
