"""`preflight`: from a job's files, or its trainer, to a report."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from seqcheck.command.runner import masked
from seqcheck.command.views import load_tokenizer
from seqcheck.core.case import Value
from seqcheck.core.data_summary import DataSummary
from seqcheck.core.errors import CannotCheck
from seqcheck.core.files import PathLike
from seqcheck.core.report import Report
from seqcheck.environments.releases import pins_from
from seqcheck.preflighting.command.launching import Launcher
from seqcheck.preflighting.inspection import Inspection
from seqcheck.preflighting.pinned import on_releases
from seqcheck.report import console
from seqcheck.search import demands
from seqcheck.search.session import Session
from seqcheck.targets.driver import versions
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
    pins: Iterable[str] = (),
    gpus: int | None = None,
    settings: Mapping[str, Value] | None = None,
) -> Report:
    """Check a job before it runs.

    `job` is a command as a list of words, the path of a TRL config, or a trainer that is built.

    The options are those of `seqcheck preflight`. `tokenizer` may be one that is loaded, and `data`
    a `Dataset` unless the job is a command. Bad input raises `CannotCheck`. Findings raise nothing
    until `raise_for_failures` is called. The report holds the data's text, and its `save` leaves
    that out unless `keep_text` is true.
    """
    rows = list(rows)
    batches = list(batches)
    arguments = dict(locals())
    is_command = isinstance(job, list | tuple)
    from_files = isinstance(job, str | os.PathLike)
    pinned = pins_from(pins)
    if is_command:
        given = {"accelerate": accelerate, "batch": batches, "rank": rank, "trainer": trainer}
        _refuse(given | {"data-only": data_only}, "is for a TRL config, and not for a command")
        if not isinstance(data, str | os.PathLike | None):
            raise CannotCheck("With a command, data= is the path or hub name that the job reads.")
    else:
        _refuse({"gpus": gpus, "set": settings}, "is for a command, and not for a config")
    if not (is_command or from_files):
        for name, value in (("tokenizer", tokenizer), ("trainer", trainer), ("pins", pinned)):
            if value:
                raise CannotCheck(
                    f"{name}= is for a config. With a trainer that is built, leave it out."
                )
    if from_files and pinned:
        return on_releases(pinned, arguments | {"pins": ()})
    _require_libraries(from_files)
    with (
        console.progress() as progress,
        TemporaryDirectory(prefix="seqcheck-") as scratch,
        ExitStack() as stack,
    ):
        # Imported late: these load torch, and `--help` should not wait for that.
        progress("importing the libraries", 0, 0)
        from seqcheck.preflighting.side_effects import no_side_effects, single_process

        inspection = Inspection(Path(scratch), progress, runs=not data_only)
        stack.enter_context(no_side_effects(inspection))
        if is_command:
            from seqcheck.preflighting.command.command_check import CommandCheck

            if isinstance(tokenizer, str | os.PathLike):
                tokenizer = load_tokenizer(str(tokenizer), trust_remote_code)
            results, summary = CommandCheck(
                launcher=Launcher.of(job, inspection, pinned, gpus, settings or {}, deadline),
                inspection=inspection,
                data=data and str(data),
                tokenizer=tokenizer,
                rows=rows,
            ).outcome()
            results = masked(results, keep_text)
            inspection.results = masked(inspection.results, keep_text)
        else:
            from seqcheck.preflighting.job.plan import of_files, of_trainer
            from seqcheck.preflighting.job.summary import outcome_of

            if from_files:
                stack.enter_context(single_process())
                plan = of_files(
                    job, inspection, accelerate, data, tokenizer, trainer, trust_remote_code
                )
            else:
                plan = of_trainer(job, inspection, accelerate, data)
            if plan:
                session = stack.enter_context(Session(deadline=deadline, progress=progress))
                results, summary = outcome_of(plan, session, rows, batches, rank)
            else:
                inspection.not_checked("the data and the job, until TRL can load the records")
                results = []
                summary = DataSummary(records=0)
    inspection.not_checked("GPU kernels, GPU memory and NCCL: everything ran on CPU")
    results = [replace(each, private=not keep_text) for each in (*inspection.results, *results)]
    return Report(
        results=demands.apply(results, (), strict),
        data=replace(
            summary,
            notes=(*inspection.notes, *summary.notes),
            unchecked=tuple(dict.fromkeys(inspection.unchecked)),
            private=not keep_text,
        ),
        trained=tuple(replace(each, private=not keep_text) for each in inspection.trained),
        strict=strict,
    )


def _refuse(options: Mapping[str, object], why: str) -> None:
    for name, value in options.items():
        if value:
            raise CannotCheck(f"--{name} {why}.")


def _require_libraries(needs_trl: bool) -> None:
    found = versions(*TRL_LIBRARIES)
    for name in TRL_LIBRARIES:
        if name not in found and (needs_trl or name != "trl"):
            raise CannotCheck(
                f"preflight needs {name}, which is not installed. Install seqcheck with its [hf] "
                "extra."
            )
