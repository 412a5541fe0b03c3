"""Keeps a small job's first steps, and repeats them with one thing changed.

A *recording* saves the optimizers' tensors and gradients. A *rerun* puts those tensors back after
each step, so that it stays level with the recording whatever it changes: some tokens, the size of
the loss, or the weights by a little.
"""

from __future__ import annotations

import glob
import os
import zlib
from collections.abc import Callable
from typing import Any

import torch

from .optimized import Optimized
from .probing import with_other_ids
from .ranks import checksum, local

_MOST_STEPS = 8
_FEWEST_STEPS = 3
_MOST_ELEMENTS = 24_000_000
"""Past the fewest steps, a recording ends once it has saved this many elements."""
_LEAST_SIZE = 0.02
_FROM_ZERO = 0.2
"""The size that is assumed for a tensor that starts at zero, as an adapter's does. In half
precision, the effect of a smaller move is rounded away as it is added to the layer's output."""


class Experiment:
    """The hooks through which an experiment acts. This one does nothing."""

    is_recording = False
    """Whether the current step is one that reruns will be compared on."""
    wants_gradients = False
    """Whether `note_gradients` needs all of their elements."""

    def before_model(self, step: int, model: Any) -> None:
        """Prepare for a forward pass of a step."""

    def ids_for(self, lookup: str, ids: Any) -> Any:
        """Return other ids for a named lookup, or None."""

    def loss_factor(self) -> float:
        return 1.0

    def after_optimizer(self, step: int, tensors: list[Optimized]) -> None:
        """Act on the tensors that an optimizer has just changed."""

    def note_gradients(self, step: int, gradients: dict[Optimized, Any]) -> dict[str, Any]:
        """Return more entries for the event of an optimizer's call."""
        return {}

    def after_event(self, event: dict[str, Any]) -> None:
        """Act once an optimizer's call has been emitted."""


class RecordedRun(Experiment):
    """Saves to files whose paths start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.is_recording = self.wants_gradients = True
        self._calls = 0
        self._elements = 0
        self._step = 0

    def before_model(self, step: int, model: Any) -> None:
        if step > self._step:
            self._step = step
            has_room = step <= _FEWEST_STEPS or self._elements < _MOST_ELEMENTS
            self.is_recording = self.wants_gradients = step <= _MOST_STEPS and has_room
        buffers = _buffers(model) if self.is_recording else []
        path = _buffers_path(self._prefix, step, buffers)
        if buffers and not os.path.exists(path):
            torch.save([each.cpu().clone() for each in buffers], path)

    def note_gradients(self, step: int, gradients: dict[Optimized, Any]) -> dict[str, Any]:
        if not self.is_recording:
            return {}
        self._calls += 1
        self._elements += sum(map(len, gradients.values()))
        saved = {e.number: (e.values.cpu().clone(), g.cpu()) for e, g in gradients.items()}
        torch.save(saved, f"{self._prefix}.{step}.{self._calls}.pt")
        parts = [
            [name, int(checksum(saved[each.number][0].flatten()[start:stop].float()))]
            for each in gradients
            for name, start, stop in each.stretches()
        ]
        return {"recorded": parts, "call": self._calls}


class Rerun(Experiment):
    """Follows a plan, which `seqcheck.command.reruns` writes. `on_done` is called at its end."""

    def __init__(self, plan: dict[str, Any], on_done: Callable[[], None]) -> None:
        self._plan = plan
        self._prefix = plan["recording"]
        self._on_done = on_done
        self.is_recording = self.wants_gradients = True
        self._saved: dict[int, dict[int, Any]] = {}
        self._moves: dict[tuple[int, int], Any] = {}
        self._restored: set[str] = set()
        self._calls = 0

    def _recorded(self, step: int) -> dict[int, Any]:
        """Return each tensor's values after a step of the recording, and its gradient in it."""
        if step not in self._saved:
            self._saved.pop(step - 3, None)
            files = glob.glob(f"{glob.escape(self._prefix)}.{step}.*.pt")
            self._saved[step] = {k: v for file in files for k, v in torch.load(file).items()}
        return self._saved[step]

    def before_model(self, step: int, model: Any) -> None:
        self.is_recording = self.wants_gradients = step <= self._plan["recorded_steps"]
        if step > self._plan["steps"]:
            self._on_done()
        buffers = _buffers(model)
        path = _buffers_path(self._prefix, step, buffers)
        if path not in self._restored and os.path.exists(path):
            self._restored.add(path)
            for buffer, saved in zip(buffers, torch.load(path)):
                if not torch.equal(buffer.cpu(), saved):
                    buffer.copy_(saved)

    def ids_for(self, lookup: str, ids: Any) -> Any:
        chosen = self._plan["disturbed"].get(lookup)
        size = local(ids).numel()
        if not chosen or max(chosen) >= size:
            return None
        cells = torch.zeros(size, dtype=torch.bool)
        cells[chosen] = True
        return with_other_ids(ids, cells)

    def loss_factor(self) -> float:
        return float(self._plan["loss_factor"])

    def after_optimizer(self, step: int, tensors: list[Optimized]) -> None:
        for each in tensors:
            if each.number in self._recorded(step):
                values, _ = self._recorded(step)[each.number]
                move = self._move(step + 1, each)
                if self._plan["moves_weights"] and move is not None:
                    values = (values.float() + move.view(values.shape)).to(values.dtype)
                each.values.copy_(values)

    def _move(self, step: int, each: Optimized) -> Any:
        """Return how far to move each element of a tensor before a step, or None."""
        nudge = self._plan["nudges"].get(str(step))
        key = (step, each.number)
        if nudge and key not in self._moves:
            before = self._recorded(step - 1).get(each.number)
            now = self._recorded(step).get(each.number)
            if before and now:
                self._moves[key] = _move(before[0].flatten(), now[1], each.stretches(), nudge)
        return self._moves.get(key)

    def note_gradients(self, step: int, gradients: dict[Optimized, Any]) -> dict[str, Any]:
        """Return the change in the loss that each moved part's gradient promises, in both runs."""
        self._calls += 1
        promises = []
        recorded = gradients if self.is_recording else {}
        for each, gradient in recorded.items():
            move = self._move(step, each)
            self._moves.pop((step, each.number), None)
            if move is None:
                continue
            for _, start, stop in each.stretches():
                part = move[start:stop].double()
                values = self._recorded(step - 1)[each.number][0].flatten()[start:stop]
                first = self._recorded(step)[each.number][1][start:stop]
                if part.any():
                    both = [float(g.cpu().double() @ part) for g in (first, gradient[start:stop])]
                    size = float(first.double().norm())
                    promises.append([int(checksum(values.float())), size, *both])
        return {"promises": promises, "call": self._calls}

    def after_event(self, event: dict[str, Any]) -> None:
        if event["call"] == self._plan["last_call"]:
            self._on_done()


def _buffers(model: Any) -> list[Any]:
    """Return the small buffers, which training may change: a router's bias, or running means."""
    buffers = map(local, torch.nn.Module.buffers(model))
    return [each for each in buffers if 0 < each.numel() < 1 << 14 and not each.is_meta]


def _buffers_path(prefix: str, step: int, buffers: list[Any]) -> str:
    shapes = zlib.crc32(str([tuple(each.shape) for each in buffers]).encode())
    return f"{prefix}-buffers.{step}.{shapes}.pt"


def _move(
    values: Any, gradient: Any, stretches: list[tuple[str, int, int]], nudge: dict[str, Any]
) -> Any:
    """Return a move down the gradient, by which each named part promises about the same fall.

    It depends only on the part's values and gradient, so that replicas move alike. It is exact in
    the precision that the model computes in.
    """
    move = torch.zeros(len(values))
    dtype = getattr(torch, nudge["dtype"])
    for name, start, stop in stretches:
        part = values[start:stop].float()
        slope = gradient[start:stop]
        if name not in nudge["names"] or not len(part) or not slope.isfinite().all():
            continue
        seed = (int(checksum(part)) + nudge["seed"]) % (1 << 31)
        generator = torch.Generator().manual_seed(seed)
        chance = torch.rand(len(part), generator=generator)
        # An element with no gradient promises nothing, and the loss must bear that out too.
        direction = -slope.sign().where(slope != 0, (chance - 0.5).sign())
        size = float(part.square().mean().sqrt())
        longest = nudge["longest"] * (
            _FROM_ZERO if size < _LEAST_SIZE / 4 else max(size, _LEAST_SIZE)
        )
        fall = nudge["fall"] * (0.5 + float(chance[0]))
        length = min(abs(fall) / max(float(slope.abs().sum()), 1e-30), longest)
        length = length if slope.any() else longest / 10
        used = part.to(dtype).float()
        spacing = torch.finfo(dtype).eps * used.abs().clamp(min=1e-30).log2().floor().exp2()
        dither = spacing * (torch.rand(len(part), generator=generator) - 0.5)
        moved = used + direction * (length if fall > 0 else -length) + dither
        move[start:stop] = moved.to(dtype).float() - used
    return move
