"""Runs the witnesses of a report's findings again."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from seqcheck.core import downstream
from seqcheck.core.case import Value, check_size
from seqcheck.core.errors import CannotCheck, SetupFailed, Unsupported
from seqcheck.core.layout import check_ranks
from seqcheck.core.result import Result, Status
from seqcheck.environments.pins import Pins
from seqcheck.rules.rule import RULES
from seqcheck.rules.violation import Violation
from seqcheck.search import outcomes
from seqcheck.search.repeats import RERUNS
from seqcheck.search.session import Session
from seqcheck.search.trials import REFUSAL, Trial, Trials, rule_behind
from seqcheck.targets import catalogue
from seqcheck.targets.driver import Job

NOT_OFFERED = "not offered"
"""The cause of a skip where the target lacks one of the witness's options, or refuses them."""
GONE = "The reported fault no longer shows, but the witness breaks this rule in another way."
"""Begins the message of a replay that shows only other causes."""


def same_cause(one: Result | Violation, other: Result | Violation) -> bool:
    """True if the causes agree, apart from a crash's function, which a release may rename."""
    causes = {each.cause.partition(" in ")[0] for each in (one, other)}
    return len(causes - {""}) < 2


def clears(replayed: Result, finding: Result) -> bool:
    """True if a run of the finding's witness proves that the finding does not show."""
    has_only_others = replayed.message.startswith(GONE) and not same_cause(replayed, finding)
    return replayed.status == "passed" or has_only_others


def replay_each(
    session: Session,
    results: Sequence[Result],
    *,
    target: str | None = None,
    code: Mapping[str, Value] | None = None,
    pins: Pins = (),
    launcher: str | None = None,
    also: Iterable[str] = (),
) -> list[Result]:
    """Replay each result's witness, and return the new results in order.

    `also` names more rules to report on for each witness.

    A report is data. It chooses no package to install, and no code to import beyond the built-in
    targets: the user names that, as `target` or, for a checkout, in `code`.
    """
    answers: dict[int, list[Result]] = {}
    groups: dict[str, tuple[Job, list[int]]] = {}
    jobs = jobs_for(results, target, code or {})
    for index, (old, job) in enumerate(zip(results, jobs, strict=True)):
        if job is None:
            message = f"It was not named, so it was not run. Name it: --target {old.target}"
            unnamed = Result(target=old.target, rule=old.rule, status="skipped", message=message)
            answers[index] = [outcomes.about(unnamed, old)]
            continue
        chosen = launcher or (old.launcher if old.launcher == "torchrun" else None)
        job = replace(job, pins=pins, launcher=chosen)
        groups.setdefault(repr(job), (job, []))[1].append(index)
    for job, group in groups.values():
        try:
            with session.runner(job) as runner:
                trials = Trials(runner, job.settings)
                for done, index in enumerate(group):
                    session.progress(f"replaying on {job.target}", done, len(group))
                    old = results[index]
                    base = outcomes.about(outcomes.blank(job, runner), old)
                    rules = dict.fromkeys((old.rule, *also))
                    again = [_again(trials, replace(base, rule=rule), old) for rule in rules]
                    answers[index] = [
                        replace(each, device=runner.device, stand_ins=runner.stand_ins)
                        for each in again
                    ]
        except (SetupFailed, Unsupported) as error:
            status: Status = "error" if isinstance(error, SetupFailed) else "skipped"
            unrun = replace(outcomes.blank(job), status=status, message=str(error))
            for index in group:
                answers.setdefault(index, [outcomes.about(unrun, results[index])])
    return [result for index in sorted(answers) for result in answers[index]]


def jobs_for(
    results: Sequence[Result], target: str | None, code: Mapping[str, Value]
) -> list[Job | None]:
    """Return the job that replays each result, or None for a user's code that was not named."""
    names = {result.target for result in results}
    runs = {name: _target_for(name, names, target) for name in names}
    if target and names and target not in runs.values():
        raise CannotCheck(
            f"--target {target} is none of the report's targets: {', '.join(sorted(names))}."
        )
    return [_job(r, name, code) if (name := runs[r.target]) else None for r in results]


def _target_for(name: str, names: set[str], named: str | None) -> str | None:
    """Return the target on which to replay the results of `name`, or None if there is none.

    The target that the user `named` replaces a report's only target, or its only user's target.
    """
    own = {name for name in names if ":" in name}
    if named and (len(names) == 1 or own == {name}):
        return named
    if name not in own:
        return name
    if not named:
        raise CannotCheck(
            f"The report is about {name}, and a report alone never makes seqcheck import "
            f"a file. If you trust that code, name it: --target {name}"
        )
    # Looking up the others in the named file would let a report call whatever that file imports.
    moved = named not in own and named.rpartition(":")[2] == name.rpartition(":")[2]
    return named if named == name or moved else None


def _job(result: Result, target: str, code: Mapping[str, Value]) -> Job:
    """Return the job of a result. The settings that name code are the user's, not the report's."""
    witness = result.witness
    built_in = catalogue.built_in(target)
    assert witness is not None
    check_size(witness, result.rule)
    check_ranks(witness.layout)
    settings = dict(result.settings)
    code_settings = built_in.code_settings if built_in else ()
    for name in code_settings:
        if name in code:
            settings[name] = code[name]
        elif name in settings:
            raise CannotCheck(
                f"The report was made with {name}={settings[name]}, and a report alone never makes "
                "seqcheck import a file. If you trust that code, name it: --set "
                f"{name}={settings[name]}"
            )
    return Job(target=target, kind=result.kind, layout=witness.layout, settings=settings)


def _again(trials: Trials, base: Result, old: Result) -> Result:
    """Run the witness of `old`, and return the result for the rule of `base`."""
    assert old.witness is not None
    spec = trials.spec
    if base.rule not in RULES:
        return replace(
            base, status="error", message=f"This seqcheck has no rule {base.rule}. Upgrade it."
        )
    if base.rule == downstream.RULE:
        calls = [r for r in outcomes.judge_calls(base, spec.calls) if r.trigger == old.trigger]
        if calls:
            known = old.known and calls[0].is_finding
            return replace(calls[0], known=known, reason=old.reason if known else None)
    if lacking := spec.lacks(old.witness):
        message = f"This target has no {lacking}."
        return replace(base, status="skipped", cause=NOT_OFFERED, message=message)
    trial = trials.of(old.witness)
    if old.flaky:
        for _ in range(RERUNS):
            if not trial.violations(base.rule):
                trial = trials.again(old.witness)
    is_refused_again = any(refusal.cause == old.cause for refusal in trial.violations(REFUSAL))
    rule = rule_behind(base.rule, old.cause) if is_refused_again else base.rule
    violations = sorted(trial.violations(rule), key=lambda v: (v.warning, v.cause != old.cause))
    if violations:
        result = outcomes.of_violation(replace(base, rule=rule, cases=1), violations[0])
        known = old.known and violations[0].cause == old.cause
        result = replace(result, known=known, reason=old.reason)
        if old.flaky:
            return outcomes.flaky(result)
        # A crash may have stopped the run before it reached the reported fault.
        if rule == old.rule and not (trial.crash or any(same_cause(v, old) for v in violations)):
            return replace(result, message=f"{GONE}\n{result.message}", reason=None)
        return result
    if REFUSAL in trial.verdicts:
        return replace(base, status="skipped", cause=NOT_OFFERED, message=f"Refused. {trial.crash}")
    if trial.crash:
        crash = trial.violations(outcomes.NO_CRASH)
        status: Status = "warned" if crash and crash[0].warning else "failed"
        return replace(
            base, status=status, cases=1, message=f"The witness now crashes. {trial.crash}"
        )
    if old.flaky:
        message = (
            f"It is flaky, and did not show in {RERUNS + 1} runs, which does not prove it fixed. "
            "Search again with `seqcheck check`."
        )
        return replace(base, status="error", flaky=True, message=message)
    return _passed(trials, base, trial)


def _passed(trials: Trials, base: Result, trial: Trial) -> Result:
    """Return the result for a witness that no longer breaks its rule, with how other rules fare."""
    broken = [rule for rule, found in trial.verdicts.items() if any(not v.warning for v in found)]
    if base.rule not in trial.verdicts and base.rule != "collectives-match":
        # A rule on batches may stop applying because the fault is gone, as when two bins have
        # become one. That needs real batches which break no other rule. A rule about the model also
        # stops applying when no model is run, which proves nothing.
        own = RULES[base.rule]
        on_batches = own.group in ("batch", "tokens") and own in trials.rules and not own.neutral
        if broken or not (on_batches and "fields-aligned" in trial.verdicts):
            message = "The rule no longer applies to this witness."
            return replace(base, status="inconclusive", message=message)
    held = [rule for rule, found in trial.verdicts.items() if not found]
    how = f", but breaks {', '.join(broken)}" if broken else f" {', '.join(held)}"
    return replace(base, cases=1, message=f"The witness passes{how}.")
