"""Finds the ways in which `datasets` loads a CSV file wrongly, and raises no error.

Each function returns the cause and the remedy, or "". `wanted` are the columns that the trainer
can use, and `load` repeats the call of `load_dataset` with more options, and gives a stream.
"""

import csv
import re
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from seqcheck.core.user_text import quoted
from seqcheck.preflighting.data.record_formats import LIST_COLUMNS, LONGEST_RECORD

FIRST_ROWS = 20
"""The records among which a header that is not on the first line is looked for."""
_SEPARATORS = {";": "a semicolon", "\t": "a tab", "|": "a bar"}
_INDEX = "__index_level_0__"
_SHIFTED = (
    "Its first record has more cells than its header, so every cell is read into the wrong column. "
    "Put each cell that holds a comma in quotes, and end no line in a comma."
)


def in_header(dataset: Any, wanted: set[str]) -> str:
    """Say why the columns are not those that the file's author meant."""
    names = dataset.column_names
    for name in names:
        if name != name.strip() and name.strip() in wanted:
            return f"The column {name.strip()!r} has spaces around its name. Delete them."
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


def in_lists(dataset: Any, wanted: set[str]) -> str:
    """Say which column should hold lists, and is read as text."""
    first = dataset[0]
    for name in sorted(LIST_COLUMNS & wanted & first.keys()):
        if isinstance(first[name], str):
            return f"Its {name} cells are read as text, since CSV has no lists. Save it as JSONL."
    return ""


def in_text(dataset: Any, wanted: set[str], load: Callable[..., Any]) -> str:
    """Say which text is changed, compared with a load that guesses nothing and mends no quote."""
    names = dataset.column_names
    used = sorted(wanted.intersection(names))
    limit = csv.field_size_limit(LONGEST_RECORD)
    try:
        literal = load(converters=dict.fromkeys(names, str), engine="python", index_col=False)
        return _repeated_column(names, used, load) or _difference(dataset, literal, used)
    except (ValueError, TypeError, NotImplementedError) as error:
        if "expected after" not in str(error):
            return ""  # Those options do not suit this file. TRL does not use them.
        return (
            "A cell goes on after its closing quote, so quotes are dropped or records are merged. "
            "Put each cell that holds a quote in quotes, and double the quotes inside it."
        )
    finally:
        csv.field_size_limit(limit)


def _repeated_column(names: list[str], used: list[str], load: Callable[..., Any]) -> str:
    for name in used:
        if f"{name}.1" in names:  # That is what pandas calls a second column of the name.
            header = next(iter(load(names=names, nrows=1)))
            if header[f"{name}.1"] == name:
                return f"The header has the column {name!r} twice. Delete or rename one."
    return ""


def _difference(dataset: Any, literal: Any, used: list[str]) -> str:
    # pandas takes the cells that the header has no name for, from the left, as an index. That
    # shows as a further column, unless those cells count up evenly.
    if _INDEX in dataset.column_names and _INDEX not in next(iter(literal)):
        return _SHIFTED
    if not used:
        return ""
    written_rows = iter(literal)
    for number, read in enumerate(dataset.select_columns(used), start=1):
        if None in read.values():
            return ""  # The check of each record reports that.
        if dataset.num_columns == 1 and str(read[used[0]]).isspace():
            continue  # The literal load passes over such a line.
        written = next(written_rows, read)
        for name in used:
            if not isinstance(read[name], str) or read[name] == written[name]:
                continue
            if number == 1:
                return _SHIFTED
            # Types are guessed anew for each 10,000 records, so text may lose the 0s of 007.
            return (
                f"The {name} of record {number:,} is {quoted(written[name])}, and is read as "
                f"{quoted(read[name])}. Save it as JSONL."
            )
    return ""


def _any_wanted(cells: Iterable[str], wanted: set[str]) -> bool:
    return any(cell.strip(' "') in wanted for cell in cells)
