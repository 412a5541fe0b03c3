"""An observed training job, ready to be judged."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.core.policy import Policy
from seqcheck.core.step import FULL_PRECISION, Absent, Labelled, Step, Tolerance
from seqcheck.trace import observed_passes
from seqcheck.trace.batch import Batch
from seqcheck.trace.combination import Combination, combination_of
from seqcheck.trace.events import UNKNOWN, ObservedProcess, Pass, Window, passes_of, windows_of
from seqcheck.trace.joining import join_shards, with_rows_first
from seqcheck.trace.run import Run
from seqcheck.trace.source import Source
from seqcheck.trace.traced import TracedBatch
from seqcheck.trace.untraced import Context, UntracedBatch

LARGEST_ERROR = 0.05
"""A weight that may be off by more than this share is not judged."""


def as_share(weight: float) -> str:
    if not np.isfinite(weight):
        return "?"
    if not 1e-9 < abs(weight) < 0.75:
        return f"{round(weight, 6) + 0:.3g}"
    return f"{'-' if weight < 0 else ''}1/{float(f'{1 / abs(weight):.3g}'):g}"


@dataclass
class MicroBatch:
    """A forward pass, as a batch. Arrays are flat, as a batch's are."""

    seen: Pass
    batch: Batch
    step: int
    """Counted from 1."""

    @cached_property
    def live(self) -> Array:
        """Whether a gradient reached each cell."""
        return self.seen.live.ravel()

    @cached_property
    def documents(self) -> Array:
        """The number of each cell's document, or -1 for padding."""
        batch = self.batch
        if isinstance(batch, TracedBatch):
            starts = batch.starts
        else:
            assert isinstance(batch, UntracedBatch)
            firsts = batch.row_starts if batch.policy.cross_documents else batch.segments
            starts = np.isin(np.arange(batch.tokens.size), firsts)
        return np.where(batch.padding, -1, np.cumsum(starts) - 1)

    @cached_property
    def examples(self) -> list[int]:
        """The generated records that it holds, each as often as it does."""
        if not isinstance(self.batch, TracedBatch):
            return []
        source = self.batch.source
        origins = self.batch.origin[self.batch.origin >= 0]
        counts = np.bincount(origins[~source.special[origins]], minlength=len(source.tokens))
        return [
            sequence.example
            for sequence in source.sequences
            if sequence.side != "rejected"
            for _ in range(counts[sequence.span].max())
        ]

    @property
    def own_weights(self) -> Array:
        """Each cell's weight in the loss that this rank computed."""
        return self.weights(Combination(dict.fromkeys(self.seen.weights, 1.0)))

    def weights(self, combination: Combination) -> Array:
        """Return each cell's weight in the update, or NaN where that is in doubt."""
        factors = combination.factors
        parts = [each * factors.get(key, np.nan) for key, each in self.seen.weights.items()]
        unsure = (self.seen.errors > LARGEST_ERROR) | (self.seen.targets == UNKNOWN)
        return np.where(self.live, np.where(unsure, np.nan, sum(parts)).ravel(), 0)


@dataclass(frozen=True, kw_only=True)
class ObservedStep(Step):
    """A `Step` of a running job. Beside the usual parts it keeps what the observer saw."""

    window: Window
    batches: list[MicroBatch]
    combination: Combination
    label_weights: Array
    """The weights of its labels, in the order of its micro-batches."""
    is_half: bool
    doubt: str
    """Why its weights are not known, or an empty string."""


def _step(
    number: int, window: Window, batches: list[MicroBatch], combination: Combination
) -> ObservedStep:
    documents = []
    weights = []
    of_labels = []
    for place, each in enumerate(batches):
        applied = each.weights(combination)
        of_labels.append(applied[each.live])
        for document in np.unique(each.documents[each.documents >= 0]):
            cells = np.flatnonzero(each.documents == document)
            name = f"the document that starts at {each.batch.name(cells[0])}"
            labels = each.seen.targets.ravel()[cells]
            tokens = each.batch.tokens[cells]
            documents.append(Labelled(name, each.seen.rank, place, tokens, labels))
            weights.append(applied[cells])
    label_weights = np.concatenate(of_labels)
    doubt = "" if label_weights.size else "it has no target"
    if np.isnan(label_weights).sum() > len(label_weights) / 2:
        doubt = combination.doubt or "the model is too sure of its targets to show a weight"
    doubt = next((each.doubt for each in window.passes if each.doubt), doubt)
    why_not = doubt or combination.fault
    unread = not all(each.is_decoded for each in window.passes)
    is_half = any(each.is_half for each in window.passes)
    return ObservedStep(
        number=number,
        tolerance=Tolerance(0.05, 0.02) if is_half else FULL_PRECISION,
        documents=Absent("the labels could not be read") if unread else tuple(documents),
        weights=Absent(why_not) if why_not or unread else tuple(weights),
        window=window,
        batches=batches,
        combination=combination,
        label_weights=label_weights,
        is_half=is_half,
        doubt=doubt,
    )


class Training:
    """One job of a command: its steps, its micro-batches and its layout.

    `source` has the generated records, which the job may or may not have trained on. `whole` says
    that the command ran to its own end, so that a record or a step which is missing is a fault.
    """

    def __init__(
        self,
        job: Sequence[ObservedProcess],
        policy: Policy,
        source: Source | None = None,
        *,
        named: bool = False,
        whole: bool = True,
    ) -> None:
        self.job = job
        self.policy = policy
        self.whole = whole
        self.world = job[0].world
        windows = windows_of(job)
        with_rows_first(windows)
        if source and not observed_passes.holds_records(passes_of(windows), source, named=named):
            source = None
        self.layout = join_shards(windows, self.world, consecutive_ids=source is not None)
        self.source = source
        self.excerpts: list[tuple[Run, list[Pass]]] = []
        passes = passes_of(windows)
        context = Context(policy=policy, sharded=False, attention=None)
        untraced = (observed_passes.untraced(each, context) for each in passes)
        batches = iter(list(self._traced(passes, source) if source else untraced))
        self.steps = [
            _step(
                index + 1,
                window,
                [MicroBatch(each, next(batches), index + 1) for each in window.passes],
                self._combination(windows, index),
            )
            for index, window in enumerate(windows)
            if window.passes
        ]
        self.batches = [each for step in self.steps for each in step.batches]

    def _traced(self, passes: list[Pass], source: Source) -> Iterator[Batch]:
        observed_passes.tidied(passes, source)
        observed_passes.without_fillers(passes, source)
        encoding = observed_passes.with_template(passes, source)
        for stretch in observed_passes.excerpts(passes, source):
            run = observed_passes.traced(stretch, source.case, encoding, self.policy)
            self.excerpts.append((run, stretch))
            yield from run.final.batches

    def _combination(self, windows: list[Window], index: int) -> Combination:
        if not windows[index].applied:
            # A step by hand shows at the next forward pass, or as the process exits.
            by_hand = any(not a.exact for window in windows for a in window.applied.values())
            exited = all(process.all("finished") for process in self.job)
            if not self.whole or (not exited and (by_hand or not index)):
                return Combination(doubt="no optimizer step was seen after it")
        return combination_of(windows, index, self.world)

    @cached_property
    def unknown_loss(self) -> str:
        """Why the weights cannot be judged against a mean cross-entropy, or an empty string."""
        if self.policy.loss == "any":
            return "loss=any expects nothing of the weights"
        grids = [grid for each in self.batches for grid in each.seen.weights.values()]
        if any((grid < 0).any() for grid in grids) and any((grid > 0).any() for grid in grids):
            return "the weights have both signs, as in preference training or RL"
        spread = []
        for step in self.steps:
            for each in step.batches:
                weights = each.weights(step.combination)
                known = np.isfinite(weights) & (weights != 0)
                for document in np.unique(each.documents[known]):
                    own = abs(weights[known & (each.documents == document)])
                    if len(own) > 4:
                        spread.append(len(np.unique(np.round(np.log(own) / 0.1))) > 3)
        if 2 * sum(spread) > len(spread):
            return "each target has a weight of its own, as in a focal loss or DFT"
        return ""


@dataclass(frozen=True)
class Splits:
    """Two jobs that should differ only in how they split their rows."""

    one: Training
    other: Training
    names: tuple[str, str]
