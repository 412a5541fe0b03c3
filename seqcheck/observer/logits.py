"""Reads each position's label and weight from the gradient at this rank's slice of the logits.

On any slice of the vocabulary, a cross-entropy of weight `w` on label `y` gives the gradient
`share * softmax(slice) - w * onehot(y)`. The slices' shares add up to `w`, and a z-loss adds a
little. Label smoothing adds a constant. A few columns fix the share, so the logits are not kept.
"""

from __future__ import annotations

from typing import Any

import torch

from .decoding import NO_LABEL, UNKNOWN, noise_of
from .ranks import local

_COLUMNS = 8
"""This many evenly spaced columns are sampled, and as many of the largest logits."""
_CHUNK = 1 << 21
_MOST_KEPT = 1 << 26


class Logits:
    """A summary of a layer's output, taken at once, since a parallel loss overwrites its input.

    With `in_detail`, a reading also has what is needed to compare the pass with a rerun of it.
    """

    def __init__(self, output: Any, *, in_detail: bool) -> None:
        values = local(output)
        self.shape = list(values.shape[:-1])
        self.size = values.shape[-1]
        self.dtype = values.dtype
        flat = values.reshape(-1, self.size)
        count = min(_COLUMNS, self.size)
        spaced = torch.arange(count, device=flat.device) * (self.size // count)
        parts = flat.split(max(_CHUNK // self.size, 1))
        largest = torch.cat([part.topk(count).indices for part in parts])
        self._columns = torch.cat([spaced.expand(len(flat), -1), largest], dim=-1)
        self._sampled = flat.gather(-1, self._columns).cpu().double()
        highest = flat.gather(-1, largest[:, :1]).float()
        pairs = zip(parts, highest.split(len(parts[0])))
        totals = torch.cat([(part - high).exp_().sum(-1) for part, high in pairs])
        self._normaliser = totals.cpu().double().log() + self._sampled[:, count]
        self._in_detail = in_detail
        self._kept = flat.clone() if in_detail and flat.numel() <= _MOST_KEPT else None

    def is_like(self, other: Any) -> bool:
        """True if another tensor of this shape has the same values, as after a cast."""
        first = local(other).reshape(-1, self.size)[0, self._columns[0]]
        return bool(torch.equal(first.cpu().double(), self._sampled[0]))

    def read(self, gradient: Any) -> dict[str, Any]:
        """Return the reading of a gradient. Its `misfit` is the share that the fit leaves over."""
        flat = local(gradient).reshape(-1, self.size)
        ends = _Ends(flat, self._columns)
        softmax = (self._sampled - self._normaliser[:, None]).exp()
        fit = _Fit(ends, softmax, self.size, is_smoothed=False)
        misfit = fit.typical_misfit
        is_plain = misfit < noise_of(self.dtype).rounding
        if not is_plain:
            smoothed = _Fit(ends, softmax, self.size, is_smoothed=True)
            if 2 * smoothed.typical_misfit < misfit:
                fit = smoothed
                misfit = smoothed.typical_misfit
        limit = 3 * noise_of(self.dtype).trusted
        labels = torch.where(fit.has_label, fit.labels, NO_LABEL)
        labels[ends.live & ~(fit.misfits < 3 * limit)] = UNKNOWN
        count = self._columns.shape[1] // 2
        reading = {
            "shape": self.shape,
            "size": self.size,
            "labels": labels,
            "weights": fit.weights.where(ends.live, 0),
            "errors": fit.errors.where(ends.live, 0),
            "shares": fit.shares.where(ends.live, 0),
            "normalisers": self._normaliser,
            "sizes": ends.values.abs().amax(-1),
            "smoothing": float(fit.smoothing[fit.has_label].nanmedian().nan_to_num()),
            "misfit": misfit,
            "is_plain": is_plain,
            "fits": misfit < limit,
            "is_finite": bool(ends.total.isfinite().all()),
        }
        if self._in_detail:
            reading["states"] = self._sampled[:, :count]
        if self._kept is not None:
            columns = labels.clamp(min=0)[:, None].to(self._kept.device)
            reading["label_logits"] = self._kept.gather(-1, columns)[:, 0].cpu().double()
        return reading


class _Ends:
    """Each row's sum, extremes and sampled columns, in float64 on the CPU."""

    def __init__(self, gradient: Any, columns: Any) -> None:
        parts = gradient.split(max(_CHUNK // gradient.shape[1], 1))
        self.total = torch.cat([part.float().sum(-1) for part in parts]).cpu().double()
        least = gradient.min(-1)
        most = gradient.max(-1)
        self.values = torch.stack([least.values, most.values], -1).cpu().double()
        self.places = torch.stack([least.indices, most.indices], -1).cpu()
        self.columns = columns.cpu()
        self.sampled = gradient.gather(-1, columns).cpu().double()
        self.live = self.values.ne(0).any(-1)


class _Fit:
    """Fits the share on columns that are not the label, and then takes the label from the rest."""

    def __init__(self, ends: _Ends, softmax: Any, size: int, *, is_smoothed: bool) -> None:
        count = softmax.shape[1] // 2
        # The label is one of the two extremes, or else the likeliest token of a certain model.
        is_plain = (ends.columns[..., None] != ends.places[:, None]).all(-1)
        is_plain &= softmax < 0.9
        floor = 1e-3 * (ends.sampled.abs() * is_plain).amax(-1, keepdim=True) + 1e-300
        trust = is_plain / (ends.sampled.abs() + floor)
        share, constant = _regress(softmax * trust, trust, ends.sampled * trust, is_smoothed)
        left = (share[:, None] * softmax + constant[:, None] - ends.sampled) * trust
        scatter = (left.square().sum(-1) / is_plain.sum(-1).clamp(min=1)).sqrt()
        side = (share < 0).long()[:, None]
        found = ends.values.gather(-1, side)[:, 0]
        labels = ends.places.gather(-1, side)[:, 0]
        is_certain = (softmax[:, count] > 0.9) & (found.abs() < 1e-3 * share.abs())
        self.labels = labels.where(~is_certain, ends.columns[:, count])
        found = found.where(~is_certain, ends.sampled[:, count])
        missing = share + constant * size - ends.total
        hits = ends.columns == self.labels[:, None]
        most = (softmax * hits).amax(-1).where(hits.any(-1), softmax[:, -1])
        implied = ((missing + found - constant) / share).nan_to_num()
        probability = most.where(hits.any(-1), implied.clamp(min=0).minimum(most))
        weight = share * probability + constant - found
        scale = share.abs().maximum(weight.abs()).clamp(min=1e-300)
        self.has_label = ends.live & (weight.abs() > 0.2 * scale)
        self.shares = share
        self.weights = weight * self.has_label - constant * size
        self.smoothing = -constant * size / self.weights
        self.errors = scatter * probability
        self.misfits = scatter.maximum((weight - missing).abs() / scale)
        sizes = ends.values.abs().amax(-1).nan_to_num(1, 1)
        total = (self.misfits.nan_to_num(1).clamp(max=1) * sizes).sum()
        self.typical_misfit = float(total / sizes.sum().clamp(min=1e-300))


def _regress(first: Any, second: Any, wanted: Any, uses_second: bool) -> tuple[Any, Any]:
    """Return, for each row, the multiples of one or two vectors that come nearest to `wanted`."""
    scale = first.abs().amax(-1, keepdim=True).clamp(min=1e-300)
    first = first / scale
    norm = first.square().sum(-1, keepdim=True).clamp(min=1e-300)
    other = torch.zeros_like(scale)
    if uses_second:
        rest = second - first * (first * second).sum(-1, keepdim=True) / norm
        other = (rest * wanted).sum(-1, keepdim=True) / rest.square().sum(-1, keepdim=True)
        other = other.nan_to_num(0, 0, 0)
    one = (first * (wanted - other * second)).sum(-1, keepdim=True) / norm
    return (one / scale)[:, 0], other[:, 0]
