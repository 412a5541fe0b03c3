"""Sets each record's flags as the data goes by."""

from typing import Any

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.core.policy import Policy
from seqcheck.preflighting.documents import Documents, column
from seqcheck.trace.dataset import RecordFlag

TAIL = 3
"""A chat template may put a line break or two after the end token."""


class RecordFlagger:
    def __init__(
        self, records: int, tokenizer: Any, ends: list[int], policy: Policy, *, pairs: bool
    ) -> None:
        self.flags = np.zeros(records, np.uint16)
        self.policy, self.pairs = policy, pairs
        self.ends = ends
        self.pad, self.start = (
            -1 if token is None else token
            for token in (getattr(tokenizer, f"{name}_token_id", None) for name in ("pad", "bos"))
        )

    def put(self, flag: RecordFlag, records: Array) -> None:
        if records.size:
            self.flags[records] |= flag.value

    def before_truncation(self, documents: Documents, vocabulary: int | None) -> None:
        records, limit = documents.records, self.policy.limit
        if limit and self.policy.overflow != "split" and not self.policy.cross_documents:
            overlong = documents.lengths > limit
            self.put(RecordFlag.OVERLONG, records[overlong])
            if overlong.any() and self.policy.truncation_mode == "keep_start":
                # What is left may end in an earlier turn's end token, which is not the record's.
                offsets = np.arange(len(documents.tokens))
                offsets -= np.repeat(documents.starts, documents.lengths)
                lost = (offsets >= limit) & documents.targets & np.isin(documents.tokens, self.ends)
                self.put(RecordFlag.END_TRUNCATED, records[documents.having(lost)])
        if vocabulary:
            self.put(
                RecordFlag.UNKNOWN_ID, records[documents.having(documents.tokens >= vocabulary)]
            )
        if self.pairs:
            self.put(RecordFlag.SAME_SIDES, _with_equal_sides(documents))

    def own_masks(self, documents: Documents, table: Any, *, prompts: bool) -> None:
        """A record that comes as tokens may bring masks that the trainer does not apply."""
        masks = {"attention_mask": RecordFlag.PADDING_TRAINED}
        masks |= {"completion_mask": RecordFlag.PROMPT_TRAINED} if prompts else {}
        for name in masks.keys() & set(table.column_names):
            mask = column(table, name)[0]
            if len(mask) == len(documents.tokens):
                trained = documents.having(documents.targets & (mask == 0))
                self.put(masks[name], documents.records[trained])

    def as_trained(self, documents: Documents) -> None:
        records, tokens, targets = documents.records, documents.tokens, documents.targets
        self.put(RecordFlag.KEPT, records)
        if self.pairs:
            self.put(RecordFlag.EQUAL_SIDES, _with_equal_sides(documents))
        places, starts, stops = np.flatnonzero(targets), documents.starts, documents.stops
        first, after = np.searchsorted(places, starts), np.searchsorted(places, stops)
        trained = after > first
        records, starts, stops = records[trained], starts[trained], stops[trained]
        self.put(RecordFlag.TRAINED, records)
        # Each document's last few targets, latest first. One that has fewer repeats its first.
        tail = places[np.maximum(after[trained, None] - 1 - np.arange(TAIL), first[trained, None])]
        ends, last = np.isin(tokens[tail], self.ends), tail[:, 0]
        twice = tokens[last] == tokens[last - 1]
        # Some tokenizers pad with the id that ends a document, so one pad proves nothing. Where
        # it is an end token here too, two are an end token too many, and three are padding.
        trailing = np.isin(tokens[last - 1], [self.pad, *self.ends]) & (last == stops - 1)
        if self.pad in self.ends:
            trailing &= twice & (tokens[np.maximum(last - 2, starts)] == self.pad)
        padded = trailing & (tokens[last] == self.pad)
        doubled = tokens[starts] == tokens[starts + 1]
        left = doubled & (tokens[starts] == self.pad) & targets[starts + 1]
        self.put(RecordFlag.PADDING_TRAINED, records[padded | left])
        self.put(RecordFlag.TWO_STARTS, records[doubled & (tokens[starts] == self.start) & ~left])
        self.put(RecordFlag.TWO_ENDS, records[twice & ends[:, 0] & ~padded])
        self.put(RecordFlag.NO_END, records[~ends.any(axis=1) & ~padded])


def _with_equal_sides(documents: Documents) -> Array:
    half = len(documents.records) // 2
    starts, stops, tokens = documents.starts, documents.stops, documents.tokens
    equal = [
        a
        for a in np.flatnonzero(documents.lengths[:half] == documents.lengths[half : 2 * half])
        if np.array_equal(tokens[starts[a] : stops[a]], tokens[starts[a + half] : stops[a + half]])
    ]
    return documents.records[equal]
