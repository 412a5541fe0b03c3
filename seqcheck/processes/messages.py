"""The events that ranks send to the controller while a case runs."""

from typing import NamedTuple

from seqcheck.core.case import Case

TensorMeta = tuple[tuple[int, ...], str]
"""A tensor's shape and dtype."""


class CollectiveCall(NamedTuple):
    """The rank is about to issue a collective."""

    number: int
    group: str
    members: tuple[int, ...]
    operation: str
    blocking: bool
    line: tuple[str, int]
    tensors: tuple[TensorMeta, ...] = ()
    """The tensors whose shape and dtype must be the same on every member."""
    sends: tuple[TensorMeta, ...] = ()
    receives: tuple[TensorMeta, ...] = ()
    root: int | None = None
    """The source of a broadcast, the destination of a gather, or the peer of a send."""
    reduction: str | None = None
    tag: int = 0
    by_order: bool = False
    """The backend is NCCL, which ignores tags and pairs sends with receives in their order."""
    strides: tuple[int, ...] | None = None
    """Given for a tensor that is not contiguous."""
    has_gaps: bool = False
    """The tensor skips elements in memory, unlike a transposed one."""


class Probing(NamedTuple):
    """The driver is about to call a collator on a case of its own, to learn its conventions."""

    case: Case


class Wait(NamedTuple):
    """The rank now blocks until its call of that number is complete."""

    number: int
