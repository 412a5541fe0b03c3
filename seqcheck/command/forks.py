"""Runs a job again from the snapshots of its ranks."""

import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from seqcheck.command import reward
from seqcheck.command.event_files import Events
from seqcheck.command.execution import Ending, hang
from seqcheck.command.workspace import Workspace
from seqcheck.processes.lifetime import how_it_ended
from seqcheck.trace.events import Job

_GRACE = 2.0
"""How long the other ranks are waited for, once one has failed."""


def prefixes_of(job: Job) -> list[str]:
    """Return how the paths of each rank's recording and snapshots begin."""
    return [process.all("recording")[0]["prefix"] for process in job]


class Forks:
    """Each rank is forked from the first of these `moments` at which it has a snapshot."""

    def __init__(self, job: Job, moments: Sequence[str], space: Workspace, deadline: float) -> None:
        self._space = space
        self._deadline = deadline
        choices = ([f"{prefix}.{moment}" for moment in moments] for prefix in prefixes_of(job))
        self._snapshots = [
            next((path for path in paths if os.path.exists(f"{path}.snapshot")), "")
            for paths in choices
        ]

    def __call__(self, events: Events) -> Ending:
        with suppress(OSError), ExitStack() as exits:
            pipes = []
            for snapshot in self._snapshots:
                pipes.append(os.open(f"{snapshot}.pipe", os.O_WRONLY | os.O_NONBLOCK))
                exits.callback(os.close, pipes[-1])
            self._space.clear_output(but=self._snapshots)
            return self._run(pipes, events)
        return Ending("A snapshot is missing.", "failed")

    def _run(self, pipes: list[int], events: Events) -> Ending:
        # Each snapshot links such a path to its child's exit code.
        links = [events.folder / f"{number}.ended" for number in range(len(pipes))]

        def codes() -> list[int]:
            return [int(os.readlink(link)) for link in links if link.is_symlink()]

        def have_ended() -> bool:
            return all(map(Path.is_symlink, links))

        for pipe, link in zip(pipes, links, strict=True):
            variables = {reward.FOLDER: str(events.folder)}
            request = {"folder": str(events.folder), "ended": str(link), "variables": variables}
            os.write(pipe, json.dumps(request).encode() + b"\n")
        _wait(lambda: events.is_done() or have_ended() or any(codes()), self._deadline)
        ending = Ending(stopped=not have_ended())
        if code := next(filter(None, codes()), 0):
            ending = Ending(f"The command failed: it {how_it_ended(code)}.", "failed")
            _wait(lambda: events.is_done() or have_ended(), _GRACE)
        elif not have_ended() and not events.is_done():
            ending = hang(self._deadline)
        for pipe in pipes:
            os.write(pipe, b"{}\n")
        _wait(have_ended, _GRACE)
        return ending


def _wait(is_over: Callable[[], bool], seconds: float) -> None:
    end = time.monotonic() + seconds
    while not is_over() and time.monotonic() < end:
        time.sleep(0.005)
