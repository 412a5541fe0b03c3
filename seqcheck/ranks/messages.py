"""What ranks tell the controller about their collectives."""

from typing import NamedTuple

Form = tuple[tuple[int, ...], str]
"""A tensor's shape and dtype."""


class Call(NamedTuple):
    number: int
    group: str
    members: tuple[int, ...]
    operation: str
    blocking: bool
    line: tuple[str, int]
    forms: tuple[Form, ...] = ()
    """What every member must pass alike."""
    sends: tuple[Form, ...] = ()
    receives: tuple[Form, ...] = ()
    root: int | None = None
    """The source of a broadcast, the destination of a gather, or the peer of a send."""
    reduction: str | None = None
    tag: int = 0
    strides: tuple[int, ...] | None = None
    """Given for a tensor that is not contiguous."""
    gaps: bool = False


class Wait(NamedTuple):
    """The rank now blocks until its call of that number is complete."""

    number: int
