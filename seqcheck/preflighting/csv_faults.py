"""Finds the ways in which `datasets` loads a CSV file wrongly, and raises no error.

Each function returns the cause and the remedy, or "". `wanted` are the columns that the trainer
can use, and `load` repeats the call of `load_dataset` with more options.
"""

import csv
import re
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from datasets.exceptions import DatasetGenerationError

from seqcheck.core.user_text import quoted
from seqcheck.preflighting.record_formats import LIST_COLUMNS, LONGEST_RECORD

FIRST_ROWS = 20
"""The records among which a header that is not on the first line is looked for."""
_SEPARATORS = {";": "a semicolon", "\t": "a tab", "|": "a bar"}


def in_header(dataset: Any, wanted: set[str]) -> str:
    """Say why the columns are not those that the file's author meant."""
    names = dataset.column_names
    for name in names:
        if name != name.strip() and name.strip() in wanted:
            return f"The column {name.strip()!r} has spaces around its name. Delete them."
        if name.endswith(".1") and name[:-2] in wanted.intersection(names):
            return f"The header has the column {name[:-2]!r} twice. Delete or rename one."
    if not wanted.isdisjoint(names):
        return ""
    if names[0].startswith("sep="):
        return "Its first line, Excel's sep=, is read as the header. Delete it, and use commas."
    for separator, called in _SEPARATORS.items():
        if _any_wanted(names[0].split(separator), wanted):
            return f"Its separator is {called}, and TRL splits only at commas. Save it with commas."
    for row in islice(dataset, FIRST_ROWS):
        cells = (part for cell in row.values() for part in re.split("[;\t|]", str(cell)))
        if _any_wanted(cells, wanted):
            return "A title row is read as its header. Delete all that stands above the header."
    return ""


def in_first_record(dataset: Any, wanted: set[str]) -> str:
    """Say why the cells of every record are misread."""
    first = dataset[0]
    # pandas takes the cells that the header has no name for, from the left, as an index.
    if isinstance(first.get("__index_level_0__"), str):
        return (
            "Its first record has more cells than its header, so every cell is read into the "
            "wrong column. Put each cell that holds a comma in quotes, and end no line in a comma."
        )
    for name in sorted(LIST_COLUMNS & wanted & first.keys()):
        if isinstance(first[name], str):
            return f"Its {name} cells are read as text, since CSV has no lists. Save it as JSONL."
    return ""


def in_text(dataset: Any, wanted: set[str], load: Callable[..., Any]) -> str:
    """Say which text is changed, compared with a load that guesses no type and mends no quote."""
    limit = csv.field_size_limit(LONGEST_RECORD)
    try:
        literal = load(converters=dict.fromkeys(dataset.column_names, str), engine="python")
    except DatasetGenerationError as error:
        if "expected after" not in str(error.__cause__):
            return ""  # Those options do not suit this file. TRL does not use them.
        return (
            "A cell goes on after its closing quote, so quotes are dropped or records are merged. "
            "Put each cell that holds a quote in quotes, and double the quotes inside it."
        )
    finally:
        csv.field_size_limit(limit)
    # Types are guessed anew for each 10,000 records, so a column of text may lose the 0s of 007.
    names = sorted(wanted.intersection(dataset.column_names))
    rows = zip(dataset.select_columns(names), literal.select_columns(names), strict=False)
    for number, (read, written) in enumerate(rows, start=1):
        for name in names:
            if isinstance(read[name], str) and read[name] != written[name]:
                return (
                    f"The {name} of record {number:,} is {quoted(written[name])}, and is read as "
                    f"{quoted(read[name])}. Save it as JSONL."
                )
    return ""


def _any_wanted(cells: Iterable[str], wanted: set[str]) -> bool:
    return any(cell.strip(' "') in wanted for cell in cells)
