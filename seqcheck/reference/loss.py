"""Shifting labels, and the weight of each label in a step's loss."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from seqcheck.reference.arguments import IGNORE, Batch, as_arrays, like, one_of
from seqcheck.reference.columns import Array


def shift_labels(batch: Mapping[str, Any]) -> Batch:
    """Replace `labels` with `shift_labels`: what each position is scored against (clause 6).

    A batch that is shifted already, with `shift_labels` or Megatron's keys, stays as it is.

    >>> shift_labels({"input_ids": [[5, 6, 7]], "labels": [[-100, 6, 7]]})["shift_labels"].tolist()
    [[6, 7, -100]]
    """
    shifted = as_arrays(batch)
    megatron = "input_ids" not in shifted and shifted.keys() & {"tokens", "loss_mask"}
    if not megatron and "shift_labels" not in shifted:
        for key in ("completion_mask", "loss_mask"):
            if key in shifted:
                labels = shifted["labels" if "labels" in shifted else "input_ids"]
                shifted["labels"] = np.where(shifted.pop(key), labels, IGNORE)
        if "labels" in shifted:
            labels = shifted.pop("labels")
            shifted["shift_labels"] = out = np.empty_like(labels)
            out[..., :-1] = labels[..., 1:]
            out[..., -1:] = IGNORE
    return like(shifted, batch)


def loss_weights(
    batches: Sequence[Mapping[str, Any]],
    *,
    loss: Literal["token_mean", "batch_mean"] = "token_mean",
) -> list[Array]:
    """For each micro-batch of one optimizer step, the weight of each position's loss (clause 7).

    The step's loss is the sum over all of them of weight times cross-entropy.

    >>> step = [{"labels": [[5, 6]]}, {"labels": [[7, 8, 9, 10]]}]
    >>> [weights.tolist() for weights in loss_weights(step)]
    [[[0.25, 0.0]], [[0.25, 0.25, 0.25, 0.0]]]
    """
    one_of("loss", loss, "token_mean", "batch_mean")
    trained = [_trained(as_arrays(shift_labels(batch))) for batch in batches]
    if loss == "batch_mean":
        return [live / max(live.sum(), 1) / len(trained) for live in trained]
    total = sum(live.sum() for live in trained)
    return [live / max(total, 1) for live in trained]


def _trained(batch: Batch) -> Array:
    labels = batch.get("shift_labels", batch.get("labels"))
    if labels is None:
        raise ValueError(f"the batch has no labels, only {list(batch)}")
    live: Array = (labels != IGNORE) & (batch.get("loss_mask", 1) != 0)
    return live
