"""The recipes that run Accelerate's loaders, with datasets and samplers such as its users write."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import accelerate
import numpy as np
import torch
from accelerate.state import AcceleratorState, GradientState
from torch.utils import data

from seqcheck.targets.recipe import Record
from seqcheck.targets.trainer.engines import launch_rank
from seqcheck.targets.trainer.loader_passes import length_of
from seqcheck.targets.whole_batches import collate_rows
from seqcheck.tiny.models import tiny_model
from seqcheck.trace.rows import Row


def new_accelerator(
    record: Record, launch: dict[str, Any], backend: str, **loader_config: Any
) -> Any:
    """Begin the building, with an Accelerator that keeps no state from an earlier one."""
    record.is_building = True
    launch_rank(launch)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    record.accelerator = accelerate.Accelerator(
        dataloader_config=accelerate.DataLoaderConfiguration(**loader_config),
        kwargs_handlers=[accelerate.InitProcessGroupKwargs(backend=backend)],
    )
    return record.accelerator


@dataclass(eq=False)
class Stream(data.IterableDataset):  # type: ignore[misc]
    rows: Sequence[Any]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rows)


class SizedStream(Stream):
    def __len__(self) -> int:
        return len(self.rows)


@dataclass(eq=False)
class EpochSampler(data.Sampler):  # type: ignore[misc]
    """Shuffles by seed and epoch, as `DistributedSampler` does."""

    size: int
    seed: int
    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[Any]:
        yield from np.random.default_rng([self.seed, self.epoch]).permutation(self.size).tolist()


@dataclass(eq=False)
class EpochBatchSampler(EpochSampler):
    """A batch sampler with its own `set_epoch`, as samplers that group by length have."""

    batch_size: int
    drop_last: bool

    def __len__(self) -> int:
        return len(data.BatchSampler(range(self.size), self.batch_size, self.drop_last))

    def __iter__(self) -> Iterator[Any]:
        yield from data.BatchSampler(super().__iter__(), self.batch_size, self.drop_last)


def prepared_loader(
    accelerator: Any,
    seed: int,
    *,
    size: int,
    source: str,
    batch_size: int,
    drop_last: bool,
    sampler: str | None,
    seed_per_rank: bool,
    shards: int,
    shuffles_stream: bool,
    **workers: Any,
) -> Any:
    """Return a prepared loader of the rows `{"index": 0}` to `{"index": size - 1}`."""
    import datasets

    # Seeds lie far apart, since some samplers add the epoch to theirs.
    accelerate.utils.set_seed(1000 * seed, device_specific=seed_per_rank)
    rows: Any = [{"index": index} for index in range(size)]
    if source == "datasets_stream":
        rows = datasets.Dataset.from_list(rows).to_iterable_dataset(min(shards, size))
        if shuffles_stream:
            rows = rows.shuffle(seed=1000 * seed, buffer_size=size)
    elif source != "list":
        rows = Stream(rows) if source == "stream" else SizedStream(rows)
    batching: dict[str, Any] = {"batch_size": batch_size, "drop_last": drop_last}
    if sampler == "batch_set_epoch":
        batching = {"batch_sampler": EpochBatchSampler(size, seed, **batching)}
    elif sampler == "set_epoch":
        batching["sampler"] = EpochSampler(size, seed)
    elif sampler == "random":
        batching["shuffle"] = True
    return accelerator.prepare(data.DataLoader(rows, **batching, **workers))


def read_epochs(
    record: Record,
    accelerator_arguments: dict[str, Any],
    calls_set_epoch: bool,
    resumed_epochs: int,
    skipped: int,
    **loader_arguments: Any,
) -> None:
    """Record three epochs, a rerun, a run with another seed, and epochs resumed part way.

    Resuming skips `skipped` steps. Workers are slow to start, so with them record only two epochs
    and one epoch of a rerun.
    """

    def new_loader(seed: int = 0, epoch: int | None = None) -> Any:
        loader = prepared_loader(accelerator, seed, **loader_arguments)
        if epoch is not None:
            loader.set_epoch(epoch)
        return loader

    def read(loader: Any, **which: Any) -> None:
        batches = [batch["index"].tolist() for batch in loader]
        record.add_loader_pass(batches, promised=length_of(loader), **which)

    accelerator = new_accelerator(record, **accelerator_arguments)
    new_loader()
    record.is_building = False
    is_brief = loader_arguments["num_workers"] > 0
    runs = [(0, False, 2), (0, True, 1)] if is_brief else [(0, False, 3), (0, True, 2)]
    # A data_seed takes the place of the seed that is varied here.
    if not is_brief and "data_seed" not in accelerator_arguments:
        runs.append((1, False, 2))
    for seed, rerun, epochs in runs:
        loader = new_loader(seed)
        for epoch in range(epochs):
            if calls_set_epoch:
                loader.set_epoch(epoch)
            read(loader, epoch=epoch, seed=seed, rerun=rerun)
    for epoch in range(resumed_epochs):
        earlier = new_loader(epoch=epoch)
        if accelerator_arguments["use_stateful_dataloader"]:
            states = [copy.deepcopy(earlier.state_dict()) for _ in earlier]
            resumed = new_loader(epoch=epoch)
            resumed.load_state_dict(states[min(skipped, len(states)) - 1])
        else:
            resumed = accelerator.skip_first_batches(earlier, skipped)
        read(resumed, epoch=epoch, skipped=skipped)


def split_indices(
    record: Record,
    accelerator_arguments: dict[str, Any],
    size: int,
    container: str,
    apply_padding: bool,
) -> None:
    """Record this rank's part of the indices below `size`, from `split_between_processes`."""
    import datasets

    accelerator = new_accelerator(record, **accelerator_arguments)
    record.is_building = False
    indices = list(range(size))
    given = {
        "list": indices,
        "tuple": tuple(indices),
        "dict": {"index": indices},
        "tensor": torch.tensor(indices),
        "dataset": datasets.Dataset.from_dict({"index": indices}),
    }[container]
    with accelerator.split_between_processes(given, apply_padding=apply_padding) as mine:
        held = mine["index"] if container in ("dict", "dataset") else mine
        record.add_loader_pass([[int(index)] for index in held])


def load_and_shard(
    record: Record,
    accelerator_arguments: dict[str, Any],
    rows: list[Row],
    multiple: int,
    streaming: bool,
    packed: bool,
    seed_per_rank: bool,
    epochs: int,
    cp: int,
    sp: int,
    model_heads: int | None,
    **loader_arguments: Any,
) -> None:
    """Record the last epoch's whole batches and this rank's shards of them.

    DeepSpeed prepares a loader only beside a model, so under DeepSpeed give `model_heads`.
    """
    example_of = {row["input_ids"][0]: at for at, row in enumerate(rows) if row["input_ids"]}
    loaded: list[list[int]] = []

    def record_whole(batch: dict[str, Any]) -> None:
        record.add_collated(batch)
        tokens = batch["input_ids"].flatten().tolist()
        loaded.append([example_of[token] for token in tokens if token in example_of])

    def collate(rows: list[Row]) -> dict[str, Any]:
        # The Ulysses adapter shifts the labels itself.
        batch = collate_rows(rows, multiple, packed, shifted=cp > 1)
        if sp > 1:  # The prepared loader then yields only shards.
            record_whole(batch)
        return batch

    accelerator = new_accelerator(record, **accelerator_arguments)
    accelerate.utils.set_seed(0, device_specific=seed_per_rank)
    dataset = Stream(rows) if streaming else rows
    loader = data.DataLoader(dataset, collate_fn=collate, **loader_arguments)
    if model_heads:
        model = tiny_model(heads=model_heads)
        loader = accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)[-1]
    else:
        loader = accelerator.prepare(loader)
    record.is_building = False
    for _ in range(epochs):
        record.new_epoch()
        loaded.clear()
        for batch in loader:
            if sp == 1:
                record_whole(batch)
            if cp == 1:
                record.add_model_input(batch)
                continue
            buffers = [batch[key].clone() for key in batch]
            dims = [1] * len(buffers)
            with accelerator.maybe_context_parallel(buffers=buffers, buffer_seq_dims=dims):
                record.add_model_input(dict(zip(batch, buffers, strict=True)))
    length = length_of(loader)
    record.add_loader_pass(loaded, promised=length and length // sp)
