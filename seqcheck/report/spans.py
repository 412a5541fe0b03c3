"""Makes the coloured spans of text that preflight and `seqcheck run` show."""

from collections.abc import Callable
from typing import Any

from seqcheck.core.data_summary import Role, Span
from seqcheck.core.observation import Array

BRIEF = 24
"""The tokens that are shown at each end of a long span, unless the user asked for the view."""


def span_of(role: Role, items: Array, decode: Callable[[Array], str], ends: int = BRIEF) -> Span:
    """Return a span with the text of `items`. Of a long one, only so many at each end are shown."""
    ends = 2 if role == "padding" else ends
    parts = [items] if len(items) <= 2 * ends else [items[:ends], items[-ends:]]
    return Span(role=role, tokens=len(items), text=" … ".join(map(decode, parts)))


def texts_of(tokenizer: Any, ids: list[int]) -> list[str]:
    """Return the text that each token adds. A character of several tokens goes to the last."""
    from tokenizers.decoders import DecodeStream

    stream = DecodeStream(skip_special_tokens=False)
    backend = tokenizer.backend_tokenizer
    return [stream.step(backend, max(token, 0)) or "" for token in ids]
