"""Runs a user's command scaled down, and reads what its processes saved."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import psutil

from seqcheck.command.customizing import PREFLIGHT
from seqcheck.command.observing import Conditions
from seqcheck.command.runner import libraries
from seqcheck.command.settings import Settings
from seqcheck.command.variants import Outcome, Variant, VariantRunner
from seqcheck.command.workspace import files_named
from seqcheck.core import secrets
from seqcheck.core.case import Value
from seqcheck.core.errors import CannotCheck, unknown
from seqcheck.core.result import Result
from seqcheck.environments.building import environment
from seqcheck.environments.pins import Pins
from seqcheck.preflighting.command import batches
from seqcheck.preflighting.inspection import Inspection
from seqcheck.sandbox.access import Access
from seqcheck.stand_ins.device import REHEARSAL
from seqcheck.trace.passes import Pass

DEADLINE = 1800.0
_DECLARED = ("attention_window", "cross_documents", "first_position", "loss", "positions_run_on")
_GENERATED = re.compile(r"(?<!\$)\{(model|teacher|data(_folder|:\w+)?)\}")
RANKS = (2, 4, 8)
"""The numbers of ranks that are tried, until the job's layout fits."""
_MEMORY_FOR_A_RANK = 800 << 20
_WANTS_RANKS = re.compile(
    r"(?i)world.?size|divisible|mesh|num_processes|parallel.?size|total.size|device ordinal"
    r"|number of (gpus|devices|processes)"
)


@dataclass
class ScaledRun:
    outcome: Outcome
    folder: Path

    def _texts(self, pattern: str) -> list[str]:
        return [file.read_text() for file in sorted(self.folder.glob(pattern))]

    @property
    def base(self) -> Result:
        """A passed result, with the fields that all results about the data share."""
        return replace(self.outcome.base, target="data", stand_ins=(), definition="", kind=None)

    @property
    def errors(self) -> list[str]:
        return [result.message for result in self.outcome.results if result.status == "error"]

    @property
    def scaled(self) -> list[str]:
        return list(dict.fromkeys("".join(self._texts("*.scaled")).splitlines()))

    @property
    def refusal(self) -> str:
        return next(iter(self._texts("*.refusal")), "")

    @property
    def tokenizer(self) -> dict[str, Any]:
        """The arguments that rebuild the tokenizer which the job held, if it held one."""
        return dict(json.loads(next(iter(self._texts("*.tokenizer")), "{}")))

    @property
    def stops(self) -> list[Any]:
        """The ids at which each of the job's models stops generating."""
        return list(map(json.loads, self._texts("copy-*/stops.json")))

    @property
    def passes(self) -> list[Pass]:
        return [each.seen for job in self.outcome.trainings[:1] for each in job.batches]

    @cached_property
    def loaders(self) -> list[dict[str, Any]]:
        """What each rank saved of its loader. Ranks that work on the same batches count once."""
        found = sorted(map(json.loads, self._texts("*.loader")), key=lambda each: each["rank"])
        distinct: dict[int, dict[str, Any]] = {}
        for each in found:
            with self.file(each["training"]).open("rb") as file:
                distinct.setdefault(hash(file.read(1 << 22)), each)
        return list(distinct.values()) if len(distinct) >= self.outcome.base.layout.dp else found

    def file(self, name: str) -> Path:
        return self.folder / Path(name).name

    @cached_property
    def reading(self) -> batches.Reading | None:
        """How the loader's batches give what the model was seen to train, if they do."""
        files = [self.file(each["training"]) for each in self.loaders]
        return batches.reading_of(files, self.passes)

    @property
    def has_read_an_epoch(self) -> bool:
        return bool(self.reading) and all(each["has_ended"] for each in self.loaders)


@dataclass
class Launcher:
    words: Sequence[str]
    conditions: Conditions
    blank: Result
    inspection: Inspection

    @classmethod
    def of(
        cls,
        command: Sequence[object],
        inspection: Inspection,
        pins: Pins,
        gpus: int | None,
        settings: Mapping[str, Value],
        deadline: float | None,
    ) -> "Launcher":
        words = list(map(str, command))
        if not words:
            raise CannotCheck("Give the command as its words: seqcheck preflight -- trl sft ...")
        for name in settings.keys() - {*_DECLARED}:
            raise unknown("setting of a preflight", name, _DECLARED)
        for word in filter(_GENERATED.search, words):
            raise CannotCheck(
                f"A preflight checks your own model and data, so leave {word} out, or use "
                "`seqcheck run`."
            )
        secrets.remember_command(words, files_named(words, Path()))
        conditions = Conditions(
            settings=Settings.of(settings),
            environment=environment(pins, libraries(words), inspection.announce, own_numpy=True),
            seed=0,
            steps=1,
            deadline=deadline or DEADLINE,
            access=Access(),
            device=REHEARSAL,
            gpus=gpus,
            reruns=False,
            may_choose_its_mean=True,
        )
        blank = Result(
            target="", rule="no-crash", status="passed", pins=pins, settings=dict(settings)
        )
        return cls(words, conditions, blank, inspection)

    def allow_any_loss(self) -> None:
        settings = Settings.of({"loss": "any", **self.blank.settings})
        self.conditions = replace(self.conditions, settings=replace(settings, given=frozenset()))

    def first_run(self) -> ScaledRun:
        """Run one step, on as few ranks as the job's layout takes."""
        for ranks in [self.conditions.gpus] if self.conditions.gpus else RANKS:
            run = self.run(ranks)
            crashes = (c for each in run.outcome.seen.processes for c in each.all("crash"))
            errors = (c["traceback"].rpartition(f"{c['error']}: ")[2] for c in crashes)
            if run.passes or run.refusal or not any(map(_WANTS_RANKS.search, errors)):
                break
        return run

    def run(
        self, ranks: int, *, most_passes: int = 0, replaced: tuple[tuple[Path, Path], ...] = ()
    ) -> ScaledRun:
        """With `most_passes`, the loader is not read ahead, and the job trains for that long."""
        folder = Path(mkdtemp(dir=self.inspection.scratch)).resolve()
        memory = max(psutil.virtual_memory().available - ranks * _MEMORY_FOR_A_RANK, 1 << 28)
        scaling = {"folder": str(folder), "ranks": ranks, "memory": memory, "passes": most_passes}
        conditions = replace(
            self.conditions,
            gpus=ranks,
            steps=None if most_passes else 1,
            access=Access(paths=(folder,), replaced=replaced),
            # With small pages, most of a step would go into the page faults of its logits.
            variables={PREFLIGHT: json.dumps(scaling), "THP_MEM_ALLOC_ENABLE": "1"},
        )
        runner = VariantRunner(conditions, self.blank, self.inspection.announce)
        return ScaledRun(runner.observe(Variant(list(self.words), {}, "")), folder)
