"""What a preflight saw happen to a dataset, as plain data in its report."""

from dataclasses import dataclass, field, replace
from typing import Literal

from seqcheck.core.case import Values
from seqcheck.core.user_text import without_quotations

Role = Literal["trained", "context", "cut", "padding"]


@dataclass(frozen=True, kw_only=True)
class Span:
    """Neighbouring tokens with one role, decoded. A long span's text has its middle left out."""

    role: Role
    tokens: int
    text: str
    weight: str = ""
    """In an observed job, what each of its tokens weighs in the update."""


@dataclass(frozen=True, kw_only=True)
class View:
    """A record, one side of a pair, or one row of a batch."""

    title: str
    spans: tuple[Span, ...]
    private: bool = field(default=False, compare=False)
    """The text of its spans is not stored."""

    def without_text(self) -> "View":
        spans = tuple(replace(span, text="") for span in self.spans)
        return replace(self, spans=spans, private=False)


@dataclass(frozen=True, kw_only=True)
class Bin:
    """The number of sequences that have from `least` to `most` tokens before any cut."""

    least: int
    most: int
    sequences: int


@dataclass(frozen=True, kw_only=True)
class LargestBatch:
    number: int
    """Its place among the batches of all ranks in the first epoch, counted from 1."""
    rows: int
    width: int
    records: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Suggestion:
    """A change to the TRL config, with which the preflight was run again and passed."""

    changes: Values
    mends: tuple[str, ...]
    """The rules whose findings it removes."""
    checked: str
    """What was run with it."""


@dataclass(frozen=True, kw_only=True)
class DataSummary:
    """What became of a dataset. Token counts are of one epoch, and of both sides of a pair."""

    records: int
    source: str = ""
    max_length: int | None = None
    tokens: int = 0
    """Before any cut: `trained`, `context` and `cut` together."""
    trained: int = 0
    context: int = 0
    """Tokens that the model is given, and is not trained to predict."""
    cut: int = 0
    """Cut off, or in a record that the trainer drops."""
    padding: int = 0
    batches: int = 0
    largest_batch: LargestBatch | None = None
    lengths: tuple[Bin, ...] = ()
    views: tuple[View, ...] = ()
    suggestions: tuple[Suggestion, ...] = ()
    notes: tuple[str, ...] = ()
    """How the job was read, what it does on purpose that may surprise, and TRL's own warnings."""
    unchecked: tuple[str, ...] = ()
    """What the job has that this preflight could not check."""
    private: bool = field(default=False, compare=False)
    """The text of its views, and what its notes quote, are not stored."""

    def without_text(self) -> "DataSummary":
        return replace(
            self,
            views=tuple(view.without_text() for view in self.views),
            notes=tuple(map(without_quotations, self.notes)),
            unchecked=tuple(map(without_quotations, self.unchecked)),
            private=False,
        )
