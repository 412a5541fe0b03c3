"""Token tables: the few columns around a fault, as plain data."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Literal

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.core.result import Line
from seqcheck.trace.source import Sequence, Source
from seqcheck.trace.traced import TracedBatch

COLUMNS = 12
Shown = Literal["token", "predicts", "mask", "position"]
"""The field at fault, which decides the lines of a table."""


def window(width: int, column: int) -> range:
    """Return at most COLUMNS columns that include the given one."""
    first = max(0, min(column - COLUMNS // 2, width - COLUMNS))
    return range(first, min(width, first + COLUMNS))


def at_cell(
    batch: TracedBatch, cell: int | np.integer, wrong: Shown = "token", **extra: Array
) -> tuple[Line, ...]:
    """Return a table of the row around a cell. `extra` adds lines, of a value for each cell."""
    row, column = divmod(int(cell), batch.width)
    columns = window(batch.width, column)
    cells = [row * batch.width + c for c in columns]
    fields = batch.fields
    name_of = batch.source.name_of
    table: dict[str, Iterable[object]] = {"column": columns, "token": map(batch.name, cells)}
    for label, grid in (("mask", fields.mask), ("position", fields.positions)):
        if grid is not None:
            table[label] = grid[row, columns]
    if batch.has_targets and wrong in ("token", "predicts"):
        table["predicts"] = map(name_of, batch.predicts[cells])
    if wrong == "predicts":
        table["expected"] = map(name_of, batch.expected[cells])
    for label, values in extra.items():
        table[label] = [values[c] if batch.real[c] else "-" for c in cells]
    return lines(table, [columns.index(column)])


def of_sequence(source: Source, sequence: Sequence, seen: Array, origin: int) -> tuple[Line, ...]:
    """Return a table of the tokens around an origin, with their seen and expected counts."""
    offsets = window(sequence.stop - sequence.start, origin - sequence.start)
    origins = [sequence.start + offset for offset in offsets]
    table: dict[str, Iterable[object]] = {
        "offset": offsets,
        "token": map(source.name_at, origins),
        "times seen": seen[origins],
        "expected": source.kept[origins].astype(int),
    }
    return lines(table, [origins.index(origin)])


def lines(columns: Mapping[str, Iterable[object]], marks: Iterable[int] = ()) -> tuple[Line, ...]:
    """Return a table with a line for each label. `marks` are the wrong cells of the last line."""
    *table, last = (Line(label=name, cells=tuple(map(str, each))) for name, each in columns.items())
    return *table, replace(last, marks=tuple(marks))
