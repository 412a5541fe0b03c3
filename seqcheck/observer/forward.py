"""One forward pass: from the lookup of its token embeddings to the last hidden state."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from .distributed import shape_of


def looks_up(module: Any, args: tuple[Any, ...], output: Any) -> bool:
    """True if this call of a module is a lookup of ids in an embedding table."""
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
    """True if ids look like positions or token types: each is small, or follows the one before."""
    small = ids <= 2
    return bool(small[..., 0].all() and (small[..., 1:] | (ids.diff() == 1)).all())


def is_padding(module: Any, ids: Any) -> bool:
    """True if a table too large for token types is given one id throughout, as a CP shard may."""
    return bool(module.num_embeddings > 16 and ids.shape[-1] > 1 and ids.min() == ids.max())


def fits_vocabulary(size: int, embedding: Any) -> bool:
    """True if a weight with this many rows could be the head that goes with the embedding.

    A head may lack a few special tokens, or be padded to a round size.
    """
    return bool(0.9 * embedding.num_embeddings <= size <= 1.1 * embedding.num_embeddings + 128)


def random_state(device: Any) -> list[Any]:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [torch.get_rng_state(), *on_gpu]


@dataclass
class Hidden:
    """A tensor that may be the last hidden state. After `Forward.arm` it is [positions, width]."""

    value: Any
    layer: tuple[Any, str] | None = None
    """The module that was seen to turn the tensor into logits, and the name of its weight."""
    gradient: Any = None


class Forward:
    """Follows one forward pass, and keeps the candidates for its last hidden state.

    `enclosing` are the modules that were running when the tokens were looked up. The *trunk* is
    the one among them that runs the layers and returns the last hidden state.
    """

    def __init__(self, embedding: Any, ids: Any, output: Any, enclosing: list[Any]) -> None:
        self.embedding = embedding
        self.enclosing = enclosing
        self.tokens = torch.atleast_2d(ids.detach()).clone()
        self.width = output.shape[-1]
        self.random_state = random_state(ids.device)
        kind = ids.device.type
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self.cap: float | None = None
        self.facts: dict[str, Any] = {}
        """The entries of the pass's event, besides its tokens, labels and weights."""
        self.latest: Any = None
        """The latest output of any module that has the shape of a hidden state."""
        self.mixed = False
        """A layer has run, so the next enclosing module to return is the model's trunk."""
        self.trunk: Any = None
        self._headed: Hidden | None = None
        self.ends: list[Hidden] = []

    def by_position(self, tensor: Any) -> Any:
        """Return the tensor as [positions, features], or None if it has no entry for each token."""
        if not (self._has_positions(tensor) and tensor.is_floating_point()):
            return None
        if tensor.ndim == 3 and tensor.shape[:2] != self.tokens.shape:
            tensor = tensor.transpose(0, 1)  # The sequence axis came first.
        return tensor.detach().flatten(0, -2)

    def _has_positions(self, tensor: Any) -> bool:
        rows, columns = self.tokens.shape
        shapes = ((rows, columns), (rows * columns,), (columns, rows))
        return torch.is_tensor(tensor) and tuple(tensor.shape[:-1]) in shapes

    def hidden_in(self, output: Any) -> Any:
        """Return the hidden state in a module's output, or None if it has none."""
        if isinstance(output, dict):
            output = output.get("last_hidden_state")
        elif isinstance(output, tuple) and output:
            output = output[0]
        return output if self._has_positions(output) and output.shape[-1] == self.width else None

    def note(self, module: Any, args: tuple[Any, ...], output: Any) -> None:
        """Record a module's call, which may be the head's, a layer's, or give a hidden state."""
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
        """Record the head, and the hidden state that it was called on.

        If the head was given a slice or a selection of positions, take the latest whole state.
        """
        hidden = given if self._has_positions(given) and given.requires_grad else self.latest
        if type(module.weight) is torch.Tensor:  # FSDP1 lends a view, and frees it after use.
            bias = getattr(module, "bias", None)
            bias = None if bias is None else bias.detach().clone()
            module = SimpleNamespace(weight=module.weight.detach().clone(), bias=bias)
        self._headed = None if hidden is None else Hidden(hidden, (module, "weight"))

    def arm(self, on_gradient: Callable[[Forward], None]) -> None:
        """Hook the candidates, so that `on_gradient` is called when a gradient reaches one.

        The references to the graph are dropped, because no backward pass may ever come.
        """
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
