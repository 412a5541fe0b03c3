"""Drives a user's sampler or loader: a class or a factory, whose parameters are filled by name."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from seqcheck.core.case import Case, Example, Value
from seqcheck.core.errors import CannotCheck
from seqcheck.core.observation import Crash, LoaderPass, LoaderRun, Observation
from seqcheck.core.options import Option, flag
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs, Observes, RunsIn, TargetSpec
from seqcheck.targets.collator_calls import in_container
from seqcheck.targets.driver import Job, catching_crash, seed_globally
from seqcheck.targets.target import Target
from seqcheck.targets.user import outputs
from seqcheck.targets.user.parameters import (
    Parameters,
    describing_options,
    is_wrong_call,
    policy_of,
    wrong_call,
)
from seqcheck.targets.user.rows import RowForm, content_of
from seqcheck.trace.source import Source

_DP = r"(dp_|data_parallel_)?"
OF_LOADERS = {
    "dataset": r"(train_)?(data_?(set|source)?|ds)|rows|examples|samples|items",
    "lengths": r"((seq|sequence|sample|example)_)?(lens|lengths)|sizes",
    "dataset_size": r"n|size|length|(num|n|total)_(samples|examples|items|rows)"
    r"|data(set)?_(len|size)",
    "rank": rf"{_DP}rank|global_rank|process_(index|rank)|shard_(id|index)",
    "world_size": rf"{_DP}world(_size)?|(dp|data_parallel)_size"
    r"|(num|n)_(replicas|processes|ranks|shards)",
    "batch_size": r"(micro|local|per_device|per_device_train|per_rank)_batch(_size)?|bsz?",
    "seed": r"(random|data|shuffle|base)_seed",
    "epoch": "",
}
ENOUGH_BATCHES = 8
"""The fewest batches on which shuffling is judged. Fewer may come in one order by chance."""
_EQUAL_LENGTH = 3


def loader_parameters(target: Target, settings: Mapping[str, Value]) -> Parameters:
    return Parameters(target.function).recognising(OF_LOADERS, {**target.options, **settings})


class LoaderDriver:
    """Drives a loader on each DP rank in turn.

    A loader with no rank parameter asks torch.distributed, so it runs on real ranks.
    """

    def __init__(self, target: Target, job: Job) -> None:
        self.target = target
        layout = job.layout
        if layout.world_size != layout.dp:
            raise CannotCheck(f"A loader deals along dp, so it cannot run on {layout}.")
        self.parameters = parameters = loader_parameters(target, job.settings)
        if not parameters.named.keys() & {"dataset", "lengths", "dataset_size"}:
            raise CannotCheck(
                f"No parameter of {parameters.name} takes the dataset. Name the one that does: "
                "--set dataset_parameter=NAME, or likewise lengths or dataset_size."
            )
        ours = [Option("batch_size", (2, 1, 3, 4), size=True)] if "batch_size" in parameters else []
        if "shuffle" in parameters:
            default = parameters.named["shuffle"].default is not False
            ours.append(Option("shuffle", (default, not default)))
        # If drop_last is on by default, leave it on: turning it off may give a tail that the user
        # has not declared.
        if "drop_last" in parameters:
            drops = parameters.named["drop_last"].default is True
            ours.append(Option("drop_last", (True,), open=True) if drops else flag("drop_last"))
        ours += describing_options(job.settings, OF_LOADERS)
        filled = OF_LOADERS.keys() - job.settings.keys()
        self.form = RowForm.declared("sft", job.settings)
        self.has_equal_rows = False
        on_ranks = layout.dp > 1 and "rank" not in parameters
        self.spec = TargetSpec(
            options=parameters.options(target, job.settings, ours, filled),
            observes=Observes.FIRST_EPOCH | Observes.EPOCHS | Observes.RERUNS,
            inputs=Inputs(
                sampler_examples=ENOUGH_BATCHES * 4 * layout.dp + 2,
                batch_options=("batch_size",) if "batch_size" in parameters else (),
                longest_row=0,
                empty_rows=False,
            ),
            max_examples=60,
            process=RunsIn.RANKS if on_ranks else RunsIn.ANY,
            readings=tuple(parameters.described()),
        )
        fixed, declared = self.spec.fix(job.settings)
        self._probe = Case(
            examples=(Example(completion=1, copies=24 * layout.dp),),
            options=fixed,
            declared=declared,
            layout=layout,
        )
        self._has_probed = False
        self._is_building = False
        self._call = ""

    def observe(self, case: Case, rank: int = 0) -> Observation:
        # Probing waits until now, since the loader may hang, or need its process group.
        if not self._has_probed:
            self._has_probed = True
            self._find_rows(rank)
        return self._observe(case, rank)

    def _find_rows(self, rank: int) -> None:
        """Find a form of rows that the loader takes.

        A loader that collates may need rows of one length, or tensors, or other keys.
        """
        first = crash = self._observe(self._probe, rank).crash
        call = self._call
        while crash and crash.error == "KeyError" and crash.missing_key not in self.form.holds:
            if not (content := content_of(crash.missing_key, "sft")):
                break
            self.form = self.form.with_key(crash.missing_key, content)
            crash = self._observe(self._probe, rank).crash
        if first is None or crash is None or first.refusal:
            return
        form = self.form
        for equal_rows, container in ((False, "tensor"), (True, "tensor"), (True, "list")):
            self.has_equal_rows = equal_rows
            self.form = replace(form, container=container)
            if self._observe(self._probe, rank).crash is None:
                return
        self.form = form
        self.has_equal_rows = False
        if is_wrong_call(crash) or crash.error == "KeyError":
            advice = (
                "Say which parameter is which with --set rank_parameter=NAME and the like, or what "
                "else its rows hold with --set row.KEY=length and the like."
            )
            raise wrong_call(call, crash, advice)

    def _observe(self, case: Case, rank: int) -> Observation:
        values = self.parameters.understood(self.spec.values(case))
        policy = policy_of(self.target, values, case.declared)
        if values.get("drop_last") is True:
            policy = replace(policy, dp_tail="either" if policy.allows_tail("repeat") else "drop")
        batch_size = values.get("batch_size")
        step_size = batch_size * case.layout.dp if type(batch_size) is int else 0
        seen = Observation(policy=policy)
        size = case.row_count
        lengths = [_EQUAL_LENGTH if self.has_equal_rows else 2 + 7 * i % 5 for i in range(size)]
        examples = tuple(Example(completion=length) for length in lengths)
        source = Source(Case(examples=examples), seen.encoding, Policy())
        given = values | {
            "rank": rank,
            "world_size": case.layout.dp,
            "lengths": lengths,
            "dataset": in_container(self.form.rows(source), self.form.container),
        }
        if "dataset" not in self.parameters or "dataset_size" in self.parameters.required():
            given.setdefault("dataset_size", size)
        takes_seed = "seed" in self.parameters
        passes = []
        self._is_building = True
        with catching_crash(seen, building=lambda: self._is_building):
            # The second run repeats the first, and the third has another seed.
            for run, seed in enumerate((0, 0, 1)):
                # A loader that takes a seed must not depend on the global one, which is varied.
                seed_globally(1 + 3 * rank + run if takes_seed else seed)
                # Seeds lie far apart, since some samplers add the epoch to theirs.
                for epoch, loader in enumerate(self._epochs({"seed": 1000 * seed} | given)):
                    passes.append(_read(loader, size, epoch=epoch, seed=seed, rerun=run == 1))
        passes = [
            replace(each, batches=tuple(_examples_in(batch, source) for batch in each.batches))
            for each in passes
        ]
        indices = {index for seen_pass in passes for batch in seen_pass.batches for index in batch}
        if outside := indices.difference(range(size)):
            message = f"It gave the index {min(outside)}, and the dataset has {size} examples."
            seen.crash = seen.crash or Crash(message=message, cause="index out of range")
        shuffles = values.get("shuffle", takes_seed) is True
        shuffles &= bool(passes) and len(passes[0].batches) >= ENOUGH_BATCHES
        if not takes_seed or "seed" in values:
            passes = [each for each in passes if not each.seed]
        seen.loading = LoaderRun(passes=passes, step_size=step_size, shuffles=shuffles)
        return seen

    def _epochs(self, given: dict[str, Any]) -> Iterator[Any]:
        """Yield the loader for each epoch: three if it can be told the epoch, and otherwise two."""
        loader = None
        for epoch in range(3):
            if loader is None or isinstance(loader, Iterator) or "epoch" in self.parameters:
                filled = self.parameters.pick({"epoch": epoch} | given)
                self._call = self.parameters.call(filled)
                loader = self.target.function(**filled)
                self._is_building = False
            if not (_set_epoch(loader, epoch) or "epoch" in self.parameters) and epoch == 2:
                return
            yield loader


def _set_epoch(loader: Any, epoch: int) -> bool:
    """Call `set_epoch` on the outermost part that has it, and return whether any part has."""
    parts = [loader]
    for part in parts:
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)
            return True
        inner = (getattr(part, name, None) for name in ("batch_sampler", "sampler", "dataset"))
        parts += [each for each in inner if each is not None and len(parts) < 16]
    return False


def _read(loader: Any, size: int, **details: Any) -> LoaderPass:
    """Return one pass, with the loader's own items as its batches.

    Each list is copied, since a loader may refill one list for every batch.
    """
    promised = None
    with suppress(TypeError, NotImplementedError):
        promised = len(loader)
    most = 64 * size + 64
    items: list[Any] = [
        list(item) if type(item) is list else item for item in islice(loader, most + 1)
    ]
    if len(items) > most:
        raise CannotCheck(
            f"The loader gave over {most} batches of {size} examples. If it goes through its data "
            "for ever, --set the parameter that stops it after one epoch."
        )
    return LoaderPass(batches=tuple(items), promised=promised, **details)


def _examples_in(item: Any, source: Source) -> tuple[int, ...]:
    """Return the examples in a loader's item: an index, a list of indices, rows or a batch.

    The examples in rows or a batch are told from their tokens.
    """
    plain = item.tolist() if hasattr(item, "tolist") else item
    flat = plain if isinstance(plain, list | tuple | range) else [plain]
    if not flat or (np.ndim(flat[0]) == 0 and hasattr(flat[0], "__index__")):
        return tuple(map(int, flat))
    is_array = isinstance(plain, list) and plain is not item
    members = {"": plain} if is_array else outputs.members(item)
    named = [v for k, v in members.items() if content_of(k, "sft") == "input_ids"]
    tokens = np.array([*_integers((named or [*members.values(), []])[0])], np.int64)
    # An example is in the item as many times as its most repeated token is.
    examples = Counter[int]()
    for origin, times in Counter(source.origin(tokens).tolist()).items():
        if origin >= 0:
            example = source.sequence_at(origin).example
            examples[example] = max(examples[example], times)
    if not examples:
        raise CannotCheck(f"The loader gave {item!r:.200}, which holds neither indices nor tokens.")
    return tuple(sorted(examples.elements()))


def _integers(value: Any) -> Iterator[int]:
    """Yield every integer in an array, a tensor or nested lists."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        for each in value:
            yield from _integers(each)
    elif type(value) is int:
        yield value
