"""A case: the lengths of some examples, the options in force and a layout of ranks."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Literal

from seqcheck.core.errors import CannotCheck
from seqcheck.core.files import STRICT, plain
from seqcheck.core.layout import Layout

LARGEST_WITNESS = 1 << 24

Value = bool | int | float | str | None
Values = dict[str, Value]
"""The values of some options or settings, by name."""
Kind = Literal["sft", "preference", "unpaired", "rollout"]


Role = Literal["system", "user", "assistant", "tool", "rejected"]
"""`rejected` is the other answer of a pair. It comes last, as an alternative to the one before."""

Form = Literal[
    "text", "parts", "spaced", "reasoning", "think block", "think end",
    "call", "two calls", "json call", "reasoned call", "null call",
]  # fmt: skip
"""How a chat record holds a message. results/templates.md describes each."""


@dataclass(frozen=True)
class Segment:
    """One message, or one stretch of a text."""

    __pydantic_config__: ClassVar = STRICT

    role: Role
    length: int
    trained: bool
    form: Form = "text"

    def to_json(self) -> dict[str, Any]:
        """Return the fields, less a default `form`, which would change cases' stored digests."""
        return {key: value for key, value in vars(self).items() if (key, value) != ("form", "text")}


_SHORT_FORM: dict[str, Role] = {
    "prompt": "user",
    "completion": "assistant",
    "second_prompt": "user",
    "second_completion": "assistant",
    "rejected": "rejected",
}


@dataclass(frozen=True, kw_only=True)
class Example:
    """One dataset row, as a list of segments. Token ids are assigned when the case is run.

    The keywords give the usual shapes by their lengths: a prompt and a completion, and then a
    second turn or a pair's rejected completion. `Example.of` takes any segments.
    `copies` stands for that many rows of this shape, each with ids of its own.
    """

    __pydantic_config__: ClassVar = {**STRICT, "alias_generator": lambda name: name.lstrip("_")}

    prompt: int = 0
    completion: int = 0
    rejected: int = 0
    second_prompt: int = 0
    second_completion: int = 0
    copies: int = 1
    _segments: tuple[Segment, ...] = ()
    """Set only where the keywords cannot give the shape. Files hold it as `segments`."""

    def __post_init__(self) -> None:
        lengths = [getattr(self, name) for name in _SHORT_FORM]
        if min(lengths + [segment.length for segment in self._segments]) < 0 or self.copies < 1:
            raise ValueError("lengths cannot be negative, and copies starts at 1")
        if self._segments and any(lengths):
            raise ValueError("give an example as segments or as prompt and completion, not both")
        roles = [segment.role for segment in self._segments]
        if "rejected" in roles[:1] + roles[:-1]:
            raise ValueError("a rejected segment comes last, after the one that it replaces")

    @classmethod
    def of(cls, *segments: Segment, copies: int = 1) -> "Example":
        """Return the example with these segments, in the keyword form if that can hold them."""
        lengths = dict(
            zip(_SHORT_FORM, (s.length for s in segments if s.role != "rejected"), strict=False)
        )
        lengths["rejected"] = sum(s.length for s in segments if s.role == "rejected")
        short = cls(**lengths, copies=copies)  # type: ignore[arg-type]
        return short if short.segments == segments else cls(_segments=segments, copies=copies)

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        if self._segments:
            return self._segments
        names = ["prompt", "completion"]
        if self.second_prompt or self.second_completion:
            names += ["second_prompt", "second_completion"]
        if self.rejected:
            names.append("rejected")
        return tuple(
            Segment(_SHORT_FORM[name], getattr(self, name), _SHORT_FORM[name] != "user")
            for name in names
        )

    def resized(self, lengths: Mapping[int, int]) -> "Example":
        """Return a copy with new lengths at these segment indices, and no empty last turns."""
        segments = [
            replace(s, length=lengths.get(i, s.length)) for i, s in enumerate(self.segments)
        ]
        if segments[-1].role == "rejected" and not segments[-1].length:
            del segments[-1]
        while len(segments) > 3 and not (segments[-1].length or segments[-2].length):
            del segments[-2:]
        return Example.of(*segments, copies=self.copies)

    @cached_property
    def length(self) -> int:
        """Tokens in the row, or in the chosen sequence of a pair."""
        return sum(segment.length for segment in self.segments if segment.role != "rejected")

    def empty_parts(self, kind: Kind) -> int:
        """Return how many parts that this kind requires have no tokens. An SFT row is one part."""
        if kind == "sft":
            return int(not self.length)
        answer = [segment for segment in self.segments if segment.role != "rejected"][-1].length
        rejected = self.segments[-1].length if self.segments[-1].role == "rejected" else 0
        return (self.length - answer, answer, rejected or kind != "preference").count(0)

    def to_json(self) -> dict[str, Any]:
        changed = [f.name for f in fields(self) if getattr(self, f.name) != f.default]
        return {name.lstrip("_"): plain(getattr(self, name)) for name in changed}


@dataclass(frozen=True, kw_only=True)
class Case:
    """All that is needed to run a target once. A finding's witness is a case.

    `options` holds only what differs from the target's defaults. `declared` holds the policy
    that the user declared. Traced tokens skip the ids in `avoid`.
    """

    __pydantic_config__: ClassVar = STRICT

    examples: tuple[Example, ...]
    kind: Kind = "sft"
    options: Values = field(default_factory=dict)
    declared: Values = field(default_factory=dict)
    layout: Layout = Layout()
    avoid: tuple[int, ...] = ()

    @property
    def has_empty_rows(self) -> bool:
        return not self.examples or any(row.empty_parts(self.kind) for row in self.examples)

    @property
    def row_count(self) -> int:
        return sum(row.copies for row in self.examples)

    @property
    def size(self) -> int:
        """The number of ordinary tokens in the whole case."""
        return sum(s.length * row.copies for row in self.examples for s in row.segments)

    @property
    def key(self) -> str:
        """A string that is equal for equal cases."""
        return json.dumps(self.to_json(), sort_keys=True)

    def with_options(self, options: Values) -> "Case":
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


def check_size(witness: Case, rule: str) -> None:
    """Refuse a witness that is too large: a few bytes of a file can ask for any size."""
    if max(witness.size, witness.row_count) > LARGEST_WITNESS:
        raise CannotCheck(
            f"The witness of {rule} is past the limit of {LARGEST_WITNESS:,} tokens or rows."
        )
