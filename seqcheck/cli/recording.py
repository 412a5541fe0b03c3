"""Keeps a command's report on disk while it runs, so that a run that is cut short says so."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from seqcheck.core.errors import CannotCheck, SetupFailed
from seqcheck.core.report import Report
from seqcheck.core.result import Result
from seqcheck.report import terminal


def holds_a_file(path: Path) -> bool:
    """True if an earlier run may have left a report at the path. A pipe never holds one."""
    return path.is_file() and path.stat().st_size > 0


def replace_earlier(paths: Iterable[Path | None], *results: Result) -> None:
    """Overwrite each earlier report with these results, so that none passes for this run's."""
    for path in paths:
        if path and holds_a_file(path):
            Report(results=results).save(path)


class ReportOnDisk:
    """A report made of parts, such as targets or cells. Each is unfinished until it is added.

    The file `always` is kept up to date from the start. So is `json_path` if it holds an older
    report, which could pass for this run's. Otherwise `json_path` is written at the end, or when
    the run is cut short. `fields` are the report's own, such as its seed.
    """

    def __init__(
        self,
        unfinished: Mapping[Any, Result],
        json_path: Path | None,
        always: Path | None = None,
        **fields: Any,
    ) -> None:
        self._blank = Report(results=(), **fields)
        self._parts = {key: [result] for key, result in unfinished.items()}
        self._paths = [path.absolute() for path in (always, json_path) if path]
        self._live = [
            p.absolute() for p in (always, json_path) if p and (p is always or holds_a_file(p))
        ]
        self._began = time.monotonic()
        self._seconds_saving = 0.0
        self._any_finished = False

    @property
    def report(self) -> Report:
        results = tuple(result for part in self._parts.values() for result in part)
        return replace(self._blank, results=results)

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

    def __enter__(self) -> Self:
        self._save(self._live)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._save(self._paths)
            return
        is_bad_input = issubclass(kind, CannotCheck) and not issubclass(kind, SetupFailed)
        if self._any_finished or not is_bad_input:
            with suppress(CannotCheck):  # The first error is the one to show.
                self._save(self._paths)

    @contextmanager
    def shown(self, *, everything: bool = False) -> Iterator[None]:
        """Print the results when the block ends, or those so far after Ctrl-C."""
        try:
            yield
        except KeyboardInterrupt:
            terminal.show_results(self.report.results, everything=everything)
            raise
        terminal.show_results(self.report.results, everything=everything)

    def _save(self, paths: Iterable[Path]) -> None:
        began = time.monotonic()
        for path in paths:
            self.report.save(path)
        self._seconds_saving += time.monotonic() - began
