"""The results of one run, stored as JSON."""

from dataclasses import dataclass, field
from typing import Any, Literal

from seqcheck.core import files
from seqcheck.core.data_summary import DataSummary, View
from seqcheck.core.errors import CannotCheck
from seqcheck.core.explain import explain_all, visible
from seqcheck.core.result import Result, Status, error_result
from seqcheck.core.trained import Trained
from seqcheck.core.version import __version__

RAN = ("passed", "failed", "warned")
"""The statuses of a rule that applied."""
_UNFINISHED = "unfinished"
_VERDICTS = {
    "passed": ("PASSED", "READY"),
    "warned": ("REVIEW", "REVIEW"),
    "failed": ("FAILED", "DO NOT LAUNCH"),
    "error": ("INCOMPLETE", "NOT CHECKED"),
}
"""For each status of a report, the verdict of a run and that of a preflight."""
LeftOut = dict[str, Literal["shard", "only"]]
"""The cells of a matrix that a run was not asked for, each with the flag that left it out."""


def unfinished(
    target: str, why: str = "The run was stopped, or is still going.", **fields: Any
) -> Result:
    """Return the error that stands for a target, a witness or a cell until it has a verdict."""
    return error_result(target, f"Unfinished. {why}", cause=_UNFINISHED, **fields)


def is_unfinished(result: Result) -> bool:
    return result.status == "error" and result.cause == _UNFINISHED


@dataclass(frozen=True, kw_only=True)
class Report:
    """Everything that one run found."""

    schema: int = files.SCHEMA
    seqcheck: str = __version__
    seed: int = 0
    results: tuple[Result, ...]
    data: DataSummary | None = None
    """In a preflight, what happens to the dataset."""
    strict: bool = False
    """Warnings were turned into failures, and a replay does the same."""
    left_out: LeftOut = field(default_factory=dict)
    views: tuple[View, ...] = ()
    """For a command that trains on its own data, its first rows as text."""
    trained: tuple[Trained, ...] = ()
    """What each job of a command, a preflight, or each case of a comparison trained."""

    @property
    def failures(self) -> tuple[Result, ...]:
        """The failed results that are not known findings."""
        return tuple(r for r in self.results if r.is_new_failure)

    @property
    def exit_code(self) -> int:
        """0: nothing failed. 1: something failed that is not known. 2: could not check."""
        if self.failures:
            return 1
        statuses = {result.status for result in self.results}
        return 2 if "error" in statuses or statuses.isdisjoint(RAN) else 0

    @property
    def warnings(self) -> tuple[Result, ...]:
        """The warned results that are not known findings."""
        return tuple(r for r in self.results if r.status == "warned" and not r.known)

    @property
    def status(self) -> Status:
        """The status of the run as a whole."""
        if self.exit_code:
            return "failed" if self.failures else "error"
        return "warned" if self.warnings else "passed"

    @property
    def verdict(self) -> str:
        """The one word that every format gives, such as PASSED."""
        of_run, of_preflight = _VERDICTS[self.status]
        return of_preflight if self.data else of_run

    def raise_for_failures(self) -> None:
        """Raise AssertionError if anything failed, or CannotCheck if nothing was checked."""
        __tracebackhide__ = True

        errors = [r for r in self.results if r.status == "error"]
        if self.exit_code == 1:
            raise AssertionError("\n" + explain_all([*errors, *self.failures]))
        if self.exit_code == 2:
            reasons = dict.fromkeys(r.message for r in errors or self.results if r.message)
            raise CannotCheck(visible("\n".join(reasons)) or "No rule applied to any case.")

    def save(self, path: files.PathLike) -> None:
        files.write_json(path, {"verdict": self.verdict} | files.stored(self))

    def as_stored(self) -> "Report":
        """Return the report as `save` writes it, with no secret and no private text."""
        return files.validate(Report, files.stored(self), "The report")

    @classmethod
    def load(cls, path: files.PathLike) -> "Report":
        data = files.read_json(path, "report")
        if "schema" not in data or not isinstance(data.get("results"), list):
            raise CannotCheck(
                f"{path} is not a seqcheck report: it lacks 'schema' or 'results'. "
                "Write one with `seqcheck check --json FILE`."
            )
        if data["schema"] not in range(1, files.SCHEMA + 1):
            raise CannotCheck(
                f"{path} is not a seqcheck report: its schema is {data['schema']!r:.40}, "
                f"and not a whole number such as {files.SCHEMA}."
            )
        for result in data["results"]:
            if isinstance(result, dict) and result.get("witness") == {}:
                result["witness"] = None
        return files.validate(cls, data, f"The report {path}")
