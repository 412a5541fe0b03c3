"""Runs a command under the observer, once or in several splits, and gives the report."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from seqcheck.command import verdicts, views
from seqcheck.command.data_files import OF_TEXT
from seqcheck.command.observing import Conditions
from seqcheck.command.searching import CommandSearch
from seqcheck.command.settings import Settings
from seqcheck.command.snapshot_file import SnapshotFile
from seqcheck.command.variants import Outcome, VariantRunner, variants_of
from seqcheck.command.workspace import (
    files_named,
)
from seqcheck.core import known_findings, secrets
from seqcheck.core.case import Value
from seqcheck.core.errors import CannotCheck
from seqcheck.core.files import PathLike
from seqcheck.core.options import split_command
from seqcheck.core.report import RAN, Report
from seqcheck.core.result import COMMAND, Result, group_by
from seqcheck.core.trained import Trained
from seqcheck.environments.building import environment
from seqcheck.environments.pins import ML_LIBRARIES, imported_by, mentioned_in
from seqcheck.environments.releases import pins_from
from seqcheck.processes.hardware import Hardware
from seqcheck.pytest_plugin import UPDATE
from seqcheck.rules.documents_probed import what_is_seen
from seqcheck.rules.tally import Tally
from seqcheck.sandbox.access import Access
from seqcheck.search import demands
from seqcheck.search.replay import clears
from seqcheck.search.searching import Request
from seqcheck.stand_ins.device import REHEARSAL
from seqcheck.trace.trained import of_training

DEADLINE = 600.0
_QUOTING = ("error", "skipped")
"""The statuses of results that may quote what the command printed."""


def run(
    command: str | Sequence[PathLike],
    *,
    snapshot: PathLike | None = None,
    update_snapshot: bool = False,
    settings: Mapping[str, Value] | None = None,
    pins: Iterable[str] = (),
    device: str | None = None,
    gpus: int | None = None,
    seed: int = 0,
    steps: int | None = None,
    reruns: bool | None = None,
    vary: Mapping[str, Sequence[object]] | None = None,
    versus: Sequence[str] | None = None,
    known: PathLike | None = None,
    deadline: float | None = None,
    require: Iterable[str] = (),
    strict: bool = False,
    allow_write: Iterable[PathLike] = (),
    allow_host: Iterable[str] = (),
    keep_text: bool = False,
    tokenizer: str | None = None,
    max_examples: int | None = None,
    budget: float | None = None,
    _replays: Sequence[Result] = (),
    _announce: Callable[..., None] = lambda *_: None,
) -> Report:
    """Check a training command, given as its words or as one line. No shell reads the line.

    The options are those of `seqcheck run`; `settings` is `--set`, and `pins` is `--with`. Bad
    input raises `CannotCheck`. Findings raise nothing until `raise_for_failures` is called. A
    command that fails or hangs gives an `error` in the report.
    """
    given = (
        split_command(command, "seqcheck.run")
        if isinstance(command, str)
        else list(map(str, command))
    )
    if not given:
        raise CannotCheck("Give the command as its words: seqcheck run -- python train.py {data}")
    if update_snapshot and not snapshot:
        raise CannotCheck("--update-snapshot needs the file: give --snapshot FILE too.")
    update_snapshot |= UPDATE in os.environ
    stored = SnapshotFile(snapshot, update_snapshot) if snapshot else None
    if steps is not None and steps < 1:
        raise CannotCheck(f"steps must be at least 1, not {steps}.")
    if gpus is not None and device != REHEARSAL:
        raise CannotCheck("--gpus says how many GPUs to pretend. Give --device rehearsal too.")
    if gpus is not None and gpus < 1:
        raise CannotCheck(f"gpus must be at least 1, not {gpus}.")
    Request(max_examples=max_examples, budget=budget)  # It refuses what is out of range.
    Hardware.here(device or "cpu").require_device()
    access = Access.of(allow_write, allow_host)
    required = demands.known_rules(require)
    pinned = pins_from([pins] if isinstance(pins, str) else pins)
    variants = variants_of(given, vary or {}, versus)
    all_words = [word for variant in variants for word in variant.words]
    for variant in variants:
        words = [*variant.words, *(f"{name}={value}" for name, value in variant.values.items())]
        secrets.remember_command(words, files_named(words, Path()))
    decoder = views.load_tokenizer(tokenizer) if tokenizer else None
    accepted = known_findings.load(known) if known else ()
    conditions = Conditions(
        settings=Settings.of(_implied_by(all_words) | dict(settings or {})),
        environment=environment(pinned, libraries(all_words), _announce, own_numpy=True),
        seed=seed,
        steps=steps,
        deadline=deadline or DEADLINE,
        access=access,
        device=device,
        gpus=gpus,
        reruns=reruns,
    )
    blank = Result(
        target="",
        rule="no-crash",
        status="passed",
        kind=COMMAND,
        pins=pinned,
        settings=dict(settings or {}),
    )
    runner = VariantRunner(conditions, blank, _announce)
    # The splits of one job differ in nothing that a further case would show, so one is searched.
    base = runner.named(variants[0])
    entries = [
        entry
        for entry in accepted
        if entry.definition == base.definition and entry.trigger.items() >= base.trigger.items()
        if max_examples != 1
    ]
    witnesses = [replace(entry.as_stale(base), witness=entry.witness) for entry in entries]
    search = CommandSearch(
        base=base,
        seed=seed,
        max_examples=max_examples,
        budget=budget,
        witnesses=[*witnesses, *_replays],
        announce=_announce,
    )
    first = runner.observe(variants[0], search.run)
    runner.settle()
    outcomes = [first, *map(runner.observe, variants[1:])]
    results = search.with_findings(first.results, first.base)
    results += [result for outcome in outcomes[1:] for result in outcome.results]
    for other in outcomes[1:]:
        results += runner.compare(outcomes[0], other)
    if len(outcomes) == 1 and first.trainings:
        needs = "Give `seqcheck run` a second split of the same rows, with --vary or --versus."
        needs *= conditions.settings.policy.loss == "any"  # Any other loss is judged in full.
        results += Tally().results_of(verdicts.SPLIT, first.base, why_not=needs)
    results += _unless_the_loss_was_judged(results, first.base)
    results = known_findings.marked(results, accepted)
    for entry, witness in zip(entries, witnesses, strict=True):
        again = search.replayed(witness, first.results, first.base)
        if clears(again, witness) and entry.trigger != base.trigger:
            results.append(entry.as_stale(again))
    trained = _trained(first, runner.conditions, keep_text)
    if stored:
        has_error = any(result.status == "error" for result in first.results)
        results += stored.results(trained, first.base, has_error)
    results += [search.replayed(each, first.results, first.base) for each in _replays]
    results = masked(results, keep_text)
    shown = (view for job in first.trainings[:1] for view in views.of_training(job, decoder))
    return Report(
        seed=seed,
        results=demands.apply(results, required, strict),
        strict=strict,
        trained=tuple(trained),
        views=tuple(replace(view, private=not keep_text) for view in shown),
    )


def _trained(outcome: Outcome, conditions: Conditions, keep_text: bool) -> list[Trained]:
    """Return what each job trained. One that samples its tokens trains others in every release."""
    if outcome.seen.prompts or outcome.seen.ending.problem:
        return []
    found = (
        of_training(
            job,
            target=outcome.base.target,
            source=f"generated, seed {conditions.seed}" if job.source else "",
            attention=what_is_seen(job),
            stopped_after=conditions.steps,
        )
        for job in outcome.trainings
    )
    return [replace(each, private=each.private and not keep_text) for each in found if each]


def masked(results: Iterable[Result], keep_text: bool) -> list[Result]:
    """Return the results with no secret, and with the command's output marked as private."""
    mask = secrets.masker()
    return [
        replace(r, message=mask(r.message), private=r.status in _QUOTING and not keep_text)
        for r in results
    ]


def replay(command: Sequence[str], findings: Sequence[Result], **options: Any) -> list[Result]:
    """Run each finding's witness with its settings, and return the new results in order.

    The options are those of `run`.
    """
    again: dict[int, Result] = {}
    for own in group_by(findings, lambda finding: repr(finding.settings)).values():
        report = run(command, settings=own[0].settings, max_examples=1, _replays=own, **options)
        again |= dict(zip(map(id, own), report.results[-len(own) :], strict=True))
    return [again[id(finding)] for finding in findings]


def device_options(device: str, gpus: int | None) -> dict[str, Any]:
    """Return the arguments of `run` for a command that is checked beside targets on this device.

    On `cpu`, a command that needs GPUs has them pretended, and any other sees the machine as it is.
    """
    if device == "cuda":
        return {"device": device}
    return {"device": REHEARSAL, "gpus": gpus} if gpus or device == REHEARSAL else {}


def libraries(words: Sequence[str], folder: PathLike = ".") -> tuple[str, ...]:
    """Return the libraries that a command names, imports or switches on.

    With a pin, these are installed as of its date.
    """
    scripts = [Path(folder, word) for word in words if word.endswith(".py")]
    named = {os.path.basename(word).partition(".")[0] for word in words} & ML_LIBRARIES.keys()
    switched_on = mentioned_in(_with_configs(words, Path(folder)))
    found = {ML_LIBRARIES[name] for name in named}.union(switched_on, *map(imported_by, scripts))
    return tuple(sorted(found))


def _with_configs(words: Sequence[str], folder: Path) -> str:
    """Return the command's words, and the text of the files that they name."""
    texts = (file.read_text(errors="replace") for file in files_named(words, folder))
    return " ".join([*words, *texts])


def _implied_by(words: Sequence[str]) -> dict[str, Value]:
    """Return the settings that the command's placeholders call for."""
    text = _with_configs(words, Path())
    implied: dict[str, Value] = {"teacher": True} if "{teacher}" in text else {}
    is_text = any(f"{{data:{form}}}" in text for form in OF_TEXT)
    return implied | ({"format": "text"} if is_text else {})


def _unless_the_loss_was_judged(results: Sequence[Result], base: Result) -> list[Result]:
    """Return an error if no rule on labels or weights was judged."""
    on_loss = (*verdicts.ON_TARGETS, "gradient-matches", verdicts.SPLIT)
    if any(r.status == "error" or (r.rule in on_loss and r.status in RAN) for r in results):
        return []
    reason = next(r.message for r in results if r.rule == "shift-exactly-once")
    message = f"Nothing is known of what the command trains. {reason}"
    return [replace(base, status="error", cause="not decoded", message=message)]
