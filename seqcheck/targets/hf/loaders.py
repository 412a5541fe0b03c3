"""Datasets, samplers and accelerators, as the users of Accelerate's loaders write them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import accelerate
import numpy as np
from accelerate.state import AcceleratorState, GradientState
from torch.utils import data

from seqcheck.targets import device

_CONFIGURED = (
    "split_batches",
    "dispatch_batches",
    "even_batches",
    "use_seedable_sampler",
    "use_stateful_dataloader",
)


def accelerator(values: Mapping[str, Any]) -> Any:
    """A new one, with the loader options among the values, that remembers no earlier one."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    config = {name: values[name] for name in _CONFIGURED if name in values}
    return accelerate.Accelerator(
        dataloader_config=accelerate.DataLoaderConfiguration(**config),
        kwargs_handlers=[accelerate.InitProcessGroupKwargs(backend=device.backend())],
    )


def seed_ranks(seed: int, values: Mapping[str, Any]) -> None:
    # Seeds lie far apart, since some samplers add the epoch to theirs.
    accelerate.utils.set_seed(1000 * seed, device_specific=values["seed_per_rank"])


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


class Stream(data.IterableDataset):  # type: ignore[misc]
    def __init__(self, rows: Sequence[Any]) -> None:
        self.rows = rows

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rows)


class SizedStream(Stream):
    def __len__(self) -> int:
        return len(self.rows)


class EpochSampler(data.Sampler):  # type: ignore[misc]
    """Shuffles by seed and epoch, as `DistributedSampler` does."""

    def __init__(self, size: int, seed: int) -> None:
        self.size, self.seed, self.epoch = size, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[int]:
        yield from np.random.default_rng([self.seed, self.epoch]).permutation(self.size).tolist()


class EpochBatchSampler(data.Sampler):  # type: ignore[misc]
    """A batch sampler that is told the epoch itself, as those that group by length are."""

    def __init__(self, size: int, seed: int, batch_size: int, drop_last: bool) -> None:
        self.batch_size, self.drop_last = batch_size, drop_last
        self._order = EpochSampler(size, seed)
        self._batches = data.BatchSampler(self._order, batch_size, drop_last)

    def set_epoch(self, epoch: int) -> None:
        self._order.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        yield from self._batches
