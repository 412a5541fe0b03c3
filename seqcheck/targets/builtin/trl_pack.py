"""TRL's `pack_dataset`, on its own."""

from typing import Any

import numpy as np

from seqcheck.core import options
from seqcheck.core.case import Case
from seqcheck.core.observation import Encoding, Observation, Snapshot
from seqcheck.core.options import Option, flag
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs, TargetSpec
from seqcheck.targets.driver import BuiltIn, Job, at_least, catching_crash, versions
from seqcheck.targets.hf import TRL_LIBRARIES
from seqcheck.targets.hf.trl_options import packing_policy, packing_strategies
from seqcheck.trace.rows import Row, token_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import IGNORE, PAD


class Pack:
    def __init__(self, job: Job) -> None:
        import datasets
        import trl.data_utils  # noqa: F401

        datasets.disable_progress_bars()
        datasets.Dataset.from_list([{"a": 1}]).map(lambda row: row)
        self.strategies = packing_strategies()
        self.spec = TargetSpec(
            options=(
                options.max_length(16, optional=False),
                Option("strategy", tuple(self.strategies)),
                Option("map_batch_size", (1000, 1, 2, 3), size=True),
                flag("streaming"),
                flag("sliced"),
            ),
            inputs=Inputs(empty_dataset=True),
            versions=versions("trl", "datasets", "pyarrow"),
        )

    def observe(self, case: Case, rank: int = 0) -> Observation:
        import datasets

        values: dict[str, Any] = self.spec.values(case)
        together = sum(row.copies for row in case.examples) <= values["map_batch_size"]
        policy = Policy(
            max_length=values["max_length"], packs=together, **packing_policy(values["strategy"])
        )
        seen = Observation(policy=policy.declaring(case.declared))
        rows = token_rows(Source(case, Encoding(), policy))
        # A slice shares its parent's Arrow buffers, at an offset.
        skipped = [{"input_ids": [PAD], "labels": [PAD]}] * values["sliced"]
        integers = datasets.Sequence(datasets.Value("int64"))
        columns = {name: [row[name] for row in skipped + rows] for name in ("input_ids", "labels")}
        dataset = datasets.Dataset.from_dict(
            columns, datasets.Features(dict.fromkeys(columns, integers))
        )
        if skipped:
            dataset = dataset.select(range(1, len(dataset)) if rows else [])
        with catching_crash(seen):
            packed = list(
                self._pack(
                    dataset.to_iterable_dataset() if values["streaming"] else dataset, values
                )
            )
        if not seen.crash and packed:
            seen.collated.append(_as_batch(packed))
        return seen

    def _pack(self, dataset: Any, values: dict[str, Any]) -> Any:
        from trl import data_utils

        length, how = values["max_length"], {"batch_size": values["map_batch_size"]}
        if not at_least("trl", "0.16.0"):
            return dataset.map(
                data_utils.pack_examples, batched=True, fn_kwargs={"seq_length": length}, **how
            )
        name = self.strategies[values["strategy"]]
        return data_utils.pack_dataset(
            dataset, length, map_kwargs=how, **({"strategy": name} if name else {})
        )


def _as_batch(packed: list[Row]) -> Snapshot:
    """Lay the bins side by side. Packing leaves it to the collator to mask each first label."""

    def grid(rows: list[Any], fill: int) -> Any:
        width = max(map(len, rows))
        return np.array([[*row, *[fill] * (width - len(row))] for row in rows], np.int64)

    batch = {
        "input_ids": grid([row["input_ids"] for row in packed], PAD),
        "labels": grid([row["labels"] for row in packed], IGNORE),
        "attention_mask": grid([[1] * len(row["input_ids"]) for row in packed], 0),
    }
    positions = [
        row.get("position_ids") or [p for n in row.get("seq_lengths", ()) for p in range(n)]
        for row in packed
    ]
    if any(positions):
        batch["position_ids"] = grid(positions, 0)
        if batch["position_ids"].shape == batch["labels"].shape:
            batch["labels"][batch["position_ids"] == 0] = IGNORE
    return Snapshot.of(batch)


TARGET = BuiltIn(
    name="trl.pack",
    summary="pack_dataset: each strategy, over map batches and streams",
    load=Pack,
    libraries=TRL_LIBRARIES,
)
