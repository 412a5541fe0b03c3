"""Compares a step's gradient with the one that its examples give when each is run alone."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from seqcheck.core.observation import Array, Step

_NOTICEABLE = 1e-4


def gradient_scale(expected: Array) -> float:
    """What an error is a share of. Where the terms cancel, a ratio to the rest means nothing."""
    return max(float(np.linalg.norm(expected)), 0.05)


def gradient_distance(found: Array, expected: Array) -> float:
    """How far a gradient is from the expected one, as a share of that."""
    return float(np.linalg.norm(found - expected)) / gradient_scale(expected)


def with_gradient(
    step: Step, found: Array, expected: Array, terms: Callable[[], Iterable[tuple[str, Array]]]
) -> Step:
    """Adds the gradient's error, and the weights on the examples that best explain it. `terms`
    gives the parts of the expected gradient, each with the name of its example."""
    scale = gradient_scale(expected)
    error = gradient_distance(found, expected)
    step = replace(step, gradient_error=error, unexplained=error)
    if not _NOTICEABLE < error < np.inf:
        return step
    by_example: dict[str, Array] = {}
    for name, gradient in terms():
        by_example[name] = by_example.get(name, 0) + gradient
    # An example with no gradient of its own says nothing about its weight.
    by_example = {n: g for n, g in by_example.items() if np.linalg.norm(g) > _NOTICEABLE * scale}
    if not by_example:
        return step
    basis = np.stack(list(by_example.values()), axis=1)
    factors = 1 + np.linalg.lstsq(basis, found - expected, rcond=1e-6)[0]
    unexplained = float(np.linalg.norm(basis @ factors - found)) / scale
    return replace(
        step, weights=dict(zip(by_example, factors.tolist(), strict=True)), unexplained=unexplained
    )
