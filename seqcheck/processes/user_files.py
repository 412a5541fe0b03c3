"""Lists the user's own files that a fork server and its ranks run, for `--resume` to compare."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from seqcheck.targets.user.libraries import file_digest, is_users

_LIST = "user-files.jsonl"


def start_listing(scratch: Path) -> None:
    """Record each of the user's files that this process or its forks run from now on.

    A file is recorded before it runs, so even if it does not compile, or never returns.
    """
    listing = str(scratch / _LIST)
    seen = set()

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in {"exec", "compile", "import"}:
            return
        # `import` names a file only for an extension module.
        file = getattr(arguments[0], "co_filename", None) if event == "exec" else arguments[1]
        if isinstance(file, str) and file not in seen:
            seen.add(file)
            if is_users(file):
                with suppress(OSError), open(listing, "a", encoding="ascii") as lines:
                    lines.write(json.dumps([os.path.abspath(file), file_digest(file)]) + "\n")

    sys.addaudithook(audit)


def listed(scratch: Path) -> dict[str, str]:
    """Return each file, with the digest that it had when it was first run."""
    with suppress(OSError, ValueError):
        return dict(map(json.loads, reversed((scratch / _LIST).read_bytes().splitlines())))
    return {}


def forget(scratch: Path) -> None:
    (scratch / _LIST).unlink(missing_ok=True)
