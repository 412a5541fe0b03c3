"""Writes down what a preflight's job trains of each record."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

import numpy as np

from seqcheck.core.trained import MOST_RECORDS, UNNAMED, Trained
from seqcheck.preflighting.documents import Documents, sums_before
from seqcheck.trace.trained import Lister, TrainedOnce
from seqcheck.trace.vocabulary import IGNORE

ALONE = "its own past"
TOGETHER = "its own past and other records"


def name_of(record: int, side: str = "") -> str:
    """Return the name of a record that is counted from 0. A document with no record has -1."""
    return f"{record + 1}{side}" if record >= 0 else UNNAMED


class Listing:
    def __init__(self) -> None:
        self.uses: list[TrainedOnce] = []
        self._rest = 0

    def add(self, documents: Documents, sides: Sequence[str] = ()) -> None:
        """Records past those that are listed go into a digest, which no order changes."""
        is_listed = documents.records < MOST_RECORDS // (2 if sides else 1)
        starts = documents.starts
        for at in np.flatnonzero(is_listed & (documents.lengths > 0)).tolist():
            cells = slice(starts[at], starts[at] + documents.lengths[at])
            tokens = documents.tokens[cells]
            labels = np.where(documents.labelled[cells], tokens, IGNORE)
            name = name_of(documents.records[at], sides[at] if sides else "")
            self.uses.append(TrainedOnce(name, tokens, labels))
        if not is_listed.all():
            codes = (2 * documents.tokens.astype(np.int64) + documents.labelled + 1) ** 2
            sums = sums_before(codes * (documents.offsets + 1))
            own = (sums[documents.stops] - sums[starts]) * (documents.records + 1)
            self._rest += int(own[~is_listed].sum())

    def trained(self, tokenizer: Any, ends: Collection[int], **fields: Any) -> Trained:
        def word(token: int) -> str:
            is_known = tokenizer is not None and 0 <= token < len(tokenizer)
            return str(tokenizer.decode([token])) if is_known else f"#{token}"

        rest = {"rest": f"{self._rest % (1 << 64):x}"} if self._rest else {}
        return Lister(ends, cache(word)).trained(self.uses, target="data", **rest, **fields)
