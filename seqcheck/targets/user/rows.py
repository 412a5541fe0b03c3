"""The form in which a user's code takes its rows: their keys, their type and their values' type."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np

from seqcheck.core.case import Kind, Value
from seqcheck.core.errors import unknown
from seqcheck.core.fields import IGNORE, LOSS_MASK, POSITIONS, split_side
from seqcheck.trace.rows import Row
from seqcheck.trace.source import Side, Source

COLUMN = "row."
"""The start of a setting that gives each row a key: `row.KEY=WHAT`."""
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
    ("input_ids", "labels"),
    ("input_ids", "attention_mask", "labels"),
    ("input_ids", "labels", "attention_mask"),
    ("input_ids", "loss_mask"),
    ("input_ids", "attention_mask", "loss_mask"),
    ("input_ids", "prompt_length"),
    ("prompt_ids", "completion_ids"),
)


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
        if members := settings.get("row"):
            names = [name.strip() for name in str(members).split(",")]
            if strange := {*names} - {*contents(kind)}:
                raise unknown("member of a row", min(strange), contents(kind))
            return cls(kind, tuple(zip(names, names, strict=True)), "tuple")
        keys = (name for name in settings if name.startswith(COLUMN))
        columns = tuple((key.removeprefix(COLUMN), settings[key]) for key in keys)
        for key, content in columns:
            if content not in contents(kind) and get_close_matches(
                str(content), contents(kind), 1, 0.8
            ):
                raise unknown(f"content of row.{key}:", str(content), contents(kind))
        return cls(kind, columns)

    def with_key(self, key: str, content: Value) -> "RowForm":
        return replace(self, columns=(*self.columns, (key, content)))

    def others(self, *, packs: bool) -> Iterator["RowForm"]:
        """Yield the forms to try if the user's code does not take this one."""
        types: Any = ("dict", "object", "columns") if packs else ("dict", "object")
        forms = [replace(self, type=each) for each in types] if self.type == "dict" else [self]
        if not self.columns:
            tuples = (("input_ids",), *_TUPLES) if self.kind == "sft" else (_OF_PAIRS,)
            columns = (tuple(zip(each, each, strict=True)) for each in tuples)
            forms += [replace(self, columns=each, type="tuple") for each in columns]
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
            usual = [] if given & {"chosen_input_ids"} else list(_OF_PAIRS)
        else:
            usual = [] if given & {"input_ids", "completion_ids"} else ["input_ids"]
            usual += [] if given & {"labels", "loss_mask", *_SPLIT} else ["labels"]
        return {name: name for name in usual} | dict(self.columns)

    @property
    def supervise(self) -> Literal["all", "completions", "last_completion"]:
        """Which tokens such rows can mark as labels."""
        held = {*self.holds.values()}
        if self.kind != "sft" or not held & {"labels", "loss_mask", *_SPLIT}:
            return "all" if self.kind == "sft" else "completions"
        return "last_completion" if held & {*_SPLIT} else "completions"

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
                is_data = content in known
                inner[last] = (
                    self._data(str(content), sides, first_label_live) if is_data else content
                )
            rows.append(row)
        return rows

    def _data(self, content: str, sides: list[Side], first_label_live: bool) -> Any:
        _, tokens, trained, prompt = sides[content.startswith("rejected_")]
        name = content.removeprefix("chosen_").removeprefix("rejected_")
        if name != content and (name == "ids" or not self.whole_sides):
            tokens = tokens[prompt:]
            trained = trained[prompt:]
        if not first_label_live:
            trained = trained & (np.arange(len(trained)) > 0)
        values: dict[str, Any] = {
            "labels": lambda: np.where(trained, tokens, self.ignore_index).tolist(),
            "loss_mask": lambda: trained.astype(int).tolist(),
            "attention_mask": lambda: [1] * len(tokens),
            "position_ids": lambda: list(range(len(tokens))),
            "length": lambda: len(tokens),
            "prompt_length": lambda: prompt,
            "completion_length": lambda: len(tokens) - prompt,
            "prompt_ids": tokens[:prompt].tolist,
            "prompt_attention_mask": lambda: [1] * prompt,
            "completion_ids": tokens[prompt:].tolist,
        }
        return values.get(name, tokens.tolist)()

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
        said = {"tensor": ["as tensors"], "numpy": ["as arrays"]}.get(self.container, [])
        if self.type == "tuple":
            said.append(f"each as ({', '.join(self.holds)})")
        else:
            said += {"object": ["as objects"], "columns": ["by column"]}.get(self.type, [])
            keys = [
                key if key == content else f"{key} ({content})" for key, content in self.columns
            ]
            said += [f"with {', '.join(keys)}"] if keys else []
        said += [] if self.whole_sides else ["each side without its prompt"]
        return [f"rows are given {', '.join(said)}"] if said else []
