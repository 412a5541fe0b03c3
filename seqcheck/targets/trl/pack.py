"""TRL's `pack_dataset`, on its own."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from seqcheck.core import options
from seqcheck.core.case import Case
from seqcheck.core.observation import Observation, Recipe
from seqcheck.core.options import Options, like, option
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs, TargetSpec
from seqcheck.targets.driver import BuiltIn, Job, versions
from seqcheck.targets.recipe import RecipeDriver, Record
from seqcheck.targets.trl.trl_releases import TRL_LIBRARIES, packing_policy, packing_strategies
from seqcheck.targets.whole_batches import plain_rows
from seqcheck.trace.rows import Row
from seqcheck.trace.vocabulary import IGNORE

COLLATOR = "the packed rows are padded and each document's first label is masked, as by a collator"


@dataclass(frozen=True, kw_only=True)
class PackOptions(Options):
    max_length: int = like(options.max_length(16, optional=False))
    strategy: str = option("bfd", "bfd_split", "wrapped")
    map_batch_size: int = option(1000, 1, 2, 3, size=True)
    streaming: bool = option(False, True)
    sliced: bool = option(False, True)


def pack(
    record: Record,
    rows: list[Row],
    max_length: int,
    strategy: str | None,
    map_batch_size: int,
    streaming: bool,
    sliced: bool,
) -> None:
    """Pack the rows, and record them all as one batch."""
    import datasets
    from trl import data_utils

    # A slice shares its parent's Arrow buffers, at an offset.
    skipped = [{"input_ids": [0], "labels": [0]}] if sliced else []
    columns = {name: [row[name] for row in skipped + rows] for name in ("input_ids", "labels")}
    features = dict.fromkeys(columns, datasets.Sequence(datasets.Value("int64")))
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(features))
    if sliced:
        dataset = dataset.select(range(1, len(dataset)) if rows else [])
    if streaming:
        dataset = dataset.to_iterable_dataset()

    batching = {"batch_size": map_batch_size}
    if hasattr(data_utils, "pack_dataset"):  # New in trl 0.16.0.
        named = {"strategy": strategy} if strategy else {}
        dataset = data_utils.pack_dataset(dataset, max_length, map_kwargs=batching, **named)
    else:
        length = {"seq_length": max_length}
        dataset = dataset.map(data_utils.pack_examples, batched=True, fn_kwargs=length, **batching)
    if packed := list(dataset):
        record.add_collated(as_batch(packed))


def as_batch(packed: list[Row]) -> dict[str, Any]:
    """Pad the packed rows and mask each document's first label, as a collator would."""

    def padded(rows: list[Any], fill: int) -> Any:
        width = max(map(len, rows))
        return np.array([[*row, *[fill] * (width - len(row))] for row in rows], np.int64)

    batch = {
        "input_ids": padded([row["input_ids"] for row in packed], 0),
        "labels": padded([row["labels"] for row in packed], IGNORE),
        "attention_mask": padded([[1] * len(row["input_ids"]) for row in packed], 0),
    }
    positions = [
        row.get("position_ids") or [p for n in row.get("seq_lengths", ()) for p in range(n)]
        for row in packed
    ]
    if any(positions):
        batch["position_ids"] = padded(positions, 0)
        if batch["position_ids"].shape == batch["labels"].shape:
            batch["labels"][batch["position_ids"] == 0] = IGNORE
    return batch


class Pack(RecipeDriver):
    def __init__(self, job: Job) -> None:
        import datasets
        import trl.data_utils  # noqa: F401

        datasets.disable_progress_bars()
        # The first map imports much, which no case's deadline should have to cover.
        datasets.Dataset.from_list([{"a": 1}]).map(lambda row: row)
        self.strategies = packing_strategies()
        self.spec = TargetSpec(
            options=PackOptions.offered(strategy=tuple(self.strategies)),
            inputs=Inputs(empty_dataset=True),
            versions=versions("trl", "datasets", "pyarrow"),
            stand_ins=(COLLATOR,),
        )

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        chosen = PackOptions.of(self.spec.values(case))
        together = case.row_count <= chosen.map_batch_size
        policy = Policy(
            max_length=chosen.max_length, packs=together, **packing_policy(chosen.strategy)
        )
        arguments = vars(chosen) | {"strategy": self.strategies[chosen.strategy]}
        seen = Observation(policy=policy.declaring(case.declared))
        return seen, Recipe.of(pack, rows=plain_rows(case), **arguments)


TARGET = BuiltIn(
    name="trl.pack",
    summary="pack_dataset: each strategy, over map batches and streams",
    load=Pack,
    libraries=TRL_LIBRARIES,
)
