"""Follows forward passes, from the modules that run until a gradient reaches them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from . import stage_signatures
from .forward import (
    Forward,
    counts_up,
    first_tensor,
    is_lookup,
    is_padding,
    matrix_of,
    random_state,
    rows_of,
)
from .heads import Heads
from .patches import Emit
from .ranks import fingerprints, local, place, setting

_FURTHEST_SHIFT = 4
"""Multi-token prediction looks the same tokens up again, up to this many places on."""


class _Thread(threading.local):
    """What one thread is running. `DataParallel` runs each replica in a thread of its own."""

    def __init__(self) -> None:
        self.running: list[Any] = []
        self.open: Forward | None = None


class Passes:
    """Groups the calls of modules into forward passes, of which each thread has one open.

    `text_of` gives the text of the first pass's tokens.
    """

    def __init__(
        self, emit: Emit, heads: Heads, text_of: Callable[[Forward], Any] | None = None
    ) -> None:
        self._emit = emit
        self.heads = heads
        self._text_of = text_of
        self.count = 0
        self.thread = _Thread()
        self._open: list[Forward] = []
        self._last: Forward | None = None
        self._early_positions: Any = None
        self._embedding: Any = None
        self._reached: dict[int, Forward] = {}
        heads.on_gradient = self._note_reached

    @property
    def current(self) -> Forward | None:
        return self.thread.open if self.thread.open in self._open else None

    def enter(self, module: Any, args: tuple[Any, ...]) -> None:
        """Record that a module is called, which begins a pass if it is given a stage's input."""
        running = self.thread.running
        forward = self.current
        is_inside = forward is not None and forward.facts.get("is_running")
        if not is_inside and torch.is_grad_enabled() and place()["world"] > 1:
            inlet = stage_signatures.inlet_of(args)
            is_new = inlet is not None and not (forward and inlet is forward.start)
            # A chunked loss gives the head detached pieces of the latest pass's hidden state.
            is_piece = self._last and self._last.mixed and not running and not module._modules
            if is_new and not (is_piece and matrix_of(module, {}) is not None):
                takes = stage_signatures.signatures([inlet, args])
                self._begin(inlet, None, None).facts["takes"] = takes
        running.append(module)

    def leave(self, module: Any) -> None:
        running = self.thread.running
        while running and running.pop() is not module:
            pass

    def note(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> Forward | None:
        """Record a module's call. Return the open pass if that module was its trunk."""
        given = first_tensor(output)
        if given is not None and is_lookup(module, args):
            self._note_lookup(module, local(args[0]), given)
        elif forward := self.current or self._last:
            is_head = self.heads.note(forward, module, args, kwargs, output)
            if forward is self.current and not is_head:
                forward.note(module, output)
        if not (forward := self.current):
            return None
        if module in forward.enclosing:
            _note_whole_ids(forward, args[0] if args else kwargs.get("input_ids"))
        forward.facts["is_running"] = bool(self.thread.running)
        if not self.thread.running and forward.world > 1:
            _note_output(forward, output)
        encloses = module in forward.enclosing or kwargs.get("inputs_embeds") is not None
        if encloses and forward.mixed and forward.trunk is None and forward.tokens is not None:
            _note_trunk(forward, module, kwargs)
            return forward
        return None

    def note_without_gradient(self, module: Any) -> None:
        """Reentrant checkpointing runs a pass's layers with no gradient."""
        forward = self.current
        if forward and forward.facts.get("is_running"):
            forward.note(module, None)

    def _note_lookup(self, module: Any, ids: Any, output: Any) -> None:
        """Record an embedding lookup, which gives positions or else begins a new pass."""
        forward = self.current
        same = forward is not None and module is forward.embedding
        is_tokens = same or module is self._embedding or is_padding(module, ids)
        if forward and forward.facts.get("is_running") and forward.tokens is None:
            return  # A later stage looks tokens up only to predict further ahead.
        if forward and same and forward.mixed and _is_shifted(ids, forward.tokens):
            return
        if forward and forward.tokens is not None and not same and not forward.mixed:
            _note_positions(forward, module, ids)
        elif not is_tokens and counts_up(ids):
            self._early_positions = (module, ids)
        elif same or not (forward and _is_inside(forward, self.thread.running)):
            self._embedding = module
            forward = self._begin(output, module, ids)
            if self._early_positions:
                _note_positions(forward, *self._early_positions)
            self._early_positions = None

    def _begin(self, start: Any, embedding: Any, ids: Any) -> Forward:
        if forward := self.current:
            self._close(forward)
        if not self.count:
            self._emit({"event": "setting", **place(), **setting(start.device)})
        number = self.count = self.count + 1  # Another thread may soon count on.
        running = self.thread.running
        forward = Forward(start, list(running), embedding, ids)
        forward.facts.update(number=number, is_running=bool(running), table=id(embedding))
        if running and not (embedding or running[-1]).training:
            forward.facts["dropout_is_off"] = any(map(_has_dropout, running[0].modules()))
        self._open.append(forward)
        self.thread.open = self._last = forward
        return forward

    def close(self) -> None:
        """End the open passes, and wait for a gradient to reach them."""
        for forward in self._open.copy():
            self._close(forward)

    def _close(self, forward: Forward) -> None:
        self._open.remove(forward)
        forward.arm(self._note_reached)

    def _note_reached(self, forward: Forward) -> None:
        self._reached[id(forward)] = forward

    def reached(self) -> list[Forward]:
        """Return the passes that a gradient has reached since the last call."""
        reached = self._reached
        self._reached = {}
        return list(reached.values())

    def read(self, forward: Forward) -> dict[str, Any]:
        """Decode a pass that a gradient has reached, and return its part of the event."""
        with torch.no_grad(), torch.autocast(forward.device.type, enabled=False):
            readings = self.heads.read(forward)
        for end in forward.ends:
            end.gradient = None
        if self._text_of and forward.tokens is not None:
            with suppress(Exception):  # The text is only for show.
                forward.facts["text"] = self._text_of(forward)
            self._text_of = None
        return {
            "tokens": None if forward.tokens is None else forward.tokens.tolist(),
            "dtype": str(forward.autocast or forward.dtype).rpartition(".")[2],
            **forward.facts,
            "readings": readings,
        }


def _is_inside(forward: Forward, running: list[Any]) -> bool:
    """True if the running modules are at work on the pass, as its model's vision tower is."""
    enclosing = forward.enclosing
    return bool(enclosing and running) and (running[-1] in enclosing or enclosing[-1] in running)


def _is_shifted(ids: Any, tokens: Any) -> bool:
    """True if ids are the pass's own tokens, a few places on."""
    ids = torch.atleast_2d(ids)
    for shift in range(1, _FURTHEST_SHIFT + 1):
        width = min(ids.shape[1], tokens.shape[1] - shift)
        if len(ids) == len(tokens) and width > 2 and ids.shape[1] + shift >= tokens.shape[1]:
            later = tokens[:, shift : shift + width]
            tells = later != tokens[:, :width]
            if tells.any() and (ids[:, :width] == later)[tells].float().mean() > 0.7:
                return True
    return False


def _has_dropout(module: Any) -> bool:
    rates = (v for k, v in vars(module).items() if k == "p" or "dropout" in k or "pdrop" in k)
    return not module.training and any(type(rate) is float and 0 < rate < 1 for rate in rates)


def _note_whole_ids(forward: Forward, given: Any) -> None:
    """Take an enclosing module's input as the tokens, if the table is a slice of the vocabulary.

    Such a table is given ids less its offset, and some filler in place of those that it lacks.
    """
    ids = forward.tokens
    if ids is None or forward.world == 1 or forward.facts.get("has_whole_ids"):
        return
    if not torch.is_tensor(given) or given.dtype != ids.dtype or given.numel() != ids.numel():
        return
    size = rows_of(forward.embedding)
    whole = local(given).reshape(ids.shape)
    own = (ids > 0) & (ids < size - 1)
    offset = int((whole - ids)[own][0]) if own.any() else 0
    held = (whole >= offset) & (whole < offset + size) & own.any()
    if offset >= 0 and whole.min() >= 0 and ((whole - ids)[held] == offset).all():
        forward.facts["has_whole_ids"] = not torch.equal(whole, ids)
        forward.tokens = whole.clone()


def _note_output(forward: Forward, output: Any) -> None:
    """Record what the pass has given so far, which a later stage or a chunked loss may take."""
    given = [
        each for each in stage_signatures.activations(output) if each.shape[-1] == forward.width
    ]
    latest = [] if forward.latest is None else [forward.latest]
    forward.facts["gives"] = stage_signatures.signatures([*given, *latest])
    forward.facts["communicates"] = forward.communicated
    for hidden in latest:
        rows = fingerprints(hidden).view(local(hidden).shape[:-1])
        forward.facts["rows"] = rows.tolist()


def _note_positions(forward: Forward, module: Any, ids: Any) -> None:
    """Take position ids from a position-embedding lookup, for models not passed `position_ids`."""
    if type(module) is torch.nn.Embedding and counts_up(ids) and ids.min() == 0 < ids.max() - 1:
        _note_field(forward, "positions", ids)


def _note_field(forward: Forward, name: str, value: Any) -> None:
    rows, columns = forward.tokens.shape
    if torch.is_tensor(value) and value.shape in ((rows, columns), (1, columns), (columns,)):
        forward.facts[name] = local(value).expand(rows, columns).long().tolist()


def _note_trunk(forward: Forward, trunk: Any, kwargs: dict[str, Any]) -> None:
    """Record the trunk's positions, mask and config, and whether it drew random numbers."""
    forward.trunk = trunk
    _note_field(forward, "positions", kwargs.get("position_ids"))
    _note_field(forward, "mask", kwargs.get("attention_mask"))
    config = getattr(trunk, "config", None)
    forward.cap = getattr(config, "final_logit_softcapping", None)
    now = random_state(forward.device)
    forward.facts.update(
        random=not all(map(torch.equal, now, forward.random_state)),
        window=_window_in(config),
    )


def _window_in(config: Any) -> int | None:
    """Return the fewest tokens, its own among them, that a config lets a position see."""
    names = ("sliding_window", "window_size", "attention_window")
    values = [getattr(config, name, None) for name in names]
    sizes = [each[0] if isinstance(each, (tuple, list)) and each else each for each in values]
    if type(getattr(config, "attention_chunk_size", None)) is int:
        sizes.append(1)  # The first position of a chunk sees only itself.
    return min((size for size in sizes if type(size) is int and size > 0), default=None)
