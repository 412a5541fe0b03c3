"""Saves every batch of a job's first epoch as its DataLoader makes it, with no model run on it."""

from __future__ import annotations

import glob
import json
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import IO, Any

import torch
from torch.utils.data import dataloader
from torch.utils.data._utils import fetch
from torch.utils.weak import WeakIdKeyDictionary

from .files import append, name_of
from .patches import Patch
from .ranks import place

MOST_TOKENS = 120_000_000
MOST_STREAMED = 5_000_000
MOST_BATCHES = 250_000
"""The limits of what is saved of one loader, on all ranks together."""
_HELD = 64
"""The batches that are kept for the job, once its loader has been read to the end."""
_FIRST_BATCH_SECONDS = 20
"""A rank that has drawn no batch so long after another has run its model is taken to have none."""


def grids_of(batch: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each tensor of a batch with its key, or with its place in a tuple."""
    if torch.is_tensor(batch):
        yield prefix, batch.to_padded_tensor(-1) if batch.is_nested else batch
    elif isinstance(batch, Mapping) or hasattr(batch, "batch_size"):
        for key, value in batch.items():
            yield from grids_of(value, str(key))
    elif isinstance(batch, (tuple, list)) and not prefix:
        for index, value in enumerate(batch):
            yield from grids_of(value, str(index))


def _cells_in(batch: Any) -> int:
    grids = (grid for _, grid in grids_of(batch) if grid.ndim <= 2)
    return max((grid.numel() for grid in grids), default=0)


def _flat(indices: Any) -> list[Any]:
    """A sampler that packs gives lists of indices inside its batch."""
    if not isinstance(indices, (list, tuple)):
        return [indices]
    return [index for each in indices for index in _flat(each)]


def _halved(indices: Any) -> Any:
    if len(indices) > 1:
        return indices[: len(indices) // 2]
    return [_halved(indices[0])]


@dataclass
class _Epoch:
    """One pass over one loader."""

    file: IO[bytes]
    indices: deque[Any] = field(default_factory=deque)
    """Those of the batches that have been asked for, and have not yet come."""
    drawn: set[Any] = field(default_factory=set)
    is_nested: bool = False
    batches: int = 0
    cells: int = 0
    has_ended: bool = False
    held: deque[tuple[Any, Any]] | None = None

    def save(self, batch: Any) -> None:
        """Write a line of JSON with the shapes, and then the grids as int32."""
        grids = dict(grids_of(batch))
        small = {name: grid for name, grid in grids.items() if 0 < grid.ndim <= 2}
        header = {
            "shapes": {name: list(grid.shape) for name, grid in small.items()},
            "has_dense_mask": any("mask" in name for name in grids.keys() - small.keys()),
        }
        self.file.write(json.dumps(header).encode() + b"\n")
        for grid in small.values():
            whole = grid != 0 if grid.is_floating_point() else grid
            self.file.write(whole.to(torch.int32).cpu().numpy().tobytes())
        self.batches += 1
        self.cells += max((grid.numel() for grid in small.values()), default=0)


class Loaders:
    """Watches every DataLoader. Their batches go to files in `folder`.

    `most_cells` gives the size of the largest batch that the model should be run on. The job is
    given only the first records of a larger one, and `on_cut` is called.
    """

    def __init__(
        self, folder: str, most_cells: Callable[[], float], on_cut: Callable[[], None]
    ) -> None:
        self._folder = folder
        self._most_cells = most_cells
        self._on_cut = on_cut
        self._epochs = WeakIdKeyDictionary()
        self._count = 0
        self._latest: Any = None
        self._evaluation: list[str] = []
        self.depth = 0
        """How many loaders are making a batch, one inside another."""
        Patch(dataloader._BaseDataLoaderIter, "_next_index", self._next_index)
        Patch(dataloader._BaseDataLoaderIter, "__next__", self._next)

    def _new_epoch(self) -> _Epoch:
        self._count += 1
        path = os.path.join(self._folder, f"{name_of(os.getpid())}.{self._count}.batches")
        return _Epoch(open(path, "wb"))

    def _epoch_of(self, iterator: Any) -> _Epoch:
        if iterator not in self._epochs:
            self._epochs[iterator] = self._new_epoch()
        epoch: _Epoch = self._epochs[iterator]
        return epoch

    def _next_index(self, original: Any, iterator: Any) -> Any:
        indices = original(iterator)
        self._epoch_of(iterator).indices.append(indices)
        return indices

    def _next(self, original: Any, iterator: Any) -> Any:
        epoch = self._epoch_of(iterator)
        if epoch.held is None:
            self._real_next = original
            indices, batch = self._draw(iterator)
        elif epoch.held:
            indices, batch = epoch.held.popleft()
        else:
            raise StopIteration
        if not self.depth and _cells_in(batch):
            self._latest = iterator
            append(self._folder, "draws", "")
        while _cells_in(batch) > self._most_cells() and _is_indexed(iterator):
            if len(_flat(indices)) < 2:
                break
            self._on_cut()
            indices = _halved(indices)
            batch = self._fetched(iterator, indices)
        return batch

    def _draw(self, iterator: Any) -> tuple[Any, Any]:
        epoch = self._epoch_of(iterator)
        self.depth += 1
        try:
            batch = self._real_next(iterator)
        except StopIteration:
            epoch.has_ended = True
            raise
        finally:
            self.depth -= 1
        indices = epoch.indices.popleft() if epoch.indices else []
        if not epoch.has_ended:
            epoch.save(batch)
        if _is_indexed(iterator) and len(indices):
            epoch.drawn.update(map(int, _flat(indices)))
            epoch.is_nested = isinstance(indices[0], (list, tuple))
        return indices, batch

    def _fetched(self, iterator: Any, indices: Any) -> Any:
        self.depth += 1
        try:
            fetcher = fetch._MapDatasetFetcher(iterator._dataset, True, iterator._collate_fn, False)
            return fetcher.fetch(indices)
        finally:
            self.depth -= 1

    def _read_to_its_end(self, iterator: Any) -> _Epoch:
        epoch = self._epoch_of(iterator)
        world = place()["world"]
        is_stream = not hasattr(iterator._dataset, "__len__")
        most = (MOST_STREAMED if is_stream else MOST_TOKENS) / world
        held: deque[tuple[Any, Any]] = deque()
        while not epoch.has_ended and epoch.cells < most and epoch.batches < MOST_BATCHES / world:
            try:
                drawn = self._draw(iterator)
            except StopIteration:
                break
            if len(held) < _HELD:
                held.append(drawn)
        epoch.held = held
        epoch.file.flush()
        return epoch

    def _saved_alone(self, iterator: Any, indices: Iterable[int]) -> str:
        """Save these rows of a loader's dataset, each as a batch, and return the file's name."""
        is_nested = self._epoch_of(iterator).is_nested
        rows = self._new_epoch()
        for index in islice(indices, MOST_BATCHES):
            rows.save(self._fetched(iterator, [[index]] if is_nested else [index]))
        rows.file.close()
        return rows.file.name

    def read_evaluation(self, loader: Any) -> None:
        """Save every row of its dataset, also those that its sampler would leave out."""
        self._latest = None
        batches = iter(loader)  # A wrapper's generator would close the loader as it is dropped.
        next(batches, None)
        iterator = self._latest
        self._latest = None
        if iterator is not None and not _is_indexed(iterator):
            self._evaluation.append(self._read_to_its_end(iterator).file.name)
        elif iterator is not None and not place()["rank"]:
            self._evaluation.append(self._saved_alone(iterator, range(len(iterator._dataset))))

    def read_training(self) -> bool:
        """Read the loader that gave the latest batch, as all ranks do. False if none has."""
        iterator = self._latest
        if iterator is None:
            return False
        epoch = self._read_to_its_end(iterator)
        append(self._folder, "drawn", json.dumps([epoch.has_ended, sorted(epoch.drawn)]) + "\n")
        by_rank = self._drawn_by_all()
        manifest = {
            "rank": place()["rank"],
            "training": epoch.file.name,
            "evaluation": self._evaluation,
            "has_ended": epoch.has_ended,
        }
        if _is_indexed(iterator) and not manifest["rank"] and all(ended for ended, _ in by_rank):
            drawn = {index for _, indices in by_rank for index in indices}
            rest = sorted(set(range(len(iterator._dataset))) - drawn)
            manifest["left_out"] = self._saved_alone(iterator, rest)
        append(self._folder, "loader", json.dumps(manifest))
        return True

    def _drawn_by_all(self) -> list[Any]:
        """Wait for every rank that has a loader, and return what each has drawn from it."""
        began = time.monotonic()
        while True:
            texts = list(map(_text_of, self._files("drawn")))
            drawing = len(self._files("draws"))
            may_come = time.monotonic() - began < _FIRST_BATCH_SECONDS
            due = max(drawing, place()["world"]) if may_come else drawing
            if len(texts) >= due and all(text.endswith("\n") for text in texts):
                return list(map(json.loads, texts))
            time.sleep(0.05)

    def _files(self, suffix: str) -> list[str]:
        return glob.glob(os.path.join(glob.escape(self._folder), f"*.{suffix}"))


def _text_of(path: str) -> str:
    with open(path) as file:
        return file.read()


def _is_indexed(iterator: Any) -> bool:
    """True if the loader collates each batch from the rows at some indices."""
    return bool(iterator._dataset_kind == dataloader._DatasetKind.Map and iterator._auto_collation)
