"""Collects what is wrong with a job's files, so that all of it is reported at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from seqcheck.core.errors import CannotCheck
from seqcheck.core.result import Result


class WouldStop(CannotCheck):
    """The files are readable, and TRL would stop on what they say."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class BadData(WouldStop):
    """TRL would stop on the data or misread it. `rows` are the records at fault, if known."""

    def __init__(self, cause: str, message: str, rows: tuple[int, ...] = ()) -> None:
        super().__init__(cause, message)
        self.rows = rows


@dataclass
class Problems:
    bad_input: list[str] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    """Failures that would stop TRL, and warnings about the config."""

    def stop(
        self, cause: str, message: str, target: str = "config", rows: tuple[int, ...] = ()
    ) -> None:
        failure = Result(target=target, rule="no-crash", status="failed", cause=cause, rows=rows)
        self.results.append(replace(failure, message=message))

    def warn(self, cause: str, message: str) -> None:
        self.results.append(
            Result(target="config", rule="no-crash", status="warned", cause=cause, message=message)
        )

    @contextmanager
    def noted(self) -> Iterator[None]:
        try:
            yield
        except WouldStop as error:
            self.stop(error.cause, str(error))
        except CannotCheck as error:
            self.bad_input.append(str(error))

    def raise_for_bad_input(self) -> None:
        if self.bad_input:
            stops = [result.message for result in self.results if result.status == "failed"]
            first, *more = dict.fromkeys([*self.bad_input, *stops])
            raise CannotCheck("\nAlso: ".join([first, *more]))
