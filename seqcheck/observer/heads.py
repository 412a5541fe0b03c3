"""Finds the head that the loss used, and decodes a forward pass with it."""

from __future__ import annotations

import gc
import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch

from .decoding import LARGEST_RESIDUAL, NO_TARGET, UNKNOWN, Head, decode, with_best_scale
from .forward import Forward, Hidden, fits_vocabulary
from .sharding import is_sharded, shape_of, whole

_SAMPLE = 8
_SEARCHES = 3
"""How often a process looks for a scale. An unknown loss would make it look at every step."""
_EDGE, _MOST_CELLS = 3, 256


class Reader:
    """`model` saves the search for a head. A `sparing` reader issues no collective, and reads only
    the cells at the edges of each run of targets. It reports the others as having no target."""

    def __init__(self, model: Any = None, *, sparing: bool = False) -> None:
        self._model, self._sparing = model, sparing
        self._layers: dict[int, list[Any]] = {}
        self._scale, self._searches = 1.0, 0

    def read(self, forward: Forward) -> dict[str, Any]:
        """Each position's `targets`, `weights` and `errors`, and a `doubt` if some are unread."""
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
        targets = torch.where(live, UNKNOWN, NO_TARGET)
        weights = torch.zeros(len(live), dtype=torch.float64).masked_fill(live, math.nan)
        errors, doubt = torch.zeros_like(weights), ""
        if not gradient.isfinite().all():
            doubt = "the gradient is not finite"
        elif first is None:
            doubt = "the model has no head with a row for each token"
            doubt = "the head is split over ranks" if sharded and self._sparing else doubt
        elif not live.any():
            if not first[1].weight.any():
                targets[:], doubt = UNKNOWN, "the head is all zeros, so no gradient passes it"
        else:
            guesses = forward.tokens.flatten().roll(-1)
            end, head, misfit = self._choose(chain([first], options), guesses)
            if misfit < LARGEST_RESIDUAL:
                live = end.gradient.ne(0).any(-1)
                found = decode(head, end.value[live], end.gradient[live], guesses[live])
                live = live.cpu()
                targets[~live], weights[~live] = NO_TARGET, 0
                targets[live], weights[live], errors[live] = found[:3]
                misfit = float(found.residuals.median())
            if not misfit < head.noise:
                weights[live] = math.nan
                doubt = (
                    "the gradient is not that of a cross-entropy on the model's head "
                    f"(residual {misfit:.2g})"
                )
            weights[targets == UNKNOWN] = math.nan
        columns = {"targets": targets, "weights": weights, "errors": errors}
        return {**{name: column.tolist() for name, column in columns.items()}, "doubt": doubt}

    def _choose(
        self, options: Iterable[tuple[Hidden, Head]], guesses: Any
    ) -> tuple[Any, Head, float]:
        """The hidden state and head that fit a few positions best, with their residual."""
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
            self._scale, misfit = head.scale, float(decode(head, *sample).residuals.median())
        return end, head, misfit

    def _heads(self, forward: Forward, end: Hidden) -> Iterator[Head]:
        for layer, name in [end.layer] if end.layer else self._unseen_layers(forward.embedding):
            weight, bias = getattr(layer, name), getattr(layer, "bias", None)
            needs_collective = self._sparing and is_sharded(weight)
            if shape_of(weight)[1:] == end.value.shape[1:] and not needs_collective:
                weight, bias = whole(weight), whole(bias) if torch.is_tensor(bias) else None
                # Under autocast, a fused loss may multiply in either precision.
                for dtype in dict.fromkeys([forward.autocast or end.value.dtype, end.value.dtype]):
                    cast = None if bias is None else bias.to(dtype)
                    yield Head(weight.to(dtype), cast, self._scale, forward.cap)

    def _unseen_layers(self, embedding: Any) -> list[Any]:
        """A fused or functional loss takes a head's weight and never calls it. Nothing leads from
        an embedding up to its model, so that is looked for among all objects, once."""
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
    """The cells near each place where targets begin or end, and near each end of a document."""
    live = live.view(forward.tokens.shape)
    positions = torch.tensor(forward.facts.get("positions", 0)).to(live.device).expand(live.shape)
    breaks = (live[:, 1:] != live[:, :-1]) | (positions.diff() < 0)
    breaks = torch.nn.functional.pad(breaks, (_EDGE, _EDGE), value=True)
    chosen = (breaks.unfold(-1, 2 * _EDGE, 1).any(-1) & live).flatten()
    return chosen & (chosen.cumsum(0) <= _MOST_CELLS)
