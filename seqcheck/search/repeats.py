"""Checks whether a finding repeats, and whether a known one has spread since it was accepted."""

from base64 import b64encode
from dataclasses import replace
from hashlib import blake2b
from itertools import islice

from seqcheck.core.case import Case
from seqcheck.core.spec import Observes
from seqcheck.search.findings import Finding, Search
from seqcheck.search.shrink import complexity, smaller_inputs

RERUNS = 20
"""With this many, a fault that shows four times in five is called steady in 1% of searches."""
_DIGEST = 8


def is_flaky(search: Search, finding: Finding) -> bool:
    """True if the witness does not always show its finding in a new process, as a replay needs.

    A hang is too slow to repeat, and is taken to be steady.
    """
    trials = search.trials
    witness = finding.witness
    # Rendering draws nothing at random, and a sweep of templates has a thousand findings.
    if search.spec.observes == Observes.CHATS or trials.of(witness).hung:
        return False
    if not search.spec.inputs.cases:  # Listed cases may give hundreds of findings.
        trials.runner.stop()
    reruns = RERUNS if _is_cheap(search, witness) else 1
    return not all(finding.shown_by(trials.again(witness)) for _ in range(reruns))


def _is_cheap(search: Search, witness: Case) -> bool:
    """True if the witness can be run dozens of times at little cost."""
    return not (search.spec.slow or search.spec.needs_ranks) and witness.size < 1000


def _run_beside(search: Search, witness: Case) -> list[Case]:
    """Run inputs slightly smaller and larger than a witness, and return the smaller ones.

    These inputs do not depend on the seed, so a later search runs the same ones.
    """
    trials = search.trials
    rows = witness.examples
    if trials.of(witness).hung or search.spec.inputs.cases:
        return []
    smaller = list(islice(smaller_inputs(witness), 4 if search.spec.slow else 40))
    larger = []
    if rows and _is_cheap(search, witness):
        for more in range(1, 8):
            longer = rows[0].resized({1: rows[0].completion + more})
            larger += [(*rows, *[rows[-1]] * more), (longer, *rows[1:]), (*rows, longer)]
    for case in (*smaller, *(replace(witness, examples=examples) for examples in larger)):
        if not trials.hangs.likely(case):
            trials.of(case)
    return smaller


def _digest(case: Case) -> str:
    return b64encode(blake2b(case.key.encode(), digest_size=_DIGEST * 3 // 4).digest()).decode()


def passed_cases(search: Search, finding: Finding) -> str:
    """Return the joined digests of the cases that have the trigger and do not show the finding."""
    if _is_cheap(search, finding.witness):
        _run_beside(search, finding.witness)
    passed = [
        trial.case
        for trial in search.trials.done.values()
        if not trial.crash
        and not finding.shown_by(trial)
        and search.covers(finding.trigger, trial.case.options)
    ]
    return "".join(sorted(map(_digest, passed)))


def add_grown(search: Search) -> None:
    """Add each known finding as a new one, if it shows on a case that passed when it was accepted.

    An entry holds the digests of those cases. An entry without them still has its witness, whose
    smaller inputs passed during shrinking, unless the witness is large and shrinking was cut short.
    """
    for old in list(search.findings):
        if not old.known or old.known.flaky:
            continue
        smaller = _run_beside(search, old.witness)
        passed = old.known.passed_cases
        if passed is None:
            before = {_digest(case) for case in smaller if old.witness.size < 1000}
        else:
            before = {passed[at : at + _DIGEST] for at in range(0, len(passed), _DIGEST)}
        for trial in sorted(search.trials.done.values(), key=lambda trial: complexity(trial.case)):
            violation = old.shown_by(trial)
            if violation and _digest(trial.case) in before:
                new = Finding(old.rule, trial.case, violation, old.trigger, grown=True)
                search.findings.append(new)
                break
