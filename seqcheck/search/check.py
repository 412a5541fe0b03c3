"""Checks a target in each layout, and moves each failure to the fewest ranks that show it."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from seqcheck.core import known_findings
from seqcheck.core.case import Value, Values
from seqcheck.core.errors import BadSetting, CannotCheck, SetupFailed, Unsupported
from seqcheck.core.files import PathLike
from seqcheck.core.layout import Layout, check_ranks
from seqcheck.core.report import Report
from seqcheck.core.result import Result, Status
from seqcheck.environments.releases import pins_from
from seqcheck.processes.hardware import Hardware
from seqcheck.search import demands, outcomes
from seqcheck.search.searching import Request, search_results
from seqcheck.search.session import GivenTarget, Session
from seqcheck.search.shrink import same_axes
from seqcheck.search.trials import Runner, Trials
from seqcheck.targets import catalogue
from seqcheck.targets.driver import Job

MANY_RANKS = 8
"""On more ranks than this, witnesses are shrunk on a smaller layout."""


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
        pins=pins_from([pins] if isinstance(pins, str) else pins),
        launcher=launcher,
        known=known_findings.load(known),
        seed=seed,
        max_examples=max_examples,
        budget=budget,
    )
    with Session(deadline=deadline, hardware=Hardware.here(device), isolate=isolate) as session:
        results = check_in(session, GivenTarget(target), request)
    return Report(seed=seed, results=demands.apply(results, required, strict), strict=strict)


def check_in(session: Session, target: GivenTarget, request: Request) -> list[Result]:
    """Search the target in each layout and with each set of settings, and return all results.

    A search that cannot run gives an error result, and the others still run. If bad input stops
    them all, that error is raised.
    """
    job = Job(target=target.name, kind=request.kind, pins=request.pins)
    layouts = request.layouts or session.layouts(target, job)
    job = replace(job, settings=request.settings, launcher=request.launcher)
    for layout in layouts:
        check_ranks(layout, session.hardware.nodes_for(layout.world_size, job.launcher))
        if target.built_in:
            catalogue.check_layout(target.built_in, layout)
    searches = _Searches(session, target, request.shared_by(len(layouts) * len(request.points)))
    for layout in layouts:
        searches.run(replace(job, layout=layout), request.points)
    return searches.results()


class _Searches:
    """The searches of one target: one for each layout and set of settings."""

    def __init__(self, session: Session, target: GivenTarget, request: Request) -> None:
        self.session = session
        self.target = target
        self.request = request
        self.done: list[tuple[Job, list[Result] | CannotCheck]] = []
        self.calls: dict[str, list[Result]] = {}

    def run(self, loaded: Job, points: Sequence[Values]) -> None:
        """Load the target for a job, and search it with each point's further settings."""
        settings = loaded.settings
        waiting = deque(points)
        need_reload = []
        while waiting:  # After an error, the target is loaded again for the points that are left.
            job = loaded
            try:
                with self.session.runner(loaded, self.target) as runner:
                    # Signatures are the same in every layout.
                    if not self.calls.get(repr(settings)):
                        self.calls[repr(settings)] = outcomes.judge_calls(
                            outcomes.blank(loaded, runner), runner.spec.calls, self.request.known
                        )
                    at_load = {option.name for option in runner.spec.options if option.at_load}
                    while waiting:
                        point = waiting.popleft()
                        job = replace(loaded, settings=settings | point)
                        if at_load.isdisjoint(point):
                            self.done.append((job, self._search(runner, job)))
                        else:
                            need_reload.append(job)
            except CannotCheck as error:
                self.done.append((job, error))
                if job is loaded:
                    break
        for job in need_reload:
            self.run(job, [{}])

    def _search(self, runner: Runner, job: Job) -> list[Result]:
        layout = same_axes(job.layout)
        session = self.session
        with ExitStack() as stack:

            def open_smaller() -> Runner | None:
                """Open a smaller layout in which to shrink witnesses, if that would be faster."""
                # On GPUs, the two worlds would share the first few.
                many = job.layout.world_size > max(MANY_RANKS, layout.world_size)
                if many and runner.launcher and session.hardware.device == "cpu":
                    with suppress(CannotCheck):  # A target need not support the smaller layout.
                        second = stack.enter_context(Session(deadline=session.deadline))
                        small = replace(job, layout=layout, launcher=None)
                        return stack.enter_context(second.runner(small, self.target))
                return None

            return search_results(runner, job, self.request, session.progress, open_smaller)

    def results(self) -> list[Result]:
        """Return the results of all searches, or raise the error if bad input stopped them all."""
        request = self.request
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
            before_any_point = job.settings == request.settings and {} not in request.points
            # Options differ by layout, so settings choose among a target's default layouts.
            chosen_away = (
                isinstance(found, BadSetting)
                and not request.layouts
                and (repr(job.settings) in taken or before_any_point)
            )
            skipped = chosen_away or isinstance(found, Unsupported)
            status: Status = "skipped" if skipped else "error"
            results.append(replace(outcomes.blank(job), status=status, message=str(found)))
        return results + [result for judged in self.calls.values() for result in judged]

    def _on_fewer_ranks(self, job: Job, result: Result) -> Result:
        """Return the result with its witness on the smallest layout that fails in the same way."""
        if job.launcher not in (None, "fork"):
            return result  # Each other layout would be a launch of its own.
        if result.status != "failed" or result.known or result.cause in ("hung", "flood"):
            return result
        assert result.witness is not None
        for layout in _smaller(result.witness.layout):
            witness = replace(result.witness, layout=layout)
            small = replace(job, layout=layout)
            same = []
            # A target need not support the smaller layout.
            with suppress(CannotCheck), self.session.runner(small, self.target) as runner:
                if not runner.spec.lacks(witness):
                    found = Trials(runner, result.settings).of(witness).violations(result.rule)
                    same = [v for v in found if v.cause == result.cause and not v.warning]
            if same:
                moved = outcomes.of_violation(replace(result, witness=witness), same[0])
                return self._on_fewer_ranks(job, moved)
        return result


def _smaller(layout: Layout) -> list[Layout]:
    """Return the layouts that are smaller along one axis.

    A single rank is left out, because a target takes other code paths there.
    """
    layouts = (
        replace(layout, **{axis: fewer})
        for axis, size in vars(layout).items()
        for fewer in range(1, min(size, 4))
    )
    return [smaller for smaller in layouts if smaller.world_size > 1]
