"""`seqcheck check`, `run` and `preflight`: the commands that check one target or job at a time."""

import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from seqcheck.cli.common import (
    ReportOnDisk,
    allow_host_option,
    allow_write_option,
    check_outputs,
    command_option,
    count_option,
    deadline_option,
    device_option,
    file_option,
    flag,
    gpus_option,
    json_option,
    known_option,
    launcher_option,
    open_session,
    pins_option,
    repeatable,
    require_option,
    seconds_option,
    set_option,
    strict_option,
)
from seqcheck.command import runner, variants
from seqcheck.core import known_findings
from seqcheck.core.errors import CannotCheck
from seqcheck.core.layout import Layout, check_ranks
from seqcheck.core.report import RAN, Report, unfinished
from seqcheck.core.result import COMMAND, Result, error_result
from seqcheck.environments.pins import name_of
from seqcheck.preflighting import preflight as preflighting
from seqcheck.processes.hardware import DEVICES
from seqcheck.report import data_summary, terminal
from seqcheck.report.console import echo, progress
from seqcheck.report.replays import replay_command
from seqcheck.search import demands
from seqcheck.search.check import check_in
from seqcheck.search.searching import Request
from seqcheck.search.session import GivenTarget, Session
from seqcheck.targets import catalogue
from seqcheck.targets.target import KINDS


def _layout(text: str) -> Layout:
    layout = Layout.parse(text)
    check_ranks(layout)
    return layout


@click.command()
@click.argument("targets", nargs=-1, metavar="[TARGET]...")
@click.option("--kind", type=click.Choice(KINDS), help="What your code is. Default: sft.")
@set_option("settings", metavar="KEY=VALUE", help="Fix an option, or declare a policy.")
@repeatable("--layout", "layouts", type=_layout, metavar="tp=2,cp=2", help="Run on these ranks.")
@pins_option
@launcher_option
@device_option
@known_option
@click.option("--seed", default=0, metavar="N", help="Seed of the search. Default: 0.")
@count_option("--max-examples", help="Cases to generate for each layout.")
@click.option(
    "--budget",
    type=float,
    metavar="SECONDS",
    help="Draw cases for this long, shared among the targets and layouts.",
)
@require_option
@strict_option
@deadline_option
@json_option
def check(
    targets: Sequence[str],
    require: Sequence[str],
    strict: bool,
    device: str,
    deadline: float | None,
    json_path: Path | None,
    known: Path | None,
    **options: Any,
) -> int:
    """Search for faults in each TARGET: a collator, a loader or a library's trainer.

    A TARGET is your own file.py:name or module:name, or one from `seqcheck list`. With none, it
    checks every built-in target whose libraries are installed.
    """
    request = Request(known=known_findings.load(known), **options)
    names = target_names(targets, request)
    parts = {name: unfinished(name) for name in names}
    recording = ReportOnDisk(parts, json_path, seed=request.seed, strict=strict)
    shown = recording.shown(hint=lambda report: _replay_hint(report, json_path))
    with recording, shown, open_session(deadline, device) as session:
        for name, results in check_each(session, names, request, named=bool(targets)):
            recording.add(name, demands.apply(results, require, strict))
    return recording.report.exit_code


def _replay_hint(report: Report, path: Path | None) -> str:
    findings = [r for r in report.results if r.is_finding and r.witness and not r.known]
    if not findings:
        return ""
    if path:
        return f"Replay: {replay_command(path, findings[-1])}"
    return "To replay these findings or accept them, write a report with --json FILE."


def check_each(
    session: Session, names: Sequence[str], request: Request, *, named: bool
) -> Iterator[tuple[str, list[Result]]]:
    """Search the targets in turn, and yield each name with its results.

    Among several targets, one's exception becomes its result, so that the others still run. If the
    user `named` them, a target on which nothing ran is an error too, and cannot hide behind a pass.
    """
    request = request.shared_by(len(names))
    several = len(names) > 1
    for name in names:
        try:
            results = check_in(session, GivenTarget(name), request)
        except Exception as error:
            if not several:
                raise
            results = [error_result(name, message_of(error), pins=request.pins)]
        if several and named and not any(r.status in (*RAN, "error") for r in results):
            message = "Nothing was checked: no rule applied to any case."
            results.append(error_result(name, message, pins=request.pins))
        yield name, results


def message_of(error: Exception) -> str:
    if isinstance(error, CannotCheck):
        return str(error)
    where = "".join(traceback.format_exception(error))
    return f"That is a fault in seqcheck itself; please report it.\n{where}"


def target_names(targets: Sequence[str], request: Request) -> list[str]:
    """Return the targets that the user named, or else the built-in ones that suit the request.

    A built-in target suits it if it has the layouts' axes, and uses one of the pins. With no pins,
    its libraries must be installed.
    """
    if targets:
        return list(dict.fromkeys(targets))
    pinned = set(map(name_of, request.pins))
    names = []
    for target in catalogue.built_ins().values():
        layouts = request.layouts or target.layouts
        axes = {axis for layout in layouts for axis, size in vars(layout).items() if size > 1}
        if pinned:
            can_run = any(pinned.intersection(target.needs(layout)) for layout in layouts)
        else:
            can_run = not any(catalogue.missing_libraries(target, layout) for layout in layouts)
        if can_run and axes.issubset(target.axes):
            names.append(target.name)
    if not names:
        raise CannotCheck("No built-in target uses those pins or layouts. Name a TARGET.")
    return names


keep_text_option = flag("--keep-text", help="Keep your own text in the stored report.")


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, metavar="-- COMMAND...")
@set_option(
    "settings", metavar="KEY=VALUE", help="Choose the records' format, or declare a policy."
)
@count_option("--steps", help="End the command after N optimizer steps.")
@click.option(
    "--reruns/--no-reruns",
    default=None,
    help="Run the job again, to test its gradient and attention. Default: if its model is small.",
)
@repeatable(
    "--vary",
    metavar="NAME=A,B",
    help="Run with each value as {NAME}. The same rows must give the same update.",
)
@command_option("--versus", "Another split of the same job, to compare.")
@click.option(
    "--device",
    type=click.Choice(DEVICES),
    help="Hide the GPUs, require them, or pretend them on the CPU. Default: as the machine is.",
)
@gpus_option
@pins_option
@known_option
@click.option("--seed", default=0, metavar="N", help="Seed of the records. Default: 0.")
@count_option("--max-examples", help="Cases to run, the first among them. Default: 20, or fewer.")
@click.option("--budget", type=float, metavar="SECONDS", help="Run further cases for this long.")
@seconds_option(
    "--deadline", help=f"The time that the command may take. Default: {runner.DEADLINE:g}."
)
@file_option("--snapshot", help="Fail if what is trained differs from this file.")
@flag("--update-snapshot", help="Write that file anew.")
@allow_write_option
@allow_host_option
@keep_text_option
@click.option("--tokenizer", metavar="NAME", help="Show your own rows as text, with this one.")
@require_option
@strict_option
@json_option
def run(command: Sequence[str], vary: Sequence[str], json_path: Path | None, **options: Any) -> int:
    """Run any training COMMAND, unmodified, and check what its gradient trains.

    In its words, {model} becomes a tiny model's folder, {data} a JSONL file of prompts and
    completions, {data_folder} its folder, {output} a scratch folder, and {config:FILE} a copy of
    FILE with those filled in. {data:FORM} has the records as json, parquet, txt, bin or megatron.
    Without them, the command keeps its own model and data.

    Its changes to other files do not last, and it can publish nothing.
    """
    check_outputs([json_path], *filter(None, [options["snapshot"]]))
    name = variants.name_of(command or ["the command"])
    recording = ReportOnDisk({name: unfinished(name, kind=COMMAND)}, json_path)
    with recording, progress() as announce:
        report = runner.run(command, vary=dict(map(_values, vary)), _announce=announce, **options)
        recording.finish(report)
    if report.views:
        data_summary.show_views(report.views)
        echo()
    terminal.show_report(report)
    return report.exit_code


def _values(text: str) -> tuple[str, list[str]]:
    name, equals, values = text.partition("=")
    if not (equals and name.isidentifier()):
        raise CannotCheck(f"Bad --vary {text!r}. Write it as NAME=A,B, such as batch=4,2.")
    return name, values.split(",")


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, metavar="[-- COMMAND...]")
@file_option("--config", metavar="SFT.yaml", help="In place of a command: TRL's config.")
@pins_option
@count_option("--gpus", help="The ranks to run a command on. Default: as few as it takes.")
@set_option("settings", metavar="KEY=VALUE", help="Declare a command's policy, such as its loss.")
@click.option(
    "--trainer", metavar="KIND", help="sft, dpo, kto, reward, grpo or rloo. Default: by its files."
)
@file_option("--accelerate", help="Accelerate's config: the layout.")
@click.option("--data", metavar="PATH", help="The records: a file, a folder or a hub name.")
@click.option("--tokenizer", metavar="NAME", help="A folder or hub name. Default: the model's.")
@count_option("--row", "rows", multiple=True, help="Show this record, counted from 1.")
@count_option(
    "--batch", "batches", multiple=True, help="Show this batch of the first epoch, counted from 1."
)
@click.option("--rank", default=0, metavar="N", help="Whose batch to show. Default: 0.")
@flag("--data-only", help="Check the data, and do not train the tiny model.")
@flag("--trust-remote-code", help="Let the tokenizer run code of its own.")
@strict_option
@seconds_option("--deadline", help="The time for a command, or for one case of a config's job.")
@json_option
@keep_text_option
def preflight(
    command: Sequence[str], config: Path | None, json_path: Path | None, **options: Any
) -> int:
    """Check your own job before it runs: its layout, and what it trains of each record.

    Give any trainer's COMMAND as you would launch it, or a TRL config. It uses your tokenizer and
    a tiny model of your architecture, and downloads no weights.
    """
    if bool(command) == bool(config):
        raise CannotCheck("Give a command after `--`, or else a TRL config with --config.")
    report = preflighting.preflight(config or command, **options)
    assert report.data is not None
    if json_path:  # Save first, since a closed pipe ends the printing.
        report.save(json_path)
    data_summary.show(report, report.data)
    return report.exit_code
