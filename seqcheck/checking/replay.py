"""Runs the witnesses of a report's findings again."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from seqcheck.case import Case
from seqcheck.checking import outcomes
from seqcheck.checking.session import Session, Subject
from seqcheck.errors import CannotCheck
from seqcheck.properties.rule import RULES, rules_for
from seqcheck.result import Result
from seqcheck.search.trials import Runner, Trial, Trials
from seqcheck.targets.driver import Job

LARGEST_WITNESS = 1 << 24
MOST_RANKS = 256


def replay_in(
    session: Session,
    results: Iterable[Result],
    *,
    target: str | None = None,
    pins: tuple[str, ...] = (),
    launcher: str | None = None,
    also: Iterable[str] = (),
) -> list[Result]:
    """One result for each finding. `also` names more rules to report on each witness.

    A report is data. It chooses neither code to import, unless that is a built-in target, nor
    packages to install.
    """
    groups: dict[object, list[Result]] = defaultdict(list)
    for result in results:
        if result.is_finding and result.witness:
            _admit(result, result.witness, target)
            groups[
                result.target,
                result.kind,
                result.witness.layout,
                result.launcher,
                str(result.settings),
            ].append(result)
    replayed: list[Result] = []
    for group in groups.values():
        first = group[0]
        assert first.witness is not None
        subject = Subject(
            target
            if target and (":" in first.target or len({r[0].target for r in groups.values()}) == 1)
            else first.target
        )
        job = Job(
            target=subject.name,
            kind=first.kind,
            layout=first.witness.layout,
            settings=first.settings,
        )
        base = outcomes.blank(job, pins)
        unrun = [replace(base, rule=r.rule, trigger=r.trigger, witness=r.witness) for r in group]
        chosen = launcher or (first.launcher if first.launcher == "torchrun" else None)
        with (
            outcomes.unless_set_up_fails(replayed, unrun),
            session.runner(subject, job, pins, chosen) as runner,
        ):
            trials = Trials(runner, rules_for(runner.spec), frozenset(first.settings))
            for done, result in enumerate(group):
                session.progress(f"replaying on {job.target}", done, len(group))
                base = replace(
                    outcomes.blank(job, pins, runner),
                    trigger=result.trigger,
                    witness=result.witness,
                )
                replayed += [
                    _again(runner, trials, replace(base, rule=rule), result)
                    for rule in dict.fromkeys((result.rule, *also))
                ]
    return replayed


def _admit(result: Result, witness: Case, target: str | None) -> None:
    if ":" in result.target and target is None:
        raise CannotCheck(
            f"The report is about {result.target}, and a report alone never makes seqcheck import a "
            f"file. If you trust that code, name it: --target {result.target}"
        )
    rows = sum(example.copies for example in witness.examples)
    if max(witness.size, rows) > LARGEST_WITNESS or witness.layout.world_size > MOST_RANKS:
        raise CannotCheck(
            f"The witness of {result.rule} has {witness.size} tokens on {witness.layout.world_size} ranks. "
            f"A replay takes at most {LARGEST_WITNESS} tokens and {MOST_RANKS} ranks."
        )


def _again(runner: Runner, trials: Trials, base: Result, old: Result) -> Result:
    assert old.witness is not None
    if base.rule not in RULES:
        return replace(
            base, status="error", message=f"This seqcheck has no rule {base.rule}. Upgrade it."
        )
    if lacking := runner.spec.lacks(old.witness):
        return replace(base, status="skipped", message=f"This target has no {lacking}.")
    trial = trials.of(old.witness)
    violations = sorted(
        trial.violations(base.rule), key=lambda v: (v.warning, v.cause != old.cause)
    )
    if violations:
        result = outcomes.of_violation(
            replace(base, cases=1), base.rule, violations[0], old.witness, old.trigger
        )
        return replace(
            result, known=old.known and violations[0].cause == old.cause, reason=old.reason
        )
    if trial.refusal:
        return replace(base, status="skipped", message=f"Refused. {trial.crash}")
    if trial.crash:
        crash = trial.violations(outcomes.NO_CRASH)
        status = "warned" if crash and crash[0].warning else "failed"
        return replace(
            base, status=status, cases=1, message=f"The witness now crashes. {trial.crash}"
        )  # type: ignore[arg-type]
    if base.rule not in trial.verdicts and base.rule != "collectives-match":
        return replace(
            base, status="inconclusive", message="The rule no longer applies to this witness."
        )
    return replace(base, cases=1, message=_others(trial))


def _others(trial: Trial) -> str:
    broken = [rule for rule, found in trial.verdicts.items() if any(not v.warning for v in found)]
    held = [rule for rule, found in trial.verdicts.items() if not found]
    return (
        f"The witness passes, but breaks {', '.join(broken)}."
        if broken
        else f"The witness passes {', '.join(held)}."
    )
