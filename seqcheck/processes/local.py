"""Runs a target in the controller: seqcheck's own reference, or one that is not to be forked."""

import os
import signal
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from threading import current_thread, main_thread

from seqcheck.core.case import Case
from seqcheck.core.observation import Observation
from seqcheck.targets.driver import Driver
from seqcheck.targets.stopwatch import Stopwatch


class Local:
    """A runner that plays each rank in turn, in this process."""

    launcher: str | None = None
    backend: str | None = None
    device = "cpu"

    def __init__(self, driver: Driver, deadline: float) -> None:
        self.driver = driver
        self.spec = driver.spec
        self.stand_ins = driver.spec.stand_ins
        self.deadline = deadline

    def run(self, case: Case) -> list[Observation]:
        with quiet_with_deadline(self.deadline):
            return [self.driver.observe(case, rank) for rank in range(case.layout.world_size)]

    def stop(self) -> None:
        """There is no process to end."""


@contextmanager
def quiet_with_deadline(deadline: float) -> Iterator[None]:
    """Keep the target's prints and warnings out of the report, and interrupt it if it hangs."""
    has_timer = hasattr(signal, "setitimer") and current_thread() is main_thread()
    with (
        open(os.devnull, "w", encoding="utf-8") as nowhere,
        redirect_stdout(nowhere),
        redirect_stderr(nowhere),
        warnings.catch_warnings(action="ignore"),
        _interrupted_after(deadline) if has_timer else nullcontext(),
    ):
        yield


@contextmanager
def _interrupted_after(deadline: float) -> Iterator[None]:
    stopwatch = Stopwatch()

    def interrupt(*_: object) -> None:
        if stopwatch.running and stopwatch.seconds() > deadline:
            stopwatch.set(0, running=True)
            raise TimeoutError(
                f"still running after {deadline:g} s. If it is merely slow, raise --deadline"
            )

    began = time.monotonic()
    handler = signal.signal(signal.SIGALRM, interrupt)
    left, _ = signal.setitimer(signal.ITIMER_REAL, deadline, 0.1)
    try:
        with stopwatch.timing():
            yield
    finally:
        # A timer that was running, such as pytest-timeout's, goes on from where it would be.
        signal.setitimer(signal.ITIMER_REAL, left and max(left - time.monotonic() + began, 0.01))
        signal.signal(signal.SIGALRM, handler)
