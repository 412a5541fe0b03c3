"""Suggests changes of config that fix a finding. Each is offered only once it has passed a run."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from seqcheck.core.case import Value
from seqcheck.core.data_summary import Suggestion
from seqcheck.core.layout import width_multiple
from seqcheck.core.result import Result
from seqcheck.preflighting.job import data_pass
from seqcheck.preflighting.job.data_pass import DataOutcome
from seqcheck.preflighting.job.job_check import JobCheck, settings_of
from seqcheck.preflighting.job.plan import Plan

SAMPLE = 200
ROUNDS = 3
"""A crash hides later findings, so fixing one may reveal the next."""
_SIMPLEST: dict[str, Value] = {
    "packing": False,
    "padding_free": False,
    "assistant_only_loss": False,
    "truncation_mode": "keep_start",
    "num_train_epochs": 1,
    "gradient_accumulation_steps": 1,
}
_FROM_TRUNCATION = ("has-supervision", "truncation-per-example", "one-terminator", "pairs-aligned")


@dataclass(frozen=True)
class Suggester:
    plan: Plan
    first: DataOutcome
    job: JobCheck | None

    def suggestions(self, results: list[Result]) -> Iterator[Suggestion]:
        if self.plan.data is None:
            return
        failed = [result for result in results if result.status == "failed"]
        fixed = self._for_failures(failed) if failed else None
        if fixed:
            yield fixed
        yield from self._for_warnings(fixed.changes if fixed else {})

    def _for_failures(self, failed: list[Result]) -> Suggestion | None:
        """Return changes with which a sample of the data and the job have no failure, if any do."""
        assert self.plan.data is not None
        total = len(self.plan.data.dataset)
        named = {row - 1 for result in failed for row in result.rows[:SAMPLE]}
        records = sorted(named.union(range(min(total, SAMPLE))))
        starts = [self._remedies(failed)]
        if self.first.scan is None:
            if data_pass.run(self.plan, records=records).scan:
                return None  # These records would pass with any change, or with none.
            others = [record for record in records if record not in named]
            if named and others and data_pass.run(self.plan, records=others).scan:
                return None  # The named records are at fault, and not the config.
            # A refusal names no trigger, so each simpler setting is tried by itself.
            starts = [{name: value} for name, value in _SIMPLEST.items()]
        for changes in filter(None, starts):
            for _ in range(ROUNDS):
                again = data_pass.run(self.plan, changes=changes, records=records)
                if again.scan is None:
                    break
                results = list(again.results)
                if self.job:
                    batches = again.scan.batches * total // len(records)
                    trainer = again.scan.trainer
                    results += self.job.run(settings_of(self.plan, trainer, batches))
                left = [result for result in results if result.status in ("failed", "error")]
                if not left:
                    checked = f"{'the job, and ' if self.job else ''}{len(records):,} records"
                    mends = tuple(dict.fromkeys(result.rule for result in failed))
                    return Suggestion(changes=changes, mends=mends, checked=checked)
                if (more := self._remedies(left) | changes) == changes:
                    break
                changes = more
        return None

    def _remedies(self, failed: list[Result]) -> dict[str, Value]:
        changes: dict[str, Value] = {}
        for result in failed:
            if result.rule == "length-divisible":
                own = self.first.scan and self.first.scan.policy.pad_to_multiple_of
                changes["pad_to_multiple_of"] = math.lcm(width_multiple(self.plan.layout), own or 1)
            elif names := [name for name in _SIMPLEST if name in result.trigger]:
                changes[names[0]] = _SIMPLEST[names[0]]
        return changes

    def _for_warnings(self, settled: dict[str, Value]) -> Iterator[Suggestion]:
        """Yield changes that remove warnings. They do not affect the tiny job, so only data is
        run.
        """
        scan = self.first.scan
        if scan is None:
            return
        warned = {(r.rule, r.cause): r for r in self.first.results if r.status == "warned"}
        trials: list[tuple[dict[str, Value], list[int], str, tuple[str, ...]]] = []
        if ignored := warned.get(("supervision-exact", "mask ignored")):
            records = [row - 1 for row in ignored.rows[:SAMPLE]]
            trials.append(({"completion_only_loss": True}, records, "affected", (ignored.rule,)))
        lengths, owners = scan.longest
        overlong = sorted(set(owners[lengths > (scan.policy.limit or math.inf)].tolist()))
        if overlong:
            enough = int(lengths[0] + -lengths[0] % 64)
            if enough <= getattr(self.plan.model_config, "max_position_embeddings", enough):
                trials.append(({"max_length": enough}, overlong, "longest", _FROM_TRUNCATION))
        for changes, records, which, rules in trials:
            again = data_pass.run(self.plan, changes=settled | changes, records=records)
            still = {result.rule for result in again.results if result.is_finding}
            rows = {record + 1 for record in records}
            had = [rule for (rule, _), r in warned.items() if rows.intersection(r.rows)]
            mends = tuple(rule for rule in rules if rule in had and rule not in still)
            if mends and not any(result.status == "failed" for result in again.results):
                checked = f"the {len(records):,} {which} records"
                yield Suggestion(changes=changes, mends=mends, checked=checked)
