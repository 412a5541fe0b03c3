"""Deals a matrix's cells to workers: side by side where they fit, and together where they can
share a launch."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import wait

from seqcheck.checking.session import Progress
from seqcheck.core.errors import CannotCheck
from seqcheck.core.result import Result
from seqcheck.matrix.cell import Source, note
from seqcheck.matrix.plan import Planned
from seqcheck.matrix.store import Store
from seqcheck.matrix.worker import Worker
from seqcheck.ranks.hardware import Hardware


@dataclass(frozen=True)
class Outcome:
    planned: Planned
    results: list[Result]
    seconds: float | None
    """None where it was not run now."""

    @property
    def surprises(self) -> list[Result]:
        return [
            r for r in self.results if r.status == "error" or (r.status == "failed" and not r.known)
        ]

    @property
    def is_skipped(self) -> bool:
        return not self.planned.cell.refuses and all(r.status == "skipped" for r in self.results)


@dataclass(kw_only=True)
class Runner:
    hardware: Hardware
    store: Store
    progress: Progress
    jobs: int = 1
    """The most cells that run at once."""
    deadline: float | None = None
    resume: bool = False

    def __post_init__(self) -> None:
        self._done: dict[str, Outcome] = {}
        self._idle: list[Worker] = []
        self._busy: dict[Worker, tuple[Planned, float]] = {}

    def run(self, cells: Sequence[Planned]) -> Generator[Outcome, None, None]:
        """Each outcome as it comes. By then it is on disk."""
        waiting = []
        try:
            for planned in cells:
                kept = self.store.kept(planned) if self.resume else None
                if kept is not None:
                    self._done[planned.name] = Outcome(planned, kept, None)
                    yield self._done[planned.name]
                elif planned.runs:
                    waiting.append(planned)
                else:
                    errors = [note(planned.cell, "error", planned.error)] if planned.error else []
                    yield self._finish(planned, errors, None)
            if self.hardware.cluster and not waiting:
                self._dismiss_nodes()
            while waiting or self._busy:
                while len(self._busy) < self.jobs and (choice := self._next(waiting)):
                    waiting.remove(choice[0])
                    self._give(*choice)
                yield from self._hear()
        finally:
            for worker in (*self._busy, *self._idle):
                worker.close(busy=worker in self._busy)

    def _next(self, waiting: list[Planned]) -> tuple[Planned, Worker] | None:
        ready = [p for p in waiting if p.cell.replays in (None, *self._done)]
        for worker in self._idle:
            for planned in ready:
                if planned.launch == worker.launch and self._gpus(planned) <= len(
                    worker.hardware.gpus
                ):
                    return planned, worker
        taken = {gpu for worker in self._busy for gpu in worker.hardware.gpus}
        free = tuple(gpu for gpu in self.hardware.gpus if gpu not in taken)
        # A launch that is open already is best left to the worker that has it.
        ready.sort(key=lambda p: any(p.launch == worker.launch for worker in self._busy))
        for planned in ready:
            if self._gpus(planned) <= len(free):
                return planned, self._worker_on(free[: self._gpus(planned)])
        return None

    def _gpus(self, planned: Planned) -> int:
        """A target whose layouts are its own to say gets the whole node, as does a cluster's."""
        sizes = [layout.world_size for layout in planned.layouts] * (not self.hardware.cluster)
        return min(max(sizes, default=len(self.hardware.gpus)), len(self.hardware.gpus))

    def _worker_on(self, gpus: tuple[str, ...]) -> Worker:
        for worker in list(self._idle):
            if worker.hardware.gpus == gpus:
                return worker
            if set(worker.hardware.gpus) & set(gpus):
                self._idle.remove(worker)
                worker.close()
        self._idle.append(Worker(replace(self.hardware, gpus=gpus), self.deadline))
        return self._idle[-1]

    def _dismiss_nodes(self) -> None:
        """The other nodes wait for a controller, even one that has nothing left to run."""
        self._worker_on(self.hardware.gpus).connection.send(None)
        with suppress(EOFError):
            while True:
                self._idle[0].connection.recv()

    def _give(self, planned: Planned, worker: Worker) -> None:
        self._idle.remove(worker)
        self._busy[worker], worker.launch = (planned, time.monotonic()), planned.launch
        with suppress(ConnectionError):  # a dead worker is found when it is listened to
            worker.connection.send((planned, self._source(planned), self.store.fresh_logs(planned)))

    def _source(self, planned: Planned) -> Source | None:
        if planned.cell.replays is None:
            return None
        earlier = self._done[planned.cell.replays]
        cell = earlier.planned.cell
        found = [r for r in earlier.results if r.witness and any(e.matches(r) for e in cell.finds)]
        return found, cell.settings

    def _hear(self) -> Iterator[Outcome]:
        ready = wait([worker.connection for worker in self._busy])
        for worker in [worker for worker in self._busy if worker.connection in ready]:
            planned, began = self._busy[worker]
            try:
                message = worker.connection.recv()
            except (EOFError, ConnectionError):
                said = f"The process that ran this cell ended with exit code {worker.close()}."
                message = (
                    CannotCheck(said)
                    if self.hardware.cluster
                    else [note(planned.cell, "error", said)]
                )
            if isinstance(message, CannotCheck):
                raise message
            if isinstance(message, tuple):
                self.progress(*message)
                continue
            del self._busy[worker]
            self._idle += [worker] * (not worker.connection.closed)
            yield self._finish(planned, message, time.monotonic() - began)

    def _finish(self, planned: Planned, results: list[Result], seconds: float | None) -> Outcome:
        cell = planned.cell
        skips = [
            replace(
                note(cell, "skipped", s.reason), layout=s.layout, settings=cell.settings | s.point
            )
            for s in planned.skips
        ]
        results = [
            replace(
                r,
                cell=cell.name,
                device=r.device if r.cases or r.versions else self.hardware.device,
            )
            for r in (*results, *skips)
        ]
        self.store.keep(planned, results)
        self._done[cell.name] = Outcome(planned, results, seconds)
        return self._done[cell.name]
