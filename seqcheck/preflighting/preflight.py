"""`preflight`: from a job's files, or its trainer, to a report."""

import os
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from seqcheck.core.data_summary import DataSummary
from seqcheck.core.errors import CannotCheck
from seqcheck.core.files import PathLike
from seqcheck.core.report import Report
from seqcheck.core.result import Result
from seqcheck.preflighting.problems import Problems, WouldStop
from seqcheck.report import console
from seqcheck.search import demands
from seqcheck.search.session import Session
from seqcheck.targets.driver import at_least, versions
from seqcheck.targets.trainer import TRL_LIBRARIES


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
        from seqcheck.preflighting import side_effects
        from seqcheck.preflighting.job.plan import of_files, of_trainer
        from seqcheck.preflighting.job.summary import report_of

        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="seqcheck-")))
        said = stack.enter_context(side_effects.no_side_effects(scratch, progress))
        given = {"accelerate": accelerate, "data": data, "scratch": scratch, "progress": progress}
        try:
            if from_files:
                stack.enter_context(side_effects.single_process())
                plan = of_files(
                    job,
                    tokenizer=tokenizer,
                    trainer=trainer,
                    trust_remote_code=trust_remote_code,
                    **given,
                )
            else:
                plan = of_trainer(job, **given)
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
            report = report_of(
                plan, None if data_only else session, said, [*rows], [*batches], rank
            )
    return _finished(report, strict, keep_text)


def _without_data(results: list[Result], notes: list[str]) -> Report:
    unchecked = ("the data and the job, until TRL can load the records",)
    summary = DataSummary(records=0, notes=tuple(notes), unchecked=unchecked)
    return Report(results=tuple(results), data=summary)


def _finished(report: Report, strict: bool, keep_text: bool) -> Report:
    """Apply `strict`, and mark the user's text as private unless it is to be kept."""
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
