"""The files through which the observer reports to seqcheck."""

from __future__ import annotations

import os
import socket
from contextlib import suppress

INTACT = "intact"
"""The name of a file beside the events, which exists for as long as no event has been lost."""
PLANS = "plans.json"
"""The name of a file beside a rerun's events, which has each rank's plan."""
FIRST = "first"
UNREAD = "unread"
LAST = "last"
"""The moments of a process's snapshots: as torch has been imported, the latest before Python opens
a generated file, and the latest after that."""


def name_of(pid: int) -> str:
    """Return the name of a process's files. Several machines may share their folder."""
    return f"{socket.gethostname().replace('.', '_')}-{pid}"


def append(folder: str, suffix: str, text: str) -> None:
    """Add text to a file of this process's own."""
    try:
        with open(os.path.join(folder, f"{name_of(os.getpid())}.{suffix}"), "a") as file:
            file.write(text)
    except OSError:
        # Signal the loss by removing a file, which works even on a full disk.
        with suppress(OSError):
            os.remove(os.path.join(folder, INTACT))
