"""Runs a built-in target's recipe, and turns what it records into an observation.

A recipe is a plain function, `recipe(record, **arguments)`. Its arguments are plain data, equal on
every rank. It uses its library, and other plain functions and constants, but none of seqcheck's
types, so `seqcheck script` can paste it. It reports through `record(kind, value)`:

| Kind | Value |
|---|---|
| `building`, `built` | None. Between the two, a ValueError is a refusal and not a crash |
| `collated`, `model_input` | A batch, as a mapping |
| `collated_later` | The last collated batch again, after a later call that must not change it |
| `new_epoch` | None. The batches recorded so far are forgotten |
| `loader_pass` | The fields of a `LoaderPass`, as a dict |
| `side_effect` | What the call changed that it should have left alone |
| Any other | Anything. The driver's `finish` is given these |
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.observation import LoaderPass, Observation, Recipe, Snapshot
from seqcheck.core.spec import TargetSpec
from seqcheck.stand_ins.device import has_gpu_tensor
from seqcheck.targets.driver import catching_crash

Record = Callable[[str, Any], None]
Snapshots = Callable[[Any], list[Snapshot]]
"""The batches in what a call returned. Each row that a packer gives is one."""
DRY_RUN = "dry run"
"""A case with this key among its options is planned and not run, so its recipe is known even if
running it would hang."""


class Recording:
    """The `record` that a recipe is given."""

    def __init__(self, seen: Observation, snapshots: Snapshots | None = None) -> None:
        self.seen, self.building = seen, False
        self.snapshots = snapshots or (lambda batch: [Snapshot.of(batch)])
        self.others: dict[str, list[Any]] = defaultdict(list)

    def __call__(self, kind: str, value: Any) -> None:
        seen = self.seen
        if kind == "model_input":
            seen.on_gpu |= has_gpu_tensor(value.values())
        match kind:
            case "collated" | "model_input" | "loader_pass" if seen.judges == "crashes":
                pass
            case "building" | "built":
                self.building = kind == "building"
            case "collated" | "model_input":
                getattr(seen, kind).extend(self.snapshots(value))
            case "collated_later":
                if not all(map(Snapshot.same_as, self.snapshots(value)[::-1], seen.collated[::-1])):
                    seen.side_effect = (
                        "A later call overwrote the batch that an earlier one returned."
                    )
            case "new_epoch":
                seen.collated, seen.model_input = [], []
            case "loader_pass":
                assert seen.loading is not None
                batches = tuple(map(tuple, value["batches"]))
                seen.loading.passes.append(LoaderPass(**value | {"batches": batches}))
            case "side_effect":
                seen.side_effect = value
            case _:
                self.others[kind].append(value)


class RecipeDriver(ABC):
    spec: TargetSpec
    around_each_case: Callable[[], AbstractContextManager[None]] = staticmethod(nullcontext)

    @abstractmethod
    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        """An observation that holds the case's policy and encoding, and the call that fills it."""

    def finish(self, case: Case, seen: Observation, others: dict[str, list[Any]]) -> None:  # noqa: B027
        """Add what takes seqcheck's own code to work out. The recipe may have crashed."""

    def watching(self, case: Case, seen: Observation) -> AbstractContextManager[None]:
        """What watches the recipe as it runs, beside its own records."""
        return nullcontext()

    def observe(self, case: Case, rank: int = 0) -> Observation:
        seen, recipe = self.plan(case.without(DRY_RUN))
        if DRY_RUN in case.options:
            seen.planned = recipe
            return seen
        record = Recording(seen)
        with self.around_each_case():
            with self.watching(case, seen), catching_crash(seen, building=lambda: record.building):
                recipe(record)
            self.finish(case, seen, record.others)
        return seen
