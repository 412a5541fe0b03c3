"""What a tiny model of one architecture was measured to do with one kind of batch."""

from dataclasses import dataclass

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
