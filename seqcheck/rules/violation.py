"""A broken rule as data: what was measured, where, what was expected and what was found."""

from dataclasses import dataclass, field
from typing import Any, Literal

from seqcheck.core.result import Line

Quantity = Literal[
    "",
    "crash",  # found: the error
    # Of place.token, in the batches of place.stage:
    "target",  # the id that it is trained to predict, or -100
    "count",  # how often it is held
    "position",
    "previous token",  # the id before it in its row
    "mask",  # whether attention sees it
    # Of place.field, in batch place.batch of place.ranks[0]:
    "shape",
    "dtype",  # "int" or "float"
    "width",
    "allocation",  # the elements of the storage behind it
    "value",  # the whole field, as a list; for max_seqlen, its largest entry
    "document starts",  # the real cells at which it starts a document, row after row
    "presence",  # whether the batch has it
    "peer value",  # as "value", and expected is what place.ranks[1] holds
    # Of that whole batch:
    "pair",  # the real tokens of row place.row, and those of the row half the batch below
    "label",  # whether row place.row is marked as desirable
    "emptiest rows",  # the real tokens in its two emptiest rows together
    "repeatability",  # whether a later call gives the same batch, and changes no input
    # Of the loader's pass in place.epoch, over place.ranks:
    "lost examples",
    "repeated examples",
    "length",  # a rank's number of batches, and expected is its len()
    "steps",  # each rank's number of batches that are not empty
    "rerun order",  # a rank's batches, against those of a second run with the same seed
    "orders by epoch",  # the number of different orders among the epochs
    "orders by seed",  # the number of different orders among the seeds
    "resumed order",  # a rank's batches after resuming, against those that were left
    # Of optimizer step place.step, against each document run alone:
    "logit error",
    "gradient error",
    "loss",
]


@dataclass(frozen=True)
class Bound:
    """An expectation that more than one value meets."""

    relation: Literal["at most", "at least", "a multiple of", "not"]
    value: Any

    def __str__(self) -> str:
        return f"{self.relation} {self.value}"


@dataclass(frozen=True, kw_only=True)
class Place:
    """Where a rule broke, as closely as the rule can say."""

    stage: str = ""
    """`collated` or `model_input`."""
    ranks: tuple[int, ...] = ()
    batch: int | None = None
    field: str = ""
    row: int | None = None
    column: int | None = None
    token: int | None = None
    """The id in that cell. A real batch's violations leave it out, since it is a user's text."""
    epoch: int | None = None
    step: int | None = None
    records: tuple[int, ...] = ()
    """In a preflight, the records of the dataset, counted from 0."""


@dataclass(frozen=True)
class Violation:
    """`message` is for people. Code that needs a fact reads the other fields, never the message."""

    cause: str
    """A short name for the way in which the rule broke. Known findings are stored under it."""
    message: str
    table: tuple[Line, ...] = ()
    warning: bool = False
    place: Place = field(default=Place(), kw_only=True)
    quantity: Quantity = field(default="", kw_only=True)
    expected: Any = field(default=None, kw_only=True)
    found: Any = field(default=None, kw_only=True)
