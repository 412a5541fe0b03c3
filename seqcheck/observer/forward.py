"""One forward pass: from a lookup of tokens to the last hidden state."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from .sharding import shape_of


def looks_up(module: Any, args: tuple[Any, ...], output: Any) -> bool:
    return (
        hasattr(module, "num_embeddings")
        and bool(args)
        and torch.is_tensor(args[0])
        and torch.is_tensor(output)
        and not args[0].is_floating_point()
        and args[0].ndim in (1, 2)
        and args[0].numel() > 0
        and output.shape[:-1] == args[0].shape
    )


def counts_up(ids: Any) -> bool:
    """Whether ids are positions or token types: each is small, or one more than the last."""
    small = ids <= 2
    return bool(small[..., 0].all() and (small[..., 1:] | (ids.diff() == 1)).all())


def fits_vocabulary(size: int, embedding: Any) -> bool:
    """A head may lack a few special tokens, or be padded to a round size."""
    return bool(0.9 * embedding.num_embeddings <= size <= 1.1 * embedding.num_embeddings + 128)


def random_state(device: Any) -> list[Any]:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [torch.get_rng_state(), *on_gpu]


@dataclass
class Hidden:
    """A tensor that may be the last hidden state. Once armed, it is [positions, width]."""

    value: Any
    layer: tuple[Any, str] | None = None
    """The module that was seen to turn it into logits, and the name of its weight."""
    gradient: Any = None


class Forward:
    def __init__(self, embedding: Any, ids: Any, output: Any, enclosing: list[Any]) -> None:
        self.embedding, self.enclosing = embedding, enclosing
        self.tokens = torch.atleast_2d(ids.detach()).clone()
        self.width = output.shape[-1]
        self.random_state = random_state(ids.device)
        kind = ids.device.type
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self.cap: float | None = None
        self.facts: dict[str, Any] = {}
        """What is reported beside its targets."""
        self.latest: Any = None
        self.mixed = False
        """A layer has run, so the next enclosing module to return is the model's trunk."""
        self.trunk: Any = None
        self._headed: Hidden | None = None
        self.ends: list[Hidden] = []

    def by_position(self, tensor: Any) -> Any:
        """The tensor as [positions, features], or None if it has no entry for each token."""
        if not torch.is_tensor(tensor) or not tensor.is_floating_point() or tensor.ndim < 2:
            return None
        shape, (rows, columns) = tuple(tensor.shape[:-1]), self.tokens.shape
        if shape in ((rows, columns), (rows * columns,)):
            return tensor.detach().flatten(0, -2)
        return tensor.detach().transpose(0, 1).flatten(0, 1) if shape == (columns, rows) else None

    def _has_positions(self, tensor: Any) -> bool:
        rows, columns = self.tokens.shape
        shapes = ((rows, columns), (rows * columns,), (columns, rows))
        return torch.is_tensor(tensor) and tuple(tensor.shape[:-1]) in shapes

    def hidden_in(self, output: Any) -> Any:
        if isinstance(output, dict):
            output = output.get("last_hidden_state")
        elif isinstance(output, tuple) and output:
            output = output[0]
        return output if self._has_positions(output) and output.shape[-1] == self.width else None

    def note(self, module: Any, args: tuple[Any, ...], output: Any) -> None:
        """Takes in a module's call."""
        weight = getattr(module, "weight", None) if not module._modules else None
        if weight is not None and torch.is_tensor(weight) and len(shape_of(weight)) == 2:
            size, width = shape_of(weight)
            if fits_vocabulary(size, self.embedding) and width >= self.width / 2 and args:
                self._note_head(module, args[0])
        if not self.mixed:
            self.mixed = any(p is not None and p.ndim > 1 for p in module._parameters.values())
        hidden = self.hidden_in(output)
        if hidden is not None and hidden.requires_grad:
            self.latest = hidden

    def _note_head(self, module: Any, given: Any) -> None:
        """A head may be given a slice or a selection of the last hidden state."""
        hidden = given if self._has_positions(given) and given.requires_grad else self.latest
        if type(module.weight) is torch.Tensor:  # FSDP1 lends a view, and frees it after use.
            bias = getattr(module, "bias", None)
            bias = None if bias is None else bias.detach().clone()
            module = SimpleNamespace(weight=module.weight.detach().clone(), bias=bias)
        self._headed = None if hidden is None else Hidden(hidden, (module, "weight"))

    def arm(self, on_gradient: Callable[[Forward], None]) -> None:
        """Hooks the candidates, and lets go of the graph: no backward pass may ever come."""
        self.ends = [self._headed] if self._headed else []
        if self.latest is not None and not (self._headed and self._headed.value is self.latest):
            self.ends.append(Hidden(self.latest))
        for end in self.ends:

            def hook(gradient: Any, end: Hidden = end) -> None:
                flat = self.by_position(gradient)
                if flat is not None:
                    end.gradient = flat.clone() if end.gradient is None else end.gradient + flat
                    on_gradient(self)

            end.value.register_hook(torch.utils.hooks.unserializable_hook(hook))
            end.value = self.by_position(end.value)
        self.latest = self._headed = None
