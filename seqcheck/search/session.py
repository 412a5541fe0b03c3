"""Opens a runner for a job: in a fork of this process, in a new worker, or on ranks."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from seqcheck.core.case import Values
from seqcheck.core.errors import BadSetting, CannotCheck, Unsupported, unknown
from seqcheck.core.layout import Layout
from seqcheck.core.spec import RunsIn
from seqcheck.environments.building import Environment, environment
from seqcheck.environments.pins import imported_by
from seqcheck.processes.hardware import Hardware, cores_for_cases
from seqcheck.processes.lanes import Lanes
from seqcheck.processes.launch import Launch
from seqcheck.processes.launchers import LaunchPlan, holds_threads
from seqcheck.processes.local import Local, quiet_with_deadline
from seqcheck.processes.nodes import Nodes
from seqcheck.processes.world import World
from seqcheck.report.console import note
from seqcheck.search.trials import Runner
from seqcheck.targets import catalogue
from seqcheck.targets.driver import Job, engine_needs_gpus, uses_deepspeed
from seqcheck.targets.user.loading import (
    address_of,
    import_target,
    is_file,
    outline,
)

LAUNCHERS = ("fork", "torchrun")
DEADLINE = 120.0
"""Seconds that one case may take, unless the user says otherwise."""

Progress = Callable[[str, int, int], None]
"""Called with the current step, the number of cases done, and their total (0 if unknown)."""


class GivenTarget:
    """A target as the user gave it: a built-in's name, `file.py:name`, or a Python object."""

    def __init__(self, given: Any) -> None:
        self.code = None if isinstance(given, str) else given
        self.name, self.importable = (given, True) if isinstance(given, str) else address_of(given)
        self.built_in = catalogue.built_in(self.name)
        self.outlines: dict[str | None, tuple[str, list[Layout]]] = {}
        """What `Session` has learnt of a user's target, by the kind that it was said to be."""

    @cached_property
    def can_be_forked(self) -> bool:
        return hasattr(os, "fork") and not holds_threads(self.code)

    def libraries(self, layout: Layout, settings: Values | None = None) -> tuple[str, ...]:
        """Return the ML libraries that the target needs in this layout, without importing it."""
        if self.built_in:
            return self.built_in.needs(layout, settings) + self.built_in.optional
        file = self.name.rpartition(":")[0]
        imported = imported_by(Path(file)) if is_file(file) else ()
        on_deepspeed = "accelerate" in imported and uses_deepspeed(layout, settings or {})
        if on_deepspeed and "deepspeed" not in imported:
            return (*imported, "deepspeed")
        return imported

    def import_key(self, job: Job) -> object:
        """Return a key that is equal for jobs that import the same code, and can share a server."""
        if self.built_in is None:
            return self.name
        return self.built_in.libraries[:1], [
            job.settings.get(n) for n in self.built_in.code_settings
        ]


class Session:
    """Opens runners, and keeps their processes for the next job to reuse.

    At most two launches stay open: one fork of this process, and one of any other kind.
    """

    def __init__(
        self,
        *,
        deadline: float | None = None,
        progress: Progress | None = None,
        hardware: Hardware | None = None,
        isolate: bool = True,
        cores: int | None = None,
    ) -> None:
        self._cores = cores or cores_for_cases()
        self.hardware = hardware or Hardware()
        self.hardware.require_device()
        self.logs: Path | None = None
        """The folder in which each rank's log is kept."""
        self.accelerate_config: str | None = None
        """The file that the launcher `accelerate` starts ranks with."""
        self._nodes: Nodes | None = None
        self.deadline = deadline or DEADLINE
        self._isolate = isolate
        self.given_deadline = deadline
        self.progress: Progress = progress or (lambda *_: None)
        self._still_waiting = self.announce if progress else note
        """Announces a long wait, even to a caller that shows no progress."""
        self.user_files: dict[str, str] = {}
        """The digest of each of the user's files that a job has run in another process."""
        self._launches: dict[bool, tuple[object, Launch]] = {}

    def __enter__(self) -> Self:
        if self.hardware.cluster:
            self.announce("waiting for the other nodes")
            self._nodes = Nodes(self.hardware.cluster)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        if self._nodes:
            self._nodes.close()

    def close(self) -> None:
        while self._launches:
            _, (_, launch) = self._launches.popitem()
            launch.close()

    def layouts(self, target: GivenTarget, job: Job) -> list[Layout]:
        """Return the layouts that a target runs on when none is asked for."""
        if target.built_in:
            return list(target.built_in.layouts)
        return self._outline(target, job)[1]

    def _outline(self, target: GivenTarget, job: Job) -> tuple[str, list[Layout]]:
        """Return the kind of a user's target and its default layouts, which takes its import."""
        if job.kind in target.outlines:
            return target.outlines[job.kind]
        launched = self._needs_launch(target, job)
        if target.code is not None or not (launched or self._forks(target)):
            found = outline(self._imported(target), job.kind)
        else:
            with self._launch(target, job, forked=not launched) as launch:
                found = launch.ask("outline", job, launch.preloads)[0]
        return target.outlines.setdefault(job.kind, found)

    def _needs_gpus(self, target: GivenTarget, job: Job) -> bool:
        """True if the job's libraries need GPUs to be pretended. Other devices have GPUs."""
        if self.hardware.device != "cpu":
            return False
        if built_in := target.built_in:
            return built_in.needs_gpus or (built_in.runs_deepspeed and engine_needs_gpus(job))
        return engine_needs_gpus(job) and self._outline(target, job)[0] == "trainer"

    @contextmanager
    def runner(self, job: Job, target: GivenTarget | None = None) -> Iterator[Runner]:
        """Load the target in the cheapest kind of process that can run it, and yield its runner.

        `target` is needed only if the user gave an object, for which the job's name is not enough.
        """
        target = target or GivenTarget(job.target)
        if job.launcher not in (None, *LAUNCHERS) and not self.accelerate_config:
            raise unknown("launcher", str(job.launcher), LAUNCHERS)
        if built_in := target.built_in:
            catalogue.check_layout(built_in, job.layout)
            if not job.pins and not job.settings.keys() & built_in.code_settings:
                catalogue.require_libraries(built_in, job.layout, job.settings)
        needs_gpus = self._needs_gpus(target, job)
        if not (needs_gpus or self._needs_launch(target, job)):
            in_turn = partial(self._world, forked=True) if self._forks(target) else self._local
            with in_turn(target, job) as runner:
                spec = runner.spec
                if not (spec.needs_ranks or (spec.process is RunsIn.WORKER and target.importable)):
                    yield runner
                    return
        if shortage := self.hardware.gpu_shortage(job.layout.world_size, job.launcher):
            raise Unsupported(shortage)
        with self._world(target, job, forked=False, needs_gpus=needs_gpus) as world:
            yield world

    def _needs_launch(self, target: GivenTarget, job: Job) -> bool:
        """True if the job needs a new process, and not a fork of this one.

        Pins need one, trainer libraries set global state, and only a new process is given a GPU.
        """
        if job.launcher or job.pins:
            return True
        if target.built_in:
            return bool(target.built_in.libraries)
        return self.hardware.device != "cpu" and target.importable

    def _forks(self, target: GivenTarget) -> bool:
        return self._isolate and not target.built_in and target.can_be_forked

    @contextmanager
    def _local(self, target: GivenTarget, job: Job) -> Iterator[Runner]:
        """Yield a runner in this very process."""
        code = None if target.built_in else self._imported(target)
        with quiet_with_deadline(self.deadline):
            driver = catalogue.load(job) if target.built_in else catalogue.user_driver(code, job)
        yield Local(driver, self.deadline)

    @contextmanager
    def _world(self, target: GivenTarget, job: Job, **how: bool) -> Iterator[Runner]:
        """Yield a runner in other processes: a fork of this one, or newly launched ones."""
        # A user's code may write to one place in every case, and ranks fill the cores already.
        is_alone = target.built_in and job.layout.world_size == 1 and not job.launcher
        is_on_cpu = self.hardware.device == "cpu" and not how.get("needs_gpus")
        with self._launch(target, job, **how) as launch, ExitStack() as stack:
            world: World
            if is_alone and is_on_cpu and self._cores > 1:
                world = Lanes(launch, job, self.deadline, self._still_waiting, self._cores)
                stack.callback(world.close_lanes)
            else:
                world = World(launch, job, self.deadline, self.logs, self._still_waiting)
            try:
                yield world
            except (BadSetting, Unsupported):
                world.stop()
                raise
            world.stop()

    @contextmanager
    def _launch(
        self, target: GivenTarget, job: Job, *, forked: bool, needs_gpus: bool = False
    ) -> Iterator[Launch]:
        """Yield a launch whose servers have imported a user's target. An error closes it."""
        try:
            launch = self._fork_for(target) if forked else self._launch_for(target, job, needs_gpus)
            try:
                if not target.built_in:
                    launch.import_target(target.name, self.deadline, self._still_waiting)
                yield launch
            finally:
                self.user_files |= launch.user_files()
        except (BadSetting, Unsupported):
            raise  # After a refusal, the next job can still use the launch.
        except BaseException:
            self.close()
            raise

    def announce(self, step: str) -> None:
        """Show a step that has no count of cases."""
        self.progress(step, 0, 0)

    def _fork_for(self, target: GivenTarget) -> Launch:
        """Return a launch that is a fork of this process, and so has the target's object."""
        # An object may have changed since an earlier fork, and a name alone does not identify it.
        key = (target.name, os.getcwd()) if target.code is None else target
        plan = LaunchPlan(forked=True)
        launch = self._reuse(
            True, key, lambda: Launch(plan, Environment(), self.hardware, None, target.code)
        )
        launch.use_library(key)
        return launch

    def _reuse(self, forked: bool, key: object, start: Callable[[], Launch]) -> Launch:
        """Return the open launch of this kind if it has this key, and otherwise replace it."""
        if forked in self._launches and self._launches[forked][0] != key:
            self._launches.pop(forked)[1].close()
        if forked not in self._launches:
            self._launches[forked] = (key, start())
        return self._launches[forked][1]

    def _imported(self, target: GivenTarget) -> Any:
        """Return the user's target, imported into this process."""
        if target.code is None:
            with quiet_with_deadline(self.deadline):
                target.code = import_target(target.name)
        return target.code

    def _launch_for(self, target: GivenTarget, job: Job, needs_gpus: bool) -> Launch:
        """Return a launch of new processes, in the environment that the pins ask for."""
        if not target.importable:
            raise CannotCheck(
                f"{target.name} must run in other processes, which cannot import it. "
                "Define it at the top level of a file, and pass it as 'file.py:name'."
            )
        launcher = job.launcher
        libraries = target.libraries(job.layout, job.settings)
        built = environment(job.pins, libraries, self.announce)
        nodes = self.hardware.nodes_for(job.layout.world_size, launcher)
        plan = LaunchPlan(
            ranks=None if launcher in (None, "fork") else job.layout.world_size // nodes,
            accelerate_config=self.accelerate_config if launcher == "accelerate" else None,
            device=self.hardware.device,
            nodes=nodes,
        )

        # `accelerate launch` is itself under test, and each node has overlays of its own.
        launched = built if plan.accelerate_config or nodes > 1 else Environment()

        def start() -> Launch:
            self.announce(f"starting {launcher if plan.ranks else 'a worker'}")
            return Launch(plan, launched, self.hardware, self._nodes if nodes > 1 else None)

        launch = self._reuse(False, (launched, plan), start)
        if target.built_in and libraries and not launched.pins:
            launch.import_torch()
        overlay = None if launched == built else built
        launch.use_library(target.import_key(job), overlay, needs_gpus)
        self.announce(f"loading {job.target}")
        return launch
