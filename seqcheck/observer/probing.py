"""Finds which positions see which, by running the model's trunk again with some tokens disturbed.

This serves a job that is run only once. Gradients would tell the same, but cannot be taken
twice under reentrant checkpointing or FSDP.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .forward import Forward, random_state
from .ranks import local

_PLUMBING = ("torch", "deepspeed", "accelerate", "transformers", "peft")
"""The packages whose hooks a model needs in order to run."""


def with_other_ids(ids: Any, cells: Any) -> Any:
    """Return ids in which each chosen cell has a neighbouring id, which any table has too."""
    own = local(ids)
    step = torch.where(own > 0, -1, 1) * cells.to(own.device).view(own.shape)
    changed = ids.clone()
    local(changed).add_(step.to(own.dtype))
    return changed


def _cells_to_disturb(forward: Forward, end_ids: list[int]) -> list[Any]:
    """Return a mask of cells for each probe. The first is empty, and serves as a control.

    Where documents start is guessed from EOS, the attention mask and the positions. A wrong guess
    makes a probe tell less, but never anything false.
    """
    tokens = forward.tokens.cpu()
    ends = torch.isin(tokens, torch.tensor(end_ids, dtype=tokens.dtype))
    shown = torch.tensor(forward.facts.get("mask", 1)).expand(tokens.shape) != 0
    positions = torch.tensor(forward.facts.get("positions", 0)).expand(tokens.shape)
    starts = torch.zeros_like(ends)
    starts[:, 1:] = (ends[:, :-1] & ~ends[:, 1:]) | (~shown[:, :-1] & shown[:, 1:])
    starts[:, 1:] |= (positions.diff() < 0) & shown[:, 1:]
    segment = starts.cumsum(-1)
    first = (~ends & shown).cumsum(-1).eq(1) & ~ends & shown
    inside = shown & (segment == (segment * first).sum(-1, keepdim=True))
    inside[:, 1:] &= ~ends[:, :-1] | ~ends[:, 1:]
    # From the first document's last token on, which tests causality.
    future = inside.flip(-1).cumsum(-1).flip(-1) - inside.long() == 0
    # Every second document, or else one early token, which all of its document must see.
    others = (segment % 2 == 0) & (segment < segment[:, -1:])
    early = first & (segment[:, -1:] == 0)
    return [torch.zeros_like(ends), future, others | early]


class Replay:
    """Runs a pass's trunk again. Meanwhile the observer shows it every module's call."""

    def __init__(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._forward = forward
        self._args = args
        self._kwargs = kwargs
        self._cells: Any = None
        self._latest: Any = None

    @property
    def is_possible(self) -> bool:
        """False if the trunk was passed a cache, which a replay would write to again."""
        forward = self._forward
        given = (*self._args, *self._kwargs.values())
        is_whole = forward.latest is not None and forward.has_positions(forward.latest)
        return is_whole and not any("Cache" in type(value).__name__ for value in given)

    def before(self, module: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Return the embedding's arguments, disturbed."""
        is_lookup = module is self._forward.embedding and args[0].numel() == self._cells.numel()
        return (with_other_ids(args[0], self._cells), *args[1:]) if is_lookup else None

    def after(self, output: Any) -> None:
        hidden = self._forward.hidden_in(output)
        self._latest = self._latest if hidden is None else hidden

    def _disturbed(self, embedded: Any) -> Any:
        noise = torch.randn(embedded.shape, generator=torch.Generator().manual_seed(0))
        noise *= self._cells.view(*embedded.shape[:-1], 1)
        return embedded + noise.to(embedded) * 2 * embedded.std()

    def _by_cell(self, hidden: Any) -> Any:
        hidden = local(hidden)
        is_transposed = hidden.ndim == 3 and hidden.shape[:2] != self._forward.tokens.shape
        return (hidden.transpose(0, 1) if is_transposed else hidden).flatten(0, -2).float()

    def run(self, end_ids: list[int]) -> list[dict[str, Any]]:
        """Return, for each probe, the `cells` that it disturbed and how far each one `moved`."""
        forward = self._forward
        control, *probes = _cells_to_disturb(forward, end_ids)
        # The model may communicate, so ranks make equally many replays.
        probes = [cells for cells in probes if cells.any() or forward.world > 1]
        found = []
        real = self._by_cell(forward.latest)
        with torch.no_grad(), _undone(forward.trunk, real.device):
            for self._cells in (control, *probes):
                kwargs = dict(self._kwargs)
                if kwargs.get("inputs_embeds") is not None:
                    kwargs["inputs_embeds"] = self._disturbed(kwargs["inputs_embeds"])
                _set_random_state(forward.random_state, real.device)
                self.after(forward.trunk.forward(*self._args, **kwargs))
                moved = (self._by_cell(self._latest) - real).norm(dim=-1) / real.norm(dim=-1)
                found.append({"cells": self._cells.flatten().tolist(), "moved": moved.tolist()})
        return found


def _set_random_state(state: list[Any], device: Any) -> None:
    torch.set_rng_state(state[0])
    for on_gpu in state[1:]:
        torch.cuda.set_rng_state(on_gpu, device)


@contextmanager
def _undone(trunk: Any, device: Any) -> Iterator[None]:
    """Hide a replay from the user's hooks, and afterwards undo what it has left in the modules.

    That may be an auxiliary loss in an attribute, or running statistics in a buffer.
    """
    state = random_state(device)
    modules = list(trunk.modules())
    attributes = [(module.__dict__, dict(vars(module))) for module in modules]
    lists = [(v, list(v)) for _, kept in attributes for v in kept.values() if type(v) is list]
    buffers = [(module._buffers, dict(module._buffers)) for module in modules]
    for module in modules:
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.numel() < 1 << 16:
                module._buffers[name] = buffer.clone()
        for name in ("_forward_hooks", "_forward_pre_hooks"):
            hooks = getattr(module, name)
            needed = ((key, hook) for key, hook in hooks.items() if _is_plumbing(hook))
            vars(module)[name] = type(hooks)(needed)
    try:
        yield
    finally:
        _set_random_state(state, device)
        for held, before in (*attributes, *buffers):
            held.clear()
            held.update(before)
        for items, earlier in lists:
            items[:] = earlier


def _is_plumbing(hook: Any) -> bool:
    home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return home.partition(".")[0] in _PLUMBING
