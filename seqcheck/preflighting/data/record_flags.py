"""Sets the flags of each record as the dataset is scanned."""

from typing import Any

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.core.policy import Policy
from seqcheck.preflighting.data.documents import Documents, column
from seqcheck.trace.dataset import RecordFlag

TAIL = 3
"""A chat template may put a line break or two after EOS."""


class RecordFlagger:
    def __init__(
        self, records: int, tokenizer: Any, ends: list[int], policy: Policy, *, pairs: bool
    ) -> None:
        self.flags = np.zeros(records, np.uint16)
        self.policy = policy
        self.pairs = pairs
        self.ends = ends
        self.pad = _id_of(tokenizer, "pad")
        self.start = _id_of(tokenizer, "bos")

    def put(self, flag: RecordFlag, records: Array) -> None:
        if records.size:
            self.flags[records] |= flag.value

    def before_truncation(self, documents: Documents, vocabulary: int | None) -> None:
        """Flag what shows in whole records: too many tokens, unknown ids and equal sides."""
        limit = self.policy.limit
        if limit and self.policy.overflow != "split" and not self.policy.cross_documents:
            overlong = documents.lengths > limit
            self.put(RecordFlag.OVERLONG, documents.records[overlong])
            if overlong.any() and self.policy.truncation_mode == "keep_start":
                # Look for a lost EOS, since what is left may end in an earlier turn's EOS.
                lost = (
                    (documents.offsets >= limit)
                    & documents.labelled
                    & np.isin(documents.tokens, self.ends)
                )
                self.put(RecordFlag.END_TRUNCATED, documents.records_having(lost))
        if vocabulary:
            self.put(
                RecordFlag.UNKNOWN_ID, documents.records_having(documents.tokens >= vocabulary)
            )
        if self.pairs:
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
        if self.pairs:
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
        trailing = np.isin(tokens[last - 1], [self.pad, *self.ends]) & (last == stops - 1)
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
    tokens = documents.tokens
    starts = documents.starts
    stops = documents.stops
    equal = [
        a
        for a in np.flatnonzero(documents.lengths[:half] == documents.lengths[half : 2 * half])
        if np.array_equal(tokens[starts[a] : stops[a]], tokens[starts[a + half] : stops[a + half]])
    ]
    return documents.records[equal]


def _id_of(tokenizer: Any, name: str) -> int:
    token = getattr(tokenizer, f"{name}_token_id", None)
    return -1 if token is None else token
