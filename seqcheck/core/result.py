"""The outcome of one rule on one target, as plain data."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

from seqcheck.core.case import Case, Values
from seqcheck.core.layout import Layout
from seqcheck.core.user_text import without_quotations

T = TypeVar("T")
K = TypeVar("K")
Status = Literal["passed", "failed", "warned", "skipped", "inconclusive", "error"]
NOT_USED = "not used"
"""The cause of the skipped result that names a setting which had no effect."""
NOT_JUDGED = "not judged"
"""The cause of a command's result for a link that was not judged. It is an error where the link was
needed for a pass, and otherwise a skip."""
NOT_TRIED = "not tried"
"""The cause of a command's skipped result for inputs that it refused, or that were never run."""
IN_PART = "in part"
"""The cause of a command's skipped result for a rule that held on only some of the run."""
COMMAND = "command"
"""The kind of the results of `seqcheck run`. Their `definition` is the whole command."""
_SLACK = 1.25


@dataclass(frozen=True, kw_only=True)
class Line:
    """One line of a token table. `marks` are the indices of the cells that are wrong."""

    label: str
    cells: tuple[str, ...]
    marks: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Extent:
    """How much of a command's run shows a finding."""

    share: float
    """The finding's violations for each case that was judged."""
    least: float = 1.0
    most: float = 1.0
    """The range of the finding's size, which is a factor or a count, such as a gradient's scale."""

    def __str__(self) -> str:
        ends = " to ".join(dict.fromkeys(f"{end:.3g}" for end in (self.least, self.most)))
        size = "" if ends == "1" else f" with a size of {ends}"
        return f"in {self.share:.0%} of cases{size}"

    def covers(self, other: "Extent") -> bool:
        """True if `other` goes no further than this extent.

        There is some slack, because a job that shuffles shows a fault differently in each run.
        """
        lowest = min(self.least - abs(self.least) * (1 - 1 / _SLACK), 1)
        highest = max(self.most + abs(self.most) * (_SLACK - 1), 1)
        return other.share <= self.share * _SLACK and lowest <= other.least <= other.most <= highest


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
    settings: Values = field(default_factory=dict)
    """What `--kind` and `--set` were given, which a replay gives again."""
    trigger: Values = field(default_factory=dict)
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
    link: str = ""
    """For a result with the cause `NOT_JUDGED`: records, targets, attention, gradient or update."""
    rows: tuple[int, ...] = ()
    """In a preflight, the records of the dataset that are affected, counted from 1."""

    flaky: bool = False
    """The finding did not show each time that its witness was run."""
    grown: bool = False
    """A known finding that now shows on an input where it did not, and so is new again."""
    passed_cases: str | None = None
    """Digests of the cases with this trigger in which the finding did not show. If it is accepted
    and later shows in one of them, it is new again."""
    extent: Extent | None = None
    """How far a command's finding goes. If it is accepted and later goes further, it is new."""
    definition: str = ""
    """For a user's code, where it is defined, however the target was named."""
    unvaried: tuple[str, ...] = ()
    """The target's own parameters that had one value throughout the search."""
    unread: tuple[str, ...] = ()
    """The keys of the target's output that no rule read."""
    readings: tuple[str, ...] = ()
    """What seqcheck took the target's own parameters, rows and output to mean."""
    unclassified: tuple[str, ...] = ()
    """The fields of the library's config that seqcheck neither searches nor knows to leave out."""
    pairs: tuple[int, int] | None = None
    """How many pairs of option values some real case had, and how many there are."""
    private: bool = field(default=False, compare=False)
    """The table, and what the message quotes, are the user's own text, and are not stored."""

    def without_text(self) -> "Result":
        return replace(self, message=without_quotations(self.message), table=(), private=False)

    def as_grown(self, how: str) -> "Result":
        return replace(
            self, grown=True, message=f"{self.message}\nA known finding has grown. {how}"
        )

    @property
    def place(self) -> str:
        """Its matrix cell, or else its target."""
        return self.cell or self.target

    @property
    def is_finding(self) -> bool:
        return self.status in ("failed", "warned")

    @property
    def is_new_failure(self) -> bool:
        return self.status == "failed" and not self.known


def error_result(target: str, message: str = "", **fields: Any) -> Result:
    """Return the result which says that a target could not be checked. `fields` override it."""
    return replace(
        Result(target=target, rule="no-crash", status="error", message=message), **fields
    )


def group_by(items: Iterable[T], key: Callable[[T], K]) -> defaultdict[K, list[T]]:
    """Return the items under each key, in their order. A missing key gives an empty list."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
