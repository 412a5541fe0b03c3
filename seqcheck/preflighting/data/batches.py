"""One epoch of a trainer's real batches: its sampler, its rows and its collator, on the CPU."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from seqcheck.core.errors import CannotCheck
from seqcheck.core.observation import Array
from seqcheck.guarding.trainer import has_stock_collator, scores_sequences
from seqcheck.preflighting.documents import Documents
from seqcheck.trace.grid import Misaligned
from seqcheck.trace.untraced import Context, UntracedBatch, read_untraced


@dataclass
class Collated:
    """One batch, as the trainer's collator made it."""

    indices: list[int]
    """The batch's rows in the trainer's dataset."""
    grid: UntracedBatch
    sizes: Array | None
    """The number of tokens in each of those rows, or None if the rows do not hold tokens."""

    @cached_property
    def lengths(self) -> Array:
        """The number of real tokens in each row of the grid, or in each example of a flat batch."""
        grid = self.grid
        sizes = self.sizes
        if sizes is not None and grid.rows < len(sizes):
            return sizes
        if grid.fields.mask is not None:
            return np.asarray(np.count_nonzero(grid.fields.mask, axis=1))
        if sizes is None or grid.rows != len(sizes):
            return np.full(grid.rows, grid.width)
        return np.minimum(sizes, grid.width)

    @cached_property
    def real(self) -> Array:
        """Whether each cell of the flattened grid holds a token, and not padding."""
        grid = self.grid
        if grid.fields.mask is not None:
            return grid.real
        filled = self.lengths if grid.rows == len(self.lengths) else self.lengths.sum(keepdims=True)
        return np.ravel(np.arange(grid.width) < filled[:, None])

    @cached_property
    def labelled(self) -> Array:
        """Whether each cell's own token is trained on."""
        grid = self.grid
        # A reward model has no labels, and scores whole sequences.
        labelled = np.append(False, grid.live[:-1]) if grid.has_targets else self.real.copy()
        labelled[grid.row_starts] = False
        return labelled

    def documents(self, records: list[int]) -> Documents:
        return Documents(
            self.grid.tokens[self.real],
            self.labelled[self.real],
            self.lengths,
            np.resize(records, len(self.lengths)),
        )


class EpochOfBatches:
    def __init__(self, trainer: Any, context: Context) -> None:
        self.context = context
        self.loader = trainer.get_train_dataloader()
        # The accelerator would save this loader's state with the user's checkpoints.
        known = trainer.accelerator._dataloaders
        known[:] = [loader for loader in known if loader is not self.loader]
        # Accelerate wraps the sampler to give this rank its share. Take the one for all ranks.
        sampler = self.loader.batch_sampler
        self.sampler = getattr(sampler, "batch_sampler", sampler)
        self.left_out = 0
        """Rows that the sampler leaves out of this epoch."""
        self.scores = scores_sequences(trainer)
        self.keeps_order = has_stock_collator(trainer)

    def __iter__(self) -> Iterator[list[int]]:
        """Yield the rows of each batch, and then those left out, which a later epoch may draw."""
        drawn = np.zeros(len(self.loader.dataset), bool)
        size = 1
        for indices in self.sampler:
            drawn[indices] = True
            size = max(size, len(indices))
            yield list(indices)
        rest = np.flatnonzero(~drawn)
        self.left_out = len(rest)
        for first in range(0, len(rest), size):
            yield rest[first : first + size].tolist()

    def collate(self, indices: list[int]) -> Collated:
        dataset = self.loader.dataset
        if hasattr(dataset, "__getitems__"):
            rows = dataset.__getitems__(indices)
        else:
            rows = [dataset[index] for index in indices]
        sizes = None
        if hasattr(rows[0], "keys") and "input_ids" in rows[0]:
            sizes = np.array([len(row["input_ids"]) for row in rows])
        batch = self.loader.collate_fn(rows)
        try:
            grid, *others = read_untraced(batch, self.context)
        except (Misaligned, AttributeError) as problem:
            raise CannotCheck(f"The trainer's batches cannot be read. {problem}") from None
        is_read = grid.has_targets or grid.fields.problems or self.scores
        if others or not is_read:
            raise CannotCheck(
                f"The trainer's batches have {', '.join(batch)}. A preflight needs input_ids, "
                "with labels or a completion_mask."
            )
        return Collated(indices, grid, sizes)
