"""How ranks are arranged along the axes of parallelism."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from seqcheck.core.errors import CannotCheck, unknown
from seqcheck.core.files import STRICT

MOST_RANKS = 256
"""The most ranks that a check runs, or plays in turn, on one machine."""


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
        for axis, size in vars(self).items():
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"{axis} must be a whole number from 1 up, not {size!r}")

    @classmethod
    def parse(cls, text: str) -> "Layout":
        """Read a layout such as `tp=2,cp=2`."""
        axes = Coordinates._fields
        sizes: dict[str, int] = {}
        for part in text.split(","):
            axis, _, size = (piece.strip().lower() for piece in part.partition("="))
            if axis not in axes:
                raise unknown("layout axis", axis, axes)
            if not size.isdecimal() or len(size) > 100 or int(size) < 1 or axis in sizes:
                raise CannotCheck(
                    f"Bad layout {text!r}. Give each axis once, with a size from 1 up: tp=2,cp=2."
                )
            sizes[axis] = int(size)
        return cls(**sizes)

    @property
    def world_size(self) -> int:
        return self.dp * self.tp * self.pp * self.cp * self.sp

    def coordinates(self, rank: int) -> Coordinates:
        """Return a rank's index along each axis, in the order that Megatron and Accelerate use.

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
        """Return the ranks that differ from this one only along the given axes, in order.

        >>> Layout(tp=2, cp=2).group(1, "cp")
        [1, 3]
        """
        here = self.coordinates(rank)
        if strange := set(axes).difference(Coordinates._fields):
            raise ValueError(f"{strange.pop()!r} is not one of {', '.join(Coordinates._fields)}")
        ranks = [0]
        for axis, index in here._asdict().items():
            size = getattr(self, axis)
            indices = range(size) if axis in axes else [index]
            ranks = [outer * size + inner for outer in ranks for inner in indices]
        return ranks

    def __str__(self) -> str:
        return ",".join(f"{axis}={n}" for axis, n in vars(self).items() if n > 1) or "dp=1"


def check_ranks(layout: Layout, machines: int = 1) -> None:
    """Raise `CannotCheck` if the layout has too many ranks for this many machines."""
    if layout.world_size > MOST_RANKS * machines:
        raise CannotCheck(
            f"The layout {layout} has {layout.world_size:,} ranks, and the limit is "
            f"{MOST_RANKS} on one machine. Use a smaller layout."
        )


def width_multiple(layout: Layout) -> int:
    """Return the number that a batch's width must be a multiple of, in this layout.

    Ulysses splits a width into equal parts, and CP's zigzag into two parts for each rank.
    """
    return layout.sp * (2 * layout.cp if layout.cp > 1 else 1)
