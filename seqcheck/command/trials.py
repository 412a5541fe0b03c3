"""Runs a command on a search's cases, from a snapshot where that is sound, and judges them."""

import math
import re
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from statistics import median

import numpy as np

from seqcheck.command import failures, verdicts
from seqcheck.command.attention_reruns import NOTHING_ELSE, OWN_PAST
from seqcheck.command.cases import LONG, CommandSpec
from seqcheck.command.observing import Runs, Seen
from seqcheck.command.reruns import Way
from seqcheck.command.run_verdicts import results_of_run
from seqcheck.core.case import Case
from seqcheck.core.explain import plural
from seqcheck.core.policy import Policy
from seqcheck.core.result import Result, group_by
from seqcheck.observer.files import FIRST, UNREAD
from seqcheck.rules import tally
from seqcheck.rules.losses_of_a_job import Lessons
from seqcheck.rules.records_of_a_job import inner_start, records_in
from seqcheck.rules.rule import RULES
from seqcheck.rules.violation import Violation, first_of
from seqcheck.search.trials import REFUSAL, Hangs, Trial, Trials
from seqcheck.trace.source import Source
from seqcheck.trace.training import Training

_SHRINK_RUNS = 30
_MOST_PROBED = 1300
_HANGS = (
    "With {} it had not ended after {:.0f} s, though it did on more data. Among ranks, the usual "
    "cause is that one takes more batches than another."
)
_ALIKE = (
    {"misweighted", "rescaled", "summed", "own weights", "both signs", "other loss"},
    {"unread", "tail lost"},
)
"""One fault shows as any cause of such a set, by how many micro-batches and steps a case has."""
_OF_A_WHOLE_RUN = {"never moves", "no gradient", "parameters rescaled"}
"""A case of a step or two may show these by chance. A real fault shows in the first run too."""
_CUTS: tuple[dict[str, object], ...] = (
    {},
    {"keeps_eos": True},
    {"truncation_mode": "keep_end"},
    {"overflow": "drop"},
    {"truncation_mode": "any"},
)
_SPLITS: tuple[dict[str, object], ...] = (
    {"overflow": "split"},
    {"overflow": "split", "positions_run_on": True},
    {"overflow": "wrap"},
)


class CommandTrials(Trials):
    """`results` has those of each case that was judged, by its key."""

    def __init__(self, runs: Runs, spec: CommandSpec, base: Result) -> None:
        self.spec = spec
        self.done = {}
        self.runs = 0
        self.hangs = Hangs()
        self.unexamined = []
        self._runs = runs
        self._base = base
        self._first = runs.first.trainings[0]
        self.results = {runs.case.key: results_of_run(runs.first, base)}
        self._first_causes = {r.cause for r in self.results[runs.case.key] if r.is_finding}
        self._first_failures = {
            r.cause for r in self.results[runs.case.key] if r.status == "failed"
        }
        self.done[runs.case.key] = self._trial(runs.case)
        self.probes_attention = bool(self.done[runs.case.key].violations("documents-isolated"))
        """Whether each case is run again to probe its attention, which takes two more runs."""
        self.cut: Policy | None = None
        """How the command was seen to treat a long record, if it has a limit of its own."""
        self._seconds_to_shrink = max(10, 2 * runs.seconds)
        self.end = math.inf
        self._seconds: list[float] = []
        self._way: Way = runs.start_again

    def choose_way(self) -> None:
        """Fork the cases if a fork reads other records afresh, and trains them as it should.

        A snapshot may have read the first records, or the first run may have left a cache of them.
        """
        runs = self._runs
        is_seen_to_read = any(path.parent.name.startswith("data") for path in runs.first_read)
        if len(runs.first.trainings) > 1 or not is_seen_to_read:
            return
        control = replace(runs.case, examples=runs.case.examples[::-1])
        for moment in (UNREAD, FIRST):
            way = runs.forks(self._first, moment)
            seen = runs.of_case(control, way)
            if self._refusal(seen) or not runs.first_read <= runs.inputs.files_read():
                continue
            on_tokens = (*verdicts.ON_TOKENS, "dp-partition")
            results = results_of_run(seen, self._base)
            failed = {r.cause for r in results if r.status == "failed" and r.rule in on_tokens}
            if failed <= self._first_causes:
                self._way = way
                return

    @property
    def seconds_each(self) -> float:
        return median(self._seconds or [self._runs.seconds])

    @property
    def is_quick(self) -> bool:
        """Whether a case takes so little time that a search may have many."""
        is_forked = self._way != self._runs.start_again
        return is_forked and self.seconds_each < max(3, self._runs.seconds / 4)

    def shrinking(self, rule: str, cause: str, case: Case) -> Callable[[], bool]:
        """A few runs find the options that matter. Only findings get more, while time lasts."""
        fewest = self.runs + 2 * len(case.options) - 1
        # Only the first run is tested against its loss.
        most = fewest if rule == REFUSAL or cause == "not the loss's" else self.runs + _SHRINK_RUNS
        self.probes_attention |= rule == "documents-isolated"
        latest = time.monotonic()

        def is_spent() -> bool:
            nonlocal latest
            now = time.monotonic()
            self._seconds_to_shrink -= now - latest
            latest = now
            is_late = self._seconds_to_shrink < 0 or now > self.end
            return self.runs >= (fewest if is_late else most)

        return is_spent

    def _judge(self, case: Case) -> Trial:
        self.runs += 1
        began = time.monotonic()
        seen = self._runs.of_case(case, self._way)
        self._seconds.append(time.monotonic() - began)
        has_hung = seen.ending.cause == "hang"
        self.hangs.note(case, hung=has_hung)
        if has_hung and self._should_end(case) and not failures.first_error(seen.processes):
            message = _HANGS.format(plural(case.row_count, "record"), self._seconds[-1])
            hang = replace(self._base, rule="no-crash", status="failed", cause="hung", cases=1)
            self.results[case.key] = [replace(hang, message=message)]
            return replace(self._trial(case), real=False, crash=message, hung=True)
        if refusal := self._refusal(seen):
            return Trial(case, {REFUSAL: [refusal]}, crash=refusal.message, hung=has_hung)
        if case.options.get("bos") and (found := first_of(inner_start(seen.trainings[0]))):
            warning = tally.finding_of(replace(self._base, rule="tokens-conserved"), found)
            self.results[case.key] = [warning]
            return self._trial(case)
        if LONG in case.options:
            self._read_its_cut(seen)
        self._runs.probe_case(
            seen, self._way, attention=self.probes_attention, only=self._probe(case)
        )
        results = self._results_of(seen)
        if self._runs.conditions.settings.teacher and len(seen.trainings[0].steps) == 1:
            results += self._against_a_longer_record(case, seen.trainings[0])
        self.results[case.key] = results
        return self._trial(case)

    def _should_end(self, case: Case) -> bool:
        """True if a case fills a step, and has no more tokens than the first.

        A larger one may merely be slow. On a smaller one, a loop may wait for a first whole batch.
        """
        first = self._first
        fills_a_step = case.row_count >= records_in(first.steps[0], first)
        is_small = case.size <= self._runs.case.size and LONG not in case.options
        return fills_a_step and is_small and not first.policy.splits

    def _probe(self, case: Case) -> int | None:
        """Return the test of attention that a case is worth one more run for, if any."""
        if LONG in case.options and case.size < _MOST_PROBED:
            return OWN_PAST
        is_first = not any("pad_token" in self.done[key].case.options for key in self.results)
        return NOTHING_ELSE if "pad_token" in case.options and is_first else None

    def _trial(self, case: Case) -> Trial:
        judged = (r for r in self.results[case.key] if r.is_finding or r.status == "passed")
        found = {
            rule: [
                Violation(r.cause, r.message, r.table, r.status == "warned")
                for r in results
                if r.is_finding
            ]
            for rule, results in group_by(judged, lambda result: result.rule).items()
        }
        return Trial(case, found, real=True)

    def _refusal(self, seen: Seen) -> Violation | None:
        """Return why a case cannot be judged. A command that stops does no silent harm."""
        if seen.ending.cause == "hang":
            why = "It hangs."
        elif seen.ending.problem:
            why = failures.first_error(seen.processes) or seen.ending.problem
        elif seen.troubles:
            why = f"The observer failed: {seen.troubles[0]}"
        elif not seen.trainings or not all(job.steps for job in seen.trainings):
            why = "It trains nothing."
        elif seen.trainings[0].layout != self._first.layout or seen.trainings[0].unseen:
            why = "Its layout cannot be read."
        else:
            return None
        return Violation(re.split(r":|\n", why)[0], why, warning=True)

    def _read_its_cut(self, seen: Seen) -> None:
        """Judge a run under the limit that it is seen to cut at, if the user has declared none."""
        source = self._runs.inputs.source
        policy = source.policy
        if policy.max_length or policy.splits or not seen.trainings[0].source:
            return
        documents = (each.documents[each.documents >= 0] for each in seen.trainings[0].batches)
        longest = max(np.bincount(each).max(initial=1) for each in documents)
        kept = max((each.kept for each in source.sequences), key=len)
        if longest >= len(kept) or not any(self._new_in(seen)):
            return
        held = np.concatenate([each.batch.tokens for each in seen.trainings[0].batches])
        is_split = np.isin(source.tokens[kept], held).mean() > 0.9 and longest < 0.9 * len(kept)

        def under(policy: Policy) -> tuple[int, int]:
            self._runs.interpret(seen, Source(source.case, source.encoding, policy), self._first)
            return self._new_in(seen)

        counts = {}
        # A last label and an EOS may be missing from the longest row.
        ways = product(_SPLITS if is_split else _CUTS, range(3))
        cuts = (policy.declaring({"max_length": int(longest) + more, **how}) for how, more in ways)
        for each in (*cuts, policy):
            counts[each] = under(each)
            if not any(counts[each]):
                break
        best = min(counts, key=counts.__getitem__)
        if best is not each:
            under(best)
        self.cut = self.cut or (best if best.max_length else None)

    def _new_in(self, seen: Seen) -> tuple[int, int]:
        """Return the numbers of a run's failures and warnings that the first run did not have."""
        statuses = [r.status for r in self._results_of(seen) if r.cause not in self._first_causes]
        return statuses.count("failed"), statuses.count("warned")

    def _results_of(self, seen: Seen) -> list[Result]:
        """Return a case's results, less those that only echo the first run's, or come by chance.

        A mere warning can look like a failure in fewer steps, but explains none in more.
        """
        first = self._first_causes
        is_larger = self._runs.inputs.source.case.row_count > self._runs.case.row_count
        causes = self._first_failures if is_larger else first
        echoes = _OF_A_WHOLE_RUN.union(*(alike for alike in _ALIKE if alike & causes)) - first
        return [r for r in results_of_run(seen, self._base) if r.cause not in echoes]

    def _against_a_longer_record(self, case: Case, training: Training) -> list[Result]:
        """Judge a distillation's divisor, by a run in which only the last record is longer."""
        *others, last = case.examples
        longer = last.resized({0: last.segments[0].length + 1, 1: last.segments[1].length + 12})
        seen = self._runs.of_case(replace(case, examples=(*others, longer)), self._way)
        if self._refusal(seen):
            return []
        lessons = Lessons(training, seen.trainings[0])
        return tally.results_of([lessons], [RULES["gradient-matches"]], self._base)
