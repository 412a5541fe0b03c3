"""The reference's loss weights as an optimizer step, for gradient-matches to judge."""

import numpy as np

from seqcheck import reference
from seqcheck.core.fields import IGNORE, LAST_STAGE_KEYS
from seqcheck.core.observation import Snapshot
from seqcheck.core.options import Option
from seqcheck.core.policy import Policy
from seqcheck.core.step import Gradient, Step
from seqcheck.reference.arguments import Batch
from seqcheck.trace.grid import read

LOSS = Option("weights", (None, "token_mean", "batch_mean"))


def step(batch: Batch, loss: str) -> Step:
    """Return a step whose two micro-batches are the batch's first row and its other rows.

    The model's loss at each position is a parameter of its own, so the gradient is the weights.
    """
    keys = batch.keys() & {"input_ids", "tokens", *LAST_STAGE_KEYS}
    parts = [{key: batch[key][rows] for key in keys} for rows in (slice(1), slice(1, None))]
    trained = [read(Snapshot.of(part), Policy())[0].predicts != IGNORE for part in parts]
    counts = [np.count_nonzero(part) for part in trained]
    if loss == "batch_mean":
        found = reference.loss_weights(parts, loss="batch_mean")
        due = [part / (2 * count or 1) for part, count in zip(trained, counts, strict=True)]
    else:
        found = reference.loss_weights(parts)
        due = [part / (sum(counts) or 1) for part in trained]
    gradient = np.concatenate(found, axis=None)
    expected = np.concatenate(due, axis=None)
    error = float(np.linalg.norm(gradient - expected) / (np.linalg.norm(expected) or 1))
    return Step(
        gradient=Gradient(
            loss=float(gradient.sum()),
            expected_loss=float(expected.sum()),
            error=error,
            unexplained=error,
        )
    )
