"""The observer's events, put together as forward passes and optimizer steps."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from seqcheck.core.fields import IGNORE
from seqcheck.core.observation import Array

UNKNOWN = -1
"""The target of a position that has a gradient, which could not be decoded."""
NOT_FINITE = "the gradient is not finite"
"""The observer's doubt of such a forward pass."""
Event = dict[str, Any]
Samples = dict[str, Array]
"""A few elements of each of some parameters, or of their gradients."""
_GRIDS = ("tokens", "targets", "errors", "positions", "mask", "text")


class Backward(NamedTuple):
    rank: int
    number: int


class Probe(NamedTuple):
    """The cells that were disturbed, and how far each cell's last hidden state moved."""

    cells: Array
    moved: Array


@dataclass(kw_only=True)
class Pass:
    """One forward pass that a gradient reached. Arrays are [rows, width]."""

    rank: int
    tokens: Array
    targets: Array
    weights: dict[Backward, Array]
    """In each backward pass that reached it. NaN where unknown."""
    errors: Array
    """How far each weight may be off, as a share of itself."""
    positions: Array | None = None
    mask: Array | None = None
    text: Array | None = None
    """What each token adds to its row's text. Only a process's first pass has it."""
    probes: list[Probe] = field(default_factory=list)
    parameters: Samples = field(default_factory=dict)
    doubt: str = ""
    """Why its targets or weights are unknown."""
    dtype: str = "float32"
    model: str = ""
    random: bool = False
    """It drew random numbers, as dropout does."""
    tensor_parallel: bool = False

    @property
    def live(self) -> Array:
        return np.asarray(self.targets != IGNORE)

    @property
    def is_half(self) -> bool:
        return self.dtype.endswith("float16")

    @property
    def may_have_overflowed(self) -> bool:
        """True if it ran in fp16 and its gradient is not finite, as a loss scaler expects."""
        return self.dtype == "float16" and self.doubt == NOT_FINITE

    @property
    def is_decoded(self) -> bool:
        return bool(5 * (self.targets == UNKNOWN).sum() <= self.live.sum())


def rearranged(parts: Sequence[Pass], arrange: Any) -> Pass:
    """Return one pass made of several. `arrange` makes one grid from the parts' grids."""

    def of(name: str) -> Any:
        grids = [getattr(part, name) for part in parts]
        return None if any(grid is None for grid in grids) else arrange(grids)

    return replace(
        parts[0],
        **{name: of(name) for name in _GRIDS},
        weights={
            key: arrange([part.weights.get(key, np.zeros(part.tokens.shape)) for part in parts])
            for key in dict.fromkeys(key for part in parts for key in part.weights)
        },
        probes=[
            Probe(*(arrange(list(grids)) for grids in zip(*same, strict=True)))
            for same in zip(*(part.probes for part in parts), strict=False)
        ],
        doubt=next((part.doubt for part in parts if part.doubt), ""),
    )


@dataclass
class Applied:
    """What one rank's optimizer was given."""

    gradient: Samples
    """The gradient before clipping, and without fp16's loss scale."""
    left: Samples
    """The gradient as it was found. It stays there unless it is cleared."""
    exact: bool
    """It was read at the optimizer. If not, it is as the last backward pass left it."""
    norm: float | None


@dataclass
class Window:
    """The backward passes of one optimizer step, or those that no step followed."""

    passes: list[Pass] = field(default_factory=list)
    given: dict[Backward, Samples] = field(default_factory=dict)
    applied: dict[int, Applied] = field(default_factory=dict)
    """By rank."""
    skipped: bool = False
    """A loss scaler found an overflow, and left the weights as they were."""


class ObservedProcess:
    """All that one process reported."""

    def __init__(self, events: list[Event]) -> None:
        self.events = events
        self.rank = 0
        self.world = 1
        self.windows = [Window()]
        passes: dict[int, Pass] = {}
        optimizers: set[int] = set()
        for number, event in enumerate(events):
            self.rank = event.get("rank", self.rank)
            self.world = event.get("world", self.world)
            kind = event["event"]
            optimizer = event.get("optimizer", 0)
            # Several optimizers may share a step, each with its own parameters.
            again = kind == "step" and optimizer in optimizers
            has_ended = optimizers or self.windows[-1].skipped
            if has_ended and (again or kind == "backward"):
                self.windows.append(Window())
                passes = {}
                optimizers = set()
            window = self.windows[-1]
            if kind == "step":
                optimizers.add(optimizer)
                window.applied[self.rank] = _applied(event, window.applied.get(self.rank))
            elif kind == "skipped":
                window.skipped = True
            elif kind == "backward":
                backward = Backward(self.rank, number)
                window.given[backward] = _samples(event["given"])
                for forward in event["forwards"]:
                    read = read_pass(forward, backward)
                    if (earlier := passes.setdefault(forward["number"], read)) is read:
                        window.passes.append(read)
                    else:
                        _add(earlier, read)

    def all(self, name: str) -> list[Event]:
        return [event for event in self.events if event["event"] == name]


def _samples(lists: dict[str, list[float]]) -> Samples:
    return {name: np.array(values, float) for name, values in lists.items()}


def _applied(event: Event, earlier: Applied | None) -> Applied:
    gradient = _samples(event["applied"])
    left = _samples(event["left"])
    if earlier and earlier.exact:
        norms = [norm for norm in (earlier.norm, event.get("norm")) if norm is not None]
        norm = float(np.linalg.norm(norms)) if norms else None
        return Applied(earlier.gradient | gradient, earlier.left | left, True, norm)
    return Applied(gradient, left, event["exact"], event.get("norm"))


def read_pass(forward: Event, backward: Backward) -> Pass:
    shape = np.shape(forward["tokens"])

    def grid(values: Any) -> Any:
        return None if values is None else np.reshape(values, shape)

    facts = ("doubt", "dtype", "model", "random", "tensor_parallel")
    return Pass(
        rank=backward.rank,
        weights={backward: grid(forward["weights"])},
        probes=[Probe(grid(p["cells"]), grid(p["moved"])) for p in forward.get("probes", ())],
        parameters=_samples(forward.get("parameters", {})),
        **{name: grid(forward.get(name)) for name in _GRIDS},
        **{name: forward[name] for name in facts if name in forward},
    )


def _add(earlier: Pass, later: Pass) -> None:
    """Add to a forward pass what a later backward pass through it has shown.

    A loop may take those backward passes row by row, or loss by loss.
    """
    clash = earlier.live & later.live & (earlier.targets != later.targets)
    earlier.targets = np.where(clash, UNKNOWN, np.maximum(earlier.targets, later.targets))
    earlier.errors = np.maximum(earlier.errors, later.errors)
    earlier.weights |= later.weights
    earlier.doubt = earlier.doubt or later.doubt


def jobs_of(processes: Iterable[ObservedProcess]) -> list[list[ObservedProcess]]:
    """Group processes into jobs, since a command may train several times.

    The nth process to have a given rank belongs to the nth job.
    """
    by_place: dict[int, dict[int, list[ObservedProcess]]] = {}
    for process in processes:
        if process.all("backward"):
            by_place.setdefault(process.world, {}).setdefault(process.rank, []).append(process)
    return [
        sorted(filter(None, job), key=lambda process: process.rank)
        for by_rank in by_place.values()
        for job in zip_longest(*by_rank.values())
    ]


def passes_of(windows: Sequence[Window]) -> list[Pass]:
    return [each for window in windows for each in window.passes]


def windows_of(job: Sequence[ObservedProcess]) -> list[Window]:
    windows = []
    for of_ranks in zip_longest(*(process.windows for process in job), fillvalue=Window()):
        windows.append(window := Window())
        for own in of_ranks:
            window.passes += own.passes
            window.given |= own.given
            window.applied |= own.applied
            window.skipped |= own.skipped
    return windows
