"""The reference's loss weights as an optimizer step, for gradient-matches to judge."""

import numpy as np

from seqcheck import reference
from seqcheck.core.fields import LAST_STAGE_KEYS
from seqcheck.core.observation import Snapshot
from seqcheck.core.options import Option
from seqcheck.core.policy import Policy
from seqcheck.core.step import Gradient, Step
from seqcheck.reference.arguments import Batch
from seqcheck.trace.grid import read
from seqcheck.trace.vocabulary import IGNORE

LOSS = Option("weights", (None, "token_mean", "batch_mean"))


def step(batch: Batch, loss: str) -> Step:
    """The first row and the rest are two micro-batches.

    The model's loss at each position is a parameter of its own, so the gradient is the weights.
    """
    keys = batch.keys() & {"input_ids", "tokens", *LAST_STAGE_KEYS}
    parts = [{key: batch[key][rows] for key in keys} for rows in (slice(1), slice(1, None))]
    found = (
        reference.loss_weights(parts, loss="batch_mean")
        if loss == "batch_mean"
        else reference.loss_weights(parts)
    )
    targets = [np.ravel(read(Snapshot.of(p), Policy())[0].predicts != IGNORE) for p in parts]
    counts = [int(trained.sum()) for trained in targets]
    divisors = [len(parts) * n if loss == "batch_mean" else sum(counts) for n in counts]
    expected = np.concatenate(
        [trained / (n or 1) for trained, n in zip(targets, divisors, strict=True)]
    )
    gradient = np.concatenate([weights.ravel() for weights in found])
    error = float(np.linalg.norm(gradient - expected) / (np.linalg.norm(expected) or 1))
    loss_of_all = float(gradient.sum())
    expected_loss = float(expected.sum())
    return Step(
        gradient=Gradient(
            loss=loss_of_all, expected_loss=expected_loss, error=error, unexplained=error
        )
    )
