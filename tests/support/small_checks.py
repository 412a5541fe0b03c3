"""What the tests of false passes share."""

import numpy as np
from batches import X, padded

QUICK = {"max_examples": 25, "settings": {"container": "list"}}


def arrays(rows):
    return {key: np.array(value, np.int64) for key, value in padded(rows).items()}


def masks_last(rows, when):
    batch = arrays(rows)
    if when(*batch["labels"].shape):
        batch["labels"][:, -1:] = X
    return batch


def messages(report, status):
    return " ".join(result.message for result in report.results if result.status == status)
