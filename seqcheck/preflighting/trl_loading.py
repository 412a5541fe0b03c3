"""Warns of files that preflight can read, but that TRL would stop on or misread."""

from pathlib import Path
from typing import Any

import datasets

from seqcheck.core.result import Result
from seqcheck.preflighting import data_files
from seqcheck.preflighting.record_formats import Form, described

_REMEDY = (
    "The other results are for the records as preflight read them. Save those as JSONL in UTF-8, "
    "and name that file in the config: `datasets: [{path: json, data_files: FILE}]`."
)


def load(cache: Path, columns: Any, split: str = "train", **call: Any) -> Any:
    """What TRL gets from `load_dataset`: a dataset, or the exception that stops it."""
    try:
        dataset = datasets.load_dataset(**call, split=split, cache_dir=str(cache))
        return dataset.select_columns(columns) if columns else dataset
    except Exception as error:
        return error


def compare(loaded: Any, name: str, count: int, form: Form, texts: list[Path]) -> Result | None:
    """A warning, unless `loaded` holds the `count` records that preflight read from `name`."""
    if isinstance(loaded, Exception):
        lines = [f"TRL would stop on {name}.", one_line(loaded)]
        # The library's errors do not name these two causes.
        for path in texts[:3]:
            if "[" in path.name:
                lines.append(f"The brackets in {path.name} may be read as a pattern. Rename it.")
            with data_files.opened(path) as text:
                if not text.encoding.startswith("utf-8"):
                    lines.append(f"{path.name} is saved as {text.encoding.upper()}.")
        return _warning("file not loaded", *lines, _REMEDY)
    if difference := _difference(loaded, count, form, texts):
        return _warning("file misread", f"TRL would misread {name}.", difference, _REMEDY)
    return None


def _difference(loaded: Any, count: int, form: Form, texts: list[Path]) -> str:
    if missing := [name for name in form.types if name not in loaded.column_names]:
        return f"It finds no column {missing[0]!r}, only {loaded.column_names!r:.100}."
    if len(loaded) != count:
        return f"It finds {len(loaded):,} records, and preflight finds {count:,}."
    # JSON and Parquet state their types. In CSV they are guessed: 007 becomes 7, and NA null.
    if loaded.builder_name != "csv":
        return ""
    rows = (row for batch in loaded.with_format("arrow").iter(1000) for row in batch.to_pylist())
    records = ((path, *numbered) for path in texts for numbered in data_files.records(path))
    for (path, line, record), row in zip(records, rows, strict=False):
        for name in form.types:
            if row[name] != record[name]:
                return (
                    f"On line {line} of {path.name}, the {name} is {described(record[name])}. "
                    f"TRL gets {described(row[name])}."
                )
    return ""


def config_warnings(path: Path) -> list[Result]:
    """TRL opens its config as plain text, so the UTF-16 that PowerShell writes stops it."""
    try:
        path.read_text(encoding="utf-8")
    except UnicodeError:
        return [_warning("config not loaded", f"TRL would stop on {path}. Save it as UTF-8.")]
    return []


def one_line(error: BaseException) -> str:
    """`datasets` wraps the error that names the cause in one that does not."""
    error = error.__cause__ or error
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _warning(cause: str, *lines: str) -> Result:
    message = "\n".join(lines)
    return Result(target="data", rule="no-crash", status="warned", cause=cause, message=message)
