"""Runs a built-in target's recipe, and turns what the recipe records into an observation.

A recipe is a plain function, `recipe(record, **arguments)`. Its arguments are plain data, equal on
every rank. It uses its library, and other plain functions and constants, but none of seqcheck's
types except `Record`, so `seqcheck script` can paste it.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.observation import LoaderPass, Observation, Recipe, Snapshot
from seqcheck.core.spec import TargetSpec
from seqcheck.stand_ins.device import has_gpu_limits, has_gpu_tensor, sees_gpu
from seqcheck.targets.driver import catching_crash

Snapshots = Callable[[Any], list[Snapshot]]
"""Returns the batches in what a call returned. Each row that a packer gives is one batch."""
DRY_RUN = "dry run"
"""A case with this key among its options is planned and not run, so its recipe is known even if
running it would hang."""


@dataclass
class Record:
    """What a recipe reports from one rank.

    Batches and loader passes go through the methods, which copy them before they can change.
    A recipe sets the other fields itself.
    """

    collated: list[Any] = field(default_factory=list)
    collated_later: list[Any] = field(default_factory=list)
    model_input: list[Any] = field(default_factory=list)
    loader_passes: list[dict[str, Any]] = field(default_factory=list)
    side_effect: str | None = None
    """What a call changed that it should have left alone."""

    is_building: bool = False
    """True while the library's objects are built. A ValueError is then a refusal, not a crash."""
    trainer: Any = None
    accelerator: Any = None
    precision: str | None = None
    """The trainer's mixed precision, such as `no` or `bf16`. It is set as training starts."""
    reference_model: Any = None
    """An untrained, unsharded copy of the model, with eager attention."""
    steps: list[Any] = field(default_factory=list)
    """One entry for each optimizer step of the last epoch. A trainer's are `RecordedStep`s."""
    metric_labels: list[int] | None = None
    """The labels that an evaluation gave to `compute_metrics`."""
    rollouts: list[Any] = field(default_factory=list)
    """For each rank, what it sampled and then trained on."""
    probe: dict[str, Any] = field(default_factory=dict)
    """What a probe measured of a model."""
    place: tuple[int, Any] | None = None
    """A Megatron rank's DP replica, and the roles of its pipeline stages."""
    weights: list[Any] = field(default_factory=list)
    """A Megatron rank's parameters."""
    chats: list[dict[str, Any]] = field(default_factory=list)
    """For each conversation that a template took, its `row`, `input_ids` and `labels`."""
    stopped: dict[int, str] = field(default_factory=dict)
    """The error of each conversation that a template raised on, by its row."""
    template_raised: bool = False
    """True if the template raised while the trainer was built."""

    def add_collated(self, batch: Any) -> None:
        self.collated.append(copy.deepcopy(batch))

    def add_collated_later(self, batch: Any) -> None:
        """Record the last collated batch again, after a later call that must not change it."""
        self.collated_later.append(copy.deepcopy(batch))

    def add_model_input(self, batch: Any) -> None:
        self.model_input.append(copy.deepcopy(batch))

    def add_loader_pass(self, batches: Iterable[Iterable[int]], **details: Any) -> None:
        """Record the examples in each batch of one epoch. `details` say which epoch and run."""
        self.loader_passes.append({"batches": copy.deepcopy(batches), **details})

    def new_epoch(self) -> None:
        """Forget the batches recorded so far."""
        self.collated.clear()
        self.model_input.clear()


class Recording(Record):
    """The record that a driver gives its recipe. Batches go straight into an observation."""

    def __init__(self, seen: Observation, snapshots: Snapshots | None = None) -> None:
        super().__init__(seen.collated, model_input=seen.model_input)
        self.seen = seen
        self.snapshots = snapshots or self._as_one_batch

    def _as_one_batch(self, batch: Any) -> list[Snapshot]:
        return [] if self.seen.judges == "crashes" else [Snapshot.of(batch)]

    def add_collated(self, batch: Any) -> None:
        self.collated += self.snapshots(batch)

    def add_collated_later(self, batch: Any) -> None:
        if not all(map(Snapshot.same_as, self.snapshots(batch)[::-1], self.collated[::-1])):
            self.side_effect = "A later call overwrote the batch that an earlier one returned."

    def add_model_input(self, batch: Any) -> None:
        self.seen.on_gpu |= has_gpu_tensor(batch.values())
        self.model_input += self.snapshots(batch)

    def add_loader_pass(self, batches: Iterable[Iterable[int]], **details: Any) -> None:
        """`details` are the other fields of a `LoaderPass`."""
        if self.seen.loading:
            made = LoaderPass(batches=tuple(map(tuple, batches)), **details)
            self.seen.loading.passes.append(made)


def pretence(*, has_limits: bool) -> Recipe:
    """Return the call that pretends GPUs in a script. It is named, since its module needs torch."""
    return Recipe("seqcheck.stand_ins.gpu.pretending", "pretend_gpus", {"has_limits": has_limits})


class RecipeDriver(ABC):
    """A driver that plans a recipe for each case, runs it, and reads its record."""

    spec: TargetSpec
    setup: Sequence[Recipe] = ()
    """The calls that applied the stand-ins as the driver loaded. A script makes them first."""
    around_each_case: Callable[[], AbstractContextManager[None]] = staticmethod(nullcontext)

    @abstractmethod
    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        """Return an observation with the case's policy and encoding, and the call that fills it."""

    def finish(self, case: Case, seen: Observation, record: Record) -> None:  # noqa: B027
        """Add to `seen` what takes seqcheck's own code to work out. The recipe may have crashed."""

    def watching(self, case: Case, seen: Observation) -> AbstractContextManager[None]:
        """Return a context that watches the recipe from outside while it runs."""
        return nullcontext()

    def observe(self, case: Case, rank: int = 0) -> Observation:
        seen, recipe = self.plan(case.without(DRY_RUN))
        if DRY_RUN in case.options:
            first = [pretence(has_limits=has_gpu_limits())] if sees_gpu() else []
            seen.planned = replace(recipe, setup=(*first, *self.setup, *recipe.setup))
            return seen
        record = Recording(seen)
        with self.around_each_case():
            with (
                self.watching(case, seen),
                catching_crash(seen, building=lambda: record.is_building),
            ):
                recipe(record)
            seen.side_effect = record.side_effect
            self.finish(case, seen, record)
        return seen
