"""One search on a loaded target: replays what is known, then looks for what is not."""

from collections.abc import Iterable
from dataclasses import replace

from seqcheck.checking import outcomes
from seqcheck.checking.request import Request
from seqcheck.checking.session import Progress
from seqcheck.core.case import Case
from seqcheck.core.known_findings import Known
from seqcheck.core.result import Result
from seqcheck.rules.rule import rules_for
from seqcheck.search.findings import Finding, Search
from seqcheck.search.trials import REFUSAL, Runner
from seqcheck.targets.driver import Job


def search_results(runner: Runner, job: Job, request: Request, progress: Progress) -> list[Result]:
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
