"""A list of rows in the other forms that the reference takes: columns, and Arrow."""

from importlib.util import find_spec
from typing import Any

import numpy as np

from seqcheck.trace.rows import Row

ARROW = ("arrow", "arrow_slice", "arrow_chunks", "arrow_fixed_size")
FORMS = ("rows", "rows", "rows", "columns", *(ARROW if find_spec("pyarrow") else ()))


def in_form(rows: list[Row], form: str) -> Any:
    if form == "rows" or not rows:
        return rows
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    if form == "columns":
        return columns
    import pyarrow as pa

    arrays = {key: _arrow(cells, form) for key, cells in columns.items()}
    if form == "arrow_slice":
        return pa.RecordBatch.from_pydict(arrays)
    table = pa.table(arrays)
    return pa.concat_tables([table[:1], table[1:]]) if form == "arrow_chunks" else table


def _arrow(cells: list[Any], form: str) -> Any:
    import pyarrow as pa

    if not hasattr(cells[0], "__len__"):
        return pa.array(cells)
    lists = [np.asarray(cell).tolist() for cell in cells]
    if form == "arrow_fixed_size" and lists[0] and len({*map(len, lists)}) == 1:
        return pa.array(lists, pa.list_(pa.int64(), len(lists[0])))
    # A slice shares its parent's values, with whatever lies outside it.
    outside = [[0, None if len(lists) % 2 else 0]] if form == "arrow_slice" else []
    return pa.array(outside + lists, pa.list_(pa.int32()))[len(outside) :]
