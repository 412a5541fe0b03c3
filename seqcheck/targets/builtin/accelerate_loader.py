"""Accelerate's prepared loaders and `split_between_processes`, on DP ranks."""

import copy
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.layout import Layout
from seqcheck.core.observation import LoaderPass, LoaderRun, Observation
from seqcheck.core.options import Option, flag
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs, Observes, Process, TargetSpec
from seqcheck.targets.driver import BuiltIn, Job, catching_crash, versions
from seqcheck.targets.hf.engines import Engine, require

STREAMS = ("stream", "sized_stream", "datasets_stream")
LOADERS = ("list", *STREAMS)
SPLIT = ("split_between_processes",)
EPOCHS = 3


class Loader:
    def __init__(self, job: Job) -> None:
        import datasets

        from seqcheck.targets.hf import loaders  # noqa: F401

        require("This target", "accelerate", "1.0.0")
        datasets.disable_progress_bars()
        loaded, listed = {"source": LOADERS}, {"source": ("list",)}
        stateful = (False, False, True) if versions("torchdata") else (False,)
        self.spec = TargetSpec(
            options=(
                Option("source", ("list", "list", "list", *LOADERS, *SPLIT)),
                Option("batch_size", (1, 2, 3, 4), size=True, needs=loaded),
                Option("sampler", (None, "random", "set_epoch", "batch_set_epoch"), needs=listed),
                flag("use_seedable_sampler", sampler=("random",)),
                flag("seed_per_rank", sampler=("random",)),
                Option("shards", (1, 2, 3, 6), size=True, needs={"source": ("datasets_stream",)}),
                flag("shuffles_stream", source=("datasets_stream",)),
                Option("dispatch_batches", (False, False, True), needs=loaded),
                flag("split_batches", **loaded),
                Option(
                    "even_batches", (True, False), needs=listed | {"dispatch_batches": (False,)}
                ),
                flag("drop_last", sampler=(None, "random", "set_epoch"), **loaded),
                Option("calls_set_epoch", (True, False), needs=loaded),
                Option("skipped_batches", (1, 2, 3), size=True, needs=loaded),
                Option("use_stateful_dataloader", stateful, needs=loaded),
                Option(
                    "container",
                    ("list", "tuple", "dict", "tensor", "dataset"),
                    needs={"source": SPLIT},
                ),
                flag(
                    "apply_padding", source=SPLIT, container=("list", "dict", "tensor", "dataset")
                ),
            ),
            observes=Observes.FIRST_EPOCH
            | Observes.EPOCHS
            | Observes.RERUNS
            | Observes.RESUMING
            | Observes.COLLECTIVES,
            max_examples=150,
            inputs=Inputs(sampler_examples=20, longest_row=0, empty_rows=False),
            slow=True,
            process=Process.RANKS,
            versions=versions("accelerate", "datasets", "torch", "torchdata"),
        )

    def observe(self, case: Case, rank: int = 0) -> Observation:
        from seqcheck.targets.hf import loaders

        values: dict[str, Any] = self.spec.values(case)
        size, ranks = sum(example.copies for example in case.examples), case.layout.dp
        splits = values["source"] in SPLIT
        even = values["apply_padding"] if splits else values["even_batches"]
        tail: Any = "drop" if values["drop_last"] else "repeat" if even else "exact"
        shuffles = bool(values["sampler"] or values["shuffles_stream"])
        passes: list[LoaderPass] = []
        seen = Observation(
            policy=Policy(dp_tail=tail).declaring(case.declared),
            loading=LoaderRun(
                passes=passes, step_size=values["batch_size"] * ranks, shuffles=shuffles
            ),
        )
        Engine("ddp", case.layout).prepare()
        with catching_crash(seen, building=True):
            accelerator = loaders.accelerator(values)
            if not splits:
                _prepared(accelerator, size, 0, values)
        if not seen.crash:
            Engine("ddp", case.layout).confirm(accelerator)
            with catching_crash(seen):
                passes += (_split if splits else _passes)(accelerator, size, values)
        return seen


def _prepared(accelerator: Any, size: int, seed: int, values: dict[str, Any]) -> Any:
    import datasets
    from torch.utils.data import DataLoader

    from seqcheck.targets.hf import loaders

    loaders.seed_ranks(seed, values)
    rows: Any = [{"index": index} for index in range(size)]
    if values["source"] == "datasets_stream":
        rows = datasets.Dataset.from_list(rows).to_iterable_dataset(min(values["shards"], size))
        rows = (
            rows.shuffle(seed=1000 * seed, buffer_size=size) if values["shuffles_stream"] else rows
        )
    elif values["source"] in STREAMS:
        rows = (loaders.Stream if values["source"] == "stream" else loaders.SizedStream)(rows)
    # With split_batches, the loader's batch is what all the ranks take together.
    batching = {
        "batch_size": values["batch_size"]
        * (accelerator.num_processes if values["split_batches"] else 1),
        "drop_last": values["drop_last"],
    }
    if values["sampler"] == "batch_set_epoch":
        batching = {"batch_sampler": loaders.EpochBatchSampler(size, seed, **batching)}
    elif values["sampler"] == "set_epoch":
        batching["sampler"] = loaders.EpochSampler(size, seed)
    elif values["sampler"] == "random":
        batching["shuffle"] = True
    return accelerator.prepare(DataLoader(rows, **batching))


def _passes(accelerator: Any, size: int, values: dict[str, Any]) -> list[LoaderPass]:
    from seqcheck.targets.hf.loaders import length_of

    def drawn(loader: Any, **which: Any) -> LoaderPass:
        batches = tuple(tuple(batch["index"].tolist()) for batch in loader)
        return LoaderPass(batches=batches, promised=length_of(loader), **which)

    passes = []
    for seed, rerun, epochs in ((0, False, EPOCHS), (0, True, 2), (1, False, 2)):
        loader = _prepared(accelerator, size, seed, values)
        for epoch in range(epochs):
            if values["calls_set_epoch"]:
                loader.set_epoch(epoch)
            passes.append(drawn(loader, epoch=epoch, seed=seed, rerun=rerun))
    # A plain random sampler's later orders follow from a state that only a checkpoint restores.
    stateless = values["sampler"] != "random" or values["use_seedable_sampler"]
    skipped = values["skipped_batches"]
    steps = size // (values["batch_size"] * accelerator.num_processes)
    for epoch in range(1 + stateless) if skipped < steps else ():
        resumed = _resumed(accelerator, size, epoch, values)
        passes.append(drawn(resumed, epoch=epoch, skipped=skipped))
    return passes


def _resumed(accelerator: Any, size: int, epoch: int, values: dict[str, Any]) -> Any:
    """A new loader that goes on in mid-epoch: by skipping, or from an earlier one's state."""

    def started() -> Any:
        loader = _prepared(accelerator, size, 0, values)
        loader.set_epoch(epoch)
        return loader

    skipped = values["skipped_batches"]
    if not values["use_stateful_dataloader"]:
        return accelerator.skip_first_batches(started(), skipped)
    earlier = started()
    states = [copy.deepcopy(earlier.state_dict()) for _ in earlier]
    loader = started()
    loader.load_state_dict(states[min(skipped, len(states)) - 1])
    return loader


def _split(accelerator: Any, size: int, values: dict[str, Any]) -> list[LoaderPass]:
    import datasets
    import torch

    indices = list(range(size))
    given = {
        "list": indices,
        "tuple": tuple(indices),
        "dict": {"index": indices},
        "tensor": torch.tensor(indices),
        "dataset": datasets.Dataset.from_dict({"index": indices}),
    }[values["container"]]
    with accelerator.split_between_processes(given, apply_padding=values["apply_padding"]) as mine:
        held = mine["index"] if values["container"] in ("dict", "dataset") else mine
        return [LoaderPass(batches=tuple((int(index),) for index in held))]


TARGET = BuiltIn(
    name="accelerate.loader",
    summary="Prepared loaders: sharding, dispatch, streams, seeds, epochs and resuming",
    load=Loader,
    libraries=("accelerate", "datasets"),
    optional=("torchdata",),
    # On one rank a loader is not sharded, and its sampler is reached by another path.
    layouts=(Layout(), Layout(dp=2), Layout(dp=3)),
    axes=("dp",),
)
