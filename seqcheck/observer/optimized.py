"""Finds a model's parameters in the tensors that an optimizer steps.

Such a tensor may be a parameter, a shard of one, a master copy, or many of these end to end.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .parameters import WINDOW, Followed
from .ranks import local

_MOST_SEARCHED = 1 << 25
"""The most elements that a rank searches by value."""
_CHUNK = 1 << 20


class ParameterPiece(NamedTuple):
    """A stretch of an optimizer's tensor that belongs to one parameter."""

    parameter: Followed
    start: int
    samples: Any
    """Which elements of the parameter's sample lie in it."""
    places: Any
    """Where they lie in the tensor."""


@dataclass(eq=False)
class Optimized:
    """One tensor that is stepped, with the pieces of parameters that were found in it."""

    tensor: Any
    number: int
    is_a_parameter: bool
    pieces: list[ParameterPiece] = field(default_factory=list)
    unclipping: Any = 1.0
    """The factors that undo the clipping since the last backward pass."""

    @property
    def values(self) -> Any:
        return local(self.tensor)

    def sample(self) -> Any:
        """Return the samples of its values. None while FSDP or ZeRO has freed them."""
        values = self.values.reshape(-1)
        if not values.numel() or not values.untyped_storage().nbytes():
            return None
        return values[self._places.to(values.device)].float()

    def gradient(self, *, whole: bool) -> Any:
        """Return a flat copy of the gradient, or of its samples. None if there is none."""
        gradient = self.tensor.grad
        if gradient is None:
            gradient = getattr(self.tensor, "decoupled_grad", None)
        if gradient is None and not self.is_a_parameter:
            return None
        values = self.values
        flat = values.new_zeros(()).expand(values.numel()) if gradient is None else local(gradient)
        flat = flat.reshape(-1)
        if len(flat) != values.numel():
            return None
        return (flat if whole else flat[self._places.to(flat.device)]).to(torch.float32, copy=True)

    @property
    def _places(self) -> Any:
        return torch.cat([torch.zeros(0, dtype=torch.long), *(p.places for p in self.pieces)])

    def add_samples(self, found: dict[str, Any], gradient: Any, *, whole: bool) -> None:
        """Add the samples in what `gradient` returned. Those that no rank holds stay NaN."""
        values = (gradient[self._places.to(gradient.device)] if whole else gradient).cpu()
        values = values.nan_to_num(torch.inf, torch.inf, -torch.inf)
        for piece, part in zip(self.pieces, values.split([len(p.places) for p in self.pieces])):
            if len(part):
                blank = torch.full((len(piece.parameter.index),), torch.nan)
                found.setdefault(piece.parameter.name, blank)[piece.samples] = part

    def stretches(self) -> list[tuple[str, int, int]]:
        """Return the name, start and stop of each of its parts, which together cover it."""
        size = self.values.numel()
        if not self.pieces:
            return [(f"tensor {self.number} of the optimizer", 0, size)]
        pieces = sorted(self.pieces, key=lambda piece: piece.start)
        starts = [0, *(piece.start for piece in pieces[1:])]
        stops = [*starts[1:], size]
        return list(zip((piece.parameter.name for piece in pieces), starts, stops))


class Finder:
    """Gives each tensor of an optimizer its `Optimized`, which is looked into only once."""

    def __init__(self, followed: dict[int, Followed]) -> None:
        self._followed = followed
        self._known: dict[int, Optimized] = {}
        self._searched = 0

    def of(self, tensors: Iterable[Any]) -> list[Optimized]:
        tensors = [
            tensor for tensor in tensors if tensor.is_floating_point() and local(tensor).numel()
        ]
        new = [tensor for tensor in tensors if id(tensor) not in self._known]
        for tensor in new:
            is_own = id(tensor) in self._followed
            self._known[id(tensor)] = Optimized(tensor, len(self._known), is_own)
        if new:
            self._look_into([self._known[id(tensor)] for tensor in new])
        return [self._known[id(tensor)] for tensor in tensors]

    @property
    def known(self) -> list[Optimized]:
        return list(self._known.values())

    def _look_into(self, new: list[Optimized]) -> None:
        by_storage: dict[int, list[Optimized]] = {}
        for each in new:
            by_storage.setdefault(each.values.untyped_storage().data_ptr(), []).append(each)
        for parameter in self._followed.values():
            view, first = _declared_place(parameter)
            for each in by_storage.get(view.untyped_storage().data_ptr(), ()):
                start = view.storage_offset() - each.values.storage_offset()
                if view.numel() and 0 <= start <= each.values.numel() - view.numel():
                    each.pieces.append(_piece(parameter, each, start, view.numel(), first))
        for each in new:
            has_samples = any(len(piece.places) for piece in each.pieces)
            is_unsampled = each.pieces and not any(p.parameter.is_sampled for p in each.pieces)
            if not has_samples and not is_unsampled and each.tensor.grad is not None:
                self._search(each)

    def _search(self, each: Optimized) -> None:
        """Find the runs of the parameters' samples in a tensor, by their values."""
        own = [piece.parameter for piece in each.pieces]
        wanted = own or [p for p in self._followed.values() if p.is_sampled]
        flat = each.values.reshape(-1)[: max(_MOST_SEARCHED - self._searched, WINDOW)]
        self._searched += len(flat)
        found: dict[Followed, list[tuple[int, int]]] = {}
        for dtype, runs in _runs(wanted).items():
            keys = torch.tensor(list(runs), device=flat.device)
            for start in range(0, len(flat) - WINDOW + 1, _CHUNK):
                here = _keys(flat[start : start + _CHUNK + WINDOW - 1].to(dtype))
                for at in torch.isin(here, keys).nonzero()[:, 0].tolist():
                    parameter, sample = runs[int(here[at])]
                    found.setdefault(parameter, []).append((sample, start + at))
        pieces = []
        end = 0
        run = torch.arange(WINDOW)
        for parameter, hits in sorted(found.items(), key=lambda item: item[1][0][1]):
            samples, places = torch.tensor(hits).T
            start = max(int(places[0] - parameter.index[samples[0]]), end)
            end = int(places[-1]) + WINDOW
            spread = [(column[:, None] + run).flatten() for column in (samples, places)]
            pieces.append(ParameterPiece(parameter, start, *spread))
        each.pieces = pieces or each.pieces


def _declared_place(each: Followed) -> tuple[Any, int]:
    """Return the tensor in which a parameter is stepped, and the element that it starts with.

    Values cannot tell this of a parameter that starts as a constant, as LoRA's B does.
    """
    parameter = each.parameter
    if fragment := getattr(parameter, "_hp_mapping", None):  # ZeRO 1 and 2.
        return fragment.hp_fragment, fragment.lp_fragment_address.start
    if zero := getattr(parameter, "_z3_optimizer", None):
        group, offset, size = zero.grad_position[zero.get_param_id(parameter)]
        rank = torch.distributed.get_rank(parameter.ds_process_group)
        flat = zero.fp32_partitioned_groups_flat[group]
        return flat[offset : offset + size], rank * size
    stored = getattr(parameter, "main_param", None)
    stored = each.stored if stored is None else local(stored)
    if stored.numel() == each.size:
        return stored, 0
    if hasattr(parameter, "placements") and stored.numel():  # FSDP2 cuts the first axis.
        mesh = parameter.device_mesh
        axis = next(n for n, how in enumerate(parameter.placements) if not how.is_replicate())
        row = stored[0].numel()
        rows = -(-each.size // row // mesh.size(axis))
        return stored, mesh.get_coordinate()[axis] * rows * row
    return stored, each.size


def _piece(
    parameter: Followed, each: Optimized, start: int, size: int, first: int
) -> ParameterPiece:
    """Return a declared piece. It has no samples unless their values bear it out."""
    none = torch.zeros(0, dtype=torch.long)
    if not parameter.is_sampled or parameter.index is None:
        return ParameterPiece(parameter, start, none, none)
    index = parameter.index.cpu()
    samples = ((index >= first) & (index < first + size)).nonzero()[:, 0]
    places = index[samples] - first + start
    values = each.values.reshape(-1)[places.to(each.values.device)]
    is_right = torch.equal(values.to(parameter.values.dtype).cpu(), parameter.values.cpu()[samples])
    is_itself = each.tensor is parameter.parameter and size == parameter.size
    return ParameterPiece(
        parameter, start, *((samples, places) if is_right or is_itself else (none, none))
    )


def _keys(flat: Any) -> Any:
    """Return a hash of each run of neighbouring values."""
    bits = flat.float().view(torch.int32).long()
    count = len(bits) - WINDOW + 1
    keys = bits[:count]
    for offset in range(1, WINDOW):
        keys = (keys ^ keys >> 29) * 1000003 + bits[offset : offset + count]
    return keys


def _runs(parameters: list[Followed]) -> dict[Any, dict[int, tuple[Followed, int]]]:
    """Return, by dtype and hash, each run of the parameters' samples that is like no other."""
    runs = []
    for each in parameters:
        if each.values is not None and len(each.values) >= WINDOW:
            keys = _keys(each.values)[::WINDOW].tolist()
            for number, (key, run) in enumerate(zip(keys, each.values.split(WINDOW))):
                if len(set(run.tolist())) > WINDOW // 2:
                    runs.append((run.dtype, key, each, number * WINDOW))
    counts = Counter(key for _, key, _, _ in runs)
    found: dict[Any, dict[int, tuple[Followed, int]]] = {}
    for dtype, key, each, sample in runs:
        if counts[key] == 1:
            found.setdefault(dtype, {})[key] = (each, sample)
    return found
