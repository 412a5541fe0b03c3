"""Opens a runner for a job: in this process, in a worker, or on ranks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from seqcheck.core.case import Value
from seqcheck.core.errors import BadSetting, CannotCheck, Unsupported, unknown
from seqcheck.core.layout import Layout
from seqcheck.core.spec import Process
from seqcheck.environments.pins import imported_by
from seqcheck.ranks.hardware import Hardware
from seqcheck.ranks.local import Local, quiet_with_deadline
from seqcheck.search.trials import Runner
from seqcheck.targets import catalogue
from seqcheck.targets.driver import Job, uses_deepspeed
from seqcheck.targets.user.loading import (
    address_of,
    as_target,
    default_layouts,
    import_target,
    is_file,
    user_driver,
)

if TYPE_CHECKING:
    from seqcheck.ranks.launch import Launch
    from seqcheck.ranks.nodes import Nodes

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

    def libraries(
        self, layout: Layout, settings: Mapping[str, Value] | None = None
    ) -> tuple[str, ...]:
        if self.built_in:
            return self.built_in.needs(layout, settings) + self.built_in.optional
        file = self.name.rpartition(":")[0]
        imported = imported_by(Path(file)) if is_file(file) else ()
        on_deepspeed = "accelerate" in imported and uses_deepspeed(layout, settings or {})
        if on_deepspeed and "deepspeed" not in imported:
            return (*imported, "deepspeed")
        return imported

    def import_key(self, job: Job) -> object:
        """A key that is equal for jobs that import the same code, and can share a fork server."""
        if self.built_in is None:
            return self.name
        return self.built_in.libraries[:1], [
            job.settings.get(n) for n in self.built_in.code_settings
        ]


class Session:
    """Keeps at most one launch open, which the next job reuses if it needs the same one."""

    def __init__(
        self,
        *,
        deadline: float | None = None,
        progress: Progress | None = None,
        hardware: Hardware | None = None,
    ) -> None:
        self.hardware = hardware or Hardware()
        self.hardware.require_device()
        self.logs: Path | None = None
        """The folder in which each rank's log is kept."""
        self.accelerate_config: str | None = None
        """The file that the launcher `accelerate` starts ranks with."""
        self._nodes: Nodes | None = None
        self.deadline = deadline or DEADLINE
        self.progress: Progress = progress or (lambda *_: None)
        self._launch: tuple[object, Launch] | None = None

    def __enter__(self) -> Self:
        if self.hardware.cluster:
            from seqcheck.ranks.nodes import Nodes

            self.progress("waiting for the other nodes", 0, 0)
            self._nodes = Nodes(self.hardware.cluster)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        if self._nodes:
            self._nodes.close()

    def close(self) -> None:
        if self._launch:
            (_, launch), self._launch = self._launch, None
            launch.close()

    def layouts(self, target: GivenTarget, kind: str | None, pins: tuple[str, ...]) -> list[Layout]:
        """The layouts that a target runs on when none is asked for."""
        if target.built_in:
            return list(target.built_in.layouts)
        if pins and target.code is None:
            launch = self._launch_for(target, Job(target=target.name), pins, None)
            layouts: list[Layout] = launch.ask(("layouts", target.name, kind))[0]
            if not self.hardware.can_preload:
                self.close()  # That fork server has imported the target.
            return layouts
        return default_layouts(as_target(self._imported(target), kind))

    @contextmanager
    def runner(
        self, target: GivenTarget, job: Job, pins: tuple[str, ...], launcher: str | None
    ) -> Iterator[Runner]:
        if launcher not in (None, *LAUNCHERS) and not self.accelerate_config:
            raise unknown("launcher", str(launcher), LAUNCHERS)
        if target.built_in:
            catalogue.check_layout(target.built_in, job.layout)
            if not pins and not job.settings.keys() & target.built_in.code_settings:
                catalogue.require_libraries(target.built_in, job.layout, job.settings)
        # Trainer libraries set global state, so they never run in the user's own process.
        if not (pins or launcher or (target.built_in and target.built_in.libraries)):
            with quiet_with_deadline(self.deadline):
                driver = (
                    catalogue.load(job)
                    if target.built_in
                    else user_driver(self._imported(target), job)
                )
            if not (
                driver.spec.needs_ranks
                or (driver.spec.process is Process.WORKER and target.importable)
            ):
                yield Local(driver, self.deadline)
                return
        from seqcheck.ranks.world import World

        if shortage := self.hardware.gpu_shortage(job.layout.world_size, launcher):
            raise Unsupported(shortage)
        world = None
        try:
            launch = self._launch_for(target, job, pins, launcher)
            self.progress(f"loading {job.target}", 0, 0)
            world = World(launch, job, launcher=launcher, deadline=self.deadline, logs=self.logs)
            yield world
            world.stop()
        except (BadSetting, Unsupported):
            # After a refusal, the next job can still use the launch.
            if world:
                world.stop()
            raise
        except BaseException:
            self.close()
            raise

    def _imported(self, target: GivenTarget) -> Any:
        if target.code is None:
            with quiet_with_deadline(10 * DEADLINE):
                target.code = import_target(target.name)
        return target.code

    def _launch_for(
        self, target: GivenTarget, job: Job, pins: tuple[str, ...], launcher: str | None
    ) -> "Launch":
        from seqcheck.environments.building import environment
        from seqcheck.ranks.launch import Launch
        from seqcheck.ranks.launchers import LaunchPlan

        if not target.importable:
            raise CannotCheck(
                f"{target.name} must run in other processes, which cannot import it. "
                "Define it at the top level of a file, and pass it as 'file.py:name'."
            )
        libraries = target.libraries(job.layout, job.settings)
        built = environment(pins, libraries, lambda doing: self.progress(doing, 0, 0))
        nodes = self.hardware.nodes_for(job.layout.world_size, launcher)
        plan = LaunchPlan(
            ranks=None if launcher in (None, "fork") else job.layout.world_size // nodes,
            accelerate_config=self.accelerate_config if launcher == "accelerate" else None,
            device=self.hardware.device,
            nodes=nodes,
        )
        if self._launch is None or self._launch[0] != (built, plan):
            self.close()
            self.progress(f"starting {launcher if plan.ranks else 'a worker'}", 0, 0)
            launch = Launch(plan, built, self.hardware, self._nodes if nodes > 1 else None)
            self._launch = ((built, plan), launch)
        self._launch[1].use_library(target.import_key(job))
        return self._launch[1]
