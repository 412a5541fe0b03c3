"""A user's code, with the settings that cannot be inferred from its signature."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cache
from typing import Any, Literal, get_args

from seqcheck.core.case import Value
from seqcheck.core.errors import CannotCheck, unknown
from seqcheck.core.layout import Layout
from seqcheck.core.observation import Cut
from seqcheck.core.policy import Policy

TargetKind = Literal[
    "sft", "preference", "sharder", "get_batch", "trainer", "loader", "packer", "rollout"
]
KINDS = get_args(TargetKind)
TAKE_ROWS = ("sft", "preference", "packer")


@dataclass(frozen=True)
class Target:
    """Wraps code of any kind, to give it options or a policy. Plain callables need no wrapper."""

    function: Callable[..., Any]
    _: KW_ONLY
    kind: TargetKind = "sft"
    options: Mapping[str, Sequence[Value]] = field(default_factory=dict)
    """More parameters to vary, or options of seqcheck's own, each with its values. The first is
    the default."""
    prepare: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None
    """For a collator or a packer: turns each generated row into what its dataset would hold."""
    policy: Policy = field(default_factory=Policy)
    layouts: Sequence[Layout | str] = ()
    """The layouts to run when none is asked for."""
    cut: Cut = "any"
    """For a sharder or a `get_batch`: how the model's attention expects the split over CP."""
    setup: Callable[[Layout], object] | None = None
    """For a sharder or a `get_batch`: called once on every rank, after torch.distributed is
    initialised. A sharder that has one runs on real ranks."""

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise unknown("kind", self.kind, KINDS)
        if self.cut not in get_args(Cut):
            raise unknown("cut", self.cut, get_args(Cut))
        if self.prepare and self.kind not in TAKE_ROWS:
            raise CannotCheck(f"prepare= changes a collator's rows, and this is a {self.kind}.")
        if self.setup and self.kind not in ("sharder", "get_batch"):
            raise CannotCheck(
                'setup= makes process groups. It needs kind="sharder" or "get_batch".'
            )


def setup_once(target: Target, layout: Layout) -> Callable[[], object]:
    """Return a function that runs the target's `setup`, if any, until that has succeeded once."""
    return cache(lambda: target.setup and target.setup(layout))
