"""What is known about a user's own dataset and loader, whose tokens cannot be traced."""

from collections import Counter
from dataclasses import dataclass
from enum import IntFlag, auto

import numpy as np

from seqcheck.core.layout import Layout
from seqcheck.core.observation import Array
from seqcheck.core.policy import Policy


class RecordFlag(IntFlag):
    """What a preflight notes about a record. A dataset's flags take two bytes a record."""

    KEPT = auto()
    TRAINED = auto()
    OVERLONG = auto()
    END_TRUNCATED = auto()
    NO_END = auto()
    TWO_ENDS = auto()
    TWO_STARTS = auto()
    PADDING_TRAINED = auto()
    PROMPT_TRAINED = auto()
    EQUAL_SIDES = auto()
    """A pair's sides are equal once truncated."""
    SAME_SIDES = auto()
    """They were equal to begin with."""
    UNKNOWN_ID = auto()


@dataclass(frozen=True, kw_only=True)
class Records:
    """What became of every record of a dataset, in one epoch."""

    flags: Array
    policy: Policy
    pairs: bool = False
    knows_ends: bool
    """The end tokens are known, and the records should end in one."""
    vocabulary: int | None = None
    is_limit_inferred: bool = False
    """The policy's limit is only the length of the longest document that was seen."""

    @property
    def limit(self) -> str:
        """What a message calls the length limit."""
        if self.is_limit_inferred:
            return (
                f"the job's limit (the longest that is kept has {self.policy.limit or 0:,} tokens)"
            )
        return f"max_length={self.policy.limit}"

    def having(self, flags: RecordFlag) -> Array:
        """Return whether each record has all of these flags."""
        return np.asarray(self.flags & flags.value == flags.value)


@dataclass(frozen=True, kw_only=True)
class Deliveries:
    """How each record reaches the model, where it was found in the rows by its text."""

    repeated: Array | None
    """Whether it comes more often in one epoch than the data holds it. None if that is unknown."""
    run_together: Array
    """Whether it shares a row with another, and nothing in the batch marks where they part."""


@dataclass(frozen=True, kw_only=True)
class EpochTotals:
    """All the batches of one epoch, added up."""

    layout: Layout
    widths: Counter[int]
    """The number of batches of each width."""
    packing: tuple[list[int], list[int]] | None
    """If rows were packed: the count and the sum of the ids that went in, and that came out."""


@dataclass(frozen=True)
class Prompts:
    """The data of a job that samples its completions."""

    lengths: Array
    in_a_batch: int
    """The prompts of one generation batch."""
    longest_completion: int
    positions: int | None
    """The most tokens that the model takes."""


@dataclass(frozen=True)
class Overlap:
    """Whether each record of the evaluation data has the tokens of a training record."""

    flags: Array
    is_drawn: bool
    """The job will draw its evaluation data at random, so these are all records that repeat."""


@dataclass(frozen=True)
class SamplerChain:
    """For each layer of a loader that splits the data between ranks, outermost first, how many."""

    splits: tuple[int, ...]
