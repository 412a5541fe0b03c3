"""The controller's side of the ranks: send a case to each, and collect their observations."""

import re
import selectors
import signal
import time
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from seqcheck.core.case import Case
from seqcheck.core.errors import CannotCheck
from seqcheck.core.observation import Crash, Observation, short_path
from seqcheck.core.spec import Process, TargetSpec
from seqcheck.ranks.collective_checker import CollectiveChecker
from seqcheck.ranks.launch import START_DEADLINE, Launch
from seqcheck.targets.device import BACKENDS
from seqcheck.targets.driver import Job

LOG_LIMIT = 64 << 20
"""Bytes that one rank may print in one case."""
GRACE_SECONDS = 2.0
"""Seconds that the other ranks get to finish after one has crashed, unless they wait for it."""


class World:
    """Ranks that stay up between cases, and are forked again after a crash or a deadlock."""

    def __init__(
        self, launch: Launch, job: Job, *, launcher: str | None, deadline: float, logs: Path | None
    ) -> None:
        self.logs = logs
        self.launch, self.size, self.deadline = launch, job.layout.world_size, deadline
        needs_group = bool(launcher) or self.size > 1
        preload = launch.hardware.can_preload
        self.spec: TargetSpec = launch.ask(("load", job, needs_group, preload))[0]
        self.distributed = needs_group or self.spec.needs_ranks
        self.launcher = (launcher or "fork") if self.distributed else None
        self.device = launch.hardware.device if self.distributed or self.spec.uses_device else "cpu"
        self.backend = BACKENDS[self.device] if self.distributed else None
        self.pids: dict[int, int] = {}
        self._ranks: list[Connection] = []
        self._selector = selectors.DefaultSelector()

    def start(self) -> None:
        launch, all_ranks = self.launch, list(range(self.size))
        ranks_by_server = [[rank] for rank in all_ranks] if launch.plan.ranks else [all_ranks]
        self.pids = launch.by_rank(
            *(("fork", ranks, self.size, self.distributed, self.logs) for ranks in ranks_by_server)
        )
        deadline = time.monotonic() + START_DEADLINE
        connections = [launch.accept(deadline) for _ in all_ranks]
        hellos = {launch.receive(c, deadline): c for c in connections}
        (_, store), *_ = order = sorted(hellos)
        self._ranks = [hellos[hello] for hello in order]
        for rank, connection in enumerate(self._ranks):
            connection.send(store)
            self._selector.register(connection, selectors.EVENT_READ, rank)
        for connection in self._ranks:
            launch.receive(connection, deadline)

    def stop(self) -> dict[int, int]:
        """Kill the ranks, and return their exit codes."""
        codes = self.launch.by_rank(("reap",)) if self.pids else {}
        for connection in self._ranks:
            self._selector.unregister(connection)
            connection.close()
        self._ranks, self.pids = [], {}
        return codes

    def run(self, case: Case) -> list[Observation]:
        if not self._ranks:
            self.start()
        for connection in self._ranks:
            with suppress(ConnectionError):  # _collect finds a dead rank.
                connection.send(case)
        checker = CollectiveChecker(self.size)
        seen: dict[int, Observation] = {}
        fault = self._collect(checker, seen)
        crashed = [rank for rank in sorted(seen) if seen[rank].crash]
        fault = checker.mismatch() or (
            seen[crashed[0]].crash if crashed else fault or checker.deadlock()
        )
        finished = len(seen) == self.size and checker.all_matched
        reusable = finished and not (crashed and self.distributed)
        if not reusable or self.spec.process is Process.FRESH_RANKS:
            self.stop()
        if fault is None:
            return [seen[rank] for rank in range(self.size)]
        first = seen[crashed[0]] if crashed else Observation()
        if fault is first.crash and len(crashed) < self.size:
            fault = replace(fault, message=f"On rank {crashed[0]}, {fault.message}")
        return [replace(first, crash=fault)]

    def _collect(self, checker: CollectiveChecker, seen: dict[int, Observation]) -> Crash | None:
        """Fill `seen` until every rank has finished or is blocked. Returns a crash if a rank dies,
        hangs or prints too much."""
        now = time.monotonic()
        deadline, next_log_check = now + self.deadline, now + 0.2
        while len(seen) < self.size:
            for key, _ in self._selector.select(0.2):
                rank = key.data
                try:
                    message = self._ranks[rank].recv()
                except (EOFError, ConnectionError):
                    return self._death(rank, seen)
                if isinstance(message, CannotCheck):
                    self.stop()
                    raise message
                if isinstance(message, Observation):
                    seen[rank], crashed, message = message, message.crash, None
                    if crashed:
                        deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
                checker.record(rank, message)
            if not checker.running():
                return None
            now = time.monotonic()
            if now > deadline:
                return self._hang([rank for rank in checker.running() if rank not in seen])
            if now > next_log_check:
                next_log_check = now + 0.2
                if flood := self._flood():
                    return flood
        return None

    def _death(self, rank: int, seen: dict[int, Observation]) -> Crash:
        # Its peers may have crashed only because they lost their connections to it.
        for other in [r for r, observation in seen.items() if observation.crash]:
            del seen[other]
        code = self.stop().get(rank, 0)
        how = (
            f"was killed by {signal.Signals(-code).name}"
            if code < 0
            else f"exited with code {code}"
        )
        output = self._stacks([])[rank] or self.launch.by_rank(("output",))[rank]
        return Crash(cause="died", message=f"Rank {rank} {how}.", frames=tuple(output))

    def _hang(self, ranks: list[int]) -> Crash:
        stacks = self._stacks(ranks)
        # A rank inside a collective is waiting for the one that is not.
        rank = min(ranks, key=lambda r: any("torch/distributed" in frame for frame in stacks[r]))
        message = (
            f"Rank {rank} was still running after {self.deadline:g} s. If it is merely slow, "
            "raise --deadline."
        )
        return Crash(cause="hung", message=message, frames=stacks[rank])

    def _flood(self) -> Crash | None:
        for rank, last in self.launch.by_rank(("kill_flooding", LOG_LIMIT)).items():
            self.stop()
            message = f"Rank {rank} printed more than {LOG_LIMIT >> 20} MB. Its last line:"
            return Crash(cause="flood", message=message, frames=tuple(last))
        return None

    def _stacks(self, running: list[int]) -> dict[int, tuple[str, ...]]:
        return {r: _frames(text) for r, text in self.launch.by_rank(("stacks", running)).items()}


def _frames(dump: str) -> tuple[str, ...]:
    frames = re.findall(r'File "(.+)", line (\d+) in (.+)', dump)
    return tuple(
        f"{short_path(file)}:{line} in {name}" for file, line, name in reversed(frames[:3])
    )
