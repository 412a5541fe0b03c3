"""Times a case or an import, and says that seqcheck is still waiting when it is slow."""

import time
from collections.abc import Callable

LEAST_IMPORT_SECONDS = 60.0
FIRST_NOTICE_SECONDS = 5


def import_limit(deadline: float) -> float:
    """The seconds that imports may take. A short deadline must leave time to import torch."""
    return max(LEAST_IMPORT_SECONDS, 5 * deadline)


class Clock:
    def __init__(self, limit: float, what: str, announce: Callable[[str], None]) -> None:
        self._limit, self._what, self._announce = limit, what, announce
        self._began, self._notice = time.monotonic(), FIRST_NOTICE_SECONDS
        self._pauses, self._paused_at = 0, 0.0
        self.restart()

    def restart(self) -> None:
        self._end = time.monotonic() + self._limit
        self._end_with_imports = self._end + import_limit(self._limit)

    def end_within(self, seconds: float) -> None:
        self._end_with_imports = min(self._end_with_imports, time.monotonic() + seconds)

    def pause(self) -> None:
        """Stop counting until each pause has been resumed, or the limit for imports is reached."""
        if not self._pauses:
            self._paused_at = time.monotonic()
        self._pauses += 1

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses:
            self._end += time.monotonic() - self._paused_at

    def expired(self) -> bool:
        now = time.monotonic()
        if now - self._began > self._notice:
            self._announce(f"still waiting for {self._what}, {self._notice} s")
            self._notice *= 2
        counted = self._paused_at if self._pauses else now
        return counted > self._end or now > self._end_with_imports
