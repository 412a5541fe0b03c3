"""A user's code, with what cannot be read off its signature."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from seqcheck.case import Layout, Value
from seqcheck.errors import unknown
from seqcheck.observation import Cut
from seqcheck.policy import Policy

KINDS = ("sft", "preference", "sharder", "get_batch", "trainer")


@dataclass(frozen=True)
class Target:
    """Wraps a collator, a sharder, a `get_batch` or a trainer. Plain callables need no wrapper."""

    function: Callable[..., Any]
    _: KW_ONLY
    kind: Literal["sft", "preference", "sharder", "get_batch", "trainer"] = "sft"
    options: Mapping[str, Sequence[Value]] = field(default_factory=dict)
    """More parameters to vary, each with its values. The first is the default."""
    policy: Policy = field(default_factory=Policy)
    layouts: Sequence[Layout | str] = ()
    """The layouts to run when none is asked for."""
    cut: Cut = "any"
    """The cut over CP that the attention after a sharder or a `get_batch` expects."""
    setup: Callable[[Layout], object] | None = None
    """For `get_batch`: called once on every rank, after torch.distributed is initialised."""

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise unknown("kind", self.kind, KINDS)
        if self.cut not in (cuts := ("any", "contiguous", "zigzag", "per_document")):
            raise unknown("cut", self.cut, cuts)
