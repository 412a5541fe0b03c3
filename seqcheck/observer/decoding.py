"""Reads each position's label and weight from the gradient at the last hidden state.

With head `W` and probabilities `p`, a cross-entropy of weight `w` on label `y` gives the hidden
state the gradient `w * (pW - W[y])`. Label smoothing and a z-loss add multiples of `W`'s mean row
and of `pW`. The residual, which is the share of the gradient that the best fit leaves unexplained,
says whether to trust the result.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch

NO_LABEL = -100
UNKNOWN = -1
"""The labels of a position that is not trained, and of one whose label could not be read."""
LARGEST_RESIDUAL = 0.05
_CHUNK = 1 << 21
"""The most logits that are held at once."""
_CANDIDATES = 5
_MOST_TRIES = 300


class Noise(NamedTuple):
    trusted: float
    """The largest residual at which a decoded weight is trusted. It leaves room for TF32."""
    rounding: float
    """The residual that rounding alone leaves. No other head would fit better."""


def noise_of(dtype: Any) -> Noise:
    return Noise(0.02, 0.02) if dtype.itemsize < 4 else Noise(0.002, 4e-5)


@dataclass(frozen=True)
class Head:
    """How a hidden state becomes logits. The weight has the dtype that the run multiplies in."""

    weight: Any
    bias: Any = None
    scale: float = 1.0
    cap: float | None = None
    is_exact: bool = True
    """The loss is computed in float64, which only a comparison with a rerun is worth."""

    @property
    def noise(self) -> Noise:
        return noise_of(self.weight.dtype)


class Decoded(NamedTuple):
    """The decoded values, with one entry for each position."""

    labels: Any
    weights: Any
    errors: Any
    """How far each weight may be off, as a share of itself."""
    residuals: Any
    plain_residuals: Any
    """The residuals under a plain cross-entropy, with no label smoothing and no z-loss."""
    normalisers: Any
    label_logits: Any
    shares: Any
    """The multiple of the softmax in the logits' gradient. It is the weight, but on a slice of the
    vocabulary."""


def decode(head: Head, hidden: Any, gradient: Any, guesses: Any) -> Decoded:
    """Return the label and weight of each position.

    `guesses` are the likely labels. A guess that fits saves a search of the whole vocabulary.
    """
    size = max(_CHUNK // len(head.weight), 1)
    mean = head.weight.mean(0).cpu().double()
    chunks = zip(hidden.split(size), gradient.split(size), guesses.split(size))
    parts = [_Chunk(head, mean, h, g).decode(guess) for h, g, guess in chunks]
    return Decoded(*map(torch.cat, zip(*parts)))


def with_best_curve(head: Head, hidden: Any, gradient: Any, guesses: Any) -> Head:
    """Return the head with the scale and the soft-cap on its logits that fit best.

    A temperature is such a scale. The head is returned unchanged unless they halve the residual.
    Pass only a few positions.
    """

    def curved(point: tuple[float, float]) -> Head:
        log_scale, bend = point
        return replace(head, scale=math.exp(log_scale), cap=1 / abs(bend) if bend else None)

    @cache
    def misfit(point: tuple[float, float]) -> float:
        return float(decode(curved(point), hidden, gradient, guesses).plain_residuals.mean())

    def descend(best: tuple[float, float], moves: Any) -> tuple[float, float]:
        step = 0.25
        while step > 2e-6 and misfit.cache_info().currsize < _MOST_TRIES:
            near = [(best[0] + step * x, best[1] + step * y) for x, y in moves]
            better = min([best, *near], key=misfit)
            step = step / 2 if better == best else step
            best = better
        return best

    known = 1 / head.cap if head.cap else 0.0
    best = descend(min(((n / 2, known) for n in range(-8, 5)), key=misfit), [(1, 0), (-1, 0)])
    if misfit(best) > head.noise.rounding:
        bends = [(0, 0.25), (0, -0.25)]
        capped = descend(min(((0.0, 2.0**-n) for n in range(7)), key=misfit), bends)
        if misfit(capped) > head.noise.rounding:
            both = [(x, y / 4) for x in (-1, 0, 1) for y in (-1, 0, 1)]
            capped = descend(min((capped, (best[0], capped[1])), key=misfit), both)
        best = capped if misfit(capped) < misfit(best) / 2 else best
    to_beat = float(decode(head, hidden, gradient, guesses).residuals.mean())
    return curved(best) if misfit(best) < to_beat / 2 else head


def _dot(a: Any, b: Any) -> Any:
    return (a * b).sum(-1, keepdim=True)


def _without(vectors: Any, *directions: Any) -> Any:
    """Return the part of each vector that is orthogonal to all the directions."""
    if not directions:
        return vectors
    first, *others = directions
    unit = first / first.norm(dim=-1, keepdim=True).clamp(min=1e-300)
    return _without(*(each - _dot(each, unit) * unit for each in (vectors, *others)))


class _Chunk:
    """Decodes as many positions as fit in memory at once.

    Vectors are in float64 on the CPU. Only products with the head's weight run on its device.
    """

    def __init__(self, head: Head, mean: Any, hidden: Any, gradient: Any) -> None:
        self.head = head
        self.mean = mean
        logits = torch.nn.functional.linear(hidden.to(head.weight.dtype), head.weight, head.bias)
        logits = logits.float().mul_(head.scale)
        self.slope = None
        if head.cap:
            logits = logits.div_(head.cap).tanh_()
            self.slope = 1 - logits.square()
            logits *= head.cap
        self.logits = logits
        others = logits.softmax(-1)
        # The likeliest token is kept apart: near a probability of 1, rounding would hide the rest.
        self.top = others.argmax(-1, keepdim=True)
        self.certainty = 1 - others.scatter_(-1, self.top, 0).sum(-1, keepdim=True).cpu().double()
        others = others if self.slope is None else others.mul_(self.slope)
        self.expected = (others.to(head.weight.dtype) @ head.weight).cpu().double()
        self.expected += self.certainty * self._rows(self.top)[:, 0]
        self.gradient = gradient.cpu().double() / head.scale

    def _rows(self, tokens: Any) -> Any:
        """Return the head's rows for these tokens, times the soft cap's slope if there is one."""
        rows = self.head.weight[tokens].cpu().double()
        if self.slope is not None:
            rows *= self.slope.gather(-1, tokens).cpu()[..., None]
        return rows

    def _fit(self, tokens: Any, plain: bool = False) -> tuple[Any, Any, Any]:
        """Return the weight, its error and the residual for each candidate of each position."""
        rows = self._rows(tokens)
        expected = self.expected[:, None]
        extra = () if plain else (self.mean - rows, expected)
        gradient = self.gradient[:, None]
        size = self.gradient.norm(dim=-1, keepdim=True)
        left = _without(gradient, *extra)
        direction = _without(expected - rows, *extra)
        weight = _dot(left, direction) / _dot(direction, direction).clamp(min=1e-300)
        misfit = (left - weight * direction).norm(dim=-1)
        error = misfit / (weight * direction).norm(dim=-1).clamp(min=1e-300)
        return weight[..., 0], error, misfit / size

    def _search(self, guesses: Any) -> tuple[Any, Any]:
        """Return the vocabulary's best-fitting token, and whether it clearly beats the next."""
        weight = self.head.weight
        left = _without(self.gradient, self.expected, self.mean)
        left = torch.nn.functional.normalize(left, dim=-1, eps=1e-300).to(weight)
        scores = (left @ weight.T).abs_().div_(weight.norm(dim=-1).clamp(min=1e-6))
        found = scores.topk(min(_CANDIDATES, len(weight))).indices
        tokens = torch.cat([guesses, self.top, found], dim=-1)
        residuals = self._fit(tokens)[2]
        least, place = residuals.min(-1, keepdim=True)
        best = tokens.gather(-1, place.to(tokens.device))
        runner_up = residuals.masked_fill((tokens == best).cpu(), math.inf).amin(-1, keepdim=True)
        return best, (least < LARGEST_RESIDUAL) & (runner_up > 3 * least)

    def decode(self, guesses: Any) -> Decoded:
        tokens = guesses.clamp(0, len(self.head.weight) - 1)[:, None]
        sure = self._fit(tokens)[2] < self.head.noise.trusted
        if not sure.all():
            best, clear = self._search(tokens)
            tokens = torch.where(sure.to(tokens.device), tokens, best)
            sure = sure | clear
        full = self._fit(tokens)
        plain = self._fit(tokens, plain=True)
        # The terms for smoothing and z-loss cost precision, so use them only if they fit better.
        weights, errors, _ = full if plain[2].median() > 2 * full[2].median() + 1e-6 else plain
        labels = torch.where(sure, tokens.cpu(), UNKNOWN)
        # A z-loss alone gives a gradient along `pW`. So does rounding, where the model is certain.
        alone = _without(self.gradient, self.expected).norm(dim=-1) / self.gradient.norm(dim=-1)
        idle = (alone[:, None] < self.head.noise.trusted) & (self.certainty < 0.99)
        row = self._rows(tokens)[:, 0]
        idle &= row.any(-1, keepdim=True)  # So does a label whose row is zero, as a new pad's is.
        labels = labels.masked_fill(idle, NO_LABEL)
        weights = weights.masked_fill(idle, 0)
        logits = self.logits.double() if self.head.is_exact else self.logits
        loss = [
            each.cpu().double() for each in (logits.logsumexp(-1, True), logits.gather(-1, tokens))
        ]
        left, expected = (
            _without(each, self.mean - row)
            for each in (self.gradient + weights * row, self.expected)
        )
        shares = _dot(left, expected) / _dot(expected, expected).clamp(min=1e-300)
        columns = (labels, weights, errors, full[2], plain[2], *loss, shares)
        return Decoded(*(column[:, 0] for column in columns))
