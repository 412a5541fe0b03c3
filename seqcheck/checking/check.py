"""Checks targets: replays what is known, then searches for what is not."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from seqcheck.checking import outcomes
from seqcheck.checking.calls import judge_calls
from seqcheck.checking.fewer_ranks import on_fewer_ranks
from seqcheck.checking.session import GivenTarget, Progress, Session
from seqcheck.core import known_findings
from seqcheck.core.case import Case, Value
from seqcheck.core.errors import BadSetting, CannotCheck
from seqcheck.core.files import PathLike
from seqcheck.core.known_findings import Known
from seqcheck.core.layout import Layout
from seqcheck.core.report import Report
from seqcheck.core.result import Result
from seqcheck.environments.pins import parse_pins
from seqcheck.ranks.hardware import Hardware
from seqcheck.rules.rule import rules_for
from seqcheck.search.findings import Finding, Search
from seqcheck.search.trials import REFUSAL, Runner
from seqcheck.targets.driver import Job


@dataclass(frozen=True, kw_only=True)
class Request:
    """How to check a target."""

    kind: str | None = None
    settings: dict[str, Value] = field(default_factory=dict)
    points: Sequence[dict[str, Value]] = ({},)
    """More settings. Each set of them is searched in turn, on the same running ranks."""
    layouts: Sequence[Layout] = ()
    pins: tuple[str, ...] = ()
    launcher: str | None = None
    known: Sequence[Known] = ()
    seed: int = 0
    max_examples: int | None = None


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
                    results += _search(runner, fixed, request, session.progress)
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


def _search(runner: Runner, job: Job, request: Request, progress: Progress) -> list[Result]:
    # Imported late: a replay needs no Hypothesis, and neither does `import seqcheck`.
    from seqcheck.search import generate

    spec, base = runner.spec, outcomes.blank(job, request.pins, runner)
    fixed, declared = spec.fix(job.settings)
    if job.kind in spec.inputs.kinds:
        spec = replace(spec, inputs=replace(spec.inputs, kinds=(job.kind,)))
    template = Case(
        examples=(), declared=declared, layout=job.layout, avoid=spec.inputs.reserved_ids
    )
    cases = generate.drawn(
        spec, template, fixed, request.max_examples or spec.max_examples, request.seed
    )
    label = job.target + (f" on {job.layout}" if job.layout.world_size > 1 else "")
    done = 0
    rules = rules_for(spec)
    search = Search(runner, rules, fixed, lambda: progress(f"{label}: shrinking", done, len(cases)))
    results = _replay_known(search, job, request.known, base)
    for done, case in enumerate(cases):
        progress(label, done, len(cases))
        search.examine(case)
        if search.hung:
            break
    else:
        uncrashed = [case for case in cases[1:] if not search.trials.of(case).crash]
        progress(f"{label}: long rows", len(cases), len(cases))
        for series in generate.extremes(
            spec, [cases[0], *uncrashed[: 1 if spec.slow else 3]], fixed
        ):
            for case in series:
                dense = any(trial.dense for trial in search.trials.done.values())
                if dense and case.size > generate.MOST_WHEN_DENSE:
                    break
                if search.examine(spec.normalise(case)).crash:
                    break

    findings = search.distinct()
    for rule in [rule.id for rule in rules] + [REFUSAL]:
        counted = replace(base, rule=rule, cases=search.applied[rule])
        found = [_result(counted, finding) for finding in findings if finding.rule == rule]
        if not found and rule != REFUSAL:
            inconclusive = replace(counted, status="inconclusive", message="It applied to no case.")
            found = [counted if counted.cases else inconclusive]
        results += found
    return results


def _result(base: Result, finding: Finding) -> Result:
    result = outcomes.of_violation(
        base, finding.rule, finding.violation, finding.witness, finding.trigger
    )
    return replace(result, known=finding.reason is not None, reason=finding.reason)


def _replay_known(search: Search, job: Job, known: Iterable[Known], base: Result) -> list[Result]:
    """Teach the search the known findings that still show. Returns a result for each stale one."""
    stale = []
    for entry in known:
        # Its rows were shrunk on the layout that it was found on, and fail there too.
        witness = replace(entry.witness, layout=entry.layout)
        if (
            not entry.is_about(job.target)
            or entry.layout != job.layout
            or search.spec.lacks(witness)
            or _under_other_settings(search, entry, witness)
        ):
            continue
        trial = search.trials.of(witness)
        shown = [v for v in trial.violations(entry.rule) if entry.cause in ("", v.cause)]
        if shown:
            search.findings.append(
                Finding(entry.rule, witness, shown[0], entry.trigger, entry.reason)
            )
            search.applied[entry.rule] += 1
        elif not trial.crash and not trial.violations(entry.rule):
            message = "This known finding no longer shows. Remove it with `seqcheck accept`."
            stale.append(
                replace(
                    base,
                    rule=entry.rule,
                    known=True,
                    stale=True,
                    cases=1,
                    reason=entry.reason,
                    trigger=entry.trigger,
                    witness=witness,
                    message=message,
                )
            )
    return stale


def _under_other_settings(search: Search, entry: Known, witness: Case) -> bool:
    """A finding is accepted for its trigger, and for the settings that no search varies."""
    values = search.spec.values(witness)
    return any(
        values[option.name] != search.fixed.get(option.name, option.default)
        for option in search.spec.options
        if len(option.choices) == 1
        or (option.name in search.fixed and option.name in entry.trigger and not option.size)
    )
