"""`seqcheck run` and `preflight`: the commands that check a user's own training job."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from seqcheck.cli.common import (
    allow_host_option,
    allow_write_option,
    command_option,
    count_option,
    deadline_option,
    file_option,
    flag,
    json_option,
    known_option,
    pins_option,
    repeatable,
    require_option,
    seconds_option,
    set_option,
    strict_option,
)
from seqcheck.cli.recording import ReportOnDisk
from seqcheck.command import runner
from seqcheck.core.errors import CannotCheck
from seqcheck.core.report import unfinished
from seqcheck.core.result import COMMAND
from seqcheck.preflighting import preflight as preflighting
from seqcheck.processes.hardware import DEVICES
from seqcheck.report import data_summary, terminal
from seqcheck.report.console import echo, progress

keep_text_option = flag("--keep-text", help="Keep your own text in the stored report.")


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, metavar="-- COMMAND...")
@set_option(
    "settings", metavar="KEY=VALUE", help="Choose the records' format, or declare a policy."
)
@count_option("--steps", help="End the command after N optimizer steps.")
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
@count_option("--gpus", help="How many GPUs to pretend. Default: one for each rank.")
@pins_option
@known_option
@click.option("--seed", default=0, metavar="N", help="Seed of the records. Default: 0.")
@seconds_option(
    "--deadline", help=f"The time that the command may take. Default: {runner.DEADLINE:g}."
)
@allow_write_option
@allow_host_option
@keep_text_option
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
    name = runner.name_of(command or ["the command"])
    recording = ReportOnDisk({name: unfinished(name, kind=COMMAND)}, json_path)
    with recording, progress() as announce:
        report = runner.run(command, vary=dict(map(_values, vary)), announce=announce, **options)
        recording.finish(report)
    if report.views:
        echo(data_summary.views(report.views))
    terminal.show_results(report.results)
    return report.exit_code


def _values(text: str) -> tuple[str, list[str]]:
    name, equals, values = text.partition("=")
    if not (equals and name.isidentifier()):
        raise CannotCheck(f"Bad --vary {text!r}. Write it as NAME=A,B, such as batch=4,2.")
    return name, values.split(",")


@click.command()
@file_option("--config", required=True, metavar="SFT.yaml", help="TRL's config.")
@click.option(
    "--trainer", metavar="KIND", help="sft, dpo, kto, reward, grpo or rloo. Default: by its files."
)
@file_option("--accelerate", help="Accelerate's config: the layout.")
@click.option("--data", metavar="PATH", help="A file, folder or hub name. Default: the config's.")
@click.option("--tokenizer", metavar="NAME", help="A folder or hub name. Default: the model's.")
@count_option("--row", "rows", multiple=True, help="Show this record, counted from 1.")
@count_option(
    "--batch", "batches", multiple=True, help="Show this batch of the first epoch, counted from 1."
)
@click.option("--rank", default=0, metavar="N", help="Whose batch to show. Default: 0.")
@flag("--data-only", help="Check the data, and do not train the tiny model.")
@flag("--trust-remote-code", help="Let the tokenizer run code of its own.")
@strict_option
@deadline_option
@json_option
@keep_text_option
def preflight(config: Path, json_path: Path | None, **options: Any) -> int:
    """Check your own job before it runs: its config, its layout and its whole dataset.

    It uses your tokenizer and a tiny model of your architecture, and downloads no weights.
    """
    report = preflighting.preflight(config, **options)
    assert report.data is not None
    if json_path:  # Save first, since a closed pipe ends the printing.
        report.save(json_path)
    echo(data_summary.opening(report))
    echo(data_summary.overview(report.data))
    terminal.show_findings(report.results)
    echo(data_summary.advice(report.data))
    terminal.show_tallies(report.results, with_remedies=False)
    return report.exit_code
