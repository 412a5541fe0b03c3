"""Calls a collate function on a case's rows, in the ways that the neutral options ask for."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from seqcheck.core.case import Case, Example, Value
from seqcheck.core.errors import CannotCheck
from seqcheck.core.observation import Observation, Snapshot
from seqcheck.core.options import CONTAINER, EXTRA_KEY, PAD_TOKEN_ID, REUSED
from seqcheck.targets.driver import catching_crash
from seqcheck.trace.rows import Row
from seqcheck.trace.vocabulary import PAD

Collate = Callable[[list[Row]], Any]
CALL_OPTIONS = (CONTAINER, EXTRA_KEY, REUSED)


def pad_id(values: Mapping[str, Value], eos_token_id: int) -> int:
    pad = values.get(PAD_TOKEN_ID.name, PAD)
    return pad if isinstance(pad, int) else eos_token_id


def observe_call(
    observation: Observation,
    case: Case,
    build: Callable[[], Collate],
    rows_of: Callable[[Case], list[Row]],
    snapshot: Callable[[Any], Snapshot] = Snapshot.of,
) -> Observation:
    """Build the collator and record what it returns for the case's rows."""
    with catching_crash(observation, building=True):
        collate = build()
    if observation.crash:
        return observation
    rows = _dressed(rows_of(case), case)
    if not case.options.get(REUSED.name):
        with catching_crash(observation):
            observation.collated.append(snapshot(collate(rows)))
        return observation

    alike = case.without(REUSED.name)
    longest = max((row.length for row in case.examples), default=0)
    longer = Example(
        prompt=2, completion=longest + 1, rejected=1 if case.kind == "preference" else 0
    )
    level = Example(prompt=1, completion=max(longest - 1, 1), rejected=longer.rejected)
    # A larger batch, then batches that a cache keyed by shape would take for this one.
    shapes = (
        (longer, *case.examples),
        (level,) * len(case.examples),
        case.examples[::-1],
        case.examples,
    )

    def disturb(*shapes: tuple[Example, ...]) -> None:
        # A crash on these other rows is another case's finding.
        for examples in shapes:
            with catching_crash(Observation()):
                collate(_dressed(rows_of(replace(alike, examples=examples)), case))

    disturb(*shapes)
    with catching_crash(observation):
        output = collate(rows)
        observation.collated.append(snapshot(output))
        observation.side_effect = _changed(rows, _dressed(rows_of(case), case))
        disturb(shapes[-1])
        if not snapshot(output).same_as(observation.collated[0]):
            observation.side_effect = (
                "A later call overwrote the batch that an earlier one returned."
            )
    return observation


def _dressed(rows: list[Row], case: Case) -> list[Row]:
    container = case.options.get(CONTAINER.name, "list")
    if container != "list":
        rows = [
            {k: _contained(v, container) if isinstance(v, list) else v for k, v in row.items()}
            for row in rows
        ]
    if case.options.get(EXTRA_KEY.name):
        rows = [row | {"example_id": index} for index, row in enumerate(rows)]
    return rows


def _contained(values: list[int], container: Value) -> Any:
    array = np.array(values, np.int64)
    if container == "numpy":
        return array
    try:
        import torch
    except ImportError:
        raise CannotCheck("Tensor rows need torch. Install it, or --set container=list.") from None
    return torch.from_numpy(array)


def _changed(rows: list[Row], pristine: list[Row]) -> str | None:
    if len(rows) != len(pristine):
        return (
            f"The call changed its input: it was given {len(pristine)} rows, and left {len(rows)}."
        )
    for index, (row, before) in enumerate(zip(rows, pristine, strict=True)):
        for key in {**before, **row}:
            if key not in row or key not in before or not np.array_equal(row[key], before[key]):
                return f"The call changed its input: {key!r} of row {index} is not what it was."
    return None
