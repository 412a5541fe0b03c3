"""What several commands share: their options, their session, and the report that they keep."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import click

from seqcheck.core import files
from seqcheck.core.errors import CannotCheck, SetupFailed
from seqcheck.core.options import parse_setting, split_command
from seqcheck.core.report import Report
from seqcheck.core.result import Result
from seqcheck.environments.releases import pins_from
from seqcheck.processes.hardware import DEVICES, Hardware
from seqcheck.report import console, terminal
from seqcheck.search.demands import known_rules
from seqcheck.search.session import Session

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
html_option = file_option("--html", "html_path", help="Write a page that needs no other file here.")
known_option = file_option("--known", help="Findings that you have accepted.")
pins_option = repeatable(
    "--with",
    "pins",
    metavar="PKG==VERSION",
    callback=lambda _, __, given: pins_from(given),
    help="Run on this release, in a cached environment. Also a name, or a requirements file.",
)
gpus_option = count_option("--gpus", help="How many GPUs to pretend. Default: one for each rank.")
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
keep_text_option = flag("--keep-text", help="Keep your own text in the stored report.")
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


out_option = partial(file_option, "--out", default="seqcheck-results", metavar="DIR")


def command_option(name: str, help: str) -> Callable[[Any], Any]:
    """Return an option that takes a command in quotes, and gives its words or None."""

    def words(text: str) -> list[str]:
        found = split_command(text, name)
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


def holds_a_file(path: Path) -> bool:
    """True if an earlier run may have left a report at the path. A pipe never holds one."""
    return path.is_file() and path.stat().st_size > 0


def replace_earlier(paths: Iterable[Path], *results: Result) -> None:
    """Overwrite each earlier report with these results, so that none passes for this run's."""
    for path in filter(holds_a_file, paths):
        Report(results=results).save(path)


class ReportOnDisk:
    """A report made of parts, such as targets or cells. Each is unfinished until it is added.

    Each of `paths` that holds an older report, which could pass for this run's, is kept up to date
    from the start. The others are written at the end, or when the run is cut short. `fields` are
    the report's own, such as its seed.
    """

    def __init__(
        self, unfinished: Mapping[Any, Result], *paths: Path | None, **fields: Any
    ) -> None:
        self._blank = Report(results=(), **fields)
        self._parts = {key: [result] for key, result in unfinished.items()}
        self._paths = [path.absolute() for path in paths if path]
        self._began = time.monotonic()
        self._seconds_saving = 0.0
        self._any_finished = False

    @property
    def report(self) -> Report:
        return replace(self._blank, results=tuple(chain(*self._parts.values())))

    def add(self, key: object, results: Iterable[Result]) -> None:
        self._parts[key] = list(results)
        self._any_finished = True
        # Writing all of it after every part would take quadratic time, so that has a budget.
        if self._seconds_saving < 0.2 + (time.monotonic() - self._began) / 20:
            self._save(self._live)

    def finish(self, report: Report) -> None:
        """Replace all the parts with a report that was made in one piece."""
        self._blank = report
        self._parts = {None: list(report.results)}

    def __enter__(self) -> None:
        self._live = list(filter(holds_a_file, self._paths))
        self._save(self._live)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._save(self._paths)
            return
        is_bad_input = issubclass(kind, CannotCheck) and not issubclass(kind, SetupFailed)
        if self._any_finished or not is_bad_input:
            with suppress(CannotCheck):  # The first error is the one to show.
                self._save(self._paths)

    @contextmanager
    def shown(
        self, *, everything: bool = False, hint: Callable[[Report], str] = lambda _: ""
    ) -> Iterator[None]:
        """Print the report when the block ends, or the results so far after Ctrl-C."""
        try:
            yield
        except KeyboardInterrupt:
            terminal.show_report(self.report, everything=everything)
            raise
        terminal.show_report(self.report, everything=everything, hint=hint(self.report))

    def _save(self, paths: Iterable[Path]) -> None:
        began = time.monotonic()
        for path in paths:
            self.report.save(path)
        self._seconds_saving += time.monotonic() - began
