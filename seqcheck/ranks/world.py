"""The controller's side of a standing world: send a case to every rank, and hear them out."""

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
GRACE = 2.0
"""Seconds that the others get once a rank has crashed, if they are not seen to wait for it."""


class World:
    """Ranks that stand ready between cases, and are forked anew after a fault."""

    def __init__(
        self, launch: Launch, job: Job, *, launcher: str | None, deadline: float, logs: Path | None
    ) -> None:
        self.logs = logs
        self.launch, self.size, self.deadline = launch, job.layout.world_size, deadline
        wanted = bool(launcher) or self.size > 1
        self.spec: TargetSpec = launch.ask(("load", job, wanted, launch.hardware.forks_warm))[0]
        self.distributed = wanted or self.spec.needs_ranks
        self.launcher = (launcher or "fork") if self.distributed else None
        self.device = launch.hardware.device if self.distributed or self.spec.uses_device else "cpu"
        self.backend = BACKENDS[self.device] if self.distributed else None
        self.pids: dict[int, int] = {}
        self._ranks: list[Connection] = []
        self._selector = selectors.DefaultSelector()

    def start(self) -> None:
        launch, everyone = self.launch, list(range(self.size))
        shares = [[rank] for rank in everyone] if launch.start.ranks else [everyone]
        self.pids = launch.by_rank(
            *(("fork", share, self.size, self.distributed, self.logs) for share in shares)
        )
        deadline = time.monotonic() + START_DEADLINE
        connections = [launch.accept(deadline) for _ in everyone]
        hellos = {launch.receive(c, deadline): c for c in connections}
        (_, store), *_ = order = sorted(hellos)
        self._ranks = [hellos[hello] for hello in order]
        for rank, connection in enumerate(self._ranks):
            connection.send(store)
            self._selector.register(connection, selectors.EVENT_READ, rank)
        for connection in self._ranks:
            launch.receive(connection, deadline)

    def stop(self) -> dict[int, int]:
        """End the ranks, and return their exit codes."""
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
            with suppress(ConnectionError):  # a dead rank is found when it is listened to
                connection.send(case)
        checker = CollectiveChecker(self.size)
        seen: dict[int, Observation] = {}
        fault = self._listen(checker, seen)
        crashed = [rank for rank in sorted(seen) if seen[rank].crash]
        fault = checker.mismatch() or (
            seen[crashed[0]].crash if crashed else fault or checker.deadlock()
        )
        unfit = len(seen) < self.size or not checker.settled or (bool(crashed) and self.distributed)
        if unfit or self.spec.process is Process.FRESH_RANKS:
            self.stop()
        if fault is None:
            return [seen[rank] for rank in range(self.size)]
        first = seen[crashed[0]] if crashed else Observation()
        if fault is first.crash and len(crashed) < self.size:
            fault = replace(fault, message=f"On rank {crashed[0]}, {fault.message}")
        return [replace(first, crash=fault)]

    def _listen(self, checker: CollectiveChecker, seen: dict[int, Observation]) -> Crash | None:
        """Listen until every rank has finished or is stuck. Returns a death, a hang or a flood."""
        now = time.monotonic()
        deadline, next_look = now + self.deadline, now + 0.2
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
                        deadline = min(deadline, time.monotonic() + GRACE)
                checker.hear(rank, message)
            if not checker.running():
                return None
            now = time.monotonic()
            if now > deadline:
                return self._hang([rank for rank in checker.running() if rank not in seen])
            if now > next_look:
                next_look = now + 0.2
                if flood := self._flood():
                    return flood
        return None

    def _death(self, rank: int, seen: dict[int, Observation]) -> Crash:
        # Its peers may have lost their connections to it. That is no fault of theirs.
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
        for rank, last in self.launch.by_rank(("flooding", LOG_LIMIT)).items():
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
