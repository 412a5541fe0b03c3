"""A case: the lengths of some examples, the options in force and a layout of ranks."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Literal

from seqcheck.core.files import STRICT, plain
from seqcheck.core.layout import Layout

Value = bool | int | float | str | None
Kind = Literal["sft", "preference", "unpaired"]


@dataclass(frozen=True, kw_only=True)
class Example:
    """One dataset row, as token counts. Ids are assigned when the case is run.

    `completion` is the chosen completion of a pair. A second turn, if any, follows the first.
    `copies` stands for that many rows of this shape, each with ids of its own.
    """

    __pydantic_config__: ClassVar = STRICT

    prompt: int = 0
    completion: int = 0
    rejected: int = 0
    second_prompt: int = 0
    second_completion: int = 0
    copies: int = 1

    def __post_init__(self) -> None:
        if min(vars(self).values()) < 0 or self.copies < 1:
            raise ValueError("lengths cannot be negative, and copies starts at 1")

    @property
    def length(self) -> int:
        """Tokens in the row, or in the chosen sequence of a pair."""
        return self.prompt + self.completion + self.second_prompt + self.second_completion

    def is_empty(self, kind: Kind) -> bool:
        """Whether the row, or a part that its kind requires, has no tokens."""
        if kind == "sft":
            return not self.length
        return not (self.prompt and self.completion and (self.rejected or kind == "unpaired"))

    def to_json(self) -> dict[str, int]:
        return {f.name: n for f in fields(self) if (n := getattr(self, f.name)) != f.default}


@dataclass(frozen=True, kw_only=True)
class Case:
    """All that is needed to run a target once. A finding's witness is a case.

    `options` holds only what differs from the target's defaults. `declared` holds the policy
    that the user declared. Traced tokens skip the ids in `avoid`.
    """

    __pydantic_config__: ClassVar = STRICT

    examples: tuple[Example, ...]
    kind: Kind = "sft"
    options: dict[str, Value] = field(default_factory=dict)
    declared: dict[str, Value] = field(default_factory=dict)
    layout: Layout = Layout()
    avoid: tuple[int, ...] = ()

    @property
    def has_empty_rows(self) -> bool:
        return not self.examples or any(row.is_empty(self.kind) for row in self.examples)

    @property
    def size(self) -> int:
        """Ordinary tokens in the whole case."""
        return sum((row.length + row.rejected) * row.copies for row in self.examples)

    @property
    def key(self) -> str:
        """Equal for equal cases, and hashable."""
        return json.dumps(self.to_json(), sort_keys=True)

    def with_options(self, options: Mapping[str, Value]) -> "Case":
        return replace(self, options={**self.options, **options})

    def without(self, *names: str) -> "Case":
        return replace(self, options={k: v for k, v in self.options.items() if k not in names})

    def to_json(self) -> dict[str, Any]:
        always = {"kind": self.kind, "examples": plain(self.examples), "options": self.options}
        if_set = {
            "declared": self.declared,
            "layout": {axis: size for axis, size in vars(self.layout).items() if size > 1},
            "avoid": list(self.avoid),
        }
        return always | {key: value for key, value in if_set.items() if value}
