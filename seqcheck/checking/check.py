"""Checks a target in each of its layouts."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from seqcheck.checking import outcomes
from seqcheck.checking.calls import judge_calls
from seqcheck.checking.fewer_ranks import on_fewer_ranks
from seqcheck.checking.request import Request
from seqcheck.checking.searching import search_results
from seqcheck.checking.session import GivenTarget, Session
from seqcheck.core import known_findings
from seqcheck.core.case import Value
from seqcheck.core.errors import BadSetting, CannotCheck
from seqcheck.core.files import PathLike
from seqcheck.core.layout import Layout
from seqcheck.core.report import Report
from seqcheck.core.result import Result
from seqcheck.environments.pins import parse_pins
from seqcheck.ranks.hardware import Hardware
from seqcheck.search.trials import Runner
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
    deadline: float | None = None,
) -> Report:
    """Check a collator, a `Target`, a built-in target's name or a `file.py:name` address.

    The options are those of `seqcheck check`; `settings` is `--set`, and `pins` is `--with`.
    Bad input raises `CannotCheck`. Findings raise nothing until `raise_for_failures` is called.
    """
    if max_examples is not None and max_examples < 1:
        raise CannotCheck(f"max_examples must be at least 1, not {max_examples}.")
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
    )
    with Session(deadline=deadline, hardware=Hardware.here(device)) as session:
        return Report(seed=seed, results=tuple(check_in(session, GivenTarget(target), request)))


def check_in(session: Session, subject: GivenTarget, request: Request) -> list[Result]:
    def job_on(layout: Layout) -> Job:
        return Job(target=subject.name, kind=request.kind, layout=layout, settings=request.settings)

    def open_world(layout: Layout) -> AbstractContextManager[Runner]:
        return session.runner(subject, job_on(layout), request.pins, request.launcher)

    results: list[Result] = []
    calls: list[Result] = []
    refusals: list[BadSetting] = []
    for layout in request.layouts or session.layouts(subject, request.kind, request.pins):
        job, reloaded = job_on(layout), []
        try:
            with (
                outcomes.unless_set_up_fails(results, [outcomes.blank(job, request.pins)]),
                open_world(layout) as runner,
            ):
                # Signatures are the same in every layout.
                base = outcomes.blank(job, request.pins, runner)
                calls = calls or judge_calls(base, runner.spec.calls, request.known)
                at_load = {option.name for option in runner.spec.options if option.at_load}
                for point in (p for p in request.points if at_load.isdisjoint(p)):
                    fixed = replace(job, settings=job.settings | point)
                    results += search_results(runner, fixed, request, session.progress)
                reloaded = [p for p in request.points if not at_load.isdisjoint(p)]
            for point in reloaded:
                alone = replace(
                    request, settings=job.settings | point, points=({},), layouts=[layout]
                )
                results += check_in(session, subject, alone)
        except BadSetting as error:
            # Options differ by layout. Settings choose among the layouts that nobody asked for.
            if request.layouts:
                raise
            refusals.append(error)
            results.append(
                replace(outcomes.blank(job, request.pins), status="skipped", message=str(error))
            )
    if refusals and len(refusals) == len(results):
        raise refusals[0]
    if request.launcher not in (None, "fork"):
        return results + calls  # Each other layout would be a launch of its own.
    return [on_fewer_ranks(result, open_world) for result in results] + calls
