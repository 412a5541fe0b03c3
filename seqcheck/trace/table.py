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
    """At most COLUMNS columns that include the given one."""
    first = max(0, min(column - COLUMNS // 2, width - COLUMNS))
    return range(first, min(width, first + COLUMNS))


def at_cell(
    batch: TracedBatch, cell: int | np.integer, wrong: Shown = "token", **extra: Array
) -> tuple[Line, ...]:
    """The row around a cell. `extra` adds lines, of one value for each cell."""
    row, column = divmod(int(cell), batch.width)
    columns = window(batch.width, column)
    cells = [row * batch.width + c for c in columns]
    fields, name_of = batch.fields, batch.source.name_of
    lines = {"column": [str(c) for c in columns], "token": [batch.name(c) for c in cells]}
    for label, grid in (("mask", fields.mask), ("position", fields.positions)):
        if grid is not None:
            lines[label] = [str(grid[row, c]) for c in columns]
    if fields.predicts is not None and wrong in ("token", "predicts"):
        lines["predicts"] = [name_of(int(batch.predicts[c])) for c in cells]
    if wrong == "predicts":
        lines["expected"] = [name_of(int(batch.expected[c])) for c in cells]
    for label, values in extra.items():
        lines[label] = [str(values[c]) if batch.real[c] else "-" for c in cells]
    last = list(lines)[-1]
    marks = (columns.index(column),)
    return tuple(
        Line(label=label, cells=tuple(texts), marks=marks if label == last else ())
        for label, texts in lines.items()
    )


def of_sequence(source: Source, sequence: Sequence, seen: Array, origin: int) -> tuple[Line, ...]:
    """A sequence's tokens around one of them, with how often each was seen and should be."""
    offsets = window(sequence.stop - sequence.start, origin - sequence.start)
    origins = [sequence.start + offset for offset in offsets]
    return (
        Line(label="offset", cells=tuple(map(str, offsets))),
        Line(label="token", cells=tuple(source.name_at(o) for o in origins)),
        Line(label="times seen", cells=tuple(str(seen[o]) for o in origins)),
        Line(
            label="expected",
            cells=tuple(str(int(source.kept[o])) for o in origins),
            marks=(origins.index(origin),),
        ),
    )


def lines(columns: Mapping[str, Iterable[object]], marks: Iterable[int] = ()) -> tuple[Line, ...]:
    """Return a table with a line for each label. `marks` are the wrong cells of the last line."""
    *table, last = (Line(label=name, cells=tuple(map(str, each))) for name, each in columns.items())
    return *table, replace(last, marks=tuple(marks))
