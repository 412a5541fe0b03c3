"""Calls a collate function on a case's rows, in the ways that the neutral options ask for.

`in_container` and `call_after_others` are plain functions, which recipes use too.
"""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np

from seqcheck.core.case import Case, Example, Value
from seqcheck.core.errors import CannotCheck
from seqcheck.core.observation import Observation
from seqcheck.core.options import CONTAINER, EXTRA_KEY, PAD_TOKEN_ID, REUSED
from seqcheck.targets.driver import catching_crash
from seqcheck.targets.recipe import Record, Recording, Snapshots
from seqcheck.trace.rows import Row
from seqcheck.trace.vocabulary import PAD

Collate = Callable[[list[Row]], Any]
RowsOf = Callable[[Case], list[Row]]


def pad_id(values: Mapping[str, Value], eos_token_id: int) -> int:
    """Return the pad id that the options ask for. The value "eos" means the EOS id."""
    pad = values.get(PAD_TOKEN_ID.name, PAD)
    return pad if isinstance(pad, int) else eos_token_id


def observe_call(
    observation: Observation,
    case: Case,
    build: Callable[[], Collate],
    rows_of: RowsOf,
    snapshots: Snapshots | None = None,
    container: str = "list",
) -> Observation:
    """Build the collator and record what it returns for the case's rows."""
    with catching_crash(observation, building=True):
        collate = build()
    if observation.crash:
        return observation
    container = str(case.options.get(CONTAINER.name, container))
    if container == "tensor" and find_spec("torch") is None:
        raise CannotCheck("Tensor rows need torch. Install it, or --set container=list.")
    record = Recording(observation, snapshots)

    def fresh() -> list[Row]:
        return in_container(with_extra_key(case, rows_of(case)), container)

    if case.options.get(REUSED.name):
        others = [in_container(rows, container) for rows in other_batches(case, rows_of)]
        with catching_crash(observation):
            call_after_others(record, collate, fresh, others)
        observation.side_effect = record.side_effect
    else:
        rows = fresh()  # Making the rows does not count against the deadline.
        with catching_crash(observation):
            record.add_collated(collate(rows))
    return observation


def with_extra_key(case: Case, rows: list[Row]) -> list[Row]:
    """Return the rows, with a key that no collator needs if the case's `extra_key` asks for one."""
    if case.options.get(EXTRA_KEY.name):
        return [row | {"example_id": index} for index, row in enumerate(rows)]
    return rows


def other_batches(case: Case, rows_of: RowsOf) -> list[list[Row]]:
    """Return the rows of each of the `earlier_cases`."""
    return [with_extra_key(other, rows_of(other)) for other in earlier_cases(case)]


def earlier_cases(case: Case) -> list[Case]:
    """Return the cases that a reused collator is called on before this one.

    The first is a larger batch. The others are batches that a cache keyed by shape would mistake
    for the case's, and the last has exactly the case's shape, with other ids.
    """
    longest = max((row.length for row in case.examples), default=0)
    rejected = 1 if case.kind == "preference" else 0
    longer = Example(prompt=2, completion=longest + 1, rejected=rejected)
    level = Example(prompt=1, completion=max(longest - 1, 1), rejected=rejected)
    rows = case.examples
    shapes = ((longer, *rows), (level,) * len(rows), rows[::-1], rows)
    once = case.without(REUSED.name)
    return [replace(once, examples=examples) for examples in shapes]


def in_container(rows: list[Row], container: str) -> list[Row]:
    """Return the rows with lists, NumPy arrays or tensors as their values."""
    if container == "list":
        return rows

    def convert(values: list[int]) -> Any:
        array = np.array(values, np.int64)
        if container == "numpy":
            return array
        import torch

        return torch.from_numpy(array)

    return [{k: convert(v) if isinstance(v, list) else v for k, v in row.items()} for row in rows]


def call_after_others(
    record: Record, collate: Collate, fresh: Callable[[], list[Row]], others: list[list[Row]]
) -> None:
    """Record the batch of `fresh()` rows, from a collator that is called before and after it.

    Also record whether the call changed its rows, and the batch as it is after the later call.
    """

    def call_and_ignore(batch: list[Row]) -> None:
        with suppress(Exception, SystemExit):  # Only the recorded call is judged.
            collate(copy.deepcopy(batch))

    for other in others:
        call_and_ignore(other)
    given = fresh()
    batch = collate(given)
    record.add_collated(batch)
    if change := input_change(given, fresh()):
        record.side_effect = f"The call changed its input: {change}."
    call_and_ignore(others[-1])
    record.add_collated_later(batch)


def input_change(rows: list[Row], before: list[Row]) -> str | None:
    """Describe the first difference between the rows and an earlier copy, or return None."""
    if len(rows) != len(before):
        return f"it was given {len(before)} rows, and left {len(rows)}"
    for index, (row, old) in enumerate(zip(rows, before, strict=True)):
        for key in {**old, **row}:
            if key not in row or key not in old or not np.array_equal(row[key], old[key]):
                return f"{key!r} of row {index} is not what it was"
    return None
