"""Keeps a command's report on disk while it runs, so that a run that is cut short says so."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from seqcheck.core.errors import CannotCheck, SetupFailed
from seqcheck.core.report import Report, unfinished
from seqcheck.core.result import Result
from seqcheck.report import terminal


def holds_a_file(path: Path | None) -> bool:
    """Whether an earlier run may have left a report there. A pipe can be written only once."""
    return path is not None and path.is_file() and path.stat().st_size > 0


def _is_bad_input(kind: type[BaseException]) -> bool:
    return issubclass(kind, CannotCheck) and not issubclass(kind, SetupFailed)


class ReportOnDisk:
    """A report made of parts, such as targets or cells. Each is an error until it has finished.

    `always` is kept up to date from the start. So is `json_path` if it holds an older file, which
    could pass for this run's. Otherwise it is written at the end, or when the run is cut short.
    """

    def __init__(
        self,
        blank: Report,
        parts: Mapping[Any, Result],
        json_path: Path | None,
        always: Path | None = None,
    ) -> None:
        self._blank = blank
        self._parts = {key: [unfinished(result)] for key, result in parts.items()}
        self._paths = [path.absolute() for path in (always, json_path) if path]
        live = (always, json_path if holds_a_file(json_path) else None)
        self._live = [path.absolute() for path in live if path]
        self._began, self._seconds_saving = time.monotonic(), 0.0
        self._any_finished = False

    @property
    def report(self) -> Report:
        results = tuple(result for part in self._parts.values() for result in part)
        return replace(self._blank, results=results)

    def add(self, key: object, results: Iterable[Result]) -> None:
        self._parts[key], self._any_finished = list(results), True
        # Writing all of it after every part would take quadratic time, so that has a budget.
        if self._seconds_saving < 0.2 + (time.monotonic() - self._began) / 20:
            self._save(self._live)

    def finish(self, report: Report) -> None:
        """For a command that makes its report in one piece."""
        self._blank, self._parts = report, {None: list(report.results)}

    def __enter__(self) -> Self:
        self._save(self._live)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._save(self._paths)
        elif self._any_finished or not _is_bad_input(kind):
            with suppress(CannotCheck):  # The first error is the one to show.
                self._save(self._paths)

    @contextmanager
    def shown(self, *, everything: bool = False) -> Iterator[None]:
        """Prints the results when the block ends, and after Ctrl-C those that there are."""
        try:
            yield
        except KeyboardInterrupt:
            self._show(everything)
            raise
        self._show(everything)

    def _show(self, everything: bool) -> None:
        terminal.show_findings(self.report.results, everything=everything)
        terminal.show_tallies(self.report.results)

    def _save(self, paths: Iterable[Path]) -> None:
        began = time.monotonic()
        for path in paths:
            self.report.save(path)
        self._seconds_saving += time.monotonic() - began
