"""One optimizer step: which labels it trains, what each position sees, and at what weight.

Every instrument gives a `Step`. The exact comparison runs each document alone, the observer reads
a running job's gradient, the sweep probes a tiny model of each architecture, and rollouts are
scored token by token. Each fills the parts that it can measure in full, and says why it has not
filled the others.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

PACKED = {
    "position_ids": ("position_ids",),
    "cu_seq_lens": ("position_ids", "cu_seq_lens"),
    "seq_idx": ("position_ids", "seq_idx"),
    "all": ("position_ids", "cu_seq_lens", "seq_idx"),
}
"""The kinds of packed batch, with the boundaries that each gives the model."""
PADDED = ("right_padding", "left_padding")
LOGIT_SHARE = 1e-3
"""How far rounding alone may move a logit, as a share of the logits' spread."""


class Tolerance(NamedTuple):
    """How far rounding alone may move a logit, and the loss or gradient as a share of itself."""

    logits: float
    gradient: float


FULL_PRECISION = Tolerance(1e-3, 1e-3)
"""Noise is near 1e-6 for logits and 1e-5 for gradients read off an SGD step. One target
miscounted among 200 moves the gradient by 5e-3."""
HALF_PRECISION = Tolerance(0.6, 0.15)
"""In bf16 the tiny model's noise reaches a third of these. A leak moves logits by 2 or more."""


@dataclass(frozen=True)
class Absent:
    """Stands in place of a part that was not measured. It is false, and empty."""

    reason: str

    def __bool__(self) -> bool:
        return False

    def __iter__(self) -> Iterator[Any]:
        return iter(())


_NOT_MEASURED = Absent("it is not measured for this target")


class Labelled(NamedTuple):
    """One document in one micro-batch."""

    name: str
    rank: int
    micro_batch: int
    """Its place among the micro-batches of all ranks in the step."""
    tokens: NDArray[Any]
    labels: NDArray[Any]
    """The token that each position is trained to predict, or a negative number."""


@dataclass(frozen=True, kw_only=True)
class Isolation:
    """Each document's logits in the batch, against those that it has alone."""

    errors: tuple[tuple[str, NDArray[Any]], ...]
    """Each document's name, with the largest logit difference at each of its tokens."""
    departures: tuple[str, ...] = ()
    """For a model that is split over ranks, where each document's hidden states first go wrong."""

    def holds(self, tolerance: Tolerance) -> bool:
        return all((errors <= tolerance.logits).all() for _, errors in self.errors)


@dataclass(frozen=True, kw_only=True)
class Gradient:
    """The step's gradient and loss, against those that its documents give alone."""

    loss: float | None
    """The one that was logged."""
    expected_loss: float
    error: float
    """The norm of the difference, as a share of the expected gradient's norm."""
    factors: dict[str, float] = field(default_factory=dict)
    """The weight of each example, relative to its right one, that best explains the gradient."""
    unexplained: float
    """The error that those factors leave."""
    worst: str = ""
    """For a model that is split over ranks, the tensor and the rank with the largest error."""


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The loss of a whole evaluation, against that of each example counted once."""

    loss: float
    expected_loss: float
    means: tuple[float | None, ...]
    """Each batch's own loss, where it has one."""


@dataclass(frozen=True, kw_only=True)
class LogitProbe:
    """Documents in one batch, against each of them alone."""

    model_type: str
    attention: str
    boundaries: list[str]
    """Those of a packed batch, or one of `PADDED`. With none, a document is run against its own
    first tokens."""
    errors: list[list[float]]
    """At each token, the largest logit difference, as a share of the logits' spread."""
    reads_others: bool
    """The logits also change with the ids of the tokens that they should not depend on."""
    has_gpu_kernels: bool
    """Its recurrent or convolution layers have kernels that did not run."""


@dataclass(frozen=True, kw_only=True)
class LossProbe:
    """One step of a Trainer, against the cross-entropy of the model's own logits."""

    model_type: str
    gradient_error: float
    """The norm of the difference, as a share of the expected gradient's norm."""
    scale: float
    """The multiple of the expected gradient that is nearest to the step's."""
    shift: int | None
    """How many places ahead the model's loss looks, or None if it is no such cross-entropy."""
    targets: int
    counted: int | None
    """The `num_items_in_batch` that the Trainer passed, if any."""
    uses_count: bool


@dataclass(frozen=True, kw_only=True)
class Step:
    number: int = 1
    tolerance: Tolerance = FULL_PRECISION
    documents: tuple[Labelled, ...] | Absent = _NOT_MEASURED
    weights: tuple[NDArray[Any], ...] | Absent = _NOT_MEASURED
    """For each document, what each position weighs in the update. NaN where that is in doubt."""
    attention: Isolation | LogitProbe | Absent = _NOT_MEASURED
    gradient: Gradient | LossProbe | Absent = _NOT_MEASURED
    whole_gradient: NDArray[Any] | Absent = _NOT_MEASURED
    """Every element of it, to compare with that of another split of the same rows."""
    evaluation: Evaluation | Absent = Absent("it is a training step")
