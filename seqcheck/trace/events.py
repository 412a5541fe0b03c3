"""What each process of a command reported, read one step at a time."""

import base64
import json
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from seqcheck.core.observation import Array

Event = dict[str, Any]
Samples = dict[str, Array]
"""A few elements of each of some parameters, or of their gradients. NaN where a rank lacks one."""
_OF_A_STEP = ("backward", "step", "skipped", "unclipped", "weights")
"""The kinds of event that grow with the run, and so are never all in memory."""


class Backward(NamedTuple):
    rank: int
    number: int


def unpacked(text: str) -> Array:
    return np.frombuffer(base64.b64decode(text), np.float32).astype(float)


def samples_in(packed: dict[str, str]) -> Samples:
    return {name: unpacked(text) for name, text in packed.items()}


class ObservedProcess:
    """`kinds` are those of all its events, `facts` those of no step, and `of_steps` reads the rest.

    `parameters` has what was learnt of each trainable parameter, by name.
    """

    def __init__(
        self, kinds: set[str], facts: list[Event], of_steps: Callable[[], Iterable[Event]]
    ) -> None:
        self.trains = "backward" in kinds
        self._facts = facts
        self.of_steps = of_steps
        place = next(iter(self.all("setting")), {})
        self.rank: int = place.get("rank", 0)
        self.world: int = place.get("world", 1)
        self.parameters: dict[str, Event] = {}
        for event in self.all("parameters"):
            for name, news in event["parameters"].items():
                known = self.parameters.setdefault(name, {})
                known |= news
                if news.get("largest_gradient"):
                    known["gradient_since"] = event["since"]

    @classmethod
    def of(cls, events: list[Event]) -> "ObservedProcess":
        facts = [event for event in events if event["event"] not in _OF_A_STEP]
        rest = [event for event in events if event["event"] in _OF_A_STEP]
        return cls({event["event"] for event in events}, facts, lambda: rest)

    @classmethod
    def in_file(cls, path: Path) -> "ObservedProcess":
        def lines() -> Iterator[tuple[str, str]]:
            with path.open() as file:
                # A process that was killed may have left half a line.
                whole = (line for line in file if line.endswith("\n"))
                yield from ((line.split('"', 4)[3], line) for line in whole)

        kinds = set()
        facts = []
        for kind, line in lines():
            kinds.add(kind)
            if kind not in _OF_A_STEP:
                facts.append(json.loads(line))
        return cls(kinds, facts, lambda: (json.loads(x) for k, x in lines() if k in _OF_A_STEP))

    def all(self, name: str) -> list[Event]:
        return [event for event in self._facts if event["event"] == name]

    def steps_taken(self) -> int:
        return len({event["step"] for event in self.of_steps() if event["event"] == "step"})


Job = list[ObservedProcess]
"""The ranks that train together, in order."""


def jobs_of(processes: Iterable[ObservedProcess]) -> list[Job]:
    """Group processes into jobs, since a command may train several times.

    The nth process to have a given rank belongs to the nth job.
    """
    by_place: dict[int, dict[int, list[ObservedProcess]]] = {}
    for process in processes:
        if process.trains:
            by_place.setdefault(process.world, {}).setdefault(process.rank, []).append(process)
    return [
        sorted(filter(None, job), key=lambda process: process.rank)
        for by_rank in by_place.values()
        for job in zip_longest(*by_rank.values())
    ]
