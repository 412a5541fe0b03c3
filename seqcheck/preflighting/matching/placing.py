"""Finds each piece of one record in a row's text, from a piece that is known to be there."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from seqcheck.core.chat import Piece
from seqcheck.core.observation import Array
from seqcheck.preflighting.matching.anchors import WINDOW
from seqcheck.preflighting.matching.spelling import Spelling
from seqcheck.trace.pieces import Message, Twin

_EDGE = 16
"""A piece that is cut is known by this many bytes at its start or its end."""
_GAP = 4000
"""The most bytes that a template is taken to write between two pieces."""
_TRIES = 8


class Conversation:
    """One side of a record, which every record of the same text shares."""

    def __init__(self, messages: list[Message], tools: object, spelling: Spelling) -> None:
        self.messages = messages
        self.tools = tools
        twin = Twin(messages, tools, spelling.tags)
        spelt = [(piece, spelling.of_text(piece.text)) for piece in twin.pieces]
        self.pieces: list[Piece] = [piece for piece, text in spelt if text]
        self.texts = [text for _, text in spelt if text]
        self.tags = {index: tags for index, tags in twin.tags.items() if tags}
        self.owners: list[tuple[int, int]] = []
        """Each record that holds it, counted from 0, with 1 if it is the rejected side there."""

    @property
    def size(self) -> int:
        return sum(map(len, self.texts))

    @property
    def has_empty_answer(self) -> bool:
        written = {piece.message for piece in self.pieces}
        answers = (at for at, each in enumerate(self.messages) if each["role"] == "assistant")
        return not written or not written.issuperset(answers)


class Found(NamedTuple):
    """Where a piece stands, and how many of its bytes are missing before and after."""

    start: int
    stop: int
    lost_before: int = 0
    lost_after: int = 0

    @property
    def is_whole(self) -> bool:
        return not self.lost_before and not self.lost_after


@dataclass
class Placement:
    conversation: Conversation
    found: list[Found | None]

    def __post_init__(self) -> None:
        present = list(filter(None, self.found))
        self.start = min(each.start for each in present)
        self.stop = max(each.stop for each in present)
        self.size = sum(each.stop - each.start for each in present)
        self.is_whole = len(present) == len(self.found) and all(f.is_whole for f in present)


class RowText:
    """The bytes of some rows, with the token that each byte belongs to."""

    def __init__(self, tokens: Array, labelled: Array, spelling: Spelling) -> None:
        self._spelling = spelling
        self.data, sizes = spelling.of_tokens(tokens)
        self.token_starts = np.concatenate([[0], np.cumsum(sizes)])
        self.token_at = np.repeat(np.arange(len(tokens), dtype=np.int32), sizes).data
        is_edge = np.zeros(len(self.data) + 1, bool)
        is_edge[self.token_starts] = True
        self._is_edge = is_edge.tobytes()
        self._is_trained = np.repeat(labelled, sizes).tobytes()

    def placed(
        self, conversation: Conversation, anchor: int, offset: int, at: int, low: int, high: int
    ) -> Placement | None:
        """Place a conversation between `low` and `high`. Byte `offset` of a piece stands `at`."""
        texts = conversation.texts
        first = self._through(texts[anchor], offset, at, low, high)
        if first is None:
            return None
        found: list[Found | None] = [None] * len(texts)
        found[anchor] = first
        edge = first.stop
        for index in range(anchor + 1, len(texts)):
            stop = min(high, edge + _GAP + len(texts[index]))
            found[index] = near = self._find(conversation, index, edge, stop, backwards=False)
            edge = near.stop if near else edge
        edge = first.start
        for index in reversed(range(anchor)):
            start = max(low, edge - _GAP - len(texts[index]))
            found[index] = near = self._find(conversation, index, start, edge, backwards=True)
            edge = near.start if near else edge
        placement = Placement(conversation, found)
        if None in found:  # A template may move a system prompt, or the tools.
            for index, text in enumerate(texts):
                start = (
                    -1 if found[index] else self.data.find(text, placement.start, placement.stop)
                )
                is_free = all(not f or not f.start <= start < f.stop for f in found)
                if start >= 0 and is_free and len(text) >= _EDGE // 2:
                    found[index] = Found(start, start + len(text))
            placement = Placement(conversation, found)
        return placement

    def _through(self, text: bytes, offset: int, at: int, low: int, high: int) -> Found | None:
        """Return the longest stretch of a piece that covers `at`."""
        data = self.data
        if at - offset >= low and data.startswith(text, at - offset, high):
            return Found(at - offset, at - offset + len(text))
        if len(text) < WINDOW:
            return None
        # In text that repeats itself, the window may stand for any of its repeats.
        start = max(low, at - len(text))
        stop = min(high, at + len(text))
        if (whole := data.find(text, start, stop)) >= 0:
            return Found(whole, whole + len(text))
        before = _shared(text[:offset][::-1], data[max(low, at - offset) : at][::-1])
        after = _shared(text[offset:], data[at:stop])
        own = Found(at - before, at + after, offset - before, len(text) - offset - after)
        options = [each for each in self._ends(text, start, stop) if each.start <= at < each.stop]
        return max([*options, own], key=lambda each: each.stop - each.start) if after else None

    def _ends(self, text: bytes, low: int, high: int) -> Iterator[Found]:
        """Yield what there is of a piece from its start on, and then up to its end."""
        if len(text) <= _EDGE:
            return
        if (start := self.data.find(text[:_EDGE], low, high)) >= 0:
            size = _shared(text, self.data[start : min(high, start + len(text))])
            yield Found(start, start + size, 0, len(text) - size)
        if (last := self.data.rfind(text[-_EDGE:], low, high)) >= 0:
            stop = last + _EDGE
            size = _shared(text[::-1], self.data[max(low, stop - len(text)) : stop][::-1])
            yield Found(stop - size, stop, len(text) - size, 0)

    def _find(
        self, conversation: Conversation, index: int, low: int, high: int, *, backwards: bool
    ) -> Found | None:
        text = conversation.texts[index]
        piece = conversation.pieces[index]
        is_answer = piece.role == "assistant"
        spans = [(low, high)]
        if len(text) < _EDGE:  # It may also stand inside a piece that is further on.
            further = conversation.texts[:index] if backwards else conversation.texts[index + 1 :]
            spans.insert(0, self._short_of(further, low, high, backwards))
        for span in spans:
            if found := self._whole(text, *span, is_answer, backwards):
                return found
        for is_ascii in (False, True):  # A template may write it as the inside of a JSON string.
            escaped = self._spelling.of_text(json.dumps(piece.text, ensure_ascii=is_ascii)[1:-1])
            if escaped != text and (found := self._whole(escaped, low, high, is_answer, backwards)):
                return found
        return max(self._ends(text, low, high), key=lambda f: f.stop - f.start, default=None)

    def _short_of(
        self, texts: list[bytes], low: int, high: int, backwards: bool
    ) -> tuple[int, int]:
        """Return the span, narrowed to end at the nearest text that is long enough to be sure."""
        for text in reversed(texts) if backwards else texts:
            if len(text) >= _EDGE // 2:
                start = (self.data.rfind if backwards else self.data.find)(text, low, high)
                if start >= 0:
                    return (start + len(text), high) if backwards else (low, start)
        return low, high

    def _whole(
        self, text: bytes, low: int, high: int, is_answer: bool, backwards: bool
    ) -> Found | None:
        """Return the nearest copy of a text.

        A short one may stand inside the template's words, so whole tokens are preferred, and for an
        answer tokens that are trained on.
        """
        best = None
        best_score = -1 if len(text) > 3 else 0
        for _ in range(_TRIES):
            start = (self.data.rfind if backwards else self.data.find)(text, low, high)
            if start < 0:
                break
            stop = start + len(text)
            score = 2 * (self._is_edge[start] & self._is_edge[stop])
            score += is_answer and self._is_trained[stop - 1]
            if score > best_score:
                best = Found(start, stop)
                best_score = score
            if score == 2 + is_answer or len(text) >= _EDGE:
                break
            low, high = (low, stop - 1) if backwards else (start + 1, high)
        return best


def _shared(one: bytes, other: bytes) -> int:
    """Return the length of the common prefix."""
    size = min(len(one), len(other))
    differs = np.frombuffer(one, np.uint8, size) != np.frombuffer(other, np.uint8, size)
    return int(differs.argmax()) if differs.any() else size
