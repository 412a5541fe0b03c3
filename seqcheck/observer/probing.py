"""Finds which positions see which, by running the model's trunk again with some tokens disturbed.

Gradients would tell the same, but cannot be taken twice under reentrant checkpointing or FSDP.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .forward import Forward, random_state

_PLUMBING = ("torch", "deepspeed", "accelerate", "transformers", "peft")
"""The packages whose hooks a model needs in order to run."""


def cells_to_disturb(forward: Forward, end_ids: list[int], thorough: bool) -> list[Any]:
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
    first = _first(~ends & shown)
    # To test causality, disturb all the cells after the first document's last token.
    inside = shown & (segment == (segment * first).sum(-1, keepdim=True))
    inside[:, 1:] &= ~ends[:, :-1] | ~ends[:, 1:]
    future = inside.flip(-1).cumsum(-1).flip(-1) - inside.long() == 0
    last = segment[:, -1:]
    probes = [torch.zeros_like(ends), future, (segment < 1) & (last >= 1)]
    if thorough:
        probes += [_first(~ends) & (positions <= 2), (segment < last) & (last >= 2)]
        # A template may end the prompt with EOS too, and then no trained token comes before it.
        probes.append(_first((~ends & shown & (last >= 1) & (segment >= 1)).flip(-1)).flip(-1))
    return probes


def _first(flags: Any) -> Any:
    return flags.cumsum(-1).eq(1) & flags


class Replay:
    """Runs a pass's trunk again. Meanwhile the observer gives every module's output to `note`."""

    def __init__(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._forward = forward
        self._args = args
        self._kwargs = kwargs
        self._cells: Any = None
        self._latest: Any = None

    @property
    def is_possible(self) -> bool:
        """False if the trunk was passed a cache, which a replay would write to again."""
        given = (*self._args, *self._kwargs.values())
        return not any("Cache" in type(value).__name__ for value in given)

    def note(self, module: Any, output: Any) -> Any:
        """Return the embedding's output, disturbed. Keep any other module's hidden state."""
        if module is self._forward.embedding:
            return self._disturbed(output)
        hidden = self._forward.hidden_in(output)
        self._latest = self._latest if hidden is None else hidden
        return None

    def _disturbed(self, embedded: Any) -> Any:
        noise = torch.randn(embedded.shape, generator=torch.Generator().manual_seed(0))
        noise *= self._cells.view(*embedded.shape[:-1], 1)
        return embedded + noise.to(embedded) * 2 * embedded.std()

    def run(self, probes: list[Any]) -> list[dict[str, Any]]:
        """Return, for each probe, the `cells` that it disturbed and how far each one `moved`."""
        forward = self._forward
        found = []
        real = forward.by_position(forward.latest).float()
        with torch.no_grad(), _undone(forward.trunk, real.device):
            for self._cells in probes:
                kwargs = dict(self._kwargs)
                if kwargs.get("inputs_embeds") is not None:
                    kwargs["inputs_embeds"] = self._disturbed(kwargs["inputs_embeds"])
                _set_random_state(forward.random_state, real.device)
                self.note(forward.trunk, forward.trunk.forward(*self._args, **kwargs))
                moved = (forward.by_position(self._latest) - real).norm(dim=-1) / real.norm(dim=-1)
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
