"""Runs the cases that a search will soon ask for on the other cores, in copies of the worker."""

import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

from seqcheck.core.case import Case
from seqcheck.core.errors import CannotCheck
from seqcheck.core.observation import Observation
from seqcheck.processes.launch import Launch
from seqcheck.processes.nodes import Announce
from seqcheck.processes.world import World
from seqcheck.targets.driver import Job

MOST_LANES = 4
"""Findings are shrunk one run after another, so more would cost memory and save little."""


class Lanes(World):
    """A world of one process, with copies that each have a thread here. Each is called a lane."""

    def __init__(
        self, launch: Launch, job: Job, deadline: float, announce: Announce, cores: int
    ) -> None:
        super().__init__(launch, job, deadline, None, announce)
        self._job = job
        self._count = min(cores, MOST_LANES)
        self._threads = ThreadPoolExecutor(self._count)
        self._copies: list[Launch] = []
        self._unclaimed: list[Launch] = []
        self._worlds: dict[int, World] = {}
        self._coming: dict[str, Future[list[Observation]]] = {}

    def expect(self, cases: Iterable[Case]) -> None:
        """Begin to run these cases in order, and forget those that were expected before."""
        while len(self._copies) < self._count:
            self._copies.append(self.launch.copy())
            self._unclaimed.append(self._copies[-1])
        while self._coming:
            self._coming.popitem()[1].cancel()
        for case in cases:
            if case.key not in self._coming:
                self._coming[case.key] = self._threads.submit(self._run_in_lane, case)

    def _run_in_lane(self, case: Case) -> list[Observation]:
        thread = threading.get_ident()
        if thread not in self._worlds:
            launch = self._unclaimed.pop()
            self._worlds[thread] = World(launch, self._job, self.deadline, None, lambda _: None)
        return self._worlds[thread].run(case)

    def run(self, case: Case) -> list[Observation]:
        """Return what a lane saw of the case, or run it here if no lane has begun it."""
        future = self._coming.pop(case.key, None)
        if future is None or future.cancel():
            return super().run(case)
        waited = self._timed_wait()
        while wait([future], 0.5).not_done:
            waited()
        return future.result()

    def close_lanes(self) -> None:
        """End the lanes at once, even in a case that hangs."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for launch in self._copies:
            launch.kill()
        self._threads.shutdown()
        for world in self._worlds.values():
            with suppress(CannotCheck):
                world.stop()
        for launch in self._copies:
            launch.close()
