"""Runs a command under the observer, once or in several splits, and gives the report."""

import os
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile, pairwise, takewhile
from pathlib import Path
from typing import Any

from seqcheck.command import failures, links, verdicts, views
from seqcheck.command.data_files import OF_TEXT
from seqcheck.command.execution import Ending
from seqcheck.command.observing import Conditions, Runs, observe
from seqcheck.command.run_verdicts import results_of_run
from seqcheck.command.searching import CommandSearch
from seqcheck.command.settings import Settings
from seqcheck.command.workspace import (
    PLACEHOLDERS,
    files_named,
    sees_gpus,
)
from seqcheck.core import known_findings, secrets
from seqcheck.core.case import Value
from seqcheck.core.errors import CannotCheck, SetupFailed
from seqcheck.core.files import PathLike
from seqcheck.core.layout import Layout
from seqcheck.core.options import spell
from seqcheck.core.report import RAN, Report
from seqcheck.core.result import COMMAND, Result, group_by
from seqcheck.core.user_text import quoted
from seqcheck.environments.building import environment
from seqcheck.environments.pins import ML_LIBRARIES, imported_by, mentioned_in
from seqcheck.environments.releases import pins_from
from seqcheck.processes.hardware import Hardware
from seqcheck.rules.split_irrelevant import OTHER_ROWS, obstacle
from seqcheck.rules.tally import Tally
from seqcheck.sandbox.access import Access
from seqcheck.search import demands
from seqcheck.search.replay import clears
from seqcheck.search.searching import Request
from seqcheck.stand_ins.device import PRETENDED_GPUS, REHEARSAL
from seqcheck.trace.events import ObservedProcess
from seqcheck.trace.training import Splits, Training

DEADLINE = 600.0
_QUOTING = ("error", "skipped")
"""The statuses of results that may quote what the command printed."""
EAGER = "what is given to torch.compile runs uncompiled, since no hook sees inside a graph"


def run(
    command: Sequence[str],
    *,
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
    max_examples: int | None = None,
    budget: float | None = None,
    replays: Sequence[Result] = (),
    announce: Callable[..., None] = lambda *_: None,
) -> Report:
    """Check a training command, given as its words. The options are those of `seqcheck run`.

    Bad input raises `CannotCheck`. A command that fails or hangs gives an `error` in the report.
    The report ends with a result for each of `replays`, which are findings of other runs.
    """
    if isinstance(command, str) or not command:
        raise CannotCheck("Give the command as its words: seqcheck run -- python train.py {data}")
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
    pinned = pins_from(pins)
    variants = _variants(list(map(str, command)), vary or {}, versus)
    all_words = [word for variant in variants for word in variant.words]
    for variant in variants:
        words = [*variant.words, *(f"{name}={value}" for name, value in variant.values.items())]
        secrets.remember_command(words, files_named(words, Path()))
    accepted = known_findings.load(known) if known else ()
    conditions = Conditions(
        settings=Settings.of(_implied_by(all_words) | dict(settings or {})),
        environment=environment(pinned, libraries(all_words), announce, own_numpy=True),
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
    runner = _Runner(conditions, blank, announce)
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
        witnesses=[*witnesses, *replays],
        announce=announce,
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
    results += [search.replayed(each, first.results, first.base) for each in replays]
    mask = secrets.masker()
    results = [
        replace(r, message=mask(r.message), private=r.status in _QUOTING and not keep_text)
        for r in results
    ]
    shown = (view for job in first.trainings[:1] for view in views.of_training(job))
    return Report(
        seed=seed,
        results=demands.apply(results, required, strict),
        strict=strict,
        views=tuple(replace(view, private=not keep_text) for view in shown),
    )


def replay(command: Sequence[str], findings: Sequence[Result], **options: Any) -> list[Result]:
    """Run each finding's witness with its settings, and return the new results in order.

    The options are those of `run`.
    """
    again: dict[int, Result] = {}
    for own in group_by(findings, lambda finding: repr(finding.settings)).values():
        report = run(command, settings=own[0].settings, max_examples=1, replays=own, **options)
        again |= dict(zip(map(id, own), report.results[-len(own) :], strict=True))
    return [again[id(finding)] for finding in findings]


def device_options(device: str, gpus: int | None) -> dict[str, Any]:
    """Return the arguments of `run` for a command that is checked beside targets on this device.

    On `cpu`, a command that needs GPUs has them pretended, and any other sees the machine as it is.
    """
    if device == "cuda":
        return {"device": device}
    return {"device": REHEARSAL, "gpus": gpus} if gpus or device == REHEARSAL else {}


@dataclass(frozen=True)
class _Variant:
    words: list[str]
    values: dict[str, str]
    name: str


def _variants(
    command: list[str], vary: Mapping[str, Sequence[object]], versus: Sequence[str] | None
) -> list[_Variant]:
    if vary and versus is not None:
        raise CannotCheck("Give --vary or --versus, and not both.")
    if versus is not None:
        pair = (("the first command", command), ("the second command", list(versus)))
        return [_Variant(words, {}, name) for name, words in pair]
    if len({len(values) for values in vary.values()}) > 1 or any(len(v) < 2 for v in vary.values()):
        raise CannotCheck("Give each --vary as many values, two or more: batch=4,2 accum=1,2.")
    for name in vary.keys() & PLACEHOLDERS:
        raise CannotCheck(f"{{{name}}} is seqcheck's own placeholder. Vary another name.")
    points = [
        dict(zip(vary, map(str, row), strict=True)) for row in zip(*vary.values(), strict=True)
    ]
    return [_Variant(command, point, spell(point)) for point in points or [{}]]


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


def name_of(words: Sequence[str]) -> str:
    """Return a command in a few words, such as `torchrun train.py` or `trl sft`."""
    if words[0] == "env":
        words = list(dropwhile(lambda word: "=" in word, words[1:])) or words
    scripts = [word for word in words[1:] if word.endswith((".py", ".sh"))][:1]
    modules = [name for flag, name in pairwise(words) if flag in ("-m", "--module")][:1]
    plain = takewhile(lambda word: word.replace("_", "").isalnum(), words[1:3])
    return " ".join(map(os.path.basename, [words[0], *(scripts or modules or plain)]))


@dataclass(frozen=True)
class _Outcome:
    variant: _Variant
    base: Result
    trainings: list[Training]
    results: list[Result]


@dataclass
class _Runner:
    conditions: Conditions
    blank: Result
    announce: Callable[..., None]

    def observe(self, variant: _Variant, then: Callable[[Runs], None] = lambda _: None) -> _Outcome:
        step = f"running {variant.name and 'with '}{variant.name or name_of(variant.words)}"
        self.announce(secrets.masker()(step))
        try:
            while (
                seen := observe(variant.words, variant.values, self.conditions, then)
            ).wants_more:
                settings = self.conditions.settings
                settings = replace(settings, records=4 * settings.records)
                self.conditions = replace(self.conditions, settings=settings)
                self.announce(f"one step took every record, so running on {settings.records}")
        except OSError as failure:
            raise SetupFailed(
                f"Cannot use the scratch folder: {failure}. Set TMPDIR to a folder with room."
            ) from None
        ending = seen.ending
        processes = seen.processes
        trainings = seen.trainings
        base = self._base(variant, ending, processes, trainings, seen.stand_ins)
        results = results_of_run(seen, base)
        error = replace(base, status="error")
        troubles = seen.troubles
        output = failures.details(ending, processes)
        if self.conditions.device != REHEARSAL and failures.wanted_a_gpu(ending, processes):
            output += f"\n{failures.PRETEND_A_GPU}"
        if ending.problem:
            progress = f" It had taken {seen.steps_taken} optimizer steps." if processes else ""
            message = f"{ending.problem}{progress}\n{output}"
            cause = "not pretended" if failures.was_refused(processes) else ending.cause
            results.append(replace(error, cause=cause, message=message))
        elif not trainings and not troubles:
            message = f"The command never called backward. {_why_not(processes)}\n{output}"
            results.append(replace(error, cause="no backward", message=message))
        if troubles:
            # Whatever it missed could look like a fault, or hide one.
            results = [result for result in results if result.status == "error"]
            message = "The observer failed, so nothing is judged. Please report it."
            message += f"\n{quoted(troubles[0])}"
            results.append(replace(error, cause="observer", message=message))
        results = links.with_gaps(results, seen, self.conditions, base)
        return _Outcome(variant, base, trainings, results)

    def settle(self) -> None:
        """Keep the number of records as it is, so that the other splits can be compared."""
        settings = self.conditions.settings
        settings = replace(settings, given=settings.given | {"records"})
        self.conditions = replace(self.conditions, settings=settings)

    def named(self, variant: _Variant) -> Result:
        mask = secrets.masker()
        return replace(
            self.blank,
            target=mask(name_of(variant.words)),
            definition=mask(shlex.join(variant.words)),
            trigger={name: mask(value) for name, value in variant.values.items()},
        )

    def _base(
        self,
        variant: _Variant,
        ending: Ending,
        processes: list[ObservedProcess],
        trainings: list[Training],
        called: list[str],
    ) -> Result:
        seen = next((event for process in processes for event in process.all("setting")), {})
        eager = [EAGER] if any(process.all("eager") for process in processes) else []
        is_rehearsed = self.conditions.device == REHEARSAL
        stand_ins = [PRETENDED_GPUS, *called] if is_rehearsed else []
        stand_ins += [
            *eager,
            *self.conditions.environment.notes(on_gpu=sees_gpus(self.conditions.device)),
            *failures.stand_ins(ending.account),
        ]
        mask = secrets.masker()
        return replace(
            self.named(variant),
            layout=max((t.layout for t in trainings), key=lambda x: x.world_size, default=Layout()),
            versions=seen.get("versions", {}),
            device=REHEARSAL if is_rehearsed else seen.get("device", "cpu"),
            backend=seen.get("backend"),
            stand_ins=tuple(map(mask, stand_ins)),
        )

    def compare(self, one: _Outcome, other: _Outcome) -> list[Result]:
        if not all(
            o.trainings and all(r.status != "error" or r.link for r in o.results)
            for o in (one, other)
        ):
            return []
        jobs = (one.trainings[0], other.trainings[0])
        names = (one.variant.name, other.variant.name)
        firsts = [job.steps[0] for job in jobs if job.steps and job.source]
        if len(firsts) == 2 and obstacle(Splits(*jobs, names)) == OTHER_ROWS:
            # However they shuffle, a dataset of one step gives both the same rows.
            size = min(len({e for each in step.batches for e in each.examples}) for step in firsts)
            settings = self.conditions.settings
            if 1 < size < settings.records:
                settings = replace(settings, records=size)
                conditions = replace(self.conditions, settings=settings, steps=1, reruns=False)
                smaller = replace(self, conditions=conditions)
                again = [smaller.observe(outcome.variant).trainings for outcome in (one, other)]
                jobs = (again[0][0], again[1][0]) if all(again) else jobs
        splits = Splits(*jobs, names)
        return verdicts.results_of_splits(splits, other.base)


def _why_not(processes: list[ObservedProcess]) -> str:
    if any(process.all("setting") for process in processes):
        return "It ran a model, and trained nothing."
    if processes:
        return "It imported torch, and ran no model with gradients."
    return (
        "No process of it imported torch with the observer loaded. That needs Python to read the "
        "PYTHONPATH that seqcheck sets: no -I, -E or -S, no container and no other machine."
    )


def _unless_the_loss_was_judged(results: Sequence[Result], base: Result) -> list[Result]:
    """Return an error if no rule on labels or weights was judged."""
    on_loss = (*verdicts.ON_TARGETS, "gradient-matches", verdicts.SPLIT)
    if any(r.status == "error" or (r.rule in on_loss and r.status in RAN) for r in results):
        return []
    reason = next(r.message for r in results if r.rule == "shift-exactly-once")
    message = f"Nothing is known of what the command trains. {reason}"
    return [replace(base, status="error", cause="not decoded", message=message)]
