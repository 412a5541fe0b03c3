"""Compares a step's gradient with the one that its examples give when each is run alone."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from seqcheck.core.loss import due_weights
from seqcheck.core.observation import Array
from seqcheck.core.step import Absent, Gradient, Step

LEARNING_RATE = 1 / 16
"""The rate of plain SGD, under which a step's gradient can be read off the weights."""
DPO_BETA = 0.1
_NOTICEABLE = 1e-4
LEAKS = Absent("a leak or a foreign token changes the gradient too, and other rules name those")


def flat_gradient(model: Any) -> Any:
    """Return the gradients of a model's parameters as one tensor, with zeros where one has none."""
    import torch

    parts = [torch.zeros_like(w) if w.grad is None else w.grad for w in model.parameters()]
    return torch.cat([part.flatten() for part in parts]).double()


def gradient_scale(expected: Array) -> float:
    """Return the norm that errors are divided by. It has a floor, since terms may cancel."""
    return max(float(np.linalg.norm(expected)), 0.05)


def gradient_distance(found: Array, expected: Array) -> float:
    """Return the distance between two gradients, as a share of the expected one's norm."""
    return float(np.linalg.norm(found - expected)) / gradient_scale(expected)


def compared_gradient(
    found: Array,
    expected: Array,
    terms: Callable[[], Iterable[tuple[str, Array]]],
    **known: Any,
) -> Gradient:
    """Return the gradient's error, with the factors on the examples that best explain it.

    `terms` gives the parts of the expected gradient, each with the name of its example. `known`
    are the other fields of the result.
    """
    scale = gradient_scale(expected)
    error = gradient_distance(found, expected)
    gradient = Gradient(error=error, unexplained=error, **known)
    if not _NOTICEABLE < error < np.inf:
        return gradient
    by_example: dict[str, Array] = {}
    for name, term in terms():
        by_example[name] = by_example.get(name, 0) + term
    # An example with no gradient of its own says nothing about its weight.
    by_example = {n: g for n, g in by_example.items() if np.linalg.norm(g) > _NOTICEABLE * scale}
    if not by_example:
        return gradient
    basis = np.stack(list(by_example.values()), axis=1)
    factors = 1 + np.linalg.lstsq(basis, found - expected, rcond=1e-6)[0]
    return replace(
        gradient,
        factors=dict(zip(by_example, factors.tolist(), strict=True)),
        unexplained=float(np.linalg.norm(basis @ factors - found)) / scale,
    )


def with_weights(step: Step, loss: str) -> Step:
    """Return the step with each label's weight: its due one, times its example's fitted factor."""
    gradient = step.gradient
    assert isinstance(gradient, Gradient) and step.documents
    if not gradient.unexplained <= step.tolerance.gradient:
        return replace(step, weights=Absent("no weighting of its documents explains its gradient"))
    shapes = [(d.rank, d.micro_batch, int((d.labels >= 0).sum())) for d in step.documents]
    due = iter(due_weights([shape for shape in shapes if shape[-1]], loss))
    weights = (
        (each.labels >= 0) * (next(due) if count else 0) * gradient.factors.get(each.name, 1.0)
        for each, (_, _, count) in zip(step.documents, shapes, strict=True)
    )
    return replace(step, weights=tuple(weights))
