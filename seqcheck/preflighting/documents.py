"""Token sequences laid end to end, each with its record, and the flags that they give a record."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.core.policy import Policy
from seqcheck.reference.columns import spans
from seqcheck.trace.dataset import RecordFlag, Records
from seqcheck.trace.vocabulary import IGNORE

RECORD = "seqcheck_record"
"""A column that carries each record's index through the trainer's maps and filters."""
COLUMNS = (
    RECORD, "input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks",
    "seq_lengths", "prompt_ids", "completion_ids", "chosen_ids", "rejected_ids",
)  # fmt: skip
TAIL = 3
"""A chat template may put a line break or two after EOS."""


def sums_before(values: Array) -> Array:
    """Return the sum of the values before each index, and then the sum of them all."""
    return np.concatenate([[0], np.cumsum(values)])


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

    @classmethod
    def joined(cls, parts: Sequence["Documents"]) -> "Documents":
        arrays = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*map(np.concatenate, arrays)) if parts[1:] else parts[0]

    def taken(self, starts: Array, lengths: Array, records: Array) -> "Documents":
        """Return these stretches of the tokens, each as a document."""
        cells = spans(starts, lengths)
        return Documents(self.tokens[cells], self.labelled[cells], lengths, records)

    def apart(self) -> list[Array]:
        """Return each document's tokens."""
        return np.split(self.tokens, self.stops)[:-1]

    @property
    def stops(self) -> Array:
        return np.cumsum(self.lengths)

    @property
    def starts(self) -> Array:
        return self.stops - self.lengths

    @property
    def offsets(self) -> Array:
        """The position of each token in its document."""
        return spans(np.zeros_like(self.lengths), self.lengths)

    def records_having(self, flags: Array) -> Array:
        """Return the record of each document that has any of the flagged tokens."""
        counts = sums_before(flags)
        return self.records.compress(counts[self.stops] > counts[self.starts])

    def packed(self, policy: Policy) -> "Documents":
        """Return what packing is documented to leave. The real batches must match its totals."""
        limit = policy.limit
        if not limit or policy.cross_documents:
            return self
        if policy.overflow == "split":
            return replace(self, labelled=self.labelled & (self.offsets % limit > 0))
        return self.taken(self.starts, np.minimum(self.lengths, limit), self.records)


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


class RecordFlagger:
    """Sets the flags of `records` as the dataset is scanned. `ends` are the ids that end a turn."""

    def __init__(self, records: Records, tokenizer: Any, ends: list[int]) -> None:
        self.records = records
        self.ends = ends
        self.pad = getattr(tokenizer, "pad_token_id", None)
        self.start = getattr(tokenizer, "bos_token_id", None)

    def put(self, flag: RecordFlag, records: Array | list[int]) -> None:
        if len(records):
            self.records.flags[records] |= flag.value

    def before_truncation(self, documents: Documents) -> None:
        """Flag what shows in whole records: too many tokens, unknown ids and equal sides."""
        policy = self.records.policy
        limit = policy.limit
        if limit and policy.overflow != "split" and not policy.cross_documents:
            overlong = documents.lengths > limit
            self.put(RecordFlag.OVERLONG, documents.records[overlong])
            if overlong.any() and policy.truncation_mode == "keep_start":
                # Look for a lost EOS, since what is left may end in an earlier turn's EOS.
                lost = (
                    (documents.offsets >= limit)
                    & documents.labelled
                    & np.isin(documents.tokens, self.ends)
                )
                self.put(RecordFlag.END_TRUNCATED, documents.records_having(lost))
        if vocabulary := self.records.vocabulary:
            self.put(
                RecordFlag.UNKNOWN_ID, documents.records_having(documents.tokens >= vocabulary)
            )
        if self.records.pairs:
            self.put(RecordFlag.SAME_SIDES, _with_equal_sides(documents))

    def own_masks(self, documents: Documents, table: Any, *, prompts: bool) -> None:
        """Flag tokenised records whose own masks exclude a token that the trainer trains on."""
        masks = {"attention_mask": RecordFlag.PADDING_TRAINED}
        if prompts:
            masks["completion_mask"] = RecordFlag.PROMPT_TRAINED
        for name in masks.keys() & table.column_names:
            mask = column(table, name)[0]
            if len(mask) == len(documents.tokens):
                self.put(masks[name], documents.records_having(documents.labelled & (mask == 0)))

    def as_trained(self, documents: Documents) -> None:
        """Flag what shows in the documents as the model gets them: labels, BOS, EOS and padding."""
        records = documents.records
        tokens = documents.tokens
        self.put(RecordFlag.KEPT, records)
        if self.records.pairs:
            self.put(RecordFlag.EQUAL_SIDES, _with_equal_sides(documents))
        places = np.flatnonzero(documents.labelled)
        first = np.searchsorted(places, documents.starts)
        after = np.searchsorted(places, documents.stops)
        trained = after > first
        records = records[trained]
        starts = documents.starts[trained]
        stops = documents.stops[trained]
        self.put(RecordFlag.TRAINED, records)
        # The places of each document's last few labels, latest first. A document that has fewer
        # repeats its first.
        tail = places[np.maximum(after[trained, None] - 1 - np.arange(TAIL), first[trained, None])]
        ends = np.isin(tokens[tail], self.ends)
        last = tail[:, 0]
        twice = tokens[last] == tokens[last - 1]
        # Some tokenizers pad with EOS, so one trained pad id proves nothing. If the pad id is an
        # EOS, two in a row count as a doubled EOS, and three as padding.
        trailing = np.isin(tokens[last - 1], self.ends) | (tokens[last - 1] == self.pad)
        trailing &= last == stops - 1
        if self.pad in self.ends:
            trailing &= twice & (tokens[np.maximum(last - 2, starts)] == self.pad)
        padded = trailing & (tokens[last] == self.pad)
        doubled = tokens[starts] == tokens[starts + 1]
        left = doubled & (tokens[starts] == self.pad) & documents.labelled[starts + 1]
        self.put(RecordFlag.PADDING_TRAINED, records[padded | left])
        self.put(RecordFlag.TWO_STARTS, records[doubled & (tokens[starts] == self.start) & ~left])
        self.put(RecordFlag.TWO_ENDS, records[twice & ends[:, 0] & ~padded])
        self.put(RecordFlag.NO_END, records[~ends.any(axis=1) & ~padded])


def _with_equal_sides(documents: Documents) -> Array:
    """Return the records whose chosen and rejected sides have the same tokens."""
    half = len(documents.records) // 2
    sides = documents.apart()
    return documents.records[[a for a in range(half) if np.array_equal(sides[a], sides[a + half])]]
