"""Spells records and tokens alike: as bytes, with no whitespace, which templates change."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from transformers.convert_slow_tokenizer import bytes_to_unicode

from seqcheck.core.observation import Array
from seqcheck.trace.chats import special_tokens
from seqcheck.trace.pieces import tag_pattern

_WHITESPACE = b" \t\n\r\x0b\x0c"
_MEDIA = ("<image>", "<video>", "<audio>")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
"""The byte that each character of a byte-level vocabulary stands for."""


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
        return bytes(map(_BYTE_OF.__getitem__, name)) if {*name} <= _BYTE_OF.keys() else b"\0"

    def of_tokens(self, tokens: Array) -> tuple[bytes, Array]:
        """Return the tokens' bytes, end to end, and how many each token has."""
        ids, places = np.unique(tokens, return_inverse=True)
        spelt = np.array([self.of_token(token) for token in ids.tolist()], object)
        sizes = np.array([len(each) for each in spelt], np.int64)
        return b"".join(spelt[places].tolist()), sizes[places]
