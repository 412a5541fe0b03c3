"""Checks a target in each of its layouts."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from typing import Any

from seqcheck.core import known_findings
from seqcheck.core.case import Value
from seqcheck.core.errors import BadSetting, CannotCheck, SetupFailed, Unsupported
from seqcheck.core.files import PathLike
from seqcheck.core.layout import Layout, check_ranks
from seqcheck.core.report import Report
from seqcheck.core.result import Result
from seqcheck.environments.pins import parse_pins
from seqcheck.processes.hardware import Hardware
from seqcheck.search import demands, outcomes
from seqcheck.search.downstream_calls import judge_calls
from seqcheck.search.fewer_ranks import MANY_RANKS, moved_to, on_fewer_ranks, same_axes
from seqcheck.search.findings import Moved
from seqcheck.search.request import Request
from seqcheck.search.searching import search_results
from seqcheck.search.session import GivenTarget, Session
from seqcheck.search.trials import Runner
from seqcheck.targets import catalogue
from seqcheck.targets.driver import Job


def check(
    target: Any,
    *,
    kind: str | None = None,
    settings: Mapping[str, Value] | None = None,
    layouts: Iterable[Layout | str] = (),
    pins: Iterable[str] = (),
    launcher: str | None = None,
    device: str = "cpu",
    known: PathLike | None = None,
    seed: int = 0,
    max_examples: int | None = None,
    budget: float | None = None,
    deadline: float | None = None,
    require: Iterable[str] = (),
    strict: bool = False,
    isolate: bool = True,
) -> Report:
    """Check a collator, a `Target`, a built-in target's name or a `file.py:name` address.

    The options are those of `seqcheck check`; `settings` is `--set`, and `pins` is `--with`.
    The target runs in a fork of this process, or with `isolate=False` in this process itself.
    Bad input raises `CannotCheck`. Findings raise nothing until `raise_for_failures` is called.
    """
    required = demands.known_rules(require)
    layouts = [layouts] if isinstance(layouts, Layout | str) else layouts
    request = Request(
        kind=kind,
        settings=dict(settings or {}),
        layouts=[Layout.parse(item) if isinstance(item, str) else item for item in layouts],
        pins=parse_pins([pins] if isinstance(pins, str) else pins),
        launcher=launcher,
        known=known_findings.load(known) if known else (),
        seed=seed,
        max_examples=max_examples,
        budget=budget,
    )
    with Session(deadline=deadline, hardware=Hardware.here(device), isolate=isolate) as session:
        results = check_in(session, GivenTarget(target), request)
    return Report(seed=seed, results=demands.apply(results, required, strict), strict=strict)


def check_in(session: Session, target: GivenTarget, request: Request) -> list[Result]:
    """A layout or a set of settings that cannot run gives an error, and the others still run.

    If bad input stops them all, that is raised.
    """
    layouts = request.layouts or session.layouts(target, request.kind, request.pins)
    for layout in layouts:
        check_ranks(layout, session.hardware.nodes_for(layout.world_size, request.launcher))
        if target.built_in:
            catalogue.check_layout(target.built_in, layout)
    searches = _Searches(session, target, request.shared_by(len(layouts) * len(request.points)))
    for layout in layouts:
        searches.run(layout, request.settings, request.points)
    return searches.results()


class _Searches:
    """The searches of one target: one for each layout and set of settings."""

    def __init__(self, session: Session, target: GivenTarget, request: Request) -> None:
        self.session, self.target, self.request = session, target, request
        self.done: list[tuple[Job, list[Result] | CannotCheck]] = []
        self.calls: dict[str, list[Result]] = {}

    def run(
        self, layout: Layout, settings: dict[str, Value], points: Sequence[dict[str, Value]]
    ) -> None:
        request = self.request
        loaded = Job(target=self.target.name, kind=request.kind, layout=layout, settings=settings)
        waiting, need_reload = deque(points), []
        while waiting:  # After an error, the target is loaded again for the points that are left.
            job = loaded
            try:
                with self._open(loaded) as runner:
                    # Signatures are the same in every layout.
                    if not self.calls.get(repr(settings)):
                        base = outcomes.blank(loaded, request.pins, runner)
                        judged = judge_calls(base, runner.spec.calls, request.known)
                        self.calls[repr(settings)] = judged
                    at_load = {option.name for option in runner.spec.options if option.at_load}
                    while waiting:
                        point = waiting.popleft()
                        job = replace(loaded, settings=settings | point)
                        if at_load.isdisjoint(point):
                            self.done.append((job, self._search(runner, job)))
                        else:
                            need_reload.append(job.settings)
            except CannotCheck as error:
                self.done.append((job, error))
                if job is loaded:
                    break
        for others in need_reload:
            self.run(layout, others, [{}])

    def _search(self, runner: Runner, job: Job) -> list[Result]:
        layout, session = same_axes(job.layout), self.session
        with ExitStack() as stack:

            def smaller(fixed: frozenset[str]) -> Moved | None:
                # On GPUs, the two worlds would share the first few.
                many = job.layout.world_size > max(MANY_RANKS, layout.world_size)
                if many and runner.launcher and session.hardware.device == "cpu":
                    with suppress(CannotCheck):  # A target need not support the smaller layout.
                        second = stack.enter_context(Session(deadline=session.deadline))
                        opened = second.runner(
                            self.target, replace(job, layout=layout), self.request.pins, None
                        )
                        return moved_to(stack.enter_context(opened), layout, runner.spec, fixed)
                return None

            return search_results(runner, job, self.request, session.progress, smaller)

    def results(self) -> list[Result]:
        stops = [found for _, found in self.done if isinstance(found, CannotCheck)]
        if len(stops) == len(self.done) > 0 and not any(
            isinstance(stop, SetupFailed | Unsupported) for stop in stops
        ):
            raise stops[0]
        taken = {
            repr(job.settings) for job, found in self.done if not isinstance(found, BadSetting)
        }
        results = []
        for job, found in self.done:
            if not isinstance(found, CannotCheck):
                results += [self._on_fewer_ranks(job, result) for result in found]
                continue
            # Options differ by layout, so settings choose among a target's default layouts.
            chosen_away = (
                isinstance(found, BadSetting)
                and not self.request.layouts
                and (repr(job.settings) in taken or self._only_loaded(job))
            )
            skipped = chosen_away or isinstance(found, Unsupported)
            blank = outcomes.blank(job, self.request.pins)
            results.append(
                replace(blank, status="skipped" if skipped else "error", message=str(found))
            )
        return results + [result for judged in self.calls.values() for result in judged]

    def _only_loaded(self, job: Job) -> bool:
        """Whether it stopped as it loaded, before any of several points was tried."""
        return job.settings == self.request.settings and {} not in self.request.points

    def _open(self, job: Job) -> AbstractContextManager[Runner]:
        return self.session.runner(self.target, job, self.request.pins, self.request.launcher)

    def _on_fewer_ranks(self, job: Job, result: Result) -> Result:
        if self.request.launcher not in (None, "fork"):
            return result  # Each other layout would be a launch of its own.
        return on_fewer_ranks(result, lambda layout: self._open(replace(job, layout=layout)))
