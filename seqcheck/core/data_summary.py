"""What a preflight saw happen to a dataset, as plain data in its report."""

from bisect import bisect_left
from collections import Counter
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
    target: str | None = None
    """The label that is trained in this token's place, if that is another token."""


@dataclass(frozen=True, kw_only=True)
class View:
    """A record, one side of a pair, or one row of a batch."""

    title: str
    spans: tuple[Span, ...]
    private: bool = field(default=False, compare=False)
    """The text of its spans is not stored."""

    def without_text(self) -> "View":
        spans = tuple(replace(span, text="", target=span.target and "") for span in self.spans)
        return replace(self, spans=spans, private=False)


@dataclass(frozen=True, kw_only=True)
class Bin:
    """The number of sequences that have from `least` to `most` tokens before any cut."""

    least: int
    most: int
    sequences: int


def histogram(lengths: Counter[int], limit: int | None) -> tuple[Bin, ...]:
    """Bin the lengths by eighths of the limit, and past that by doublings."""
    longest = max(lengths, default=0)
    edges = sorted({-(-(limit or max(longest, 1)) * eighth // 8) for eighth in range(1, 9)})
    while edges[-1] < longest:
        edges.append(2 * edges[-1])
    counts = [0] * len(edges)
    for length, count in lengths.items():
        counts[bisect_left(edges, length)] += count
    return tuple(
        Bin(least=least + 1, most=most, sequences=count)
        for least, most, count in zip([-1, *edges], edges, counts, strict=False)
    )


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
    seen: int | None = None
    """For a command, the records whose fate is known. The counts and findings are of those."""
    source: str = ""
    max_length: int | None = None
    tokens: int = 0
    """Before any cut: `trained`, `context` and `cut` together."""
    trained: int = 0
    context: int = 0
    """Tokens that the model is given, and is not trained to predict."""
    cut: int = 0
    """Cut off, or in a record that the trainer drops."""
    roles: dict[str, int] = field(default_factory=dict)
    """The trained tokens of each role's text, and those that the `template` adds."""
    role_sample: int | None = None
    """The number of records on which `roles` were counted, if that is not all."""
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

    @property
    def role_shares(self) -> str:
        """The sentence that says where the trained tokens come from, or an empty string."""
        total = sum(self.roles.values())
        if not self.roles.keys() - {"text", "template"}:
            return ""
        shares = ", ".join(f"{role} {count / total:.1%}" for role, count in self.roles.items())
        where = f", in {self.role_sample:,} of the records" if self.role_sample else ""
        sentence = f"Trained tokens by role{where}: {shares}."
        if self.roles.get("user", 0) > total / 100:
            sentence += " So the model also learns to write the user's turns."
        return sentence

    def without_text(self) -> "DataSummary":
        return replace(
            self,
            views=tuple(view.without_text() for view in self.views),
            notes=tuple(map(without_quotations, self.notes)),
            unchecked=tuple(map(without_quotations, self.unchecked)),
            private=False,
        )
