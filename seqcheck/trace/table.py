"""Token tables: the few columns around a fault, as plain data."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from seqcheck.core.result import Line

COLUMNS = 12
Columns = dict[str, Iterable[object]]
"""For each line of a table, its label and its cells."""


def window(width: int, column: int) -> range:
    """Return at most COLUMNS columns that include the given one."""
    first = max(0, min(column - COLUMNS // 2, width - COLUMNS))
    return range(first, min(width, first + COLUMNS))


def lines(columns: Mapping[str, Iterable[object]], marks: Iterable[int] = ()) -> tuple[Line, ...]:
    """Return a table with a line for each label. `marks` are the wrong cells of the last line."""
    *table, last = (Line(label=name, cells=tuple(map(str, each))) for name, each in columns.items())
    return *table, replace(last, marks=tuple(marks))
