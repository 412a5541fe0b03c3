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

    @property
    @abstractmethod
    def padding(self) -> Array:
        """Whether each cell is known to be padding. Without a trace, a cell may be neither."""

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

    @abstractmethod
    def name(self, cell: int | np.integer) -> str:
        """What a message calls the cell."""

    @abstractmethod
    def document_name(self, document: int) -> str:
        """What a message calls the document with that index in `lengths`."""
