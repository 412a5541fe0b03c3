"""Adds up the batches of an epoch, whichever way they were read."""

from collections import Counter
from dataclasses import dataclass, field

from seqcheck.core.data_summary import DataSummary, LargestBatch, histogram


@dataclass
class BatchTotals:
    padding: int = 0
    widths: Counter[int] = field(default_factory=Counter)
    largest: LargestBatch | None = None

    def add(self, batch: LargestBatch, padding: int) -> None:
        self.padding += padding
        self.widths[batch.width] += 1
        if not self.largest or batch.rows * batch.width > self.largest.rows * self.largest.width:
            self.largest = batch

    def summary(
        self, lengths: Counter[int], limit: int | None, kept: int, trained: int
    ) -> DataSummary:
        """`lengths` counts the sequences of each length before any cut, and `kept` their tokens."""
        tokens = max(sum(lengths.elements()), kept)  # A collator may add tokens.
        return DataSummary(
            records=0,
            max_length=limit,
            tokens=tokens,
            trained=trained,
            context=kept - trained,
            cut=tokens - kept,
            padding=self.padding,
            batches=self.widths.total(),
            largest_batch=self.largest,
            lengths=histogram(lengths, limit),
        )
