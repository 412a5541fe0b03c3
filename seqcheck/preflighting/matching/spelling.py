"""Spells records and tokens alike: as bytes, with no whitespace, which templates change."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.trace.chats import special_tokens
from seqcheck.trace.pieces import tag_pattern

_WHITESPACE = b" \t\n\r\x0b\x0c"
_MEDIA = ("<image>", "<video>", "<audio>")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


@cache
def _byte_alphabet() -> dict[str, int]:
    """Return the byte that each character of a byte-level vocabulary stands for."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    return {chr(b): b for b in shown} | {chr(256 + n): b for n, b in enumerate(hidden)}


class Spelling:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._special = special_tokens(tokenizer)
        template = tokenizer.chat_template or ""
        sources = template.values() if isinstance(template, dict) else [template]
        self.tags = tag_pattern(sources, [*self._special.values(), *_MEDIA])
        """The parts of a record's text that a trainer may replace or move."""
        normaliser = tokenizer.backend_tokenizer.normalizer
        self._normalised: Callable[[str], str] = normaliser.normalize_str if normaliser else str
        self._changes_ascii = self._normalised("Aa").replace("▁", "") != "Aa"
        self._of_id: dict[int, bytes] = {}

    def of_text(self, text: str) -> bytes:
        plain = text.encode(errors="replace").decode()
        if not plain.isascii() or self._changes_ascii:
            plain = self._normalised(plain).replace("▁", " ")
        return plain.encode().translate(None, _WHITESPACE)

    def of_token(self, token: int) -> bytes:
        """A special token is a zero byte, which no record's text goes on over."""
        if token not in self._of_id:
            self._of_id[token] = self._spelt(token).translate(None, _WHITESPACE)
        return self._of_id[token]

    def _spelt(self, token: int) -> bytes:
        backend = self.tokenizer.backend_tokenizer
        name = backend.id_to_token(token) if token >= 0 else None
        if name is None or token in self._special:
            return b"\0"
        text = backend.decode([token], skip_special_tokens=False)
        if "\ufffd" not in text:
            return str(text).encode()
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        alphabet = _byte_alphabet()
        return bytes(map(alphabet.__getitem__, name)) if {*name} <= alphabet.keys() else b"\0"

    def of_tokens(self, tokens: Array) -> tuple[bytes, Array]:
        """Return the tokens' bytes, end to end, and how many each token has."""
        ids, places = np.unique(tokens, return_inverse=True)
        spelt = np.array([self.of_token(token) for token in ids.tolist()], object)
        sizes = np.array([len(each) for each in spelt], np.int64)
        return b"".join(spelt[places].tolist()), sizes[places]
