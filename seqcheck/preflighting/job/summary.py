"""Runs every part of a planned preflight, and gathers the outcome for its report."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from seqcheck.core.data_summary import DataSummary, View
from seqcheck.core.errors import CannotCheck
from seqcheck.core.result import Result
from seqcheck.core.user_text import quoted
from seqcheck.guarding.tiny_copy import NEEDS_KERNELS, RULE
from seqcheck.preflighting.data import views
from seqcheck.preflighting.data.dataset_scan import DatasetScan
from seqcheck.preflighting.data.record_findings import failed_if_most_teach_nothing
from seqcheck.preflighting.job import data_pass
from seqcheck.preflighting.job.job_check import JobCheck
from seqcheck.preflighting.job.plan import Plan
from seqcheck.preflighting.job.suggestions import suggestions
from seqcheck.search.session import Session


def outcome_of(
    plan: Plan, session: Session, rows: list[int], batches: list[int], rank: int
) -> tuple[list[Result], DataSummary]:
    """Check the data and the job. `rows`, and `batches` of `rank`, are the views to show."""
    inspection = plan.inspection
    records = len(plan.data.dataset if plan.data else plan.trainer.train_dataset)
    if not 0 <= rank < plan.layout.world_size:
        raise CannotCheck(f"There is no rank {rank}. {plan.layout} has {plan.layout.world_size}.")
    views.require_rows(rows, records)
    wanted = {number: views.batch_index(plan.layout, number, rank) for number in batches}
    results, scan = data_pass.run(plan, show=set(wanted.values()))
    job = JobCheck(session, plan) if inspection.runs else None
    for result in results:
        if job and (result.rule, result.status) == (RULE, "inconclusive"):
            inspection.not_checked(f"your model on packed batches. {result.message}")
            if result.cause == NEEDS_KERNELS:
                job.use_llama("Its packed batches need GPU kernels.")
    evaluated: list[Result] = []
    summary = DataSummary(records=0)
    if scan and not scan.crashed:
        _note_how_it_was_read(scan, plan)
        if scan.listing.uses:
            inspection.trained.append(scan.what_is_trained())
        evaluated, others = data_pass.of_evaluation(plan, scan)
        shown = (*_views(plan, scan, results, rows, wanted, rank), *others)
        summary = replace(scan.summary(), views=shown)
    # Suggestions build trainers with other settings, whose warnings are not about this job.
    inspection.notes += [f"TRL warns: {quoted(text)}" for text in inspection.said_by_trl]
    if job and scan:
        answered = {result.rule for result in results if result.is_finding}
        searched = job.run(scan.trainer, scan.batches)
        results += [r for r in searched if r.rule not in answered or r.status != "passed"]
    else:
        inspection.not_checked("whether the job trains: no model was run")
    suggested = tuple(suggestions(plan, scan, job, results))
    if scan:
        results = failed_if_most_teach_nothing(results, scan.chats.wordless, records)
    if any(result.target == "data" for result in inspection.results):
        passed = ("data", "no-crash", "passed")
        results = [r for r in results if (r.target, r.rule, r.status) != passed]
    source = plan.data.name if plan.data else "train_dataset"
    summary = replace(summary, records=records, source=source, suggestions=suggested)
    return [*results, *evaluated], summary


def _note_how_it_was_read(scan: DatasetScan, plan: Plan) -> None:
    if scan.policy.cross_documents:
        plan.inspection.notes.append(
            "packing_strategy: wrapped runs the examples together, and cuts them wherever "
            "max_length falls. Each attends to those before it in its row, and an answer may lose "
            "its prompt. That suits pretraining text; bfd keeps examples apart and whole."
        )
    if plan.splits_at_random:
        plan.inspection.notes.append(
            "test_split_size draws at random, so every record was judged as trained on."
        )
    if scan.batches:
        plan.inspection.note_left_out(scan.epoch.left_out)


def _views(
    plan: Plan,
    scan: DatasetScan,
    results: list[Result],
    rows: list[int],
    batches: dict[int, int],
    rank: int,
) -> Iterable[View]:
    """Yield the views that were asked for, or else the first record, and that of each finding."""
    if rows or not batches:
        yield from views.of_records(partial(views.of_record, scan), results, rows, 1)
    for number, index in batches.items():
        if index in scan.shown:
            yield from views.of_batch(scan, scan.shown[index], plan.layout, number, rank)
        else:
            plan.inspection.not_checked(
                f"batch {number} on rank {rank}: an epoch has only {scan.batches:,} batches "
                "for all ranks, counted from 1"
            )
