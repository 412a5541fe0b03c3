"""Runs the witnesses of a report's findings again."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from seqcheck.case import Value
from seqcheck.checking import outcomes
from seqcheck.checking.session import Session, Subject
from seqcheck.errors import CannotCheck
from seqcheck.properties.rule import RULES, rules_for
from seqcheck.result import Result, Status
from seqcheck.search.trials import Runner, Trial, Trials
from seqcheck.targets import catalogue
from seqcheck.targets.driver import Job

LARGEST_WITNESS = 1 << 24
MOST_RANKS = 256


def replay_in(
    session: Session,
    results: Iterable[Result],
    *,
    target: str | None = None,
    code: Mapping[str, Value] | None = None,
    pins: tuple[str, ...] = (),
    launcher: str | None = None,
    also: Iterable[str] = (),
) -> list[Result]:
    """One result for each finding. `also` names more rules to report on each witness.

    A report is data. It chooses no package to install, and no code to import beyond the built-in
    targets: the user names that, as `target` or, for a checkout, in `code`.
    """
    findings = [result for result in results if result.is_finding and result.witness]
    groups: dict[str, tuple[Job, str | None, list[Result]]] = {}
    for result in findings:
        job = _job(result, _target_for(result, findings, target), code or {})
        chosen = launcher or (result.launcher if result.launcher == "torchrun" else None)
        groups.setdefault(repr((job, chosen)), (job, chosen, []))[2].append(result)
    replayed: list[Result] = []
    for job, chosen, group in groups.values():
        blank = outcomes.blank(job, pins)
        unrun = [replace(blank, rule=r.rule, trigger=r.trigger, witness=r.witness) for r in group]
        with (
            outcomes.unless_set_up_fails(replayed, unrun),
            session.runner(Subject(job.target), job, pins, chosen) as runner,
        ):
            trials = Trials(runner, rules_for(runner.spec), frozenset(job.settings))
            for done, old in enumerate(group):
                session.progress(f"replaying on {job.target}", done, len(group))
                base = replace(
                    outcomes.blank(job, pins, runner), trigger=old.trigger, witness=old.witness
                )
                for rule in dict.fromkeys((old.rule, *also)):
                    replayed.append(_again(runner, trials, replace(base, rule=rule), old))
    return replayed


def _target_for(result: Result, findings: list[Result], named: str | None) -> str:
    """The named target takes the place of the report's own, or of its only target."""
    names = {finding.target for finding in findings}
    own = {name for name in names if ":" in name}
    if named and (len(names) == 1 or (result.target in own and len(own) == 1)):
        return named
    if named and result.target in own:
        # Several of the user's targets: each is looked up by its name in the file that was named.
        return f"{named.rpartition(':')[0]}:{result.target.rpartition(':')[2]}"
    if result.target in own:
        raise CannotCheck(
            f"The report is about {result.target}, and a report alone never makes seqcheck import "
            f"a file. If you trust that code, name it: --target {result.target}"
        )
    return result.target


def _job(result: Result, target: str, code: Mapping[str, Value]) -> Job:
    witness, built_in = result.witness, catalogue.built_in(target)
    assert witness is not None
    rows = sum(example.copies for example in witness.examples)
    if max(witness.size, rows) > LARGEST_WITNESS or witness.layout.world_size > MOST_RANKS:
        raise CannotCheck(
            f"The witness of {result.rule} has {witness.size} tokens on "
            f"{witness.layout.world_size} "
            f"ranks. A replay takes at most {LARGEST_WITNESS} tokens and {MOST_RANKS} ranks."
        )
    settings = dict(result.settings)
    for name in built_in.code_settings if built_in else ():
        if name in code:
            settings[name] = code[name]
        elif name in settings:
            raise CannotCheck(
                f"The report was made with {name}={settings[name]}, and a report alone never makes "
                "seqcheck import a file. If you trust that code, name it: --set "
                f"{name}={settings[name]}"
            )
    return Job(target=target, kind=result.kind, layout=witness.layout, settings=settings)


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
        status: Status = "warned" if crash and crash[0].warning else "failed"
        return replace(
            base, status=status, cases=1, message=f"The witness now crashes. {trial.crash}"
        )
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
