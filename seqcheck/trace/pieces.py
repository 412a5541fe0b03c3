"""Follows a record's text through a chat template.

A user's words cannot be searched for, since "4" or "yes" may stand anywhere. So a twin of the
record is rendered too, in which each piece of text is a word of its own. That tells how often the
template writes each piece, and what it writes between them.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from seqcheck.core.chat import Piece, PieceKind

Message = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
REASONING_TAG = re.compile(
    r"[<\[][^<>\[\]\s]*(?:think|thought|channel|reason)[^<>\[\]\s]*[>\]]", re.I
)
_STAND_IN = re.compile(r"Zq(\d+)qZ", re.I)
_LITERAL = re.compile(r"""(['"])(<[^<>\s'"]{2,40}>|\[/?[A-Z_]{2,30}\]|/\w{3,30})(?:\\n)*\1""")


def tag_pattern(templates: Iterable[str], tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for the parts of a message that a template may act on.

    Those are the tags and flags that its source quotes, think tags, and the special tokens.
    """
    quoted = {found[2] for template in templates for found in _LITERAL.finditer(template)}
    tags = sorted({"<think>", "</think>", *quoted, *tokens}, key=lambda tag: (-len(tag), tag))
    return re.compile(f"({'|'.join(map(re.escape, tags))})")


def closes_reasoning(tag: str) -> bool:
    """True for a tag such as `</think>`, `[/THINK]`, `<channel|>` or `<|END_THINKING|>`."""
    is_closing = tag[1] == "/" or "end" in tag.lower() or (tag[1] != "|" and tag.endswith("|>"))
    return is_closing and bool(REASONING_TAG.fullmatch(tag))


class Twin:
    """A conversation with a stand-in word for each piece. Tags and outer whitespace stay."""

    def __init__(self, messages: list[Message], tools: Any, tags: re.Pattern[str]) -> None:
        self.pieces: list[Piece] = []
        self.tags: dict[int, list[str]] = {}
        self._pattern = tags
        self._index = -1
        self._role = ""
        self.tools = tools and [self._function(tool, "tool") for tool in tools]
        self.messages = [self._message(index, message) for index, message in enumerate(messages)]

    def _word(self, text: str, kind: PieceKind) -> str:
        if not (core := text.strip()):
            return text
        self.pieces.append(Piece(message=self._index, role=self._role, kind=kind, text=core))
        return text.replace(core, f"Zq{len(self.pieces) - 1}qZ", 1)

    def _text(self, text: str, kind: PieceKind) -> str:
        parts = self._pattern.split(text)
        self.tags.setdefault(self._index, []).extend(parts[1::2])
        closing = [at for at in range(1, len(parts), 2) if closes_reasoning(parts[at])]
        answer = closing[-1] if closing and self._role == "assistant" else 0
        for at in range(0, len(parts), 2):
            parts[at] = self._word(parts[at], "reasoning" if at < answer else kind)
        return "".join(parts)

    def _content(self, value: Any, kind: PieceKind) -> Any:
        if isinstance(value, str):
            return self._text(value, kind)
        if isinstance(value, list):
            return [self._content(part, kind) for part in value]
        if not isinstance(value, dict):
            return value
        kinds: dict[str, PieceKind] = dict.fromkeys(REASONING_KEYS, "reasoning")
        kinds["text"] = kinds.get(str(value.get("type")), kind)
        return {k: self._content(v, kinds[k]) if k in kinds else v for k, v in value.items()}

    def _values(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._values(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._values(item) for item in value]
        return self._word(value, "argument") if isinstance(value, str) else value

    def _function(self, given: Any, kind: PieceKind) -> Any:
        """Return the twin of a tool's definition or call, with or without `function` around it."""
        if not isinstance(given, dict):
            return given
        if isinstance(given.get("function"), dict):
            return given | {"function": self._function(given["function"], kind)}
        twin = dict(given)
        if isinstance(name := given.get("name"), str):
            twin["name"] = self._word(name, kind)
        if isinstance(arguments := given.get("arguments"), str):
            is_json = arguments.lstrip().startswith("{") and arguments.strip() != "{}"
            twin["arguments"] = self._word(arguments, "json arguments") if is_json else arguments
        elif arguments:
            twin["arguments"] = self._values(arguments)
        return twin

    def _message(self, index: int, message: Message) -> Message:
        self._index = index
        self._role = message["role"]
        twin = dict(message)
        # Data for several templates may repeat its reasoning under each one's key.
        words: dict[str, str] = {}
        for key in REASONING_KEYS:
            if isinstance(text := message.get(key), str):
                twin[key] = words[text] = words.get(text) or self._word(text, "reasoning")
        if "content" in message:
            twin["content"] = self._content(message["content"], "content")
        if isinstance(calls := message.get("tool_calls"), list):
            twin["tool_calls"] = [self._function(call, "call") for call in calls]
        elif isinstance(calls, str) and calls.strip() not in ("", "[]"):
            twin["tool_calls"] = self._word(calls, "call")
        if message.get("function_call"):  # OpenAI's older form
            twin["function_call"] = self._function(message["function_call"], "call")
        return twin

    def written(self, twin_text: str) -> Counter[int]:
        """Return how often each piece, by its index, stands in a rendering of this twin."""
        return Counter(map(int, _STAND_IN.findall(twin_text)))

    def located(self, twin_text: str, text: str) -> list[Piece]:
        """Return the pieces, each with its count and its place in the real rendering."""
        counts = self.written(twin_text)
        found = dict(self._spans(twin_text, text))
        located = []
        for index, piece in enumerate(self.pieces):
            span = found.get(index)
            is_exact = span or not counts[index] or any(f in text for f in _forms(piece.text))
            is_there = is_exact or any(_letters(f) in _letters(text) for f in _forms(piece.text))
            located.append(
                replace(
                    piece,
                    count=counts[index],
                    span=span,
                    is_changed=not is_there,
                    is_respaced=bool(is_there and not is_exact),
                    is_escaped=bool(span and text[span[0] : span[1]] != piece.text),
                )
            )
        return located

    def _spans(self, twin_text: str, text: str) -> Iterator[tuple[int, tuple[int, int]]]:
        """Yield each piece's index and span in `text`, until the two renderings part ways."""
        parts = _STAND_IN.split(twin_text)
        place = 0
        seen = set()
        for between, number in zip(parts[::2], map(int, parts[1::2]), strict=False):
            if not text.startswith(between, place) or number >= len(self.pieces):
                return
            place += len(between)
            forms = _forms(self.pieces[number].text)
            if not (form := next((f for f in forms if text.startswith(f, place)), None)):
                return
            if number not in seen:
                seen.add(number)
                yield number, (place, place + len(form))
            place += len(form)


def _forms(text: str) -> Iterator[str]:
    """Yield the text as it is, and as `tojson` or Python would quote it."""
    yield text
    yield json.dumps(text, ensure_ascii=False)[1:-1]
    yield json.dumps(text)[1:-1]
    yield repr(text)[1:-1]


def _letters(text: str) -> str:
    return re.sub(r"\W+", "", text)
