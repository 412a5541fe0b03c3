"""Says what is trained otherwise in one report than in another, with each kind of change once."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from seqcheck.core.case import Case
from seqcheck.core.report import Report
from seqcheck.core.result import Result, group_by
from seqcheck.core.trained import RULE, BeforeAndAfter, Trained
from seqcheck.rules.tally import finding_of
from seqcheck.rules.training_unchanged import training_unchanged
from seqcheck.search.generate import Cases
from seqcheck.search.session import Session
from seqcheck.targets.driver import Job
from seqcheck.trace.run import Run
from seqcheck.trace.trained import generated_lister, traced_uses

CASES = 24
"""The cases of each target and layout that are run on both releases."""


def changes_between(old: Report, new: Report) -> list[Result]:
    found = []
    for both in _counterparts(old.trained, new.trained):
        case = both.new.case
        own = (r for r in new.results if r.target == both.new.target)
        like = next((r for r in own if not case or r.layout == case.layout), None)
        base = Result(target=both.new.target, rule=RULE, status="failed", cases=1)
        if like:
            named = ("layout", "versions", "pins", "device", "kind", "settings")
            base = replace(base, **{name: getattr(like, name) for name in named})
        for violation in training_unchanged.checks[0].function(both):
            result = finding_of(base, violation)
            if case and violation.cause != "defaults":
                result = replace(result, witness=case, trigger=case.options)
            found.append((len(result.trigger), violation.size, result))
    kinds = group_by(found, lambda each: (each[2].target, each[2].cause))
    return [min(own, key=lambda each: each[:2])[2] for own in kinds.values()]


def _counterparts(old: Sequence[Trained], new: Sequence[Trained]) -> Iterator[BeforeAndAfter]:
    """Yield the jobs of one target and case side by side. Two commands may be named otherwise."""
    one_each = len({each.target for each in old}) == len({each.target for each in new}) == 1

    def key(trained: Trained) -> object:
        case = trained.case
        return "" if one_each else trained.target, trained.source, case and (case.key, case.layout)

    earlier = group_by(old, key)
    for shared, own in group_by(new, key).items():
        yield from map(BeforeAndAfter, earlier[shared], own)


def why_not_compared(old: Report, new: Report) -> str:
    """Return a sentence if a report holds what was trained, and nothing in the other matches it."""
    if not (old.trained or new.trained) or any(_counterparts(old.trained, new.trained)):
        return ""
    if old.trained and new.trained:
        return "What is trained was not compared: the reports are of other records, or other seeds."
    side = "new" if old.trained else "old"
    return f"What is trained was not compared: the {side} report does not hold it."


def beside_a_search(
    session: Session, results: Sequence[Result], like: Report | None, seed: int
) -> Iterator[Trained]:
    """Yield what the targets of some results train, on the cases of `like` or else on new ones."""
    ran = {(r.target, r.layout): r for r in results if r.status == "passed"}
    for (target, layout), result in ran.items():
        job = Job(
            target=target,
            kind=result.kind,
            layout=layout,
            settings=result.settings,
            pins=result.pins,
        )
        earlier = [each.case for each in like.trained if each.target == target] if like else []
        cases = [case for case in earlier if case and case.layout == layout]
        if cases or not like:
            yield from _trained_by(session, job, cases, seed)


def _trained_by(session: Session, job: Job, cases: Sequence[Case], seed: int) -> list[Trained]:
    """Run the cases, or else newly drawn ones, and return what each that gives batches trains."""
    found: list[Trained] = []
    with session.runner(job) as runner:
        spec = runner.spec
        if not cases:
            fixed, declared = spec.fix(job.settings)
            reserved = spec.inputs.reserved_ids
            template = Case(examples=(), declared=declared, layout=job.layout, avoid=reserved)
            cases = list(islice(Cases(spec, template, fixed, CASES, seed), CASES))
        for done, case in enumerate(cases):
            session.progress(f"recording what {job.target} trains", done, len(cases))
            if spec.lacks(case) or case.has_empty_rows:
                continue
            run = Run(case, runner.run(case), spec.per_token_keys)
            if run.crash or run.unreadable:
                continue
            batches = run.final.batches
            uses = traced_uses(batches, [0] * len(batches), [None] * len(batches))
            # A sampler's own order decides which rows it repeats or drops to fill a batch.
            once = list({use.name: use for use in uses}.values())
            trained = generated_lister(run.source).trained(
                once,
                target=job.target,
                case=case,
                is_complete=not run.may_leave_rows,
                defaults={} if found else spec.library_defaults,
            )
            found.append(trained)
    return found
