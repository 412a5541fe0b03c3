"""The options, the session and the exit handling that several commands share."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from click.decorators import FC

from seqcheck.core import files
from seqcheck.core.errors import CannotCheck
from seqcheck.core.report import Report
from seqcheck.processes.hardware import DEVICES, Hardware
from seqcheck.report import console
from seqcheck.search.demands import known_rules
from seqcheck.search.session import Session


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
    help="Run on the CPU, on GPUs, or rehearse the GPU path on the CPU. Default: cpu.",
)
deadline_option = click.option(
    "--deadline",
    type=click.FloatRange(0, 1e6, min_open=True),
    metavar="SECONDS",
    help="The time that one case may take. Default: 120.",
)
require_option = click.option(
    "--require",
    multiple=True,
    metavar="RULE",
    callback=lambda _, __, names: known_rules(names),
    help="Fail if this rule never applies to a target.",
)
keep_text_option = click.option(
    "--keep-text", is_flag=True, help="Keep your own text in the stored report."
)
allow_write_option = click.option(
    "--allow-write",
    multiple=True,
    metavar="PATH",
    help="Keep the command's changes under PATH. No others last.",
)
allow_host_option = click.option(
    "--allow-host",
    multiple=True,
    metavar="HOST[:PORT]",
    help="Let the command send to this server. Otherwise it may only download.",
)
strict_option = click.option("--strict", is_flag=True, help="Fail on warnings that are not known.")


@contextmanager
def open_session(deadline: float | None = None, device: str = "cpu") -> Iterator[Session]:
    with (
        console.progress() as progress,
        Session(deadline=deadline, progress=progress, hardware=Hardware.here(device)) as session,
    ):
        yield session


@contextmanager
def finishing(report: Report, json_path: Path | None) -> Iterator[None]:
    """Save the report, let the block print it, and exit with its code. Saving comes first, since
    a closed pipe or terminal ends the printing."""
    if json_path:
        report.save(json_path)
    yield
    click.get_current_context().exit(report.exit_code)


def command_option(name: str, help: str) -> Callable[[FC], FC]:
    """An option that takes a command in quotes, and gives its words or None."""

    def words(_: click.Context, __: click.Parameter, text: str | None) -> list[str] | None:
        try:
            found = None if text is None else shlex.split(text)
        except ValueError as error:
            raise CannotCheck(f"Cannot read the command of {name}: {error}.") from None
        if found == []:
            raise CannotCheck(f"{name} needs a command.")
        return found

    return click.option(name, metavar="'COMMAND'", callback=words, help=help)
