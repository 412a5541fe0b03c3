"""`preflight`: from a job's files, or its trainer, to a report."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqcheck.core.data_summary import DataSummary, View
from seqcheck.core.errors import CannotCheck
from seqcheck.core.files import PathLike
from seqcheck.core.report import Report
from seqcheck.core.result import Result
from seqcheck.core.user_text import quoted
from seqcheck.preflighting.problems import Problems, WouldStop
from seqcheck.search import demands
from seqcheck.search.session import Progress, Session
from seqcheck.targets.driver import at_least, versions
from seqcheck.targets.trl.trl_releases import TRL_LIBRARIES

if TYPE_CHECKING:
    from seqcheck.preflighting.dataset_scan import DatasetScan
    from seqcheck.preflighting.plan import Plan


def preflight(
    job: Any,
    *,
    accelerate: PathLike | None = None,
    data: Any = None,
    tokenizer: Any = None,
    rows: Iterable[int] = (),
    batches: Iterable[int] = (),
    rank: int = 0,
    data_only: bool = False,
    trust_remote_code: bool = False,
    deadline: float | None = None,
    trainer: str | None = None,
    strict: bool = False,
    keep_text: bool = False,
) -> Report:
    """Check a job before it runs. `job` is the path of a TRL config, or a trainer that is built.

    The options are those of `seqcheck preflight`; `data` may be a `Dataset`, and `tokenizer` one
    that is loaded. Bad input raises `CannotCheck`. Findings raise nothing until
    `raise_for_failures` is called. The report holds the data's text, and its `save` leaves that out
    unless `keep_text` is true.
    """
    from seqcheck.report import console

    from_files = isinstance(job, str | os.PathLike)
    _require_libraries(from_files)
    for name, value in (("tokenizer", tokenizer), ("trainer", trainer)):
        if value is not None and not from_files:
            raise CannotCheck(
                f"{name}= is for a config. With a trainer that is built, leave it out."
            )
    with ExitStack() as stack:
        progress = stack.enter_context(console.progress())
        progress("importing the trainer", 0, 0)
        # Imported late: these load torch, and `--help` should not wait for that.
        from seqcheck.preflighting import isolation
        from seqcheck.preflighting import plan as plans

        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="seqcheck-")))
        said = stack.enter_context(isolation.no_side_effects(scratch, progress))
        given = {"accelerate": accelerate, "data": data, "scratch": scratch, "progress": progress}
        try:
            if from_files:
                stack.enter_context(isolation.single_process())
                plan = plans.of_files(
                    job,
                    tokenizer=tokenizer,
                    trainer=trainer,
                    trust_remote_code=trust_remote_code,
                    **given,
                )
            else:
                plan = plans.of_trainer(job, **given)
        except WouldStop as error:
            if not from_files:  # The trainer is built, so TRL did not stop on its data.
                raise
            problems = Problems()
            problems.stop(error.cause, str(error))
            return _finished(_without_data(problems.results, []), strict, keep_text)
        plan.runs = not data_only
        session = stack.enter_context(Session(deadline=deadline, progress=progress))
        if plan.data is None and plan.trainer is None:
            report = _without_data(plan.about_files, plan.notes)
        else:
            shown = [*rows], [*batches], rank
            report = _report(plan, None if data_only else session, progress, said, *shown)
    return _finished(report, strict, keep_text)


def _without_data(results: list[Result], notes: list[str]) -> Report:
    unchecked = ("the data and the job, until TRL can load the records",)
    summary = DataSummary(records=0, notes=tuple(notes), unchecked=unchecked)
    return Report(results=tuple(results), data=summary)


def _finished(report: Report, strict: bool, keep_text: bool) -> Report:
    assert report.data is not None
    private = not keep_text
    results = demands.apply(report.results, (), strict)
    views = tuple(replace(view, private=private) for view in report.data.views)
    return replace(
        report,
        results=tuple(replace(result, private=private) for result in results),
        data=replace(report.data, views=views, private=private),
        strict=strict,
    )


def _require_libraries(needs_trl: bool) -> None:
    found = versions(*TRL_LIBRARIES)
    for name in TRL_LIBRARIES:
        if name not in found and (needs_trl or name != "trl"):
            raise CannotCheck(
                f"preflight needs {name}, which is not installed. Install seqcheck with its [hf] "
                "extra."
            )
    # Before 1.0.0, TRL cut some batches only in the training step, which the data pass skips.
    if needs_trl and not at_least("trl", "1.0.0"):
        raise CannotCheck(f"preflight needs trl 1.0 or later, and this is {found['trl']}.")


def _report(
    plan: "Plan",
    session: Session | None,
    progress: Progress,
    said_by_trl: Iterable[str],
    rows: Sequence[int],
    batches: Sequence[int],
    rank: int,
) -> Report:
    from seqcheck.guarding import architecture
    from seqcheck.preflighting import data_pass, data_results, evaluation, views
    from seqcheck.preflighting.job import JobCheck, settings_of
    from seqcheck.preflighting.suggestions import Suggester

    records = len(plan.data.dataset if plan.data else plan.trainer.train_dataset)
    if not 0 <= rank < plan.layout.world_size:
        raise CannotCheck(f"There is no rank {rank}. {plan.layout} has {plan.layout.world_size}.")
    for row in rows:
        if not 1 <= row <= records:
            raise CannotCheck(f"There is no record {row}. They count from 1 to {records:,}.")
    wanted = {number: views.batch_index(plan.layout, number, rank) for number in batches}
    outcome = data_pass.run(plan, progress, show=set(wanted.values()))
    scan, job = outcome.scan, JobCheck(session, plan) if session else None
    for result in outcome.results:
        if job and (result.rule, result.status) == (architecture.RULE, "inconclusive"):
            plan.unchecked.append(f"your model on packed batches. {result.message}")
            if result.cause == architecture.NEEDS_KERNELS:
                job.use_llama("Its packed batches need GPU kernels.")
    results, evaluated = list(outcome.results), list[Result]()
    summary = DataSummary(records=records, source=plan.data.name if plan.data else "train_dataset")
    if scan and not scan.crashed:
        summary = _with_counts(summary, scan, plan)
        evaluated, others = evaluation.judged(plan, scan, progress)
        shown = (*_views(plan, scan, results, rows, wanted, rank), *others)
        summary = replace(summary, views=shown)
    # Suggestions build trainers with other settings, whose warnings are not about this job.
    notes = (*plan.notes, *(f"TRL warns: {quoted(text)}" for text in said_by_trl))
    if job and scan:
        answered = {result.rule for result in results if result.is_finding}
        searched = job.run(settings_of(plan, scan.prepared.trainer, scan.batches))
        results += [r for r in searched if r.rule not in answered or r.status != "passed"]
    else:
        plan.unchecked.append("whether the job trains: no model was run")
    suggestions = tuple(Suggester(plan, outcome, job, progress).suggestions(results))
    results = data_results.failed_if_most_teach_nothing(results, outcome.wordless, records)
    if any(result.target == "data" for result in plan.about_files):
        passed = ("data", "no-crash", "passed")
        results = [r for r in results if (r.target, r.rule, r.status) != passed]
    unchecked = (
        *dict.fromkeys(plan.unchecked),
        "GPU kernels, GPU memory and NCCL: everything ran on CPU",
    )
    summary = replace(summary, suggestions=suggestions, notes=notes, unchecked=unchecked)
    return Report(results=(*plan.about_files, *results, *evaluated), data=summary)


def _with_counts(summary: DataSummary, scan: "DatasetScan", plan: "Plan") -> DataSummary:
    if scan.policy.cross_documents:
        plan.notes.append(
            "packing_strategy: wrapped runs the examples together, and cuts them wherever "
            "max_length falls. Each attends to those before it in its row, and an answer may lose "
            "its prompt. That suits pretraining text; bfd keeps examples apart and whole."
        )
    if plan.splits_at_random:
        plan.notes.append(
            "test_split_size draws at random, so every record was judged as trained on."
        )
    if scan.batches and scan.epoch.left_out:
        plan.unchecked.append(
            f"which {scan.epoch.left_out:,} rows the sampler leaves out of each epoch: all count "
            "as trained on"
        )
    return replace(
        summary,
        max_length=scan.policy.limit,
        # A collator of the user's own may add tokens.
        tokens=max(scan.tokens, scan.kept),
        trained=scan.trained,
        context=scan.kept - scan.trained,
        cut=max(scan.tokens - scan.kept, 0),
        padding=scan.padding,
        batches=scan.batches,
        largest_batch=scan.largest,
        lengths=scan.histogram(),
    )


def _views(
    plan: "Plan",
    scan: "DatasetScan",
    results: list[Result],
    rows: Sequence[int],
    batches: dict[int, int],
    rank: int,
) -> Iterable[View]:
    from seqcheck.preflighting import views

    for row in rows:
        yield from views.of_record(scan, row - 1, views.WHOLE)
    for number, index in batches.items():
        if index in scan.shown:
            yield from views.of_batch(scan, scan.shown[index], plan.layout, number, rank)
        else:
            plan.unchecked.append(
                f"batch {number} on rank {rank}: an epoch has only {scan.batches:,} batches "
                "for all ranks, counted from 1"
            )
    if not rows and not batches:
        notes = {result.rows[0]: f" ({result.rule})" for result in results[::-1] if result.rows}
        for row, note in sorted(({1: ""} | notes).items()):
            yield from views.of_record(scan, row - 1, views.BRIEF, note)
