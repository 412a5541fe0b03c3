"""A case: the lengths of some examples, the options in force and a layout of ranks."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, NamedTuple

from seqcheck.errors import CannotCheck, unknown
from seqcheck.storage import STRICT, plain

Value = bool | int | float | str | None
Kind = Literal["sft", "preference", "unpaired"]


class Coordinates(NamedTuple):
    """A rank's index along each axis, from the axis that varies slowest to the fastest."""

    pp: int
    dp: int
    cp: int
    sp: int
    tp: int


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How many ranks lie along each axis of parallelism. `sp` is Ulysses."""

    __pydantic_config__: ClassVar = STRICT

    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    sp: int = 1

    def __post_init__(self) -> None:
        for axis, size in asdict(self).items():
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"{axis} must be a whole number from 1 up, not {size!r}")

    @classmethod
    def parse(cls, text: str) -> "Layout":
        """Read a layout such as `tp=2,cp=2`."""
        axes = [axis.name for axis in fields(cls)]
        sizes: dict[str, int] = {}
        for part in text.split(","):
            axis, _, size = (piece.strip().lower() for piece in part.partition("="))
            if axis not in axes:
                raise unknown("layout axis", axis, axes)
            if not size.isdecimal() or int(size) < 1 or axis in sizes:
                raise CannotCheck(
                    f"Bad layout {text!r}. Give each axis once, with a size from 1 up: tp=2,cp=2."
                )
            sizes[axis] = int(size)
        return cls(**sizes)

    @property
    def world_size(self) -> int:
        return self.dp * self.tp * self.pp * self.cp * self.sp

    def coordinates(self, rank: int) -> Coordinates:
        """Where a rank lies. Megatron and Accelerate both order their ranks this way.

        >>> Layout(tp=2, pp=2).coordinates(2)
        Coordinates(pp=1, dp=0, cp=0, sp=0, tp=0)
        """
        if not 0 <= rank < self.world_size:
            raise ValueError(f"rank {rank} is not one of the {self.world_size} ranks of {self}")
        indices = {}
        for axis in reversed(Coordinates._fields):
            rank, indices[axis] = divmod(rank, getattr(self, axis))
        return Coordinates(**indices)

    def group(self, rank: int, *axes: str) -> list[int]:
        """The ranks that differ from this one only along the given axes, in order.

        >>> Layout(tp=2, cp=2).group(1, "cp")
        [1, 3]
        """
        here, ranks, stride = self.coordinates(rank), [rank], 1
        if strange := set(axes).difference(Coordinates._fields):
            raise ValueError(f"{strange.pop()!r} is not one of {', '.join(Coordinates._fields)}")
        for axis in reversed(Coordinates._fields):
            size, index = getattr(self, axis), getattr(here, axis)
            if axis in axes:
                ranks = [r + (i - index) * stride for i in range(size) for r in ranks]
            stride *= size
        return ranks

    def __str__(self) -> str:
        return ",".join(f"{axis}={n}" for axis, n in asdict(self).items() if n > 1) or "dp=1"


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
