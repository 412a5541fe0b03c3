"""The records in the forms that `{data:FORM}` names."""

import json
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from seqcheck.core.errors import CannotCheck
from seqcheck.core.observation import Array

Records = list[dict[str, Any]]
Documents = list[Array]
"""Each record's ids, with its EOS."""
OF_TEXT = ("txt", "bin", "megatron")
"""The forms that hold only each record's text, and cannot tell a prompt from a completion."""


def _write_jsonl(path: Path, records: Records, _: Documents) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def _write_json(path: Path, records: Records, _: Documents) -> None:
    path.write_text(json.dumps(records))


def _write_parquet(path: Path, records: Records, _: Documents) -> None:
    try:
        import pyarrow.parquet
    except ImportError:
        raise CannotCheck("{data:parquet} needs pyarrow: pip install pyarrow") from None
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)


def _write_txt(path: Path, records: Records, _: Documents) -> None:
    path.write_text("".join(record["text"] + "\n" for record in records))


def _write_bin(path: Path, _: Records, documents: Documents) -> None:
    ids = np.concatenate(documents)
    if ids.max() >= 1 << 16:
        raise CannotCheck("So many records have ids that uint16 cannot hold. Set fewer records.")
    ids.astype("<u2").tofile(path)


def _write_megatron(prefix: Path, _: Records, documents: Documents) -> None:
    """Write version 1 of Megatron's indexed dataset, in int32, with one sequence a document."""
    np.concatenate(documents).astype("<i4").tofile(prefix.with_suffix(".bin"))
    count = len(documents)
    lengths = np.array([len(ids) for ids in documents], "<i4")
    byte_offsets = (4 * (lengths.cumsum() - lengths)).astype("<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, count, count + 1)
    tables = (lengths, byte_offsets, np.arange(count + 1, dtype="<i8"))
    prefix.with_suffix(".idx").write_bytes(header + b"".join(each.tobytes() for each in tables))


WRITERS: dict[str, Callable[[Path, Records, Documents], None]] = {
    "jsonl": _write_jsonl,
    "json": _write_json,
    "parquet": _write_parquet,
    "txt": _write_txt,
    "bin": _write_bin,
    "megatron": _write_megatron,
}
