"""Assigns cells to workers. Cells run in parallel if they fit, and reuse a launch if they can."""

import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import wait

import psutil

from seqcheck.core.errors import CannotCheck
from seqcheck.core.result import Result
from seqcheck.matrix.plan import Planned
from seqcheck.matrix.store import Store
from seqcheck.matrix.worker import Worker
from seqcheck.processes.hardware import Hardware, cores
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
        return [r for r in self.results if r.status == "error" or r.is_new_failure]


def default_jobs(cells: Sequence[Planned], hardware: Hardware) -> int:
    """Return how many cells to run at once: one a GPU, or else one a core while memory lasts."""
    ranks = max((layout.world_size for each in cells for layout in each.layouts), default=1)
    fitting = psutil.virtual_memory().available // ((ranks + 1) * _BYTES_PER_RANK)
    return len(hardware.gpus) or max(min(cores(), int(fitting)), 1)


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
        """The cell that each busy worker runs, and when that began."""

    def run(self, cells: Sequence[Planned]) -> Generator[CellOutcome, None, None]:
        """Yield each outcome as its cell finishes, after saving it."""
        waiting = {}
        try:
            for planned in cells:
                # If a cell runs again, so do the cells that replay it.
                if self.resume and self._is_ready(planned) and (saved := self.store.load(planned)):
                    self._done[planned.name] = CellOutcome(planned, saved, None)
                    yield self._done[planned.name]
                elif planned.runs:
                    waiting[planned.name] = planned
                else:
                    errors = [planned.cell.result("error", planned.error)] if planned.error else []
                    yield self._finish(planned, errors, {}, None)
            if self.hardware.cluster and not waiting:
                self._release_nodes()
            while waiting or self._busy:
                while len(self._busy) < self.jobs and (choice := self._choose(waiting.values())):
                    planned, worker = choice
                    self._assign(waiting.pop(planned.name), worker)
                yield self._next_outcome()
        finally:
            for worker in (*self._busy, *self._idle):
                worker.close(busy=worker in self._busy)

    def _is_ready(self, planned: Planned) -> bool:
        """True unless the cell replays one that has not finished."""
        return planned.cell.replays is None or planned.cell.replays in self._done

    def _choose(self, waiting: Iterable[Planned]) -> tuple[Planned, Worker] | None:
        """Return the cell to start now and its worker, preferring a launch that is already open."""
        ready = list(filter(self._is_ready, waiting))
        for worker in self._idle:
            for planned in ready:
                is_open = planned.launch_key == worker.launch_key
                if is_open and self._gpus_needed(planned) <= len(worker.hardware.gpus):
                    return planned, worker
        taken = {gpu for worker in self._busy for gpu in worker.hardware.gpus}
        free = tuple(gpu for gpu in self.hardware.gpus if gpu not in taken)
        # Cells whose launch a busy worker has open go last, so that this worker can reuse it.
        in_use = [worker.launch_key for worker in self._busy]
        for planned in sorted(ready, key=lambda planned: planned.launch_key in in_use):
            if (gpus := self._gpus_needed(planned)) <= len(free):
                return planned, self._worker_on(free[:gpus])
        return None

    def _gpus_needed(self, planned: Planned) -> int:
        """Return a cell's GPU count: all on a cluster, or if its layouts are not yet known."""
        available = len(self.hardware.gpus)
        if self.hardware.cluster or not planned.layouts:
            return available
        return min(max(layout.world_size for layout in planned.layouts), available)

    def _worker_on(self, gpus: tuple[str, ...]) -> Worker:
        """Return an idle worker on these GPUs. Any other that holds one of them is ended."""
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
        to_replay = None
        if source := self._done.get(planned.cell.replays or ""):
            cell = source.planned.cell
            to_replay = [r for r in source.results if r.witness and cell.expects(r)], cell.settings
        with suppress(ConnectionError):  # `_next_outcome` finds a dead worker.
            worker.connection.send((planned, to_replay, self.store.fresh_logs(planned)))

    def _next_outcome(self) -> CellOutcome:
        """Pass on the workers' progress until a cell finishes, and return that cell's outcome."""
        while True:
            readable = wait([worker.connection for worker in self._busy])
            for worker, (planned, began) in self._busy.items():
                if worker.connection not in readable:
                    continue
                try:
                    message = worker.connection.recv()
                except (EOFError, ConnectionError):
                    died = f"The process that ran this cell ended with exit code {worker.close()}."
                    if self.hardware.cluster:
                        raise CannotCheck(died) from None
                    message = ("done", [planned.cell.result("error", died)], {})
                match message:
                    case "progress", *step:
                        self.progress(planned.name, *step)
                    case "done", results, imports:
                        del self._busy[worker]
                        if not worker.connection.closed:
                            self._idle.append(worker)
                        return self._finish(planned, results, imports, time.monotonic() - began)
                    case error:
                        raise error

    def _finish(
        self,
        planned: Planned,
        results: list[Result],
        imports: dict[str, str],
        seconds: float | None,
    ) -> CellOutcome:
        """Add the cell's skips to its results, apply its demands, and save them."""
        cell = planned.cell
        results = [
            replace(
                r,
                cell=cell.name,
                device=r.device if r.cases or r.versions or r.stand_ins else self.hardware.device,
            )
            for r in (*results, *planned.skips)
        ]
        # A release on which nothing can run is one of several, and is not held to `require`.
        unsupported = cell.versions and all(r.status == "skipped" for r in results)
        results = list(demands.apply(results, () if unsupported else cell.require, cell.strict))
        self.store.save(planned, results, imports)
        self._done[cell.name] = CellOutcome(planned, results, seconds)
        return self._done[cell.name]
