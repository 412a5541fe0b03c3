"""The text of tokens, from a tokenizer that the process happens to hold."""

from __future__ import annotations

import gc
from typing import Any

from .forward import Forward

_ROWS_AS_TEXT = 4
_CONTEXT = 4
"""The tokens decoded before each one, which may decide its leading space or start its character."""


def text_of(forward: Forward) -> list[list[str]] | None:
    """Return the text of each token in a pass's first rows, or None if there is no tokenizer."""
    rows = forward.tokens.tolist()
    tokenizer = tokenizer_for(forward.embedding.num_embeddings, int(forward.tokens.max()))
    if tokenizer is None:
        return None
    shown = [pieces(tokenizer, row) for row in rows[:_ROWS_AS_TEXT]]
    return shown + [[""] * len(row) for row in rows[_ROWS_AS_TEXT:]]


def tokenizer_for(vocabulary: int, largest_id: int) -> Any:
    """Return the process's tokenizer whose size is nearest to the model's vocabulary, or None."""
    objects = gc.get_objects()
    kinds = {
        kind
        for kind in set(map(type, objects))
        if any(base.__name__ == "PreTrainedTokenizerBase" for base in kind.__mro__)
    }
    found = [each for each in objects if type(each) in kinds and len(each) > largest_id]
    return min(found, key=lambda each: abs(len(each) - vocabulary), default=None)


def pieces(tokenizer: Any, row: list[int]) -> list[str]:
    """Return the text that each token adds. A character of several tokens goes to the last."""

    def decode(start: int, stop: int) -> str:
        return str(tokenizer.decode(row[start:stop], clean_up_tokenization_spaces=False))

    found = []
    settled = 0
    for stop in range(1, len(row) + 1):
        start = max(settled - _CONTEXT, 0)
        piece = decode(start, stop)[len(decode(start, settled)) :]
        unfinished = piece.endswith("\ufffd") and stop - settled < _CONTEXT and stop < len(row)
        found.append("" if unfinished else piece)
        settled = settled if unfinished else stop
    return found
