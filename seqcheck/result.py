"""Results and the report that holds them: plain data, stored as JSON."""

from dataclasses import dataclass, field
from typing import Literal

from seqcheck import storage
from seqcheck.case import Case, Layout, Value
from seqcheck.data_summary import DataSummary
from seqcheck.errors import CannotCheck
from seqcheck.version import __version__

Status = Literal["passed", "failed", "warned", "skipped", "inconclusive", "error"]


@dataclass(frozen=True, kw_only=True)
class Line:
    """One line of a token table. `marks` are the indices of the cells that are wrong."""

    label: str
    cells: tuple[str, ...]
    marks: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Result:
    """One finding, or the outcome of one rule that had none, for one target and layout."""

    target: str
    rule: str
    status: Status
    known: bool = False
    cases: int = 0
    """The cases in which the rule applied."""
    layout: Layout = Layout()
    launcher: str | None = None
    backend: str | None = None
    device: str = "cpu"
    stand_ins: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)
    pins: tuple[str, ...] = ()
    kind: str | None = None
    settings: dict[str, Value] = field(default_factory=dict)
    """What `--kind` and `--set` were given, which a replay gives again."""
    trigger: dict[str, Value] = field(default_factory=dict)
    witness: Case | None = None
    message: str = ""
    cause: str = ""
    """A short name for the way in which the rule broke. Findings that share it are alike."""
    table: tuple[Line, ...] = ()
    reason: str | None = None
    """Why a known finding is accepted."""
    stale: bool = False
    """A known finding whose witness now passes."""
    cell: str | None = None
    """The matrix cell that gave this result."""
    rows: tuple[int, ...] = ()
    """In a preflight, the records of the dataset that are affected, counted from 1."""

    @property
    def is_finding(self) -> bool:
        return self.status in ("failed", "warned")


@dataclass(frozen=True, kw_only=True)
class Report:
    """Everything that one run found."""

    schema: int = storage.SCHEMA
    seqcheck: str = __version__
    seed: int = 0
    results: tuple[Result, ...]
    data: DataSummary | None = None
    """In a preflight, what happens to the dataset."""

    @property
    def failures(self) -> tuple[Result, ...]:
        """The failed results that are not known findings."""
        return tuple(r for r in self.results if r.status == "failed" and not r.known)

    @property
    def exit_code(self) -> int:
        """0: nothing failed. 1: something failed that is not known. 2: could not check."""
        if self.failures:
            return 1
        statuses = {result.status for result in self.results}
        ran = statuses & {"passed", "failed", "warned"}
        return 2 if "error" in statuses or not ran else 0

    def raise_for_failures(self) -> None:
        """Raise AssertionError if anything failed, or CannotCheck if nothing was checked."""
        __tracebackhide__ = True
        from seqcheck.render.text import explain_all

        if self.exit_code == 1:
            raise AssertionError("\n" + explain_all(self.failures))
        if self.exit_code == 2:
            errors = [r for r in self.results if r.status == "error"] or self.results
            reasons = dict.fromkeys(r.message for r in errors if r.message)
            raise CannotCheck("\n".join(reasons) or "No rule applied to any case.")

    def save(self, path: storage.PathLike) -> None:
        storage.write_json(path, self)

    @classmethod
    def load(cls, path: storage.PathLike) -> "Report":
        data = storage.read_json(path, "report")
        if "schema" not in data or not isinstance(data.get("results"), list):
            raise CannotCheck(
                f"{path} is not a seqcheck report: it lacks 'schema' or 'results'. "
                "Write one with `seqcheck check --json FILE`."
            )
        if data["schema"] not in range(1, storage.SCHEMA + 1):
            raise CannotCheck(
                f"{path} is not a seqcheck report: its schema is {data['schema']!r:.40}, "
                f"and not a whole number such as {storage.SCHEMA}."
            )
        for result in data["results"]:
            if isinstance(result, dict) and result.get("witness") == {}:
                result["witness"] = None
        return storage.validate(cls, data, f"The report {path}")
