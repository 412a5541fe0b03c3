"""Measures whether a job's first steps move its weights against their gradient or along it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .optimized import Optimized

_MEASURED = 3
"""Later, momentum may carry the weights uphill for a step."""
_FEWEST_MOVED = 32


class Direction:
    def __init__(self) -> None:
        self._measured: set[int] = set()
        self._before: dict[Optimized, tuple[Any, Any]] = {}

    def before_step(self, tensors: Iterable[Optimized]) -> None:
        if len(self._measured) < _MEASURED:
            self._before = {each: (each.sample(), each.gradient(whole=False)) for each in tensors}

    def after_step(self, step: int) -> dict[str, float]:
        """Return as `uphill` the share of the sampled weights that moved which went uphill."""
        signs = []
        for each, (before, gradient) in self._before.items():
            after = each.sample()
            if all(part is not None for part in (before, after, gradient)):
                signs.append((after - before).sign() * gradient.sign())
        self._before = {}
        moved = sum(int(each.abs().eq(1).sum()) for each in signs)
        if moved < _FEWEST_MOVED:
            return {}
        self._measured.add(step)
        return {"uphill": sum(int(each.eq(1).sum()) for each in signs) / moved}
