"""The state of one preflight. It collects the faults of a job's files, to report all at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from seqcheck.core.errors import CannotCheck
from seqcheck.core.result import Result, error_result
from seqcheck.core.trained import Trained
from seqcheck.search.session import Progress

_ABOUT_CONFIG = Result(target="config", rule="no-crash", status="warned")
_ABOUT_DATA = error_result("data")


class WouldStop(CannotCheck):
    """The files are readable, and TRL would stop on what they say."""

    def __init__(self, cause: str, message: str, rows: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.cause = cause
        self.rows = rows
        """The records at fault, counted from 1, if they are known."""


class BadData(WouldStop):
    """TRL would stop on the data, or misread it. `harm` says which, as in "stop on a.csv"."""

    def __init__(self, cause: str, harm: str, why: str, rows: tuple[int, ...] = ()) -> None:
        super().__init__(cause, f"TRL would {harm}. {why}", rows)
        self.why = why
        """What is wrong with the data, whichever trainer reads it."""


@dataclass
class Inspection:
    scratch: Path
    """A folder that is deleted when the preflight ends."""
    progress: Progress
    runs: bool
    """Whether tiny models are run. Otherwise only the data is checked."""
    bad_input: list[str] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    """Failures that would stop TRL, warnings about the config, and what bars a pass."""
    notes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    """The parts of the job that this preflight cannot check."""
    said_by_trl: dict[str, None] = field(default_factory=dict)
    """TRL's own warnings, in order and each once."""
    trained: list[Trained] = field(default_factory=list)
    """What the job trains of its records, once that is known."""

    def announce(self, step: str) -> None:
        self.progress(step, 0, 0)

    def not_checked(self, part: str) -> None:
        self.unchecked.append(part)

    def bar_a_pass(self, why: str, base: Result = _ABOUT_DATA) -> None:
        """Note that part of the data was not judged. The job may then fail, and cannot pass."""
        self.results.append(replace(base, status="error", cause="data not seen", message=why))

    def note_left_out(self, rows: int) -> None:
        if rows:
            self.not_checked(
                f"which {rows:,} rows the sampler leaves out of each epoch: all count as trained on"
            )

    def stop(self, cause: str, message: str, **fields: Any) -> None:
        """Note that TRL would stop. `fields` are further fields of the result."""
        failure = replace(_ABOUT_CONFIG, status="failed", cause=cause, message=message, **fields)
        self.results.append(failure)

    def warn(self, cause: str, message: str) -> None:
        self.results.append(replace(_ABOUT_CONFIG, cause=cause, message=message))

    @contextmanager
    def noted(self) -> Iterator[None]:
        """Note an error that the block raises, and go on after the block."""
        try:
            yield
        except WouldStop as error:
            self.stop(error.cause, str(error))
        except CannotCheck as error:
            self.bad_input.append(str(error))

    def raise_for_bad_input(self) -> None:
        """If any input is bad, raise one error that lists every such input and every stop."""
        if self.bad_input:
            stops = [result.message for result in self.results if result.status == "failed"]
            first, *more = dict.fromkeys([*self.bad_input, *stops])
            raise CannotCheck("\nAlso: ".join([first, *more]))
