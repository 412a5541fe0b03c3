"""The options and the session that several commands share."""

import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click

from seqcheck.core import files
from seqcheck.core.errors import CannotCheck
from seqcheck.core.options import parse_setting
from seqcheck.environments.releases import pins_from
from seqcheck.processes.hardware import DEVICES, Hardware
from seqcheck.report import console
from seqcheck.search.demands import known_rules
from seqcheck.search.session import Session

Decorator = Callable[[Any], Any]

flag = partial(click.option, is_flag=True)
repeatable = partial(click.option, multiple=True)
file_option = partial(click.option, type=Path, metavar="FILE")
count_option = partial(click.option, type=click.IntRange(1), metavar="N")
seconds_option = partial(
    click.option, type=click.FloatRange(0, 1e6, min_open=True), metavar="SECONDS"
)
set_option = partial(
    repeatable, "--set", callback=lambda _, __, given: dict(map(parse_setting, given))
)


def _writable(text: str) -> Path:
    files.check_writable(text)
    return Path(text)


json_option = file_option("--json", "json_path", type=_writable, help="Write the report here.")
markdown_option = file_option(
    "--markdown", "markdown_path", help="Write a summary for a pull request or a job here."
)
known_option = file_option("--known", help="Findings that you have accepted.")
pins_option = repeatable(
    "--with",
    "pins",
    metavar="PKG==VERSION",
    callback=lambda _, __, given: pins_from(given),
    help="Run on this release, in a cached environment. Also a name, or a requirements file.",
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
deadline_option = seconds_option(
    "--deadline", help="The time that one case may take. Default: 120."
)
require_option = repeatable(
    "--require",
    metavar="RULE",
    callback=lambda _, __, names: known_rules(names),
    help="Fail if this rule never applies to a target.",
)
strict_option = flag("--strict", help="Fail on warnings that are not known.")
allow_write_option = repeatable(
    "--allow-write", metavar="PATH", help="Keep the command's changes under PATH. No others last."
)
allow_host_option = repeatable(
    "--allow-host",
    metavar="HOST[:PORT]",
    help="Let the command send to this server. Otherwise it may only download.",
)
only_option = repeatable(
    "--only", metavar="N|RULE", help="Only the Nth finding, or those of this rule."
)
target_option = click.option(
    "--target", metavar="FILE.py:NAME", help="Allow importing this target of your own."
)
code_option = set_option("code", metavar="checkout=PATH", help="Allow importing this checkout.")


def out_option(what: str) -> Decorator:
    return file_option(
        "--out",
        default="seqcheck-results",
        metavar="DIR",
        help=f"Where {what} are written. Default: seqcheck-results.",
    )


def command_option(name: str, help: str) -> Decorator:
    """Return an option that takes a command in quotes, and gives its words or None."""

    def words(text: str) -> list[str]:
        try:
            found = shlex.split(text)
        except ValueError as error:
            raise CannotCheck(f"Cannot read the command of {name}: {error}.") from None
        if not found:
            raise CannotCheck(f"{name} needs a command.")
        return found

    return click.option(name, metavar="'COMMAND'", type=words, help=help)


def check_outputs(outputs: Iterable[Path | None], *inputs: Path) -> None:
    """Raise if an output cannot be written, or would replace an input or another output."""
    taken = {path.resolve() for path in inputs}
    for path in filter(None, outputs):
        files.check_writable(path)
        if path.resolve() in taken and (path.is_file() or not path.exists()):
            raise CannotCheck(
                f"{path} is named twice, and would be overwritten. Name another file."
            )
        taken.add(path.resolve())


@contextmanager
def open_session(deadline: float | None = None, device: str = "cpu") -> Iterator[Session]:
    """Yield a session that shows its progress on stderr."""
    with (
        console.progress() as progress,
        Session(deadline=deadline, progress=progress, hardware=Hardware.here(device)) as session,
    ):
        yield session
