"""Tells whether a large hole in a file is free."""

import os
import tempfile
from typing import BinaryIO

SMALL_HOLE = 1 << 22


def holes_are_free(size: int) -> bool:
    """Return whether a temporary file can start with a hole of so many bytes that takes no room."""
    try:
        with tempfile.TemporaryFile(buffering=0) as file:
            return stays_sparse(file, size)
    except OSError:  # A limit on the size of a file.
        return False


def stays_sparse(file: BinaryIO, size: int) -> bool:
    # The small hole comes first, so a file system that fills holes writes only that.
    for hole in (SMALL_HOLE, size):
        file.seek(hole)
        file.write(b"\1")
        if os.fstat(file.fileno()).st_blocks * 512 >= SMALL_HOLE:
            return False
    return True
