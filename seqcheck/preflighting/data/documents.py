"""Token sequences laid end to end, each with its record: the form in which data is counted."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.core.policy import Policy
from seqcheck.preflighting.data.preparation import RECORD
from seqcheck.reference.columns import spans
from seqcheck.trace.vocabulary import IGNORE

COLUMNS = (
    RECORD, "input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks",
    "seq_lengths", "prompt_ids", "completion_ids", "chosen_ids", "rejected_ids",
)  # fmt: skip


@dataclass(frozen=True)
class Documents:
    """Sequences of tokens. Of pairs, all the chosen sides come before the rejected ones."""

    tokens: Array
    labelled: Array
    """Whether each token is a label. A document's first token never is."""
    lengths: Array
    records: Array

    def __post_init__(self) -> None:
        self.labelled[self.starts[self.lengths > 0]] = False

    @property
    def stops(self) -> Array:
        return np.cumsum(self.lengths)

    @property
    def starts(self) -> Array:
        return np.asarray(self.stops - self.lengths)

    @property
    def offsets(self) -> Array:
        """The position of each token in its document."""
        return np.asarray(np.arange(len(self.tokens)) - np.repeat(self.starts, self.lengths))

    def records_having(self, flags: Array) -> Array:
        """Return the record of each document that has any of the flagged tokens."""
        counts = np.concatenate([[0], np.cumsum(flags)])
        return np.asarray(self.records[counts[self.stops] > counts[self.starts]])

    def packed(self, policy: Policy) -> "Documents":
        """Return what packing is documented to leave. The real batches must match its totals."""
        limit = policy.limit
        if not limit or policy.cross_documents:
            return self
        if policy.overflow == "split":
            return replace(self, labelled=self.labelled & (self.offsets % limit > 0))
        lengths = np.minimum(self.lengths, limit)
        kept = spans(self.starts, lengths)
        return Documents(self.tokens[kept], self.labelled[kept], lengths, self.records)


def column(table: Any, name: str) -> tuple[Array, Array]:
    """Return an Arrow column of lists as its flat values and the lengths of the lists."""
    lists = table.column(name).combine_chunks()
    lengths = lists.value_lengths().to_numpy(zero_copy_only=False).astype(np.int64)
    return lists.flatten().to_numpy(zero_copy_only=False).astype(np.int64, copy=False), lengths


def of_table(table: Any, *, completion_only: bool) -> Documents:
    """Return the documents of an Arrow table of tokenised records."""
    records = table.column(RECORD).to_numpy()
    names = table.column_names
    if "input_ids" not in names:
        return _of_sides(table, records)
    tokens, lengths = column(table, "input_ids")
    labelled = np.ones(len(tokens), bool)
    if "labels" in names:
        labelled = column(table, "labels")[0] != IGNORE
    else:  # Before trl 1.7 the collator applies the masks.
        for name, applies in (("assistant_masks", True), ("completion_mask", completion_only)):
            if applies and name in names:
                labelled &= column(table, name)[0] != 0
    if "seq_lengths" in names:
        lengths, counts = column(table, "seq_lengths")
        records = np.repeat(records, counts)
    return Documents(tokens, labelled, lengths, records)


def _of_sides(table: Any, records: Array) -> Documents:
    """Return each side after its prompt. KTO has one side, and a reward model has no prompt."""
    names = table.column_names
    sides = [name for name in ("completion_ids", "chosen_ids", "rejected_ids") if name in names]
    tokens, lengths = map(np.concatenate, zip(*(column(table, s) for s in sides), strict=True))
    labelled = np.ones(len(tokens), bool)
    if "prompt_ids" in names:
        prompts, sizes = (np.tile(each, len(sides)) for each in column(table, "prompt_ids"))
        places = np.repeat(np.cumsum(lengths) - lengths, sizes)
        tokens = np.insert(tokens, places, prompts)
        labelled = np.insert(labelled, places, False)
        lengths += sizes
    return Documents(tokens, labelled, lengths, np.tile(records, len(sides)))
