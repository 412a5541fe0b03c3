"""What a rule can read of any batch: one that the search traced, or one of a real job."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from seqcheck.core.fields import IGNORE
from seqcheck.core.observation import Array
from seqcheck.core.policy import Policy
from seqcheck.trace.grid import Fields


class Batch(ABC):
    """One grid of tokens. Arrays are flat, with an entry for each cell: row * width + column."""

    title = "batch"
    """What messages call it."""

    def __init__(self, fields: Fields, policy: Policy) -> None:
        self.fields = fields
        self.policy = policy
        self.rows, self.width = fields.tokens.shape
        self.tokens = fields.tokens.ravel()
        self.mask = None if fields.mask is None else fields.mask.ravel()
        self.has_targets = fields.predicts is not None

    @cached_property
    def predicts(self) -> Array:
        """The id that each cell is scored against once the loss has shifted, or -100."""
        return self.fields.targets.ravel()

    @cached_property
    def live(self) -> Array:
        """Whether each cell predicts a target."""
        return np.asarray(self.predicts != IGNORE)

    @cached_property
    def cells(self) -> Array:
        """The numbers of the real cells."""
        return np.flatnonzero(self.real)

    @property
    @abstractmethod
    def real(self) -> Array:
        """Whether each cell is known to hold a token."""

    @cached_property
    def padding(self) -> Array:
        """Whether each cell is known to be padding. Without a trace, a cell may be neither."""
        return ~self.real

    @property
    @abstractmethod
    def lengths(self) -> Array:
        """The length of each document. Without a trace, the least that it can be."""

    @property
    @abstractmethod
    def is_flat(self) -> bool:
        """Whether it is one row of several documents, as a padding-free batch is."""

    @property
    def is_shard(self) -> bool:
        """Whether it may be one CP or SP rank's part of a batch."""
        return False

    @cached_property
    def declared_starts(self) -> dict[str, Array]:
        """For each field that marks boundaries, whether it starts a segment at each cell."""
        fields = self.fields
        size = self.tokens.size
        starts = {}
        for key, offsets in fields.offsets.items():
            starts[key] = np.zeros(size, bool)
            starts[key][offsets[(offsets >= 0) & (offsets < size)]] = True
        if fields.seq_idx is not None:
            starts["seq_idx"] = _changes(fields.seq_idx)
        if fields.mask is not None and fields.mask.max(initial=0) > 1:
            starts["attention_mask"] = _changes(fields.mask)
        if (positions := fields.positions) is not None:
            resets = positions == self.policy.first_position
            if self.policy.positions_run_on:
                resets[:, 1:] |= np.diff(positions) > 1
            resets[:, 1:] |= positions[:, 1:] <= positions[:, :-1]
            starts["position_ids"] = resets.ravel()
        return starts

    def name(self, cell: int | np.integer) -> str:
        """Return the cell's row and column. Naming its token would put a user's text in a log."""
        row, column = divmod(int(cell), self.width)
        side = f" of the {self.fields.side} side" if self.fields.side else ""
        return f"row {row}, column {column}{side}"

    def document_name(self, document: int) -> str:
        """Return what a message calls the document with that index in `lengths`."""
        return "one document"


def _changes(numbers: Array) -> Array:
    changes = np.ones(numbers.shape, bool)
    changes[:, 1:] = numbers[:, 1:] != numbers[:, :-1]
    return changes.ravel()
