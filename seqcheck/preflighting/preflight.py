"""`preflight`: from a job's files, or its trainer, to a report."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from seqcheck.core.data_summary import DataSummary
from seqcheck.core.errors import CannotCheck
from seqcheck.core.files import PathLike
from seqcheck.core.report import Report
from seqcheck.preflighting.inspection import Inspection
from seqcheck.report import console
from seqcheck.search import demands
from seqcheck.search.session import Session
from seqcheck.targets.driver import at_least, versions
from seqcheck.targets.trl.trl_releases import TRL_LIBRARIES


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
    with (
        console.progress() as progress,
        TemporaryDirectory(prefix="seqcheck-") as scratch,
        ExitStack() as stack,
    ):
        progress("importing the trainer", 0, 0)
        # Imported late: these load torch, and `--help` should not wait for that.
        from seqcheck.preflighting.job.plan import of_files, of_trainer
        from seqcheck.preflighting.job.summary import outcome_of
        from seqcheck.preflighting.side_effects import no_side_effects, single_process

        inspection = Inspection(Path(scratch), progress, runs=not data_only)
        stack.enter_context(no_side_effects(inspection))
        if from_files:
            stack.enter_context(single_process())
            plan = of_files(
                job, inspection, accelerate, data, tokenizer, trainer, trust_remote_code
            )
        else:
            plan = of_trainer(job, inspection, accelerate, data)
        if plan:
            session = stack.enter_context(Session(deadline=deadline, progress=progress))
            results, summary = outcome_of(plan, session, [*rows], [*batches], rank)
        else:
            results = inspection.results
            unchecked = ("the data and the job, until TRL can load the records",)
            summary = DataSummary(records=0, notes=tuple(inspection.notes), unchecked=unchecked)
    results = [replace(result, private=not keep_text) for result in results]
    return Report(
        results=demands.apply(results, (), strict),
        data=replace(summary, private=not keep_text),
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
