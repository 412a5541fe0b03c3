"""The options and the ending that several commands share."""

from pathlib import Path
from typing import Any, NoReturn

import click

from seqcheck.core import files
from seqcheck.core.report import Report
from seqcheck.ranks.hardware import DEVICES


def _writable(_: Any, __: Any, path: Path | None) -> Path | None:
    if path:
        files.check_writable(path)
    return path


json_option = click.option(
    "--json",
    "json_path",
    type=Path,
    metavar="FILE",
    callback=_writable,
    help="Write the report here.",
)
pins_option = click.option(
    "--with",
    "pins",
    multiple=True,
    metavar="PKG==VERSION",
    help="Run on this release, in a cached environment of its own.",
)
launcher_option = click.option(
    "--launcher", type=click.Choice(["fork", "torchrun"]), help="How to start ranks. Default: fork."
)
device_option = click.option(
    "--device",
    type=click.Choice(DEVICES),
    default="cpu",
    help="Run ranks on gloo and the CPU, or on NCCL and GPUs. Default: cpu.",
)
deadline_option = click.option(
    "--deadline",
    type=click.FloatRange(0, 1e6, min_open=True),
    metavar="SECONDS",
    help="The time that one case may take. Default: 120.",
)


def finish(report: Report, json_path: Path | None) -> NoReturn:
    if json_path:
        report.save(json_path)
    click.get_current_context().exit(report.exit_code)
