"""Suggests changes of config that fix a finding. Each is offered only once it has passed a run."""

import math
from collections.abc import Iterator

from seqcheck.core.case import Value
from seqcheck.core.data_summary import Suggestion
from seqcheck.core.layout import width_multiple
from seqcheck.core.result import Result
from seqcheck.preflighting.data.dataset_scan import DatasetScan
from seqcheck.preflighting.job.data_pass import run
from seqcheck.preflighting.job.job_check import JobCheck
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


def suggestions(
    plan: Plan, scan: DatasetScan | None, job: JobCheck | None, results: list[Result]
) -> Iterator[Suggestion]:
    """Yield the changes that mend `results`. `scan` is that of the unchanged job."""
    if plan.data is None:
        return
    failed = [result for result in results if result.status == "failed"]
    settled = {}
    if failed and (fixed := _for_failures(plan, scan, job, failed, len(plan.data.dataset))):
        settled = fixed.changes
        yield fixed
    if scan:
        yield from _for_warnings(plan, scan, results, settled)


def _for_failures(
    plan: Plan, scan: DatasetScan | None, job: JobCheck | None, failed: list[Result], total: int
) -> Suggestion | None:
    """Return changes with which a sample of the data and the job have no failure, if any do."""

    def remedies(results: list[Result]) -> dict[str, Value]:
        changes: dict[str, Value] = {}
        for result in results:
            if result.rule == "length-divisible":
                own = scan and scan.policy.pad_to_multiple_of
                changes["pad_to_multiple_of"] = math.lcm(width_multiple(plan.layout), own or 1)
            elif names := [name for name in _SIMPLEST if name in result.trigger]:
                changes[names[0]] = _SIMPLEST[names[0]]
        return changes

    named = {row - 1 for result in failed for row in result.rows[:SAMPLE]}
    records = sorted(named.union(range(min(total, SAMPLE))))
    starts = [remedies(failed)]
    if scan is None:
        if run(plan, records=records)[1]:
            return None  # These records would pass with any change, or with none.
        others = [record for record in records if record not in named]
        if named and others and run(plan, records=others)[1]:
            return None  # The named records are at fault, and not the config.
        # A refusal names no trigger, so each simpler setting is tried by itself.
        starts = [{name: value} for name, value in _SIMPLEST.items()]
    for changes in filter(None, starts):
        for _ in range(ROUNDS):
            results, again = run(plan, changes=changes, records=records)
            if again is None:
                break
            if job:
                results += job.run(again.trainer, again.batches * total // len(records))
            left = [result for result in results if result.status in ("failed", "error")]
            if not left:
                checked = f"{'the job, and ' if job else ''}{len(records):,} records"
                mends = tuple(dict.fromkeys(result.rule for result in failed))
                return Suggestion(changes=changes, mends=mends, checked=checked)
            if (more := remedies(left) | changes) == changes:
                break
            changes = more
    return None


def _for_warnings(
    plan: Plan, scan: DatasetScan, results: list[Result], settled: dict[str, Value]
) -> Iterator[Suggestion]:
    """Yield changes that remove warnings. They do not affect the tiny job, so only data is run."""
    warned = {(r.rule, r.cause): r for r in results if r.status == "warned"}

    def tried(
        changes: dict[str, Value], records: list[int], which: str, *rules: str
    ) -> Iterator[Suggestion]:
        again, _ = run(plan, changes=settled | changes, records=records)
        still = {result.rule for result in again if result.is_finding}
        rows = {record + 1 for record in records}
        had = {result.rule for result in warned.values() if rows.intersection(result.rows)}
        mends = tuple(rule for rule in rules if rule in had - still)
        if mends and not any(result.status == "failed" for result in again):
            checked = f"the {len(records):,} {which} records"
            yield Suggestion(changes=changes, mends=mends, checked=checked)

    if ignored := warned.get(("supervision-exact", "mask ignored")):
        records = [row - 1 for row in ignored.rows[:SAMPLE]]
        yield from tried({"completion_only_loss": True}, records, "affected", ignored.rule)
    lengths, owners = scan.longest
    if overlong := sorted(set(owners[lengths > (scan.policy.limit or math.inf)].tolist())):
        enough = int(lengths[0] + -lengths[0] % 64)
        if enough <= getattr(plan.model_config, "max_position_embeddings", enough):
            yield from tried({"max_length": enough}, overlong, "longest", *_FROM_TRUNCATION)
