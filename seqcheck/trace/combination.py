"""How the backward passes of all ranks were combined into the gradient of one step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.linalg import norm

from seqcheck.core.observation import Array
from seqcheck.trace.events import Applied, Backward, Samples, Window

_LARGEST_RESIDUAL = 0.03
"""Sums in bf16 leave about a third of this."""
_OVERFLOWED = "fp16 overflowed"


@dataclass(frozen=True)
class Combination:
    factors: dict[Backward, float] = field(default_factory=dict)
    """What each backward pass was multiplied by. It is empty where that is unknown."""
    knows_scale: bool = False
    """If false, the factors are known only relative to each other."""
    fault: Literal["", "never applied", "not finite", "not synchronised", "not cleared"] = ""
    parameter: str = ""
    """The name of a parameter whose gradient differs between ranks."""
    doubt: str = ""


def flat(samples: Samples, like: Samples) -> Array:
    parts = [samples.get(name, np.zeros_like(values)) for name, values in like.items()]
    return np.concatenate([np.zeros(0), *parts])


def distance(one: Samples, other: Samples) -> float:
    """Return the norm of the shared samples' difference, as a share of the larger norm."""
    shared = {n: v for n, v in one.items() if n in other and other[n].shape == v.shape}
    ours = flat(one, shared)
    theirs = flat(other, shared)
    size = max(norm(ours), norm(theirs))
    return float(norm(ours - theirs) / size) if size else 0.0 if shared else np.inf


def combination_of(windows: Sequence[Window], index: int, world: int) -> Combination:
    window = windows[index]
    fp16 = any(each.dtype == "float16" for each in window.passes)
    if fp16 and (window.skipped or any(each.may_have_overflowed for each in window.passes)):
        return Combination(doubt=_OVERFLOWED)
    if window.skipped:  # Outside fp16, an overflow does not come of the loss scale alone.
        return Combination(fault="not finite")
    if not window.applied:
        return Combination(fault="never applied")
    rank, applied = min(window.applied.items())
    if not _is_finite(applied.gradient):
        return Combination(doubt=_OVERFLOWED) if fp16 else Combination(fault="not finite")
    if not all(map(_is_finite, window.given.values())):
        return Combination(doubt="a backward pass gave a gradient that is not finite")
    if len({backward.rank for w in windows for backward in w.given}) < world:
        return Combination(doubt=f"not all {world} ranks were seen to take a backward pass here")
    held = [*window.given.values(), *(each.gradient for each in window.applied.values())]
    sizes = {(name, len(values)) for samples in held for name, values in samples.items()}
    if len(sizes) > len(dict(sizes)):
        return Combination(doubt="the ranks hold different parameters")
    alike = dict.fromkeys(window.given, 1.0)
    if parameter := _differing(window):
        # An optimizer, or code after it, may still bring the ranks together. The weights tell.
        drifts = _replicas_drift(windows[1:])
        if drifts or (drifts is None and applied.exact):
            return Combination(fault="not synchronised", parameter=parameter)
        return Combination(alike, doubt="the ranks are combined where it cannot be seen")
    if not applied.gradient:
        return Combination(alike, doubt="the optimizer's gradients could not be read")
    earlier = windows[index - 1].applied.values() if index else ()
    return _fitted(window, applied, [each.left for each in earlier if _is_finite(each.left)], rank)


def _is_finite(samples: Samples) -> bool:
    return bool(np.isfinite(flat(samples, samples)).all())


def _differing(window: Window) -> str:
    first, *others = (applied.gradient for _, applied in sorted(window.applied.items()))
    floor = 1e-3 * norm(flat(first, first))
    for other in others:
        for name in (name for name in first if name in other):
            size = max(norm(first[name]), norm(other[name]), floor)
            if norm(first[name] - other[name]) > _LARGEST_RESIDUAL * size:
                return name
    return ""


def _replicas_drift(windows: Sequence[Window]) -> bool | None:
    """True if ranks came to hold different weights. None if that could not be seen."""
    distances = []
    for window in windows:
        held = list({each.rank: each.parameters for each in reversed(window.passes)}.values())
        distances += [distance(held[0], other) for other in held[1:]]
    return any(0 < each < np.inf for each in distances) if distances else None


def _fitted(window: Window, applied: Applied, earlier: list[Samples], rank: int) -> Combination:
    """Return the simplest combination that explains the applied gradient.

    In turn: one factor for all backward passes, one for each, and the last step's gradient too.
    """
    like = applied.gradient
    found = flat(like, like)
    basis = np.stack([flat(given, like) for given in window.given.values()], axis=1)
    if not basis.any():
        return Combination(dict.fromkeys(window.given, 1.0))

    def fit(columns: Array) -> tuple[Array, float]:
        factors = np.linalg.lstsq(columns, found, rcond=1e-5)[0]
        size = max(float(norm(found)), 1e-300)
        return factors, float(norm(columns @ factors - found)) / size

    (shared,), misfit = fit(basis.sum(axis=1, keepdims=True))
    factors = np.full(basis.shape[1], shared)
    own, own_misfit = fit(basis)
    if misfit > 5 * own_misfit + 1e-4:
        factors = own
        misfit = own_misfit
    if earlier:
        _, least = fit(np.column_stack([basis, *(flat(left, like) for left in earlier)]))
        if least < _LARGEST_RESIDUAL and misfit > 5 * least + 1e-4:
            return Combination(fault="not cleared")
    if misfit > _LARGEST_RESIDUAL:
        return Combination(
            doubt=f"the optimizer's gradient on rank {rank} is no weighted sum of those of the "
            f"backward passes (residual {misfit:.2g})"
        )
    half = any(each.is_half for each in window.passes)
    knows_scale = applied.exact and not _is_round(applied.norm, half)
    return Combination(dict(zip(window.given, factors.tolist(), strict=True)), knows_scale)


def _is_round(total: float | None, half: bool) -> bool:
    """True if the total norm is a round value, such as 1.0, which suggests manual clipping."""
    if not total:
        return False
    digits, tolerance = (1, 5e-3) if half else (2, 3e-5)
    return abs(float(f"{total:.{digits}g}") / total - 1) < tolerance
