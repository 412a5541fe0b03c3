"""The text of tokens, from a tokenizer that the process happens to hold."""

from __future__ import annotations

from collections import deque
from typing import Any

from .forward import Forward
from .imports import after_import
from .patches import Emit, Patch

_ROWS_AS_TEXT = 4
_CONTEXT = 4
"""The tokens decoded before each one, which may decide its leading space or start its character."""


class Tokenizers:
    """Keeps the last few transformers tokenizers that the process makes."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._made: deque[Any] = deque(maxlen=4)
        after_import("transformers.tokenization_utils_base", self._watch)

    def _watch(self, module: Any) -> None:
        def note(original: Any, tokenizer: Any, *args: Any, **kwargs: Any) -> None:
            self._made.append(tokenizer)
            original(tokenizer, *args, **kwargs)

        Patch(module.PreTrainedTokenizerBase, "__init__", note)

    def fitting(self, ids: Any, vocabulary: int) -> Any:
        """Return the tokenizer that has these ids, and is nearest in size to the vocabulary."""
        found = [each for each in reversed(self._made) if len(each) > ids.max()]
        return min(found, key=lambda each: abs(len(each) - vocabulary), default=None)

    def text_of(self, forward: Forward) -> list[list[str]] | None:
        """Return the text of each token in a pass's first rows, or None with no tokenizer."""
        rows = forward.tokens.tolist()
        tokenizer = self.fitting(forward.tokens, forward.vocabulary or 0)
        if tokenizer is None:
            return None
        if tokenizer.eos_token_id is not None:  # A chat may end in any of its added tokens.
            self._emit({"event": "tokenizer", "added": list(tokenizer.added_tokens_decoder)})
        shown = [pieces(tokenizer, row) for row in rows[:_ROWS_AS_TEXT]]
        return shown + [[""] * len(row) for row in rows[_ROWS_AS_TEXT:]]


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
