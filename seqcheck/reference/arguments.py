"""Checks on the reference's arguments, and the conversion of what it returns."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from seqcheck.core.fields import IGNORE as IGNORE

Batch = dict[str, Any]


def one_of(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def positive(**sizes: int | None) -> None:
    for name, size in sizes.items():
        if size is not None and not (isinstance(size, Integral) and size > 0):
            raise ValueError(f"{name} must be a whole number from 1 up, not {size!r}")


def as_arrays(batch: Mapping[str, Any]) -> Batch:
    """Return the batch with lists and CPU tensors as arrays, and without the values of None."""
    return {
        key: value if isinstance(value, int | float | str) else np.asarray(value)
        for key, value in batch.items()
        if value is not None
    }


def returned(batch: Batch, return_tensors: str) -> Batch:
    one_of("return_tensors", return_tensors, "np", "pt")
    if return_tensors == "np":
        return batch
    import torch

    return {k: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for k, v in batch.items()}


def like(batch: Batch, given: Mapping[str, Any]) -> Batch:
    """Return `batch` as tensors if `given` holds any tensor, and otherwise as it is."""
    return returned(batch, "pt" if any(hasattr(v, "detach") for v in given.values()) else "np")
