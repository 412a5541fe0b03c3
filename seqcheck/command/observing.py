"""Runs a command under the observer: once as it is, again to probe it, and then on other cases."""

import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from seqcheck.command import failures, records
from seqcheck.command.attention_reruns import probe_attention
from seqcheck.command.event_files import Events
from seqcheck.command.execution import Command, Ending, execute
from seqcheck.command.forks import Forks
from seqcheck.command.gradient_reruns import probe_gradient, undo_clipping
from seqcheck.command.inputs import GeneratedFiles
from seqcheck.command.reruns import Reruns, Way
from seqcheck.command.settings import PROMPTS, Settings
from seqcheck.command.workspace import Workspace, scratch_folder, sees_gpus
from seqcheck.core.case import Case
from seqcheck.core.errors import CannotCheck
from seqcheck.environments.building import Environment, cache_folder
from seqcheck.observer.files import FIRST, LAST, UNREAD
from seqcheck.rules.records_of_a_job import records_in
from seqcheck.sandbox.access import Access
from seqcheck.trace.events import Job, ObservedProcess, jobs_of
from seqcheck.trace.source import Source
from seqcheck.trace.training import Intent, Training

_MOST_ADDED = 800
_LEAST_ROOM = 1 << 20
_RUN_ONCE = {
    "attention": "The job was run only once, and its layers could not be run again within it. "
    "`seqcheck run --reruns` runs it again.",
    "gradient": "The job was run only once, so its gradient was not tested against its loss. "
    "`seqcheck run --reruns` does that.",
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
    may_choose_its_mean: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)
    """Further environment variables."""


@dataclass
class Seen:
    ending: Ending = field(default_factory=Ending)
    processes: list[ObservedProcess] = field(default_factory=list)
    trainings: list[Training] = field(default_factory=list)
    steps_taken: int = 0
    wants_more: bool = False
    """It is to be run again on more records, and was not probed."""
    has_records: bool = False
    """The command names the generated records, or was seen to train on them."""
    prompts: Source | None = None
    """The generated records, if the command samples its own completions of them."""
    reward_calls: list[list[Any]] = field(default_factory=list)
    stand_ins: list[str] = field(default_factory=list)

    @property
    def troubles(self) -> list[str]:
        """The observer's own errors. Whatever it missed could look like a fault, or hide one."""
        return [event["message"] for each in self.processes for event in each.all("trouble")]


def observe(
    words: Sequence[str],
    values: Mapping[str, str],
    conditions: Conditions,
    then: Callable[["Runs"], None] = lambda _: None,
) -> Seen:
    """`values` are those of the placeholders that `--vary` names.

    `then` may run other cases. It is called if the first run ended well, on generated records.
    """
    scratch = scratch_folder()
    with scratch:
        return Runs(words, values, conditions, scratch).observe(then)


def _is_recorded(training: Training) -> bool:
    is_recorded = all(process.all("recording") for process in training.job)
    return is_recorded and bool(training.steps) and not training.unseen


class Runs:
    """The runs of one command, which share a scratch folder."""

    def __init__(
        self,
        words: Sequence[str],
        values: Mapping[str, str],
        conditions: Conditions,
        scratch: TemporaryDirectory[str],
    ) -> None:
        self.conditions = conditions
        self._scratch = scratch
        folder = Path(scratch.name, "work").resolve()
        variables = conditions.environment.variables(on_gpu=sees_gpus(conditions.device))
        self.inputs = GeneratedFiles(
            folder / "inputs", conditions.settings, conditions.seed, variables
        )
        self._space = Workspace(folder, self.inputs, values, conditions.steps)
        self._words = self._space.filled(words)
        for name in values.keys() - self._space.named:
            raise CannotCheck(f"--vary {name} changes nothing: the command has no {{{name}}}.")
        self.case = records.first_case(conditions.settings, conditions.seed)
        self.inputs.write(self.case)
        self.first = Seen()
        self.first_read: set[Path] = set()
        """The generated files that the first run read."""
        self.seconds = 0.0
        """How long the first run took."""
        self._deadline = conditions.deadline

    def _command(self, access: Access, events: Events, **observer: Any) -> Command:
        given = self.conditions
        space = self._space
        caches = ((cache_folder() / "bytecode").resolve(),)
        access = replace(access, paths=(space.folder, *access.paths), caches=caches)
        observer["base_seed"] = given.seed
        variables = space.variables(given.environment, given.device, given.gpus, events, **observer)
        variables |= given.variables
        return Command(
            self._words, variables, access, self._scratch, events.snapshots, events.trainers
        )

    def observe(self, then: Callable[["Runs"], None]) -> Seen:
        conditions = self.conditions
        events = self._space.events
        began = time.monotonic()

        def meanwhile(ending: Ending) -> None:
            """Read the first run, and run it again while its snapshots are still there."""
            self.seconds = time.monotonic() - began
            self._deadline = min(self._deadline, 10 + 2 * self.seconds)
            self.first_read = self.inputs.files_read()
            self.first = self._read(events, ending)
            self.first.wants_more = self._is_one_step()
            if self.first.wants_more:
                return
            self._probe_first_run()
            trainings = self.first.trainings
            is_sound = trainings and all(map(_is_recorded, trainings))
            if is_sound and not self.first.ending.problem and self.first.has_records:
                then(self)

        # A snapshot keeps its sandbox, and a rerun must change nothing that the user has opened up.
        forks = conditions.access == Access() and conditions.reruns is not False
        reruns = conditions.reruns
        command = self._command(conditions.access, events, reruns=reruns, forks=forks, seeds={})
        ending = execute(command, conditions.deadline, events.is_done, meanwhile)
        if self.first.ending.problem and ending.cause != "keeper":
            ending = replace(self.first.ending, output=ending.output, account=ending.account)
        self.first.ending = ending
        return self.first

    def _is_one_step(self) -> bool:
        """True if one step took all the records, and more of them would allow the reruns."""
        given = self.conditions
        is_open = "records" not in given.settings.given and given.settings.records < _MOST_ADDED
        jobs = self.first.trainings
        if not is_open or given.steps == 1 or len(jobs) != 1 or not self.first.ending.is_whole:
            return False
        (job,) = jobs
        is_one = _is_recorded(job) and len(job.steps) == 1 and job.source
        return bool(is_one and 2 * records_in(job.steps[0], job) > given.settings.records)

    def _is_full(self) -> bool:
        return shutil.disk_usage(self._scratch.name).free < _LEAST_ROOM

    def _read(self, events: Events, ending: Ending, first: Training | None = None) -> Seen:
        processes = events.processes()
        if not events.is_intact:
            ending = Ending(failures.EVENTS_LOST, "events lost")
        elif not ending.problem and self._is_full():
            ending = Ending(failures.DISK_FULL, "disk full")
        elif ending.is_whole and (hidden := failures.hidden_problem(ending.account, processes)):
            ending = Ending(hidden, "failed")
        seen = Seen(ending, list(processes.values()))
        seen.reward_calls = events.reward_calls()
        seen.stand_ins = events.stand_ins()
        if ending.problem:
            seen.steps_taken = max((each.steps_taken() for each in seen.processes), default=0)
        if not seen.troubles and not (first and ending.problem):
            self.interpret(seen, self.inputs.source, first)
        return seen

    def interpret(self, seen: Seen, source: Source, first: Training | None) -> None:
        """Give a run its jobs, under the source's policy."""
        settings = self.conditions.settings
        is_named = self._space.names_records
        intent = Intent(
            attention_window=settings.attention_window,
            rows_per_step=settings.rows_per_step,
            has_any_loss="loss" in settings.given and settings.policy.loss == "any",
            may_choose_its_mean=self.conditions.may_choose_its_mean,
            has_template=bool(settings.template),
            steps=self.conditions.steps,
        )

        def training_of(job: Job, source: Source | None) -> Training:
            whole = seen.ending.is_whole
            return Training(
                job, policy, source, named=is_named, whole=whole, intent=intent, first_run=first
            )

        # A model samples the records' ids too, so such a job's tokens cannot be traced by id.
        policy = source.policy
        samples = settings.format in PROMPTS and is_named
        seen.prompts = source if samples else None
        seen.trainings = []
        for job in jobs_of(seen.processes):
            training = training_of(job, None if samples else source)
            if settings.teacher and training.source and 1 in training.evaluations:
                training = training_of(job, None)
            training.rerun_doubts = dict(_RUN_ONCE)
            any(map(training.resume, reversed(seen.trainings)))
            seen.trainings.append(training)
        seen.has_records = is_named or any(training.source for training in seen.trainings)

    def _probe_first_run(self) -> None:
        if self.first.ending.cause == "hang" or self._is_full():
            return
        for training in filter(_is_recorded, self.first.trainings):
            ways: list[Way] = [self.forks(training, LAST, UNREAD, FIRST)]
            ways += [self.start_again] if training is self.first.trainings[0] else []
            reruns = Reruns(training, self._space, ways)
            if reruns.recorded:
                training.rerun_doubts = {}
                training.rerun_steps = len(reruns.recorded)
                probe_attention(training, reruns)
                undo_clipping(training, reruns)
                probe_gradient(training, reruns)

    def forks(self, training: Training, *moments: str) -> Forks:
        return Forks(training.job, moments, self._space, self._deadline)

    def start_again(self, events: Events) -> Ending:
        """Run the command from its start, with the first run's seeds and nothing opened up."""
        job = self.first.trainings[0].job
        seeds = {str(process.rank): process.all("started")[0]["seed"] for process in job}
        command = self._command(Access(), events, reruns=True, forks=False, seeds=seeds)
        self._space.clear_output()
        try:
            return execute(command, self._deadline, events.is_done)
        except CannotCheck as error:  # This system cannot protect files that the user opened up.
            return Ending(str(error), "failed")

    def of_case(self, case: Case, way: Way) -> Seen:
        self.inputs.write(case)
        events = self._space.new_events("case")
        return self._read(events, way(events), self.first.trainings[0])

    def probe_case(self, seen: Seen, way: Way, *, attention: bool, only: int | None) -> None:
        """Probe the latest case. The gradient is tested against the loss in the first run alone."""
        for training in filter(_is_recorded, seen.trainings[:1]):
            reruns = Reruns(training, self._space, [way])
            if reruns.recorded and (attention or only is not None):
                probe_attention(training, reruns, None if attention else only)
            if reruns.recorded:
                undo_clipping(training, reruns)
