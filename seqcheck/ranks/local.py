"""Runs seqcheck's own reference in the controller, and a user's target where there is no fork."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

from seqcheck.core.case import Case
from seqcheck.core.observation import Observation
from seqcheck.targets.driver import Driver


class Local:
    launcher = backend = None
    device = "cpu"

    def __init__(self, driver: Driver) -> None:
        self.driver, self.spec = driver, driver.spec

    def run(self, case: Case) -> list[Observation]:
        with quiet():
            return [self.driver.observe(case, rank) for rank in range(case.layout.world_size)]

    def stop(self) -> None:
        """There is no process to end."""


@contextmanager
def quiet() -> Iterator[None]:
    """Keep the target's prints and warnings out of the report."""
    with (
        open(os.devnull, "w", encoding="utf-8") as nowhere,
        redirect_stdout(nowhere),
        redirect_stderr(nowhere),
        warnings.catch_warnings(action="ignore"),
    ):
        yield
