"""The ways in which a step's loss may weigh its labels, and the weight that each should have.

It is plain Python, so that `seqcheck script` can paste it.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

Loss = Literal["token_mean", "batch_mean", "rank_mean", "example_mean", "sum", "any"]
"""A mean over all labels; a mean of the micro-batches', ranks' or examples' means; a sum; or a
loss whose weights are not to be judged."""


def due_weights(examples: Sequence[tuple[int, int, int]], loss: str) -> list[float]:
    """Return the weight of one label of each example in a step.

    An example is given as its rank, its micro-batch and its number of labels, which is not 0.
    """
    if loss == "sum":
        return [1.0] * len(examples)
    groups = [
        {"rank_mean": rank, "batch_mean": batch, "example_mean": place}.get(loss, 0)
        for place, (rank, batch, _) in enumerate(examples)
    ]
    labels: Counter[int] = Counter()
    for group, (_, _, count) in zip(groups, examples, strict=True):
        labels[group] += count
    return [1 / (labels[group] * len(labels)) for group in groups]
