"""Runs a job again with one thing changed: from its snapshots, or else by starting the command."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from seqcheck.command.event_files import Events
from seqcheck.command.execution import Ending
from seqcheck.command.forks import prefixes_of
from seqcheck.command.workspace import Workspace
from seqcheck.observer.files import PLANS
from seqcheck.trace.events import jobs_of
from seqcheck.trace.training import Training
from seqcheck.trace.windows import Window, Windows

NOT_REPEATABLE = "The command does not do the same when it is run again. Give it fixed seeds."
Way = Callable[[Events], Ending]
"""Runs a job again, with this folder for its events."""


@dataclass(frozen=True)
class RerunPlan:
    """What a rerun does differently. The observer's `experiments` follow it."""

    steps: int
    disturbed: Mapping[int, Mapping[str, list[int]]] = field(default_factory=dict)
    """By rank and lookup, the cells that get other tokens."""
    nudges: Mapping[int, Mapping[int, Any]] = field(default_factory=dict)
    """By rank and step, which weights to move and how far."""
    moves_weights: bool = True
    loss_factor: float = 1.0


class Reruns:
    """`ways` are tried in their order, and one that fails to repeat the job is given up."""

    def __init__(self, training: Training, space: Workspace, ways: Sequence[Way]) -> None:
        self._job = training.job
        self._space = space
        self._ways = list(ways)
        self.recorded = _recorded(training)
        """The first steps, which a rerun can be compared with."""
        self._windows = {window.number: window for window in training.windows.all}
        self.seconds = 0.0
        """How long the latest rerun took."""

    def run(self, change: RerunPlan) -> dict[int, Window]:
        """Return, by number, the steps of a rerun that took the same tokens as the first run."""
        while self._ways:
            began = time.monotonic()
            found = self._attempt(change, self._ways[0])
            self.seconds = time.monotonic() - began
            if found:
                return found
            del self._ways[0]
        return {}

    def _attempt(self, change: RerunPlan, way: Way) -> dict[int, Window]:
        events = self._space.new_events("rerun")
        plans = zip(self._job, prefixes_of(self._job), strict=True)
        by_rank = {process.rank: self._plan(change, process.rank, at) for process, at in plans}
        (events.folder / PLANS).write_text(json.dumps(by_rank))
        way(events)
        processes = list(events.processes().values())
        jobs = jobs_of(processes)
        if not jobs or len(jobs[0]) < len(self._job) or any(p.all("trouble") for p in processes):
            return {}
        again = [w for w in Windows(jobs[0]).all if w.number <= change.steps]
        found = {}
        for window in again:
            first = self._windows.get(window.number)
            if first and _is_alike(window, first, change):
                found[window.number] = window
            # A step that only one run's loss scaler skips leaves them with different weights.
            if first and change.loss_factor == 1 and first.is_skipped != window.is_skipped:
                break
        return found if self.recorded[0].number in found else {}

    def _plan(self, change: RerunPlan, rank: int, recording: str) -> dict[str, Any]:
        last = self._windows[change.steps].calls.get(rank, [{}])[-1]
        return {
            "recording": recording,
            "recorded_steps": self.recorded[-1].number,
            "steps": change.steps,
            "last_call": last.get("call"),
            "disturbed": change.disturbed.get(rank, {}),
            "nudges": change.nudges.get(rank, {}),
            "moves_weights": change.moves_weights,
            "loss_factor": change.loss_factor,
        }


def _recorded(training: Training) -> list[Window]:
    """Return the first steps, for as long as every rank recorded them."""
    found = []
    for window in training.windows.all:
        calls = [call for own in window.calls.values() for call in own]
        if not window.parts or not all("recorded" in call for call in calls):
            break
        found.append(window)
    return found


def _is_alike(again: Window, first: Window, change: RerunPlan) -> bool:
    """True if a step of a rerun took the same tokens, and the weights that it was meant to.

    Only recorded steps have kept those.
    """
    is_moved = change.moves_weights and any(again.number in own for own in change.nudges.values())
    is_level = len({again.weights, first.weights} - {None}) < 2
    if not is_level and not is_moved and (change.disturbed or again.number == 1):
        return False
    if not first.parts:
        return first.combination.factors.keys() == again.combination.factors.keys()
    return len(again.parts) == len(first.parts) and all(
        np.array_equal(one.tokens, other.tokens)
        for one, other in zip(again.parts, first.parts, strict=True)
    )
