"""Runs a target in the controller's own process, which is fastest if it needs no isolation."""

import io
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.observation import Observation
from seqcheck.targets.driver import Driver


class Local:
    launcher = backend = None
    device = "cpu"

    def __init__(self, driver: Driver, deadline: float) -> None:
        self.driver, self.spec, self.deadline = driver, driver.spec, deadline

    def run(self, case: Case) -> list[Observation]:
        with quiet_with_deadline(self.deadline):
            return [self.driver.observe(case, rank) for rank in range(case.layout.world_size)]

    def stop(self) -> None:
        """There is no process to end."""


class _Discard(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)


@contextmanager
def quiet_with_deadline(deadline: float) -> Iterator[None]:
    """Keep the target's prints and warnings out of the report, and interrupt it if it hangs."""

    def interrupt(*_: Any) -> None:
        raise TimeoutError(
            f"still running after {deadline:g} s. If it is merely slow, raise --deadline"
        )

    timed = hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
    if timed:
        began, handler = time.monotonic(), signal.signal(signal.SIGALRM, interrupt)
        left, _ = signal.setitimer(signal.ITIMER_REAL, deadline, deadline)
    try:
        with redirect_stdout(_Discard()), redirect_stderr(_Discard()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        if timed:
            # A timer that was running, such as pytest-timeout's, goes on from where it would be.
            signal.setitimer(
                signal.ITIMER_REAL, left and max(left - time.monotonic() + began, 0.01)
            )
            signal.signal(signal.SIGALRM, handler)
