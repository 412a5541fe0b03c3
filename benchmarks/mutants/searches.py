"""The cases of `seqcheck check reference`, drawn once, and the rules' verdict on a mutant."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

from forking import on_ranks
from mutating import covering, reaches
from probes import exactly

from seqcheck.core.case import Case
from seqcheck.processes.local import Local
from seqcheck.search import generate
from seqcheck.search.check import Request, check_in
from seqcheck.search.session import GivenTarget, Session
from seqcheck.search.trials import Trials
from seqcheck.targets import reference as target
from seqcheck.targets.driver import Job

NEED_TP = ("broadcast.py", "tp_sequence_parallel.py")
"""Mutants of these files run on real ranks. For the others, one TP rank stands for its group."""
CRASH = "no-crash"
MOST_ON_RANKS = 20
MOST_TOKENS = 5_000
MOST_JUDGED = 50
"""On each layout, of the cases that a mutant changes. Each limit can only lower the score."""


def _runner(layout):
    return Local(target.load(Job(target="reference", layout=layout)), deadline=60)


def _drawn(layout, seed):
    spec, template = _runner(layout).spec, Case(examples=(), layout=layout)
    cases = generate.Cases(spec, template, {}, spec.max_examples, seed)
    found = []
    for case in islice(cases, min(spec.max_examples, MOST_ON_RANKS)):
        cases.pairs.cover(case)
        found.append(case)
    return found


def _digest(observations):
    """All that a rule can see. A mutant that leaves this alone needs no second judging."""
    return [
        [repr((seen.crash, seen.side_effect, seen.steps))]
        + [
            (exactly(s.arrays), s.unreadable, [size for _, size in s.storage.values()])
            for s in (*seen.collated, *seen.model_input)
        ]
        for seen in observations
    ]


class Recording(Session):
    """Runs the real search on the unmutated reference, and keeps each case that it tries."""

    def __init__(self, seed):
        super().__init__()
        self.cases = []
        layouts = target.TARGET.layouts
        self.in_turn = list(dict.fromkeys(replace(layout, tp=1) for layout in layouts))
        self.with_tp = {layout: _drawn(layout, seed) for layout in layouts if layout.tp > 1}
        request = Request(layouts=self.in_turn, seed=seed)
        results = check_in(self, GivenTarget("reference"), request)
        if failed := [r.message for r in results if r.status in ("failed", "error")]:
            raise SystemExit(f"The unmutated reference fails: {failed}")
        self.usual = {(result.rule, result.cause) for result in results if result.is_finding}

    @contextmanager
    def runner(self, job, target=None):
        runner = _runner(job.layout)
        run = runner.run

        def recorded(case):
            seen, lines = covering(run, case)
            if case.size <= MOST_TOKENS:
                self.cases.append((case, lines, _digest(seen)))
            return seen

        runner.run = recorded
        yield runner

    def verdict(self, mutant):
        """The first failure by meaning as (`failed`, rule), or else a crash, or else a warning
        that is not a usual one."""
        crashed = warned = None
        for trial in self._on_ranks() if mutant.file in NEED_TP else self._in_turn(mutant):
            for rule, violations in trial.verdicts.items():
                for violation in violations:
                    if not violation.warning and rule != CRASH:
                        return "failed", rule
                    if not violation.warning:
                        crashed = "failed", rule
                    elif (rule, violation.cause) not in self.usual:
                        warned = "warned", rule
        return crashed or warned

    def _in_turn(self, mutant):
        runners = {layout: _runner(layout) for layout in self.in_turn}
        judged = Counter()
        for case, lines, digest in self.cases:
            runner, wanted = runners[case.layout], judged[case.layout] < MOST_JUDGED
            if wanted and reaches(lines, mutant) and _digest(runner.run(case)) != digest:
                judged[case.layout] += 1
                yield Trials(runner).of(case)

    def _on_ranks(self):
        for layout, cases in self.with_tp.items():
            yield from _judged_on_ranks(layout, cases)


def _judged_on_ranks(layout, cases):
    """The cases share one launch. A case that the judging asks for besides gets its own."""
    runner = _runner(layout)
    runs = _observed(runner.driver, cases)

    def run(case):
        if case.key not in runs:
            runs.update(_observed(runner.driver, [case]))
        return runs[case.key]

    runner.run = run
    return map(Trials(runner).of, cases)


def _observed(driver, cases):
    def observe(rank):
        seen = []
        for case in cases:
            seen.append(driver.observe(case, rank))
            if seen[-1].crash:
                raise RuntimeError("This rank has left the others behind.")
        return seen

    by_case = zip(*on_ranks(cases[0].layout.world_size, observe), strict=True)
    return {case.key: seen for case, seen in zip(cases, by_case, strict=True)}
