"""Runs a job's data through its trainer, and names the record if the trainer stops at one."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from seqcheck.checking.session import Progress
from seqcheck.core.case import Value
from seqcheck.core.errors import CannotCheck
from seqcheck.core.observation import Crash
from seqcheck.core.result import Result
from seqcheck.guarding import trainer as trainers
from seqcheck.preflighting import findings
from seqcheck.preflighting.architecture import with_isolation
from seqcheck.preflighting.dataset_scan import DatasetScan
from seqcheck.preflighting.plan import Plan
from seqcheck.preflighting.preparation import Prepared, as_prepared, prepare
from seqcheck.targets.driver import versions
from seqcheck.targets.hf import TRL_LIBRARIES
from seqcheck.trace.untraced import Context


@dataclass(frozen=True)
class Outcome:
    results: list[Result]
    scan: DatasetScan | None = None
    """None if the trainer could not be built."""


def run(
    plan: Plan,
    progress: Progress,
    *,
    changes: Mapping[str, Value] | None = None,
    records: Sequence[int] | None = None,
    show: Collection[int] = (),
) -> Outcome:
    """`changes` are to the config, and `records` narrows the data. `show` are batches to keep."""
    base = Result(
        target="data",
        rule="no-crash",
        status="passed",
        layout=plan.layout,
        versions=versions(*TRL_LIBRARIES),
    )
    prepared = _prepared(plan, changes or {}, records, base)
    if isinstance(prepared, Result):
        return Outcome([prepared])
    trainer = prepared.trainer
    tokenizer = trainers.tokenizer_of(trainer)
    context = Context(
        policy=trainers.policy_of(trainer),
        sharded=False,
        pad_token_id=getattr(tokenizer, "pad_token_id", None),
        attention=plan.attention,
    )
    scan = DatasetScan(prepared, context, plan.model_config, progress).take(show)
    results = findings.results(scan, base)
    return Outcome(with_isolation(results, plan, scan, progress) if plan.runs else results, scan)


def _prepared(
    plan: Plan, changes: Mapping[str, Value], records: Sequence[int] | None, base: Result
) -> Prepared | Result:
    if plan.data is None or plan.build is None:
        return as_prepared(plan.trainer)
    build, dataset = plan.build, plan.data.dataset
    if records is not None:
        dataset = dataset.select(records)

    def attempt(first: int, stop: int) -> Prepared | Crash:
        try:
            whole = stop - first == len(dataset)
            return prepare(build, dataset if whole else dataset.select(range(first, stop)), changes)
        except CannotCheck:
            raise
        except Exception as error:
            return Crash.of(error)

    total = len(dataset)
    if isinstance(crash := attempt(0, total), Prepared):
        return crash
    message = "\n".join([f"The trainer stops as it is built. {crash.message}", *crash.frames])
    failed = replace(base, status="failed", cause=crash.cause, message=message, cases=total)
    spread = sorted({(total - 1) * quarter // 4 for quarter in range(5)})
    if records is not None or all(isinstance(attempt(at, at + 1), Crash) for at in spread):
        return failed
    first, stop = 0, total
    while stop - first > 1:
        middle = (first + stop) // 2
        first, stop = (
            (first, middle) if isinstance(attempt(first, middle), Crash) else (middle, stop)
        )
    if isinstance(attempt(first, stop), Prepared):
        return failed  # It takes several records together.
    text = f"the trainer stops at {plan.data.place(first)}, and there may be more like it.\n"
    return findings.about(failed, [first], total, text + message.partition(". ")[2])
