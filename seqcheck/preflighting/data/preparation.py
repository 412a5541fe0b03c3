"""Lets a real trainer prepare a dataset, and tracks what becomes of each record."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch
from uuid import uuid4

import datasets
import numpy as np

from seqcheck.core.case import Value

RECORD = "seqcheck_record"
"""A column that carries each record's index through the trainer's maps and filters."""
RECORDS_FOR_A_PROCESS = 10_000
"""Each of the trainer's maps starts its processes anew, and sends each of them the tokenizer."""

Build = Callable[[Any, Mapping[str, Value]], Any]
"""Takes a dataset and changes to the config, and returns a trainer that has prepared it."""


@dataclass(frozen=True)
class Prepared:
    trainer: Any
    records: int
    uncut: Any
    """The records as tokens, before the trainer cut, dropped or packed any. None if not known."""
    numbers: Any
    """The record behind each row of the trainer's dataset. None if rows hold several."""


def prepare(build: Build, dataset: Any, changes: Mapping[str, Value]) -> Prepared:
    """Let the trainer prepare the dataset once, and keep the records as tokens from before any
    cut.
    """
    stages = [_numbered(dataset)]
    real_map = datasets.Dataset.map

    def noted(self: Any, *args: Any, **options: Any) -> Any:
        # Nothing is cached, and hashing a tokenizer for the cache's sake takes seconds.
        options["new_fingerprint"] = options.get("new_fingerprint") or uuid4().hex
        stages.append(real_map(self, *args, **options))
        return stages[-1]

    with patch.object(datasets.Dataset, "map", noted):
        trainer = build(stages[0], changes)
    tokenised = [s for s in stages if RECORD in s.column_names and _has_tokens(s)]
    # Newer releases turn masks into labels in a step of its own, before they cut.
    labelled = [stage for stage in tokenised if "labels" in stage.column_names]
    final = trainer.train_dataset
    numbers = None
    if RECORD in final.column_names:
        # After a filter each row is fetched as a table of its own: 600 MB for a million at once.
        tables = final.select_columns(RECORD).with_format("arrow").iter(1000)
        pieces = [table.column(RECORD).to_numpy() for table in tables]
        numbers = np.concatenate([np.empty(0, np.int32), *pieces])
    return Prepared(trainer, len(dataset), next(iter(labelled + tokenised), None), numbers)


def processes(records: int, most: int | None = None) -> int | None:
    """Return the number of processes that prepare so many records, or None for this one alone."""
    count = min(records // RECORDS_FOR_A_PROCESS, cores(), most or records)
    return count if count > 1 else None


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2


def as_prepared(trainer: Any) -> Prepared:
    """Describe a trainer whose original records are gone. The rows of its dataset stand for
    them.
    """
    dataset = trainer.train_dataset
    readable = (
        isinstance(dataset, datasets.Dataset)
        and dataset.format["type"] != "custom"
        and _has_tokens(dataset)
    )
    uncut = _numbered(dataset.with_format(None)) if readable else None
    return Prepared(trainer, len(dataset), uncut, np.arange(len(dataset), dtype=np.int32))


def _numbered(dataset: Any) -> Any:
    numbers = np.arange(len(dataset), dtype=np.int32)
    return dataset.add_column(RECORD, numbers, new_fingerprint=uuid4().hex)


def _has_tokens(dataset: Any) -> bool:
    return not {"input_ids", "prompt_ids", "chosen_ids"}.isdisjoint(dataset.column_names)
