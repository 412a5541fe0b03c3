"""Reads a pass from its last hidden state, where a fused or unusual loss hides its logits."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from .decoding import LARGEST_RESIDUAL, NO_LABEL, UNKNOWN, Decoded, Head, decode, with_best_curve
from .forward import Forward, Hidden

NOT_FINITE = "the gradient is not finite"
_SAMPLE = 8
_SEARCHES = 3
"""The most times that a process looks for a scale or a soft-cap. Under an unknown loss, it would
otherwise look at every step."""
_EDGE = 3
_MOST_CELLS = 256
_STATE = 8
_OF_A_SLICE = ("normalisers", "label_logits", "shares")
Layer = tuple[Any, Any]
"""A head's weight and bias."""


def not_a_cross_entropy(misfit: float) -> str:
    return (
        f"the gradient is not that of a cross-entropy on the model's head (residual {misfit:.2g})"
    )


class HiddenReader:
    """A `sparing` reader decodes only the cells at the edges of each run of labels. It reports the
    other cells as having no label."""

    def __init__(self, *, sparing: bool) -> None:
        self._sparing = sparing
        self._scale = 1.0
        self._cap: float | None = None
        self._searches = 0

    def read(self, forward: Forward, unseen: list[Layer], *, in_detail: bool) -> dict[str, Any]:
        """Return a reading, with a `doubt` if it is unsure.

        `unseen` are the layers that may be the head, if none was seen to run.
        """
        ends = [end for end in forward.ends if end.gradient is not None]
        for end in ends:
            if self._sparing and forward.tokens is not None:
                end.gradient *= _edges(forward, end)[:, None]
        options = [(end, head) for end in ends for head in self._heads(forward, end, unseen)]
        end = ends[0]
        live = end.gradient.ne(0).any(-1).cpu()
        labels = torch.where(live, UNKNOWN, NO_LABEL)
        weights = torch.zeros(len(live), dtype=torch.float64).masked_fill(live, math.nan)
        errors = torch.zeros_like(weights)
        more = {name: torch.zeros_like(weights) for name in _OF_A_SLICE}
        size = 0
        doubt = ""
        if not end.gradient.isfinite().all():
            doubt = NOT_FINITE
        elif not options:
            doubt = "no head with a row for each token was seen whole on its rank"
        elif not live.any():
            if not options[0][1].weight.any():
                labels[:] = UNKNOWN
                doubt = "the head is all zeros, so no gradient passes it"
        else:
            end, head, misfit = self._choose(forward, options)
            if misfit < LARGEST_RESIDUAL and len(end.value) == len(labels):
                live = end.gradient.ne(0).any(-1)
                guesses = _guesses(forward, end)
                head = replace(head, is_exact=in_detail)
                found = decode(head, end.value[live], end.gradient[live], guesses[live])
                live = live.cpu()
                labels[~live] = NO_LABEL
                weights[~live] = 0
                labels[live], weights[live], errors[live] = found[:3]
                for name, column in more.items():
                    column[live] = getattr(found, name)
                size = len(head.weight)
                misfit = _typical(found, found.residuals)
            if not misfit < head.noise.trusted:
                weights[live] = math.nan
                doubt = not_a_cross_entropy(misfit)
            weights[labels == UNKNOWN] = math.nan
        reading = {"shape": end.shape, "labels": labels, "weights": weights, "errors": errors}
        if doubt and len(end.gradient) == len(labels):
            reading["sizes"] = end.gradient.float().norm(dim=-1)
        if in_detail:
            states = end.value[:, :: max(end.value.shape[1] // _STATE, 1)][:, :_STATE]
            reading.update(more, states=states)
        if forward.facts.get("communicates") and not forward.sharder and size:
            reading.update(more, size=size, rows=None)  # The head may be a slice of the vocabulary.
        return {**reading, "doubt": doubt}

    def _choose(
        self, forward: Forward, options: Iterable[tuple[Hidden, Head]]
    ) -> tuple[Any, Head, float]:
        """Return the hidden state and head that fit a few positions best, with their residual."""
        tried = []
        for end, head in options:
            sizes = end.gradient.float().norm(dim=-1)
            cells = (sizes > sizes.max() / 100).nonzero()[:, 0]
            cells = cells[:: max(len(cells) // _SAMPLE, 1)]
            if len(cells):
                sample = (end.value[cells], end.gradient[cells], _guesses(forward, end)[cells])
                found = decode(head, *sample)
                tried.append((_typical(found, found.residuals), end, head, sample))
                if _typical(found, found.plain_residuals) < head.noise.rounding:
                    return end, head, tried[-1][0]
        misfit, end, head, sample = min(tried, key=lambda entry: entry[0])
        if head.noise.rounding / 4 < misfit < 0.5 and self._searches < _SEARCHES:
            self._searches += 1
            head = with_best_curve(head, *sample)
            self._scale = head.scale
            self._cap = head.cap
            misfit = float(decode(head, *sample).residuals.median())
        return end, head, misfit

    def _heads(self, forward: Forward, end: Hidden, unseen: list[Layer]) -> Iterator[Head]:
        """Yield the heads that may have turned this hidden state into logits, likeliest first."""
        for weight, bias in [end.head] if end.head else unseen:
            if weight.shape[1:] == end.value.shape[1:]:
                head = Head(weight, bias, self._scale, self._cap or forward.cap)
                # Under autocast, a fused loss may multiply in either precision.
                for dtype in dict.fromkeys([forward.autocast or end.value.dtype, end.value.dtype]):
                    cast = None if bias is None else bias.to(end.value.device, dtype)
                    yield replace(head, weight=weight.to(end.value.device, dtype), bias=cast)


def read_arrays(head: Any, hidden: Any, gradient: Any) -> dict[str, Any]:
    """Return the reading of a hidden state and its gradient, given as NumPy arrays."""
    end = Hidden(torch.tensor(hidden).float(), (torch.tensor(head).float(), None))
    end.gradient = torch.tensor(gradient).float()
    forward = Forward(end.value, [], None, None)
    forward.ends = [end]
    return plain(HiddenReader(sparing=False).read(forward, [], in_detail=True), but="shape")


def plain(reading: dict[str, Any], but: str = "") -> dict[str, Any]:
    return {k: v.tolist() if torch.is_tensor(v) else v for k, v in reading.items() if k != but}


def _typical(found: Decoded, residuals: Any) -> float:
    """Return the median residual. Where the model is certain, rounding is most of the gradient."""
    losses = found.normalisers - found.label_logits
    return float((residuals * losses.mul(100).clamp(max=1)).median())


def _in_order(forward: Forward, end: Hidden, grid: Any) -> Any:
    """Return a grid of the tokens' shape as a list, in the order of the hidden state's rows."""
    is_transposed = len(end.shape) == 2 and end.shape != list(grid.shape)
    return (grid.T if is_transposed else grid).flatten().to(end.value.device)


def _guesses(forward: Forward, end: Hidden) -> Any:
    """Return the likely label of each row of a hidden state: the token after its own."""
    if forward.tokens is None or forward.tokens.numel() != len(end.value):
        return torch.zeros(len(end.value), dtype=torch.long, device=end.value.device)
    return _in_order(forward, end, forward.tokens.long().roll(-1, -1))


def _edges(forward: Forward, end: Hidden) -> Any:
    """Return a mask of the rows near where labels begin or end, and near a document's ends."""
    live = end.gradient.ne(0).any(-1)
    if len(live) != forward.tokens.numel():
        return live
    cells = torch.arange(len(live)).view(forward.tokens.shape)
    live = live[_in_order(forward, end, cells).argsort()].view(cells.shape)
    positions = torch.tensor(forward.facts.get("positions", 0)).to(live.device).expand(live.shape)
    breaks = (live[:, 1:] != live[:, :-1]) | (positions.diff() < 0)
    breaks = torch.nn.functional.pad(breaks, (_EDGE, _EDGE), value=True)
    chosen = (breaks.unfold(-1, 2 * _EDGE, 1).any(-1) & live).flatten()
    return _in_order(forward, end, (chosen & (chosen.cumsum(0) <= _MOST_CELLS)).view(cells.shape))
