"""Gathers all ranks' events into optimizer steps, and keeps of each only what the rules need."""

from dataclasses import dataclass, field, replace
from heapq import merge
from itertools import groupby, repeat

import numpy as np

from seqcheck.trace.combination import Applied, Combination, Gradients, combination_of
from seqcheck.trace.events import Backward, Event, Job, Samples, samples_in
from seqcheck.trace.passes import Pass
from seqcheck.trace.replicas import Copy, Identity, Replicas, WeightHistory
from seqcheck.trace.stages import Stages

LONGEST_IDLE = 2
"""A schedule may hold the learning rate at 0 for this many steps."""
_COMPARED_STEPS = 8
"""The sampled gradients of so many steps are kept, to compare two splits by."""


@dataclass
class Window:
    """The backward passes of one optimizer step, or those that no step followed."""

    number: int
    passes: list[Pass]
    combination: Combination
    is_applied: bool
    is_by_hand: bool
    is_skipped: bool
    """A loss scaler found an overflow, and left the weights as they were."""
    is_idle: bool = False
    """Its learning rate was 0, as a warm-up's first is."""
    least_rate: float = 0.0
    has_state: bool = False
    """An optimizer brought a state to it, such as Adam's moments."""
    leaves_state: bool = False
    uphill: list[float] = field(default_factory=list)
    """For each call that was measured, the share of weights that moved along their gradient."""
    applied_twice: set[str] = field(default_factory=set)
    """The parameters that it steps by a gradient which has been applied already."""
    gradient: Samples = field(default_factory=dict)
    """By name, samples of what the optimizers were given."""

    # The rest serves to compare it with a rerun, and only a recorded step has it.
    parts: list[Pass] = field(default_factory=list)
    """Its passes as they were read, before any shards were joined or tokens tidied."""
    losses: dict[Backward, float] = field(default_factory=dict)
    """The value from which each backward pass started."""
    weights: int | None = None
    """A hash of the checksums of all the weights that it used."""
    unclipping: float = 1.0
    """The factor that undoes the clipping of an engine which gives its optimizer the outcome."""
    calls: dict[int, list[Event]] = field(default_factory=dict)
    """Each rank's calls of optimizers."""


class Windows:
    """A job's steps, the places of its ranks, and what became of its parameters."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._stages = Stages({process.rank: process.parameters for process in job}, job[0].world)
        self.replicas = Replicas(job, {})
        self.history = WeightHistory()
        self.synchronised: list[tuple[Copy, Copy]] = []
        """Parameters that start with different values, and are given one gradient."""
        self._left: list[dict[Identity, np.ndarray]] = []
        streams = (zip(repeat(process.rank), process.of_steps()) for process in job)
        by_step = groupby(merge(*streams, key=_step_of), key=_step_of)
        self.all = [self._window(number, list(events)) for number, events in by_step]

    def _window(self, number: int, events: list[tuple[int, Event]]) -> Window:
        def of(kind: str) -> list[tuple[int, Event]]:
            return [(rank, event) for rank, event in events if event["event"] == kind]

        backwards = [(Backward(rank, event["number"]), event) for rank, event in of("backward")]
        passes = self._stages.passes_in(backwards)
        if any(self.replicas.places[rank] != at for rank, at in self._stages.places.items()):
            self.replicas = Replicas(self._job, self._stages.places)
        calls: dict[int, list[Event]] = {}
        for rank, event in of("step"):
            calls.setdefault(rank, []).append(event)
        factors = {rank: event["factor"] for rank, event in of("unclipped")}
        applied = {rank: _applied(own, factors.get(rank)) for rank, own in calls.items()}
        is_skipped = bool(of("skipped"))
        self._note_weights(number, events, {} if is_skipped else calls)
        given = {backward: samples_in(event["given"]) for backward, event in backwards}
        gradients = Gradients(self.replicas, given, applied)
        unseen = len(self._job) < self._job[0].world
        combination = combination_of(gradients, passes, self._left, is_skipped, unseen)
        twice = {name for _, event in of("step") for name in event.get("held_twice", ())}
        twice.update(gradients.applied_again(self._left))
        self._left = [] if is_skipped else [gradients.left]
        self.synchronised = self.synchronised or list(gradients.shared_by_unequal())
        is_by_hand = any(not each.exact for each in applied.values())
        window = Window(number, passes, combination, bool(applied), is_by_hand, is_skipped)
        rates = [rate for _, event in of("step") for rate in event["rates"].values()]
        window.is_idle = bool(rates) and not any(rates)
        window.applied_twice = twice
        window.least_rate = min(rates, default=0.0)
        window.has_state = any(event.get("has_state") for _, event in of("step"))
        window.leaves_state = any(event.get("leaves_state") for _, event in of("step"))
        window.uphill = [event["uphill"] for _, event in of("step") if "uphill" in event]
        if number <= _COMPARED_STEPS and not is_by_hand:
            window.gradient = {key.name: each for key, each in reversed(gradients.applied.items())}
        if any(each.states is not None for each in passes):
            ordered = sorted(passes, key=lambda each: each.lookups)
            _number_cells(ordered)
            window.parts = [replace(each) for each in ordered]
            window.losses = {key: event["loss"] for key, event in backwards if "loss" in event}
            window.unclipping = max(factors.values(), default=1.0)
            sums = [(r, *e["checksums"].values()) for r, e in of("step") if "checksums" in e]
            if number == 1:  # Code may change weights between a backward pass and its step.
                known = self.replicas.facts.items()
                sums = [(*c, f["start"]) for c, f in known if f.get("start") is not None]
            window.weights = hash(frozenset(sums)) if sums else None
            kept = ("call", "recorded", "promises")
            for rank, own in calls.items():
                window.calls[rank] = [{k: event[k] for k in kept if k in event} for event in own]
        return window

    def _note_weights(
        self, number: int, events: list[tuple[int, Event]], calls: dict[int, list[Event]]
    ) -> None:
        for kind in ("step", "weights"):
            found = {
                r: e["checksums"] for r, e in events if e["event"] == kind and "checksums" in e
            }
            self.history.note_weights(self.replicas, number, found, is_at_the_end=kind != "step")
        for rank, own in calls.items():
            rates: dict[str, float] = {}
            for name, rate in (item for event in own for item in event["rates"].items()):
                rates[name] = max(rate, rates.get(name, 0.0))
            self.history.note_step(rank, number, rates if own[0]["exact"] else None)


def _step_of(item: tuple[int, Event]) -> int:
    return int(item[1]["step"])


def _applied(calls: list[Event], unclipping: float | None) -> Applied:
    """Return what a rank's optimizers were given. Each may hold a part of a parameter."""

    def merged(name: str) -> Samples:
        found: Samples = {}
        for key, values in (item for call in calls for item in samples_in(call[name]).items()):
            found[key] = np.where(np.isnan(values), found.get(key, np.nan), values)
        return found

    gradient = {name: values * (unclipping or 1) for name, values in merged("applied").items()}
    norms = [] if unclipping else [norm for call in calls for norm in call["norms"].values()]
    return Applied(gradient, merged("left"), calls[0]["exact"], norms)


def _number_cells(passes: list[Pass]) -> None:
    start = 0
    for each in passes:
        each.cells = start + np.arange(each.tokens.size).reshape(each.tokens.shape)
        start += each.tokens.size
