"""Writes down what a preflight's job trains of each record."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

import numpy as np

from seqcheck.core.trained import MOST_RECORDS, Trained
from seqcheck.preflighting.documents import Documents
from seqcheck.trace.trained import Lister, TrainedOnce
from seqcheck.trace.vocabulary import IGNORE

ALONE = "its own past"
TOGETHER = "its own past and other records"


class Listing:
    def __init__(self) -> None:
        self.uses: list[TrainedOnce] = []
        self._rest = 0

    def add(self, documents: Documents, sides: Sequence[str] | None = None) -> None:
        """Records past those that are listed go into a digest, which no order changes."""
        is_listed = documents.records < MOST_RECORDS // (2 if sides else 1)
        starts = documents.starts
        for at in np.flatnonzero(is_listed & (documents.lengths > 0)).tolist():
            cells = slice(starts[at], starts[at] + documents.lengths[at])
            tokens = documents.tokens[cells]
            name = f"{documents.records[at] + 1}{sides[at] if sides else ''}"
            self.uses.append(
                TrainedOnce(name, tokens, np.where(documents.labelled[cells], tokens, IGNORE))
            )
        if not is_listed.all():
            codes = (2 * documents.tokens.astype(np.int64) + documents.labelled + 1) ** 2
            sums = np.concatenate([[0], np.cumsum(codes * (documents.offsets + 1))])
            own = (sums[documents.stops] - sums[starts]) * (documents.records + 1)
            self._rest += int(own[~is_listed].sum())

    def trained(self, tokenizer: Any, ends: Collection[int], **fields: Any) -> Trained:
        def word(token: int) -> str:
            is_known = tokenizer is not None and 0 <= token < len(tokenizer)
            return str(tokenizer.decode([token])) if is_known else f"#{token}"

        rest = {"rest": f"{self._rest % (1 << 64):x}"} if self._rest else {}
        return Lister(ends, cache(word)).trained(self.uses, target="data", **rest, **fields)
