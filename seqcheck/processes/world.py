"""The controller's side of the ranks: send a case to each, and collect their observations."""

import math
import selectors
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.errors import CannotCheck, SetupFailed
from seqcheck.core.observation import Crash, Observation
from seqcheck.core.spec import TargetSpec
from seqcheck.processes.collective_checker import CollectiveChecker
from seqcheck.processes.launch import LOG_LIMIT, Launch, import_limit, timed_wait
from seqcheck.processes.lifetime import how_it_ended
from seqcheck.processes.nodes import Announce
from seqcheck.processes.rank import Called, Probing
from seqcheck.targets.driver import Job

GRACE_SECONDS = 2.0
"""Seconds that the other ranks get to finish after one has crashed, unless they wait for it."""


class World:
    """Ranks that stay up between cases, and are forked again after a crash or a deadlock.

    On a forked launch there is one process, which plays the layout's ranks in turn.
    """

    def __init__(
        self,
        launch: Launch,
        job: Job,
        deadline: float,
        logs: Path | None,
        announce: Announce,
    ) -> None:
        self.launch = launch
        self.deadline = deadline
        self.logs = logs and logs.absolute()
        self._name = job.target
        self._timed_wait = partial(timed_wait, f"a case of {job.target}", announce)
        self._in_turn = launch.plan.forked
        self.size = 1 if self._in_turn else job.layout.world_size
        self._ranks: list[Connection] = []
        self._fatal_probes: dict[str, Crash] = {}
        """The crashes of the driver's probes that killed the process, by the key of their case."""
        self._probe: Case | None = None
        self._seen_on_gpu: set[bool] = set()
        self._called: dict[str, None] = {}
        self.distributed = bool(job.launcher) or self.size > 1
        spec: TargetSpec | None = launch.load(job, self.distributed)
        self._probes = spec is None
        self.spec: TargetSpec = spec or self.start()
        if self.spec.needs_ranks and not (self.distributed or self._in_turn):
            self.stop()
            self.distributed = True
        self._unjudged = {case.key: crash for case, crash in self.spec.crashed_probes}
        self.launcher = (job.launcher or "fork") if self.distributed else None
        backend = "nccl" if launch.plan.device == "cuda" else "gloo"
        self.backend = backend if self.distributed else None

    @property
    def device(self) -> str:
        """The device that the target ran on: the CPU, if it kept all its tensors there."""
        given = self.distributed or self.spec.uses_device
        return self.launch.plan.device if given and self._seen_on_gpu != {False} else "cpu"

    @property
    def stand_ins(self) -> tuple[str, ...]:
        """The stand-ins that a rank has called so far, and those that the driver builds in."""
        return (*self._called, *self.spec.stand_ins)

    def start(self) -> Any:
        """Fork the ranks. If the driver is left to them, they build it and return its spec."""
        self._fork()
        while self._probes:
            answers: dict[int, Any] = {}
            self._probe = None
            for connection in self._ranks:
                connection.send(self._fatal_probes)
            crash = self._collect(CollectiveChecker(self.size), answers)
            if crash is None:
                return answers[0]
            self.stop()
            if self._probe is None:
                raise SetupFailed(f"{self._name} could not be set up. {crash.message}")
            # Start again. The driver will treat that probe as one that raised.
            self._fatal_probes[self._probe.key] = crash
            self._fork()
        return None

    def _fork(self) -> None:
        """Fork the ranks, tell them where rank 0 will meet them, and wait until each is ready."""
        launch = self.launch
        launch.ask("fork", self.size, bool(launch.plan.ranks), self.distributed, self.logs)
        self._ranks = launch.accept(self.size)
        self._selector = selectors.PollSelector()
        store = launch.receive(self._ranks[0])
        for rank, connection in enumerate(self._ranks):
            connection.send(store)
            self._selector.register(connection, selectors.EVENT_READ, rank)
        for connection in self._ranks:
            launch.receive(connection)

    def stop(self) -> dict[int, int]:
        """Kill the ranks, and return their exit codes."""
        try:
            return self.launch.by_rank("reap") if self._ranks else {}
        finally:
            while self._ranks:
                self._ranks.pop().close()

    def run(self, case: Case) -> list[Observation]:
        """Return each rank's observation of the case, or a single one if there was a crash."""
        if crash := self._unjudged.pop(case.key, None):
            return [Observation(crash=crash)]  # It might not crash a second time.
        seen: list[Observation] = []
        for first_rank in range(0, case.layout.world_size, self.size):
            seen += self._run(case, first_rank)
            if seen[-1].crash:
                return seen[-1:]
        return seen

    def _run(self, case: Case, first_rank: int) -> list[Observation]:
        """Run the case once in each process. The processes play the ranks from `first_rank` on."""
        if not self._ranks:
            self.start()
        for rank, connection in enumerate(self._ranks, first_rank):
            with suppress(ConnectionError):  # _collect finds a dead rank.
                connection.send((case, rank))
        checker = CollectiveChecker(self.size)
        seen: dict[int, Observation] = {}
        fault = self._collect(checker, seen)
        crashed = [rank for rank in sorted(seen) if seen[rank].crash]
        fault = checker.mismatch() or (
            seen[crashed[0]].crash if crashed else fault or checker.deadlock()
        )
        finished = len(seen) == self.size and not checker.unmet()
        # Ranks that part ways can break a process group. An error spoils a CUDA context for good.
        endings = {each.crash and each.crash.message for each in seen.values()}
        have_parted = self.distributed and (len(endings) > 1 or checker.mismatch())
        is_fragile = have_parted or self.launch.hardware.device != "cpu"
        if not finished or (crashed and is_fragile):
            self.stop()
        if fault is None:
            self._seen_on_gpu.add(any(each.on_gpu for each in seen.values()))
            return [seen[rank] for rank in range(self.size)]
        first = seen[crashed[0]] if crashed else Observation()
        if fault is first.crash and len(crashed) < self.size:
            fault = replace(fault, message=f"On rank {crashed[0]}, {fault.message}")
        return [replace(first, crash=fault)]

    def _collect(self, checker: CollectiveChecker, seen: dict[int, Any]) -> Crash | None:
        """Fill `seen` until every rank has finished or is blocked.

        Return a crash if a rank dies, hangs or prints too much.
        """
        waited = self._timed_wait()
        next_check = time.monotonic() + 0.1
        end_of_grace = math.inf
        while len(seen) < self.size:
            for key, _ in self._selector.select(0.1):
                rank = key.data
                try:
                    message = self._ranks[rank].recv()
                except (EOFError, OSError):
                    return self._death(rank, seen)
                match message:
                    case CannotCheck():
                        self.stop()
                        raise message
                    case Called(description):
                        self._called[description] = None
                    case Probing(probe):
                        self._probe = probe
                        waited = self._timed_wait()
                    case Observation() | TargetSpec():
                        seen[rank] = message
                        checker.record(rank, None)
                        if isinstance(message, Observation) and message.crash:
                            end_of_grace = min(end_of_grace, time.monotonic() + GRACE_SECONDS)
                    case _:
                        checker.record(rank, message)
            if not checker.running():
                return None
            if time.monotonic() > next_check:
                next_check = time.monotonic() + 0.1
                if flood := self._flood():
                    return flood
                # A child that the target started may keep a dead rank's connection open.
                for rank in self.launch.by_rank("ended"):
                    if not self._ranks[rank].poll():
                        return self._death(rank, seen)
                if time.monotonic() > end_of_grace or self._overdue(waited(), seen):
                    return self._hang([rank for rank in checker.running() if rank not in seen])
        return None

    def _overdue(self, waited: float, seen: dict[int, Any]) -> bool:
        """True if the case is past its deadline.

        The rank that has spent the least time in the target counts, since the others may have
        waited for its imports.
        """
        if waited <= self.deadline:
            return False
        spent = [s for rank, s in self.launch.by_rank("seconds").items() if rank not in seen]
        return min(spent) > self.deadline or waited > self.deadline + import_limit(self.deadline)

    def _who(self, rank: int) -> str:
        return f"Rank {rank}" if self.distributed else "The target's process"

    def _death(self, rank: int, seen: dict[int, Observation]) -> Crash:
        """Stop the world, and return the crash of a dead rank, with its stack or last output."""
        # The dead rank's peers may have crashed only because they lost their connections to it.
        for other in [r for r, observation in seen.items() if observation.crash]:
            del seen[other]
        how = how_it_ended(self.stop().get(rank, 0))
        output = self.launch.by_rank("stacks", [])[rank] or self.launch.by_rank("output")[rank]
        return Crash(cause="died", message=f"{self._who(rank)} {how}.", frames=tuple(output))

    def _hang(self, ranks: list[int]) -> Crash:
        """Return the crash of the running rank that holds up the others, with its stack."""
        stacks = self.launch.by_rank("stacks", ranks)
        # A rank inside a collective is waiting for the one that is not.
        rank = min(ranks, key=lambda r: any("torch/distributed" in frame for frame in stacks[r]))
        message = (
            f"{self._who(rank)} was still running after {self.deadline:g} s. If it is merely "
            "slow, raise --deadline."
        )
        if self.launch.lost_threads:
            message += (
                " It ran in a fork, which lacks the caller's other threads. If it waits for one of "
                "them, pass isolate=False."
            )
        return Crash(cause="hung", message=message, frames=stacks[rank])

    def _flood(self) -> Crash | None:
        """Trim the logs, and return a crash if a rank has printed too much."""
        floods = self.launch.by_rank("trim_logs", LOG_LIMIT, not self._in_turn)
        # A collator may well print its rows, and some batches are large.
        if self._in_turn or not floods:
            return None
        rank = min(floods)
        self.stop()
        message = f"{self._who(rank)} printed more than {LOG_LIMIT >> 20} MB. Its last line:"
        return Crash(cause="flood", message=message, frames=tuple(floods[rank]))
