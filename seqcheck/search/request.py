"""What a user asks of a check."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from seqcheck.core.case import Value
from seqcheck.core.errors import CannotCheck
from seqcheck.core.known_findings import Known
from seqcheck.core.layout import Layout
from seqcheck.core.result import Result
from seqcheck.environments.pins import Pins

MOST_EXAMPLES = 1_000_000
LONGEST_BUDGET = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Request:
    """How to check a target."""

    kind: str | None = None
    settings: dict[str, Value] = field(default_factory=dict)
    points: Sequence[dict[str, Value]] = ({},)
    """More settings. Each set of them is searched in turn, on the same running ranks."""
    layouts: Sequence[Layout] = ()
    pins: Pins = ()
    launcher: str | None = None
    known: Sequence[Known] = ()
    seed: int = 0
    max_examples: int | None = None
    budget: float | None = None
    """Seconds in which to draw cases."""
    is_enough: Callable[[list[Result]], bool] | None = None
    """Whether a search may end with these findings."""

    def __post_init__(self) -> None:
        check_max_examples(self.max_examples)
        if self.budget is not None and not 0 < self.budget <= LONGEST_BUDGET:
            raise CannotCheck(
                f"budget must be over 0 and at most {LONGEST_BUDGET:,} seconds, not {self.budget}."
            )

    def shared_by(self, searches: int) -> "Request":
        """Return the request with its time budget divided among this many searches."""
        return replace(self, budget=self.budget and self.budget / max(searches, 1))


def check_max_examples(number: int | None) -> None:
    if number is not None and number < 1:
        raise CannotCheck(f"max_examples must be at least 1, not {number}.")
    if number is not None and number > MOST_EXAMPLES:
        raise CannotCheck(f"max_examples is {number:,}, and the limit is {MOST_EXAMPLES:,}.")
