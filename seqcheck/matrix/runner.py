"""Assigns cells to workers. Cells run in parallel if they fit, and reuse a launch if they can."""

import heapq
import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import wait

import psutil

from seqcheck.core.errors import CannotCheck
from seqcheck.core.result import Result
from seqcheck.matrix.cell import ToReplay, cell_result
from seqcheck.matrix.plan import Planned
from seqcheck.matrix.store import Store
from seqcheck.matrix.worker import Worker
from seqcheck.processes.hardware import Hardware
from seqcheck.search import demands

_BYTES_PER_RANK = 1 << 30


@dataclass(frozen=True)
class CellOutcome:
    planned: Planned
    results: list[Result]
    seconds: float | None
    """None if the cell was skipped, or loaded from an earlier run."""

    @property
    def unexpected(self) -> list[Result]:
        return [
            r for r in self.results if r.status == "error" or (r.status == "failed" and not r.known)
        ]

    @property
    def is_skipped(self) -> bool:
        return not self.planned.cell.refuses and all(r.status == "skipped" for r in self.results)


def default_jobs(cells: Sequence[Planned], hardware: Hardware) -> int:
    """Return how many cells to run at once: one a GPU, or else one a core while memory lasts."""
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count()
    ranks = max((layout.world_size for each in cells for layout in each.layouts), default=1)
    fitting = psutil.virtual_memory().available // ((ranks + 1) * _BYTES_PER_RANK)
    return len(hardware.gpus) or max(min(cores or 1, int(fitting)), 1)


@dataclass(kw_only=True)
class CellRunner:
    hardware: Hardware
    store: Store
    progress: Callable[[str, str, int, int], None]
    """Called with a running cell's name, its step, and its cases done and in all."""
    jobs: int = 1
    """The most cells that run at once."""
    deadline: float | None = None
    resume: bool = False

    def __post_init__(self) -> None:
        self._done: dict[str, CellOutcome] = {}
        self._idle: list[Worker] = []
        self._busy: dict[Worker, tuple[Planned, float]] = {}
        self._ready: dict[tuple[object, int], list[tuple[int, Planned]]] = {}
        """For each launch and number of GPUs, a heap of the cells that can start, in file order."""
        self._replays: dict[str, list[tuple[int, Planned]]] = {}
        """The cells that wait for each cell, to replay its findings."""

    def run(self, cells: Sequence[Planned]) -> Generator[CellOutcome, None, None]:
        """Yields each outcome as its cell finishes, after saving it."""
        try:
            for place, planned in enumerate(cells):
                saved = self.store.load(planned) if self.resume else None
                if saved is not None:
                    self._done[planned.name] = CellOutcome(planned, saved, None)
                    yield self._done[planned.name]
                elif planned.runs:
                    self._queue(place, planned)
                else:
                    cell = planned.cell
                    error = planned.error
                    errors = [cell_result(cell, "error", error)] if error else []
                    yield self._finish(planned, errors, None)
            if self.hardware.cluster and not self._ready:
                self._release_nodes()
            while self._ready or self._busy:
                while len(self._busy) < self.jobs and (choice := self._next_assignment()):
                    self._assign(*choice)
                yield from self._collect()
        finally:
            for worker in (*self._busy, *self._idle):
                worker.close(busy=worker in self._busy)

    def _queue(self, place: int, planned: Planned) -> None:
        source = planned.cell.replays
        if source is None or source in self._done:
            needs = (planned.launch_key, self._gpus_needed(planned))
            heapq.heappush(self._ready.setdefault(needs, []), (place, planned))
        else:
            self._replays.setdefault(source, []).append((place, planned))

    def _take(self, needs: tuple[object, int]) -> Planned:
        _, planned = heapq.heappop(self._ready[needs])
        if not self._ready[needs]:
            del self._ready[needs]
        return planned

    def _next_assignment(self) -> tuple[Planned, Worker] | None:
        ready = sorted(self._ready, key=lambda needs: self._ready[needs][0][0])
        for worker in self._idle:
            for launch, gpus in ready:
                if launch == worker.launch_key and gpus <= len(worker.hardware.gpus):
                    return self._take((launch, gpus)), worker
        taken = {gpu for worker in self._busy for gpu in worker.hardware.gpus}
        free = tuple(gpu for gpu in self.hardware.gpus if gpu not in taken)
        # Cells whose launch a busy worker has open go last, so that this worker can reuse it.
        ready.sort(key=lambda needs: any(needs[0] == worker.launch_key for worker in self._busy))
        for launch, gpus in ready:
            if gpus <= len(free):
                return self._take((launch, gpus)), self._worker_on(free[:gpus])
        return None

    def _gpus_needed(self, planned: Planned) -> int:
        """Return a cell's GPU count: all on a cluster, or if its layouts are not yet known."""
        available = len(self.hardware.gpus)
        if self.hardware.cluster or not planned.layouts:
            return available
        return min(max(layout.world_size for layout in planned.layouts), available)

    def _worker_on(self, gpus: tuple[str, ...]) -> Worker:
        for worker in list(self._idle):
            if worker.hardware.gpus == gpus:
                return worker
            if set(worker.hardware.gpus) & set(gpus):
                self._idle.remove(worker)
                worker.close()
        self._idle.append(Worker(replace(self.hardware, gpus=gpus), self.deadline))
        return self._idle[-1]

    def _release_nodes(self) -> None:
        """Start a worker and end it. The other nodes wait for one, even if no cell has to run."""
        self._worker_on(self.hardware.gpus).connection.send(None)
        with suppress(EOFError):
            while True:
                self._idle[0].connection.recv()

    def _assign(self, planned: Planned, worker: Worker) -> None:
        self._idle.remove(worker)
        self._busy[worker] = (planned, time.monotonic())
        worker.launch_key = planned.launch_key
        self.progress(planned.name, "starting", 0, 0)
        assignment = (planned, self._to_replay(planned), self.store.fresh_logs(planned))
        with suppress(ConnectionError):  # _collect finds a dead worker.
            worker.connection.send(assignment)

    def _to_replay(self, planned: Planned) -> ToReplay | None:
        if planned.cell.replays is None:
            return None
        earlier = self._done[planned.cell.replays]
        cell = earlier.planned.cell
        found = [r for r in earlier.results if r.witness and any(e.matches(r) for e in cell.finds)]
        return found, cell.settings

    def _collect(self) -> Iterator[CellOutcome]:
        ready = wait([worker.connection for worker in self._busy])
        for worker in [worker for worker in self._busy if worker.connection in ready]:
            planned, began = self._busy[worker]
            try:
                message = worker.connection.recv()
            except (EOFError, ConnectionError):
                died = f"The process that ran this cell ended with exit code {worker.close()}."
                if self.hardware.cluster:
                    raise CannotCheck(died) from None
                message = [cell_result(planned.cell, "error", died)]
            if isinstance(message, CannotCheck):
                raise message
            if isinstance(message, tuple):
                self.progress(planned.name, *message)
                continue
            del self._busy[worker]
            if not worker.connection.closed:
                self._idle.append(worker)
            yield self._finish(planned, message, time.monotonic() - began)

    def _finish(
        self, planned: Planned, results: list[Result], seconds: float | None
    ) -> CellOutcome:
        cell = planned.cell
        skips = []
        for skip in planned.skips:
            skipped = cell_result(cell, "skipped", skip.reason)
            skips.append(replace(skipped, layout=skip.layout, settings=cell.settings | skip.point))
        results = [
            replace(
                r,
                cell=cell.name,
                device=r.device if r.cases or r.versions else self.hardware.device,
            )
            for r in (*results, *skips)
        ]
        # A release on which nothing can run is one of several, and is not held to `require`.
        unsupported = cell.versions and all(r.status == "skipped" for r in results)
        results = list(demands.apply(results, () if unsupported else cell.require, cell.strict))
        self.store.save(planned, results)
        self._done[cell.name] = CellOutcome(planned, results, seconds)
        for place, replay in self._replays.pop(cell.name, ()):
            self._queue(place, replay)
        return self._done[cell.name]
