"""`seqcheck preflight`."""

from pathlib import Path
from typing import Any

import click

from seqcheck.cli.common import (
    deadline_option,
    finishing,
    json_option,
    keep_text_option,
    strict_option,
)
from seqcheck.preflighting import preflight as preflighting
from seqcheck.report import data_summary, terminal
from seqcheck.report.console import echo


@click.command()
@click.option("--config", type=Path, required=True, metavar="SFT.yaml", help="TRL's config.")
@click.option(
    "--trainer", metavar="KIND", help="sft, dpo, kto, reward, grpo or rloo. Default: by its files."
)
@click.option("--accelerate", type=Path, metavar="FILE", help="Accelerate's config: the layout.")
@click.option("--data", metavar="PATH", help="A file, folder or hub name. Default: the config's.")
@click.option("--tokenizer", metavar="NAME", help="A folder or hub name. Default: the model's.")
@click.option(
    "--row",
    "rows",
    type=click.IntRange(1),
    multiple=True,
    metavar="N",
    help="Show this record, counted from 1.",
)
@click.option(
    "--batch",
    "batches",
    type=click.IntRange(1),
    multiple=True,
    metavar="N",
    help="Show this batch of the first epoch, counted from 1.",
)
@click.option("--rank", type=int, default=0, metavar="N", help="Whose batch to show. Default: 0.")
@click.option("--data-only", is_flag=True, help="Check the data, and do not train the tiny model.")
@click.option("--trust-remote-code", is_flag=True, help="Let the tokenizer run code of its own.")
@strict_option
@deadline_option
@json_option
@keep_text_option
def preflight(config: Path, json_path: Path | None, **options: Any) -> None:
    """Check your own job before it runs: its config, its layout and its whole dataset.

    It uses your tokenizer and a tiny model of your architecture, and downloads no weights.
    """
    report = preflighting.preflight(config, **options)
    assert report.data is not None
    with finishing(report, json_path):
        echo(data_summary.opening(report))
        echo(data_summary.overview(report.data))
        terminal.show_findings(report.results)
        echo(data_summary.advice(report.data))
        terminal.show_tallies(report.results, with_remedies=False)
