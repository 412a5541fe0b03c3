"""The form in which a user's code takes its rows: their keys, their type and their values' type."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np

from seqcheck.core.case import Kind, Value
from seqcheck.core.errors import unknown
from seqcheck.core.fields import IGNORE, LOSS_MASK, POSITIONS, split_side
from seqcheck.targets.user.parameters import COLUMN
from seqcheck.trace.rows import Row
from seqcheck.trace.source import Side, Source

LENGTH = r"(len|length|size)s?"
SPELLINGS = {
    "input_ids": r"(input|token|text)_ids|(input_)?tokens|ids|inputs?",
    "labels": r"labels?|label_ids|targets?|target_ids",
    "loss_mask": rf"{LOSS_MASK.spelling}s?",
    "attention_mask": r"att\w*masks?",
    "position_ids": POSITIONS.spelling,
    "length": rf"((seq|sequence|input|total)_?)?{LENGTH}|(num|n)_tokens",
    "prompt_length": rf"(prompt|source|prefix|query)_(ids?_)?{LENGTH}",
    "completion_length": rf"(completion|response|answer|target)_(ids?_)?{LENGTH}",
    "prompt_ids": r"(prompt|source|query)_((input_|token_)?ids|tokens)",
    "completion_ids": r"(completion|response|answer|output)_((input_|token_)?ids|tokens)",
}
"""What a row can hold, with the usual names of each."""
_OF_PAIRS = ("prompt_ids", "chosen_ids", "rejected_ids")
_SPLIT = ("prompt_length", "completion_length", "prompt_ids", "completion_ids")
_TUPLES = (
    ("input_ids",),
    ("input_ids", "labels"),
    ("input_ids", "attention_mask", "labels"),
    ("input_ids", "labels", "attention_mask"),
    ("input_ids", "loss_mask"),
    ("input_ids", "attention_mask", "loss_mask"),
    ("input_ids", "prompt_length"),
    ("prompt_ids", "completion_ids"),
)
"""The members of the tuples to try, for SFT code that takes no dicts."""
_PHRASES = {
    "tensor": "as tensors",
    "numpy": "as arrays",
    "object": "as objects",
    "columns": "by column",
}


def contents(kind: Kind) -> list[str]:
    """Return the names of everything that a row of this kind can hold."""
    if kind == "sft":
        return list(SPELLINGS)
    sides = [f"{side}_{name}" for side in ("chosen", "rejected") for name in SPELLINGS]
    sides = [name for name in sides if not name.endswith(_SPLIT)]
    return [*_OF_PAIRS, "prompt_length", "prompt_attention_mask", *sides]


def content_of(key: str, kind: Kind) -> str | None:
    """Return what a key of this name usually holds, or None if the name is not known."""
    for side, rest in (("", key), split_side(key)):
        for name, spelling in SPELLINGS.items():
            if re.fullmatch(spelling, rest) and side + name in contents(kind):
                return side + name
    return key if key in contents(kind) else None


@dataclass(frozen=True)
class RowForm:
    """One way to give rows to a user's code."""

    kind: Kind
    columns: tuple[tuple[str, Value], ...] = ()
    """Keys beyond the usual ones, each with what it holds, or with a constant."""
    type: Literal["dict", "object", "tuple", "columns"] = "dict"
    """`columns` is one dict of lists, as a batched `Dataset.map` gives."""
    container: str = "list"
    whole_sides: bool = True
    """A pair's `chosen_input_ids` and `rejected_input_ids` begin with the prompt."""
    ignore_index: int = IGNORE

    @classmethod
    def declared(cls, kind: Kind, settings: Mapping[str, Value]) -> "RowForm":
        """Return the form that the settings `row` or `row.KEY` describe."""
        known = contents(kind)
        if members := settings.get("row"):
            names = [name.strip() for name in str(members).split(",")]
            if strange := {*names} - {*known}:
                raise unknown("member of a row", min(strange), known)
            return cls(kind).as_tuple(names)
        form = cls(kind)
        for name, content in settings.items():
            if name.startswith(COLUMN):
                # Any other value is a constant, but one so near a known name is a slip.
                if content not in known and get_close_matches(str(content), known, cutoff=0.8):
                    raise unknown(f"content of {name}:", str(content), known)
                form = form.with_key(name.removeprefix(COLUMN), content)
        return form

    def as_tuple(self, members: Iterable[str]) -> "RowForm":
        return replace(self, columns=tuple((name, name) for name in members), type="tuple")

    def with_key(self, key: str, content: Value) -> "RowForm":
        return replace(self, columns=(*self.columns, (key, content)))

    def others(self, *, packs: bool) -> Iterator["RowForm"]:
        """Yield the forms to try if the user's code does not take this one."""
        types: Any = ("dict", "object", "columns") if packs else ("dict", "object")
        forms = [replace(self, type=each) for each in types] if self.type == "dict" else [self]
        if not self.columns:
            forms += map(self.as_tuple, _TUPLES if self.kind == "sft" else [_OF_PAIRS])
        for form in forms:
            for container in ("list", "tensor", "numpy"):
                if (other := replace(form, container=container)) != self:
                    yield other

    @property
    def holds(self) -> dict[str, Value]:
        """The content of every key. A usual key is left out if a column says the same."""
        given = {content for _, content in self.columns}
        if self.type == "tuple":
            usual = []
        elif self.kind != "sft":
            usual = [] if "chosen_input_ids" in given else list(_OF_PAIRS)
        else:
            usual = [] if given & {"input_ids", "completion_ids"} else ["input_ids"]
            usual += [] if given & {"labels", "loss_mask", *_SPLIT} else ["labels"]
        return {name: name for name in usual} | dict(self.columns)

    @property
    def supervise(self) -> Literal["all", "completions", "last_completion"]:
        """Which tokens such rows can mark as labels."""
        held = {*self.holds.values()}
        if self.kind == "sft" and held & {*_SPLIT}:
            return "last_completion"
        return "completions" if self.kind != "sft" or held & {"labels", "loss_mask"} else "all"

    def rows(self, source: Source, *, first_label_live: bool = True) -> list[Row]:
        """Return the source's rows as dicts. A key with dots in it gives nested dicts."""
        rows = []
        holds = self.holds
        known = contents(self.kind)
        for sides in source.given:
            row: Row = {}
            for key, content in holds.items():
                *outer, last = key.split(".")
                inner = row
                for name in outer:
                    inner = inner.setdefault(name, {})
                if content in known:
                    content = self._data(str(content), sides, first_label_live)
                inner[last] = content
            rows.append(row)
        return rows

    def _data(self, content: str, sides: list[Side], first_label_live: bool) -> Any:
        """Return the value of one key of a row. `content` is one of `contents`."""
        _, tokens, trained, prompt = sides[content.startswith("rejected_")]
        name = content.removeprefix("chosen_").removeprefix("rejected_")
        if name != content and (name == "ids" or not self.whole_sides):
            tokens = tokens[prompt:]
            trained = trained[prompt:]
        if not first_label_live:
            trained = trained & (np.arange(len(trained)) > 0)
        match name:
            case "labels":
                return np.where(trained, tokens, self.ignore_index).tolist()
            case "loss_mask":
                return trained.astype(int).tolist()
            case "attention_mask":
                return [1] * len(tokens)
            case "position_ids":
                return list(range(len(tokens)))
            case "length":
                return len(tokens)
            case "prompt_length":
                return prompt
            case "completion_length":
                return len(tokens) - prompt
            case "prompt_ids":
                return tokens[:prompt].tolist()
            case "prompt_attention_mask":
                return [1] * prompt
            case "completion_ids":
                return tokens[prompt:].tolist()
        return tokens.tolist()

    def typed(self, rows: list[Row]) -> Any:
        """Convert dict rows to the type that the user's code takes."""
        if self.type == "columns":
            return {key: [row[key] for row in rows] for key in self.holds}
        if self.type == "object":
            return [SimpleNamespace(**row) for row in rows]
        if self.type == "tuple":
            members = [tuple(row[key] for key, _ in self.columns) for row in rows]
            return [row[0] if len(row) == 1 else row for row in members]
        return rows

    def described(self) -> list[str]:
        """Say how the rows differ from the usual ones, in a list of one sentence or none."""
        said = [_PHRASES[word] for word in (self.container, self.type) if word in _PHRASES]
        if self.type == "tuple":
            said.append(f"each as ({', '.join(self.holds)})")
        elif self.columns:
            keys = (key if key == held else f"{key} ({held})" for key, held in self.columns)
            said.append(f"with {', '.join(keys)}")
        if not self.whole_sides:
            said.append("each side without its prompt")
        return [f"rows are given {', '.join(said)}"] if said else []
