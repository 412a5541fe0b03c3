"""Whether a finding repeats, and whether a known one has spread since it was accepted."""

from base64 import b64encode
from dataclasses import replace
from hashlib import blake2b
from itertools import islice

from seqcheck.core.case import Case
from seqcheck.core.spec import Observes
from seqcheck.rules.violation import Violation
from seqcheck.search.findings import Finding, Search
from seqcheck.search.shrink import complexity, smaller_inputs
from seqcheck.search.trials import Trial

RERUNS = 20
"""A fault that shows four times in five passes for steady about once in a hundred searches."""
_DIGEST = 8


def _shown(finding: Finding, trial: Trial) -> Violation | None:
    """A violation that only warns is not the failure that was found."""
    due = finding.violation
    found = trial.violations(finding.rule)
    return next((v for v in found if v.cause == due.cause and v.warning <= due.warning), None)


def is_flaky(search: Search, finding: Finding) -> bool:
    """Run the witness again in a new process, as a replay will. A hang is too slow to repeat."""
    trials, witness = search.trials, finding.witness
    # Rendering draws nothing at random, and a sweep of templates has a thousand findings.
    if search.spec.observes == Observes.CHATS or trials.of(witness).hung:
        return False
    if not search.spec.inputs.cases:  # Listed cases may give hundreds of findings.
        trials.runner.stop()
    reruns = RERUNS if _is_cheap(search, witness) else 1
    return not all(_shown(finding, trials.again(witness)) for _ in range(reruns))


def _is_cheap(search: Search, witness: Case) -> bool:
    return not (search.spec.slow or search.spec.needs_ranks) and witness.size < 1000


def _run_beside(search: Search, witness: Case) -> list[Case]:
    """Run the inputs next to a witness, which no seed changes. Returns the smaller ones."""
    trials, rows = search.trials, witness.examples
    if trials.of(witness).hung or search.spec.inputs.cases:
        return []
    smaller, larger = list(islice(smaller_inputs(witness), 4 if search.spec.slow else 40)), []
    for more in range(1, 8) if rows and _is_cheap(search, witness) else ():
        longer = rows[0].resized({1: rows[0].completion + more})
        larger += [(*rows, *[rows[-1]] * more), (longer, *rows[1:]), (*rows, longer)]
    for case in (*smaller, *(replace(witness, examples=examples) for examples in larger)):
        if not trials.hangs.likely(case):
            trials.of(case)
    return smaller


def _digest(case: Case) -> str:
    return b64encode(blake2b(case.key.encode(), digest_size=_DIGEST * 3 // 4).digest()).decode()


def passed_cases(search: Search, finding: Finding) -> str:
    """The digests, end to end, of the cases with the trigger that ran and did not show it."""
    if _is_cheap(search, finding.witness):
        _run_beside(search, finding.witness)
    passed = [
        trial.case
        for trial in search.trials.done.values()
        if not trial.crash
        and not _shown(finding, trial)
        and search.covers(finding.trigger, trial.case.options)
    ]
    return "".join(sorted(map(_digest, passed)))


def grown(search: Search, known: Finding, passed: str | None) -> Finding | None:
    """The known finding, on the smallest case where it did not show when it was accepted.

    An entry with no `passed` cases still has its witness, and shrinking had shown that the smaller
    inputs pass. That of a large witness may have been cut short.
    """
    trials, smaller = search.trials, _run_beside(search, known.witness)
    if passed is None:
        before = {_digest(case) for case in smaller if known.witness.size < 1000}
    else:
        before = {passed[at : at + _DIGEST] for at in range(0, len(passed), _DIGEST)}
    for trial in sorted(trials.done.values(), key=lambda trial: complexity(trial.case)):
        if (violation := _shown(known, trial)) and _digest(trial.case) in before:
            return replace(known, witness=trial.case, violation=violation, reason=None, grown=True)
    return None
