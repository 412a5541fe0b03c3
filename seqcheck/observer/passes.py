"""Follows forward passes, from the modules that run until a gradient reaches them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from .distributed import place, setting, shape_of
from .forward import Forward, counts_up, is_padding, looks_up, random_state
from .heads import Reader
from .patches import Emit
from .probing import Replay, cells_to_disturb
from .text import text_of

_SMALL_MODEL = 5_000_000
"""Up to this many parameters a replay is cheap, so all of the first passes are probed."""
_PROBED_IF_SMALL = 32
_PROBED_EVERY = 16


class Passes:
    """Groups the calls of modules into forward passes, of which one is open at a time.

    Attention is probed only if `end_ids` are given. They are the tokens that may end a document.
    """

    def __init__(
        self,
        emit: Emit,
        reader: Reader,
        *,
        end_ids: Sequence[int] | None = None,
        wants_text: bool = False,
    ) -> None:
        self._emit = emit
        self._reader = reader
        self._end_ids = end_ids
        self._wants_text = wants_text
        self.count = 0
        self.running: list[Any] = []
        """The modules that have been called and have not returned, outermost first."""
        self.replay: Replay | None = None
        self._open: Forward | None = None
        self._early_positions: Any = None
        self._embedding: Any = None
        self._reached: dict[int, Forward] = {}

    def leave(self, module: Any) -> None:
        while self.running and self.running.pop() is not module:
            pass

    def note(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> Forward | None:
        """Record a module's call. Return the open pass if that module was its trunk."""
        if looks_up(module, args, output):
            self._note_lookup(module, args[0], output)
        elif forward := self._open:
            forward.note(module, args, output)
            # FSDP makes a weight whole while its module runs, and tensor parallelism does not.
            weight = module._parameters.get("weight")
            if hasattr(weight, "full_tensor") or getattr(weight, "tensor_model_parallel", False):
                forward.facts["tensor_parallel"] = place()["world"] > 1
            encloses = module in forward.enclosing or kwargs.get("inputs_embeds") is not None
            if encloses and forward.mixed and forward.trunk is None:
                _note_trunk(forward, module, kwargs)
                return forward
        return None

    def _note_lookup(self, module: Any, ids: Any, output: Any) -> None:
        """Record an embedding lookup, which gives positions or else begins a new pass."""
        forward = self._open
        same = forward is not None and module is forward.embedding
        is_tokens = same or module is self._embedding or is_padding(module, ids)
        if forward and not same and not forward.mixed:
            _note_positions(forward, module, ids)
        elif not is_tokens and counts_up(ids):
            self._early_positions = (module, ids)
        elif same or not (forward and set(forward.enclosing) & set(self.running[-1:])):
            self.close()
            if not self.count:
                self._emit({"event": "setting", **setting(ids.device)})
            self.count += 1
            self._embedding = module
            self._open = Forward(module, ids, output, list(self.running))
            self._open.facts["number"] = self.count
            if self._early_positions:
                _note_positions(self._open, *self._early_positions)
            self._early_positions = None

    def probe(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Probe attention by running the trunk again on its arguments, if this pass is due."""
        if self._end_ids is None:
            return
        small = sum(math.prod(shape_of(p)) for p in forward.trunk.parameters()) <= _SMALL_MODEL
        due = self.count % _PROBED_EVERY == 1 or (small and self.count <= _PROBED_IF_SMALL)
        replay = Replay(forward, args, kwargs)
        if due and replay.is_possible and forward.latest is not None:
            control, *probes = cells_to_disturb(forward, list(self._end_ids), thorough=small)
            # A replay may issue collectives, so ranks make equally many.
            probes = [cells for cells in probes if cells.any() or place()["world"] > 1]
            self.replay = replay
            try:
                forward.facts["probes"] = replay.run([control, *probes])
            finally:
                self.replay = None

    def close(self) -> None:
        """End the open pass, and wait for a gradient to reach it."""
        forward = self._open
        self._open = None
        if forward:
            forward.arm(lambda reached: self._reached.update({id(reached): reached}))

    def reached(self) -> list[Forward]:
        """Return the passes that a gradient has reached since the last call."""
        reached = self._reached
        self._reached = {}
        self._open = None
        return list(reached.values())

    def read(self, forward: Forward) -> dict[str, Any]:
        """Decode a pass that a gradient has reached, and return its part of the event."""
        dtype = forward.autocast or forward.ends[0].value.dtype
        with torch.no_grad(), torch.autocast(forward.tokens.device.type, enabled=False):
            decoded = self._reader.read(forward)
        for end in forward.ends:
            end.gradient = None
        if self._wants_text:
            self._wants_text = False
            with suppress(Exception):  # The text is only for show.
                forward.facts["text"] = text_of(forward)
        return {
            "tokens": forward.tokens.tolist(),
            "dtype": str(dtype).rpartition(".")[2],
            **forward.facts,
            **decoded,
        }


def _note_positions(forward: Forward, module: Any, ids: Any) -> None:
    """Take position ids from a position-embedding lookup, for models not passed `position_ids`."""
    if type(module) is torch.nn.Embedding and counts_up(ids) and ids.min() == 0 < ids.max() - 1:
        _note_field(forward, "positions", ids)


def _note_field(forward: Forward, name: str, value: Any) -> None:
    rows, columns = forward.tokens.shape
    if torch.is_tensor(value) and value.shape in ((rows, columns), (1, columns), (columns,)):
        forward.facts[name] = value.expand(rows, columns).long().tolist()


def _note_trunk(forward: Forward, trunk: Any, kwargs: dict[str, Any]) -> None:
    """Record the trunk's positions, mask and config, and whether it drew random numbers."""
    forward.trunk = trunk
    _note_field(forward, "positions", kwargs.get("position_ids"))
    _note_field(forward, "mask", kwargs.get("attention_mask"))
    config = getattr(trunk, "config", None)
    forward.cap = getattr(config, "final_logit_softcapping", None)
    now = random_state(forward.tokens.device)
    forward.facts.update(
        random=not all(map(torch.equal, now, forward.random_state)),
        model=str(getattr(config, "_name_or_path", "")),
    )
