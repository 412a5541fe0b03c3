"""Tests the optimizers' gradient against the loss, by running a job again with its weights moved.

The loss must change by the mean of the two runs' gradients, times the move. All parameters are
moved at first. Only if that fails are they moved in groups, to name them.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from math import isclose
from typing import Any, NamedTuple

import numpy as np

from seqcheck.command.reruns import NOT_REPEATABLE, RerunPlan, Reruns
from seqcheck.core.observation import Array
from seqcheck.rules.gradient_matches import is_rescaled
from seqcheck.trace.replicas import Copy
from seqcheck.trace.training import Slope, Training
from seqcheck.trace.windows import Window

_QUIET = 2.0**-14
"""A loss times this is too small to be clipped."""
MOST_QUIET_STEPS = 64
_SECONDS_TO_NAME = 10
_RERUNS_TO_NAME = (3, 40)
_UNEVEN = "The loss is too uneven to test the gradient against. Try float32."
Group = list[Copy]


class _Precision(NamedTuple):
    fall: float
    """How far a move should lower a mean loss."""
    longest: float
    """No weight is moved by more than this share of its tensor's typical size."""
    rounding: float
    """How far rounding alone may change a mean loss over one label."""
    share: float
    """The share of a promised fall by which the real one may differ."""
    bend: float
    """The share of the two gradients' difference that their mean may be off by. It is exact for a
    parabola. A short move may meet just one kink, such as a ReLU's, where a long one meets many."""


_FULL = _Precision(0.002, 0.002, 8e-6, 1e-3, 1 / 4)
_HALF = _Precision(0.2, 0.05, 0.025, 0.018, 1 / 16)
_FP8 = _HALF._replace(rounding=0.2, share=0.1)


def undo_clipping(training: Training, reruns: Reruns) -> None:
    """Find the scale of the steps that may have been clipped by hand, from a run that cannot be."""
    steps = [
        step
        for step in training.steps[:MOST_QUIET_STEPS]
        if step.combination.factors and not step.window.is_by_hand and not step.combination.unequal
        if not step.combination.knows_scale or is_rescaled(training, step)
    ]
    again = reruns.run(RerunPlan(steps[-1].number, loss_factor=_QUIET)) if steps else {}
    for step in steps:
        quiet = again[step.number].combination if step.number in again else None
        factor = quiet.scale / step.combination.scale if quiet and step.combination.scale else 0
        # The quiet run's norm is round only by chance, unless every gradient is normalised.
        if (
            quiet
            and 1 - step.tolerance.gradient - 0.01 < factor
            and (quiet.knows_scale or factor < 100)
        ):
            training.rescale(step, quiet.scale)


def probe_gradient(training: Training, reruns: Reruns) -> None:
    """Give the job its slopes, or else the reason why it has none."""
    tester = _Tester(training, reruns)
    if not tester.steps:
        why = (
            "It takes two optimizer steps to test the gradient against the loss. Give the command "
        )
        why += "a smaller batch, or more records."
        training.rerun_doubts["gradient"] = why
        return
    if apart := _moved_by_hand(training):
        why = f"The gradient was not tested against the loss: {apart[0].name} is updated by hand."
        training.rerun_doubts["gradient"] = why
        return
    doubt = _test(training, tester)
    if doubt == _UNEVEN and tester.precision is _FULL:
        # Kernels may multiply in less precision than their tensors have, as under TF32.
        tester.precision = _HALF
        doubt = _test(training, tester)
    unseen = [window.combination for window in tester.steps.values() if window.combination.unequal]
    if unseen and not all(slope.is_right for slope in training.slopes):
        # The factors of such a step are only assumed, so any scaling of it would look wrong.
        training.slopes = []
        doubt = f"The gradient could not be tested against the loss: {unseen[0].doubt}."
    if doubt:
        training.rerun_doubts["gradient"] = doubt


def _test(training: Training, tester: "_Tester") -> str:
    """Give the job its slopes, and return any reason to doubt them."""
    everything = [copy for group in tester.parameters for copy in group]
    slopes = tester.slopes(dict.fromkeys(tester.steps, everything))
    doubt = NOT_REPEATABLE if 2 * len(slopes) < len(tester.steps) else ""
    if tester.precision is not _FULL:
        slopes = _allowing_for_chance(slopes)
    # A jump in the loss, as when a router changes its choice, does not scale with the move.
    training.slopes = [slope for slope in slopes if slope.is_right]
    wrong = [slope for slope in slopes if not slope.is_right]
    for direction in (-1, 0.5):
        doubted = {slope.step: slope for slope in wrong}
        again = tester.slopes(dict.fromkeys(doubted, everything), direction) if doubted else []
        doubt = NOT_REPEATABLE if doubted and not again else doubt
        if direction > 0 and tester.precision is not _FULL and _is_offset(doubted, again):
            again = [_beyond(slope, doubted[slope.step]) for slope in again]
            wrong = [doubted[slope.step] for slope in again if not slope.is_right]
        else:
            wrong = [doubted[s.step] for s in again if _recurs(doubted[s.step], s, direction)]
        training.slopes += [slope for slope in again if slope.is_right]
    if slopes and 2 * (len(training.slopes) + len(wrong)) <= len(slopes):
        return doubt or _UNEVEN
    training.slopes += wrong
    if wrong:
        least = min(abs(slope.error) for slope in wrong) / 2
        groups = tester.by_group([slope.step for slope in wrong])
        training.slopes += [slope for slope in groups if abs(slope.error) > least]
    return doubt


def _allowing_for_chance(slopes: list[Slope]) -> list[Slope]:
    """Double each step's allowance for rounding, if most steps stay within theirs.

    Of several steps of few labels, one often misses a little. A wrong gradient shows in most.
    """
    if 2 * sum(slope.is_right for slope in slopes) <= len(slopes):
        return slopes
    return [replace(slope, noise=2 * slope.noise) for slope in slopes]


def _is_offset(first: Mapping[int, Slope], halved: list[Slope]) -> bool:
    """True if the loss misses its promise by as much after half the move.

    Rounding does that, where an adapter's small output is added to a layer's large one.
    """
    shares = [
        (s.promised - s.found) / (first[s.step].promised - first[s.step].found) for s in halved
    ]
    return bool(shares and 0.75 < np.median(shares) < 1.5)


def _beyond(half: Slope, whole: Slope) -> Slope:
    """Return what the second half of a move promised, and what it changed."""
    promised = whole.promised - half.promised
    found = whole.found - half.found
    return replace(whole, promised=promised, found=found, noise=whole.noise + half.noise)


def _recurs(first: Slope, again: Slope, direction: float) -> bool:
    """True if the loss misses its promise in proportion to the move."""
    expected = (first.promised - first.found) * direction
    return 0.6 < (again.promised - again.found) / expected < 1.6


def _moved_by_hand(training: Training) -> list[Copy]:
    """Return the weights that move beside an optimizer's, and that a rerun cannot put back."""
    history = training.windows.history
    unheld = sorted(history.moved - history.held) if history.held else []
    return [copy for copy in unheld if Copy(copy.rank, "") not in history.held]


class _Tester:
    def __init__(self, training: Training, reruns: Reruns) -> None:
        self._reruns = reruns
        self._ranks = [process.rank for process in training.job]
        recorded = {window.number: window for window in reruns.recorded}
        self.steps = {
            number: window
            for number, window in recorded.items()
            if number - 1 in recorded and recorded[number - 1].calls
            if window.combination.scale and _unit(window) and _has_gradients(window)
        }
        self.parameters = _parameters(training, next(iter(self.steps.values()), None))
        self.precision = _HALF if any(step.is_half for step in training.steps) else _FULL
        self.precision = _FP8 if training.batches[0].seen.has_fp8 else self.precision
        self._dtype = training.batches[0].seen.dtype
        self._may_inject = True

    def by_group(self, steps: list[int]) -> list[Slope]:
        """Return the slopes of groups of parameters, as small as there is time for."""
        count = int(np.clip(_SECONDS_TO_NAME / self._reruns.seconds, *_RERUNS_TO_NAME))
        found = self._of_groups(self.parameters, steps, count)
        suspects = {copy for slope in found if not slope.is_right for copy in slope.copies}
        inside = [group for group in self.parameters if group[0] in suspects]
        if len(self.parameters) > count * len(steps) >= len(inside) // 2 and inside:
            found += self._of_groups(inside, steps, count)
        return found

    def _of_groups(self, parameters: list[Group], steps: list[int], reruns: int) -> list[Slope]:
        parts = np.array_split(
            np.arange(len(parameters)), min(len(parameters), reruns * len(steps))
        )
        groups = [[copy for number in part for copy in parameters[number]] for part in parts]
        starts = range(0, len(groups), len(steps))
        rounds = (dict(zip(steps, groups[start:], strict=False)) for start in starts)
        return [slope for moved in rounds for slope in self.slopes(moved)]

    def slopes(self, moved: Mapping[int, Group], direction: float = 1) -> list[Slope]:
        """Move some parameters before each of some steps, and return what came of it."""
        nudges = {
            rank: {step: self._nudge(step, group, rank, direction) for step, group in moved.items()}
            for rank in self._ranks
        }
        change = RerunPlan(max(moved), nudges=nudges)
        again = self._reruns.run(change)
        pairs = [(self.steps[n], again[n]) for n in moved if n in again]
        pairs = [(first, other) for first, other in pairs if other.combination.scale]
        slopes = [self._slope(first, other, moved[first.number], 0.0) for first, other in pairs]
        if self._may_inject and not all(slope.is_right for slope in slopes):
            # An auxiliary loss may be attached inside the model. Its gradient is then what is left
            # when the main loss is all but zero.
            quiet = self._reruns.run(replace(change, moves_weights=False, loss_factor=_QUIET))
            self._may_inject = False
            for at, (first, other) in enumerate(pairs):
                left = quiet.get(first.number)
                if left and left.combination.scale:
                    injected = (
                        _promised(left)[1].sum() * first.combination.scale / left.combination.scale
                    )
                    self._may_inject |= abs(injected) > slopes[at].noise / 3
                    if not slopes[at].is_right:
                        slopes[at] = self._slope(first, other, moved[first.number], injected)
        return [slope for slope in slopes if np.isfinite([slope.found, slope.promised]).all()]

    def _nudge(self, step: int, group: Group, rank: int, direction: float) -> dict[str, Any]:
        window = self.steps[step]
        parts = {part for copy in group for part in _parts(window, copy)}
        return {
            "names": [copy.name for copy in group if copy.rank == rank],
            "fall": direction
            * self.precision.fall
            * _unit(window)
            / max(len(parts), 1)
            / window.unclipping,
            "longest": self.precision.longest * abs(direction),
            "dtype": self._dtype,
            "seed": step,
        }

    def _slope(self, first: Window, again: Window, group: Group, injected: float) -> Slope:
        # Clipping by hand may scale the two runs' gradients differently.
        ratio = first.combination.scale / again.combination.scale
        before, after = _promised(again) * [[first.unclipping], [again.unclipping]]
        promised = float((before + ratio * after).sum() / 2 - injected)
        changes = [_by_labels(first, again, ratio), _by_values(first, again, ratio)]
        found = min(changes, key=lambda each: np.nan_to_num(abs(each - promised), nan=np.inf))
        labels = max(sum(each.live.sum() for each in first.parts), 1)
        precision = self.precision
        noise = precision.rounding * _unit(first) / np.sqrt(labels) + precision.share * abs(
            promised
        )
        noise += precision.bend * abs(before - ratio * after).sum()
        return Slope(first.number, group, promised, float(found), float(noise))


def _has_gradients(window: Window) -> bool:
    return any(call["recorded"] for calls in window.calls.values() for call in calls)


def _parts(window: Window, copy: Copy) -> set[tuple[str, int]]:
    """Return the parts of a parameter that a rank's optimizers hold, each with its checksum."""
    calls = window.calls.get(copy.rank, ())
    return {(name, sum_) for call in calls for name, sum_ in call["recorded"] if name == copy.name}


def _parameters(training: Training, window: Window | None) -> list[Group]:
    """Return each parameter that is stepped, as its copies and shards on all ranks."""
    if not window:
        return []
    replicas = training.replicas
    groups: dict[tuple[int, str], Group] = defaultdict(list)
    for rank, calls in window.calls.items():
        for name in dict.fromkeys(name for call in calls for name, _ in call["recorded"]):
            identity = replicas.identities.get(Copy(rank, name))
            key = identity[:2] if identity else (replicas.places[rank].stage, name)
            groups[key].append(Copy(rank, name))

    def moves_as_one(group: Group) -> bool:
        """False for tied weights that two stages shard differently, and so would move apart."""
        assert window
        by_stage: dict[int, set[int]] = defaultdict(set)
        for copy in group:
            by_stage[replicas.places[copy.rank].stage] |= {n for _, n in _parts(window, copy)}
        return len(set(map(frozenset, by_stage.values()))) == 1

    return list(filter(moves_as_one, groups.values()))


def _unit(window: Window) -> float:
    """Return what all the labels of a step weigh together, which is 1 for a mean."""
    factors = window.combination.factors
    grids = (factors.get(key, 0) * w for each in window.parts for key, w in each.weights.items())
    total = sum(float(abs(grid).sum()) for grid in grids)
    return total if np.isfinite(total) else window.combination.scale * len(window.parts)


def _promised(again: Window) -> Array:
    """Return each moved part's change in the loss, by the first run's gradient and by the rerun's.

    Copies on other ranks have the same values and the same gradient, and count once.
    """
    seen: dict[int, list[tuple[int, float]]] = defaultdict(list)
    found = []
    for rank, calls in again.calls.items():
        for checksum, size, *both in (each for call in calls for each in call["promises"]):
            if not any(r != rank and isclose(s, size, rel_tol=1e-4) for r, s in seen[checksum]):
                seen[checksum].append((rank, size))
                found.append(both)
    return np.reshape(found, (-1, 2)).T


def _by_labels(first: Window, again: Window, ratio: float) -> float:
    """Return the change in the cross-entropy of the labels that were read, at their weights."""
    change = 0.0
    for one, other in zip(first.parts, again.parts, strict=True):
        if one.losses is None or other.losses is None or one.doubt:
            return np.nan
        weights = [
            sum(window.combination.factors[key] * grid for key, grid in each.weights.items())
            for window, each in ((first, one), (again, other))
        ]
        terms = (weights[0] + ratio * weights[1]) / 2 * (other.losses - one.losses)
        change += terms[one.live & other.live].sum()
    return change


def _by_values(first: Window, again: Window, ratio: float) -> float:
    """Return the change in the values that the backward passes began with.

    Those hold any term that was added to the cross-entropy, and serve for any other loss.
    """
    change = 0.0
    for key in {key for each in first.parts for key in each.weights}:
        factors = [window.combination.factors.get(key, np.nan) for window in (first, again)]
        difference = again.losses.get(key, np.nan) - first.losses.get(key, np.nan)
        change += (factors[0] + ratio * factors[1]) / 2 * difference
    return change
