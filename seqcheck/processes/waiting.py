"""How long the controller waits for another process, and what it says meanwhile."""

import time
from collections.abc import Callable

LEAST_IMPORT_SECONDS = 60.0
FIRST_NOTICE_SECONDS = 5


def import_limit(deadline: float) -> float:
    """The seconds that imports may take. A short deadline must leave time to import torch."""
    return max(LEAST_IMPORT_SECONDS, 5 * deadline)


class Waiting:
    def __init__(self, what: str, announce: Callable[[str], None]) -> None:
        self._what, self._announce = what, announce
        self._began, self._notice = time.monotonic(), FIRST_NOTICE_SECONDS

    def seconds(self) -> float:
        """The time so far, which is announced whenever it has doubled."""
        waited = time.monotonic() - self._began
        if waited > self._notice:
            self._announce(f"still waiting for {self._what}, {self._notice} s")
            self._notice *= 2
        return waited
