"""Runs each variant of a command once, judges it, and compares the variants."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile, pairwise, takewhile

from seqcheck.command import failures, links, verdicts
from seqcheck.command.execution import Ending
from seqcheck.command.observing import Conditions, Runs, Seen, observe
from seqcheck.command.run_verdicts import results_of_run
from seqcheck.command.workspace import (
    PLACEHOLDERS,
    sees_gpus,
)
from seqcheck.core import secrets
from seqcheck.core.errors import CannotCheck, SetupFailed
from seqcheck.core.layout import Layout
from seqcheck.core.options import spell
from seqcheck.core.result import Result
from seqcheck.core.user_text import quoted
from seqcheck.rules.split_irrelevant import OTHER_ROWS, obstacle
from seqcheck.stand_ins.device import PRETENDED_GPUS, REHEARSAL
from seqcheck.trace.events import ObservedProcess
from seqcheck.trace.training import Splits, Training

EAGER = "what is given to torch.compile runs uncompiled, since no hook sees inside a graph"


@dataclass(frozen=True)
class Variant:
    words: list[str]
    values: dict[str, str]
    name: str


def variants_of(
    command: list[str], vary: Mapping[str, Sequence[object]], versus: Sequence[str] | None
) -> list[Variant]:
    if vary and versus is not None:
        raise CannotCheck("Give --vary or --versus, and not both.")
    if versus is not None:
        pair = (("the first command", command), ("the second command", list(versus)))
        return [Variant(words, {}, name) for name, words in pair]
    if len({len(values) for values in vary.values()}) > 1 or any(len(v) < 2 for v in vary.values()):
        raise CannotCheck("Give each --vary as many values, two or more: batch=4,2 accum=1,2.")
    for name in vary.keys() & PLACEHOLDERS:
        raise CannotCheck(f"{{{name}}} is seqcheck's own placeholder. Vary another name.")
    points = [
        dict(zip(vary, map(str, row), strict=True)) for row in zip(*vary.values(), strict=True)
    ]
    return [Variant(command, point, spell(point)) for point in points or [{}]]


def name_of(words: Sequence[str]) -> str:
    """Return a command in a few words, such as `torchrun train.py` or `trl sft`."""
    if words[0] == "env":
        words = list(dropwhile(lambda word: "=" in word, words[1:])) or words
    scripts = [word for word in words[1:] if word.endswith((".py", ".sh"))][:1]
    modules = [name for flag, name in pairwise(words) if flag in ("-m", "--module")][:1]
    plain = takewhile(lambda word: word.replace("_", "").isalnum(), words[1:3])
    return " ".join(map(os.path.basename, [words[0], *(scripts or modules or plain)]))


@dataclass(frozen=True)
class Outcome:
    variant: Variant
    base: Result
    seen: Seen
    results: list[Result]

    @property
    def trainings(self) -> list[Training]:
        return self.seen.trainings


@dataclass
class VariantRunner:
    conditions: Conditions
    blank: Result
    announce: Callable[..., None]

    def observe(self, variant: Variant, then: Callable[[Runs], None] = lambda _: None) -> Outcome:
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
        return Outcome(variant, base, seen, results)

    def settle(self) -> None:
        """Keep the number of records as it is, so that the other splits can be compared."""
        settings = self.conditions.settings
        settings = replace(settings, given=settings.given | {"records"})
        self.conditions = replace(self.conditions, settings=settings)

    def named(self, variant: Variant) -> Result:
        mask = secrets.masker()
        return replace(
            self.blank,
            target=mask(name_of(variant.words)),
            definition=mask(shlex.join(variant.words)),
            trigger={name: mask(value) for name, value in variant.values.items()},
        )

    def _base(
        self,
        variant: Variant,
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

    def compare(self, one: Outcome, other: Outcome) -> list[Result]:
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
