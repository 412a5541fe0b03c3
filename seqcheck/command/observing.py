"""Runs a command once under the observer, and then runs its small jobs again to probe them."""

import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from seqcheck.command import failures
from seqcheck.command.attention_reruns import probe_attention
from seqcheck.command.event_files import Events
from seqcheck.command.execution import Command, Ending, execute
from seqcheck.command.gradient_reruns import probe_gradient, undo_clipping
from seqcheck.command.reruns import Reruns
from seqcheck.command.settings import PROMPTS, Settings
from seqcheck.command.workspace import Workspace, scratch_folder
from seqcheck.core.errors import CannotCheck
from seqcheck.environments.building import Environment, cache_folder
from seqcheck.sandbox.access import Access
from seqcheck.trace.events import ObservedProcess, jobs_of
from seqcheck.trace.source import Source
from seqcheck.trace.training import Training

_LEAST_ROOM = 1 << 20
_RUN_ONCE = {
    "attention": "The job was run only once, and its layers could not be run again within it. "
    "--reruns runs it again.",
    "gradient": "The job was run only once, so its gradient was not tested against its loss. "
    "--reruns does that.",
}


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """How a command is run. The fields are as the arguments of `runner.run`."""

    settings: Settings
    environment: Environment
    seed: int
    steps: int | None
    deadline: float
    access: Access
    device: str | None
    gpus: int | None
    reruns: bool | None


@dataclass
class Seen:
    ending: Ending = field(default_factory=Ending)
    processes: list[ObservedProcess] = field(default_factory=list)
    trainings: list[Training] = field(default_factory=list)
    steps_taken: int = 0
    prompts: Source | None = None
    """The generated records, if the command samples its own completions of them."""
    reward_calls: list[list[Any]] = field(default_factory=list)
    stand_ins: list[str] = field(default_factory=list)


def observe(words: Sequence[str], values: Mapping[str, str], conditions: Conditions) -> Seen:
    """`values` are those of the placeholders that `--vary` names."""
    scratch = scratch_folder()
    with scratch:
        return _Run(words, values, conditions, scratch).observe()


class _Run:
    def __init__(
        self,
        words: Sequence[str],
        values: Mapping[str, str],
        conditions: Conditions,
        scratch: TemporaryDirectory[str],
    ) -> None:
        self._conditions = conditions
        self._scratch = scratch
        folder = Path(scratch.name, "work").resolve()
        self._space = Workspace(
            folder, conditions.settings, conditions.seed, values, conditions.steps
        )
        self._words = self._space.filled(words)
        for name in values.keys() - self._space.named:
            raise CannotCheck(f"--vary {name} changes nothing: the command has no {{{name}}}.")
        self._seen = Seen()
        self._began = time.monotonic()
        self._deadline = conditions.deadline

    def _command(self, access: Access, events: Events, **observer: Any) -> Command:
        given = self._conditions
        space = self._space
        caches = ((cache_folder() / "bytecode").resolve(),)
        access = replace(access, paths=(space.folder, *access.paths), caches=caches)
        variables = space.variables(given.environment, given.device, given.gpus, events, **observer)
        return Command(self._words, variables, access, self._scratch, events.snapshots)

    def observe(self) -> Seen:
        conditions = self._conditions
        events = self._space.events
        # A snapshot keeps its sandbox, and a rerun must change nothing that the user has opened up.
        forks = conditions.access == Access() and conditions.reruns is not False
        reruns = conditions.reruns
        command = self._command(conditions.access, events, reruns=reruns, forks=forks, seeds={})
        ending = execute(command, conditions.deadline, events.is_done, self._read)
        seen = self._seen
        seen.ending = replace(ending, **self._problem(ending))
        return seen

    def _is_full(self) -> bool:
        return shutil.disk_usage(self._scratch.name).free < _LEAST_ROOM

    def _problem(self, ending: Ending) -> dict[str, Any]:
        """Return the fields of an ending, if it hides a problem."""
        events = self._space.events
        if not events.is_intact:
            return {"problem": failures.EVENTS_LOST, "cause": "events lost"}
        if not ending.problem and self._is_full():
            return {"problem": failures.DISK_FULL, "cause": "disk full"}
        hidden = ending.is_whole and failures.hidden_problem(ending.account, events.processes())
        return {"problem": hidden, "cause": "failed"} if hidden else {}

    def _read(self, ending: Ending) -> None:
        """Read the first run, and probe its jobs while their snapshots are still there."""
        ending = replace(ending, **self._problem(ending))
        self._deadline = min(self._deadline, 10 + 2 * (time.monotonic() - self._began))
        space = self._space
        settings = self._conditions.settings
        seen = self._seen
        seen.processes = list(space.events.processes().values())
        seen.reward_calls = space.events.reward_calls()
        seen.stand_ins = space.events.stand_ins()
        if ending.problem:
            seen.steps_taken = max((each.steps_taken() for each in seen.processes), default=0)
        if any(process.all("trouble") for process in seen.processes):
            return  # Whatever the observer missed could look like a fault, or hide one.
        # A model samples the records' ids too, so such a job's tokens cannot be traced by id.
        samples = settings.format in PROMPTS and space.names_records
        seen.prompts = space.source if samples else None
        for job in jobs_of(seen.processes):
            training = Training(
                job,
                settings.policy,
                None if samples else space.source,
                named=space.names_records and not samples,
                whole=ending.is_whole,
                attention_window=settings.attention_window,
            )
            training.rerun_doubts = dict(_RUN_ONCE)
            is_recorded = all(process.all("recording") for process in job)
            is_stuck = ending.cause == "hang" or self._is_full()
            if is_recorded and training.steps and not training.unseen and not is_stuck:
                self._probe(training, is_first=not seen.trainings)
            seen.trainings.append(training)

    def _probe(self, training: Training, *, is_first: bool) -> None:
        start_again = self._start_again if is_first else None
        with Reruns(training, self._space, start_again, self._deadline) as reruns:
            if reruns.recorded:
                training.rerun_doubts = {}
                probe_attention(training, reruns)
                undo_clipping(training, reruns)
                probe_gradient(training, reruns)

    def _start_again(self, events: Events, seeds: Mapping[str, int]) -> None:
        command = self._command(Access(), events, reruns=True, forks=False, seeds=seeds)
        with suppress(CannotCheck):  # This system cannot protect files that the user opened up.
            execute(command, self._deadline, events.is_done)
