"""`seqcheck preflight`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from seqcheck.cli.common import (
    count_option,
    file_option,
    flag,
    json_option,
    keep_text_option,
    pins_option,
    seconds_option,
    set_option,
    strict_option,
)
from seqcheck.core.errors import CannotCheck
from seqcheck.preflighting import preflight as preflighting
from seqcheck.report import data_summary


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, metavar="[-- COMMAND...]")
@file_option("--config", metavar="SFT.yaml", help="In place of a command: TRL's config.")
@pins_option
@count_option("--gpus", help="The ranks to run a command on. Default: as few as it takes.")
@set_option("settings", metavar="KEY=VALUE", help="Declare a command's policy, such as its loss.")
@click.option(
    "--trainer", metavar="KIND", help="sft, dpo, kto, reward, grpo or rloo. Default: by its files."
)
@file_option("--accelerate", help="Accelerate's config: the layout.")
@click.option("--data", metavar="PATH", help="The records: a file, a folder or a hub name.")
@click.option("--tokenizer", metavar="NAME", help="A folder or hub name. Default: the model's.")
@count_option("--row", "rows", multiple=True, help="Show this record, counted from 1.")
@count_option(
    "--batch", "batches", multiple=True, help="Show this batch of the first epoch, counted from 1."
)
@click.option("--rank", default=0, metavar="N", help="Whose batch to show. Default: 0.")
@flag("--data-only", help="Check the data, and do not train the tiny model.")
@flag("--trust-remote-code", help="Let the tokenizer run code of its own.")
@strict_option
@seconds_option("--deadline", help="The time for a command, or for one case of a config's job.")
@json_option
@keep_text_option
def preflight(
    command: Sequence[str], config: Path | None, json_path: Path | None, **options: Any
) -> int:
    """Check your own job before it runs: its layout, and what it trains of each record.

    Give any trainer's COMMAND as you would launch it, or a TRL config. It uses your tokenizer and
    a tiny model of your architecture, and downloads no weights.
    """
    if bool(command) == bool(config):
        raise CannotCheck("Give a command after `--`, or else a TRL config with --config.")
    report = preflighting.preflight(config or command, **options)
    assert report.data is not None
    if json_path:  # Save first, since a closed pipe ends the printing.
        report.save(json_path)
    data_summary.show(report, report.data)
    return report.exit_code
