"""Runs a job again with one thing changed: from its snapshots, or else by starting the command."""

import json
import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from seqcheck.command.event_files import Events
from seqcheck.command.workspace import Workspace
from seqcheck.observer.files import PLANS
from seqcheck.trace.events import Job, jobs_of
from seqcheck.trace.training import Training
from seqcheck.trace.windows import Window, Windows

_GRACE = 2.0
"""How long the other ranks are waited for, once one has ended early."""
NOT_REPEATABLE = "The command does not do the same when it is run again. Give it fixed seeds."
StartAgain = Callable[[Events, Mapping[str, int]], None]
"""Runs the command from its start, with this folder for its events and these ranks' seeds."""


@dataclass(frozen=True)
class Change:
    """What a rerun does differently. The observer's `experiments` follow it."""

    steps: int
    disturbed: Mapping[int, Mapping[str, list[int]]] = field(default_factory=dict)
    """By rank and lookup, the cells that get other tokens."""
    nudges: Mapping[int, Mapping[int, Any]] = field(default_factory=dict)
    """By rank and step, which weights to move and how far."""
    moves_weights: bool = True
    loss_factor: float = 1.0


class Reruns:
    """Use it as a context manager, whose end also ends the snapshots."""

    def __init__(
        self, training: Training, space: Workspace, start_again: StartAgain | None, deadline: float
    ) -> None:
        self._job = training.job
        self._space = space
        self._start_again = start_again
        self._deadline = deadline
        self._exits = ExitStack()
        self._pipes: list[int] = []
        self.recorded = _recorded(training)
        """The first steps, which a rerun can be compared with."""
        self._windows = {window.number: window for window in training.windows.all}
        self.seconds = 0.0
        """How long the latest rerun took."""

    def __enter__(self) -> "Reruns":
        with suppress(OSError):
            pipes = [os.open(f"{p}.pipe", os.O_WRONLY | os.O_NONBLOCK) for p in self._prefixes()]
            for pipe in pipes:
                self._exits.callback(os.close, pipe)
            self._pipes = pipes
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def _prefixes(self) -> list[str]:
        return [process.all("recording")[0]["prefix"] for process in self._job]

    def run(self, change: Change) -> dict[int, Window]:
        """Return, by number, the steps of a rerun that took the same tokens as the first run."""
        began = time.monotonic()
        found = self._attempt(change, self._fork) if self._pipes else {}
        if not found:
            self._pipes = []
        if not found and self._start_again:
            began = time.monotonic()
            found = self._attempt(change, self._start)
            self._start_again = self._start_again if found else None
        self.seconds = time.monotonic() - began
        return found

    def _attempt(self, change: Change, how: Callable[[Events], None]) -> dict[int, Window]:
        events = self._space.new_events()
        plans = zip(self._job, self._prefixes(), strict=True)
        by_rank = {process.rank: self._plan(change, process.rank, at) for process, at in plans}
        (events.folder / PLANS).write_text(json.dumps(by_rank))
        how(events)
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

    def _plan(self, change: Change, rank: int, recording: str) -> dict[str, Any]:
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

    def _start(self, events: Events) -> None:
        assert self._start_again
        self._space.clear_output()
        self._start_again(events, _seeds(self._job))

    def _fork(self, events: Events) -> None:
        self._space.clear_output(but=self._prefixes())
        ended = [events.folder / f"{process.rank}.ended" for process in self._job]
        with suppress(OSError):  # A snapshot has died.
            for pipe, path in zip(self._pipes, ended, strict=True):
                request = {"folder": str(events.folder), "ended": str(path)}
                os.write(pipe, json.dumps(request).encode() + b"\n")
            _wait(lambda: events.is_done() or any(map(Path.exists, ended)), self._deadline)
            _wait(lambda: events.is_done() or all(map(Path.exists, ended)), _GRACE)
            for pipe in self._pipes:
                os.write(pipe, b"{}\n")
            _wait(lambda: all(map(Path.exists, ended)), _GRACE)


def _wait(is_over: Callable[[], bool], seconds: float) -> None:
    end = time.monotonic() + seconds
    while not is_over() and time.monotonic() < end:
        time.sleep(0.005)


def _seeds(job: Job) -> dict[str, int]:
    return {str(process.rank): process.all("started")[0]["seed"] for process in job}


def _recorded(training: Training) -> list[Window]:
    """Return the first steps, for as long as every rank recorded them."""
    found = []
    for window in training.windows.all:
        calls = [call for own in window.calls.values() for call in own]
        if not window.parts or not all("recorded" in call for call in calls):
            break
        found.append(window)
    return found


def _is_alike(again: Window, first: Window, change: Change) -> bool:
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
