"""Finds the head that the loss used, and decodes a forward pass with it."""

from __future__ import annotations

import gc
import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch

from .decoding import LARGEST_RESIDUAL, NO_LABEL, UNKNOWN, Head, decode, with_best_scale
from .distributed import is_sharded, shape_of, whole
from .forward import Forward, Hidden, fits_vocabulary

_SAMPLE = 8
_SEARCHES = 3
"""The most times that a process looks for a logit scale. Under an unknown loss, it would
otherwise look at every step."""
_EDGE = 3
_MOST_CELLS = 256


class Reader:
    """Decodes forward passes that a gradient has reached.

    Giving `model` saves a search of all objects for its head. A `sparing` reader issues no
    collective, and decodes only the cells at the edges of each run of labels. It reports the other
    cells as having no label.
    """

    def __init__(self, model: Any = None, *, sparing: bool = False) -> None:
        self._model = model
        self._sparing = sparing
        self._layers: dict[int, list[Any]] = {}
        self._scale = 1.0
        self._searches = 0

    def read(self, forward: Forward) -> dict[str, Any]:
        """Return each position's label, weight and error, and a `doubt` if some are unread."""
        ends = [end for end in forward.ends if end.gradient is not None]
        if self._sparing:
            for end in ends:
                end.gradient *= _edges(forward, end.gradient.ne(0).any(-1))[:, None]
        sharded = any(map(is_sharded, (forward.trunk or forward.embedding).parameters()))
        options = ((end, head) for end in ends for head in self._heads(forward, end))
        first = next(options, None)
        if sharded:  # Ranks must gather the same weights, whatever their gradients are.
            options.close()
        gradient = ends[0].gradient
        live = gradient.ne(0).any(-1).cpu()
        labels = torch.where(live, UNKNOWN, NO_LABEL)
        weights = torch.zeros(len(live), dtype=torch.float64).masked_fill(live, math.nan)
        errors = torch.zeros_like(weights)
        doubt = ""
        if not gradient.isfinite().all():
            doubt = "the gradient is not finite"
        elif first is None:
            doubt = "the model has no head with a row for each token"
            doubt = "the head is split over ranks" if sharded and self._sparing else doubt
        elif not live.any():
            if not first[1].weight.any():
                labels[:] = UNKNOWN
                doubt = "the head is all zeros, so no gradient passes it"
        else:
            guesses = forward.tokens.flatten().roll(-1)
            end, head, misfit = self._choose(chain([first], options), guesses)
            if misfit < LARGEST_RESIDUAL:
                live = end.gradient.ne(0).any(-1)
                found = decode(head, end.value[live], end.gradient[live], guesses[live])
                live = live.cpu()
                labels[~live] = NO_LABEL
                weights[~live] = 0
                labels[live], weights[live], errors[live] = found[:3]
                misfit = float(found.residuals.median())
            if not misfit < head.noise:
                weights[live] = math.nan
                doubt = (
                    "the gradient is not that of a cross-entropy on the model's head "
                    f"(residual {misfit:.2g})"
                )
            weights[labels == UNKNOWN] = math.nan
        columns = {"targets": labels, "weights": weights, "errors": errors}
        return {**{name: column.tolist() for name, column in columns.items()}, "doubt": doubt}

    def _choose(
        self, options: Iterable[tuple[Hidden, Head]], guesses: Any
    ) -> tuple[Any, Head, float]:
        """Return the hidden state and head that fit a few positions best, with their residual."""
        tried = []
        for end, head in options:
            cells = end.gradient.ne(0).any(-1).nonzero()[:, 0]
            cells = cells[:: max(len(cells) // _SAMPLE, 1)]
            if len(cells):
                sample = (end.value[cells], end.gradient[cells], guesses[cells])
                found = decode(head, *sample)
                tried.append((float(found.residuals.median()), end, head, sample))
                if found.plain_residuals.median() < head.rounding:
                    return end, head, tried[-1][0]
        misfit, end, head, sample = min(tried, key=lambda entry: entry[0])
        if misfit > head.rounding / 4 and self._searches < _SEARCHES:
            self._searches += 1
            head = with_best_scale(head, *sample)
            self._scale = head.scale
            misfit = float(decode(head, *sample).residuals.median())
        return end, head, misfit

    def _heads(self, forward: Forward, end: Hidden) -> Iterator[Head]:
        """Yield the heads that may have turned this hidden state into logits, likeliest first."""
        for layer, name in [end.layer] if end.layer else self._unseen_layers(forward.embedding):
            weight = getattr(layer, name)
            bias = getattr(layer, "bias", None)
            needs_collective = self._sparing and is_sharded(weight)
            if shape_of(weight)[1:] == end.value.shape[1:] and not needs_collective:
                weight = whole(weight)
                bias = whole(bias) if torch.is_tensor(bias) else None
                # Under autocast, a fused loss may multiply in either precision.
                for dtype in dict.fromkeys([forward.autocast or end.value.dtype, end.value.dtype]):
                    cast = None if bias is None else bias.to(dtype)
                    yield Head(weight.to(dtype), cast, self._scale, forward.cap)

    def _unseen_layers(self, embedding: Any) -> list[Any]:
        """Return the modules and weight names that could be the head, when none was seen to run.

        A fused or functional loss takes the head's weight and never calls the head. An embedding
        has no reference to its model, so the model is looked for among all objects, once.
        """
        if id(embedding) not in self._layers:
            objects = gc.get_objects() if self._model is None else self._model.modules()
            modules = [each for each in objects if torch.nn.Module in type(each).__mro__]
            modules = [module for module in modules if "_modules" in vars(module)]
            owners = [module for module in modules if embedding in module.modules()]
            family = {id(member) for owner in owners for member in owner.modules()}
            found = [
                (module, name)
                for module in modules
                for name, weight in module._parameters.items()
                if weight is not None and len(shape_of(weight)) == 2
                if fits_vocabulary(shape_of(weight)[0], embedding)
                if id(module) in family or not is_sharded(weight)
            ]
            found.sort(key=lambda layer: (id(layer[0]) not in family, layer[0] is embedding))
            self._layers[id(embedding)] = found[:4]
        return self._layers[id(embedding)]


def _edges(forward: Forward, live: Any) -> Any:
    """Return a mask of the cells near where labels begin or end, and near a document's ends."""
    live = live.view(forward.tokens.shape)
    positions = torch.tensor(forward.facts.get("positions", 0)).to(live.device).expand(live.shape)
    breaks = (live[:, 1:] != live[:, :-1]) | (positions.diff() < 0)
    breaks = torch.nn.functional.pad(breaks, (_EDGE, _EDGE), value=True)
    chosen = (breaks.unfold(-1, 2 * _EDGE, 1).any(-1) & live).flatten()
    return chosen & (chosen.cumsum(0) <= _MOST_CELLS)
