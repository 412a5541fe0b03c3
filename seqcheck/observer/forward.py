"""One forward pass on one rank: from its tokens, or from another stage's output, to its end."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from .logits import Logits
from .ranks import fingerprints, local, messages_sent, place, shape_of

_MIXERS = re.compile("Attention|Attn|Mixer|RNN|LSTM|GRU")


def matrix_of(module: Any, kwargs: dict[str, Any]) -> Any:
    """Return the matrix that a module applies or looks up in, or None."""
    weight = kwargs.get("weight")
    if weight is None:
        weight = module._parameters.get("weight", vars(module).get("weight"))
    return weight if torch.is_tensor(weight) and len(shape_of(weight)) == 2 else None


def is_lookup(module: Any, args: tuple[Any, ...]) -> bool:
    """True if this call gives ids to an embedding table."""
    return (
        bool(args)
        and torch.is_tensor(args[0])
        and args[0].dtype in (torch.int64, torch.int32)
        and args[0].ndim in (1, 2)
        and args[0].numel() > 0
        and (hasattr(module, "num_embeddings") or _is_table(module))
    )


def _is_table(module: Any) -> bool:
    """True for a module of one matrix and nothing else, as an embedding written by hand is."""
    own = [p for p in module._parameters.values() if p is not None]
    return len(own) == 1 and own[0].ndim == 2 and not module._modules


def rows_of(embedding: Any) -> int:
    return int(getattr(embedding, "num_embeddings", 0) or len(next(embedding.parameters())))


def counts_up(ids: Any) -> bool:
    """True if ids look like positions or token types: each is small, or follows the one before."""
    small = ids <= 2
    return bool(small[..., 0].all() and (small[..., 1:] | (ids.diff() == 1)).all())


def is_padding(module: Any, ids: Any) -> bool:
    """True if a table too large for token types is given one id throughout, as a CP shard may."""
    return bool(rows_of(module) > 16 and ids.shape[-1] > 1 and ids.min() == ids.max())


def fits_vocabulary(size: int, vocabulary: int) -> bool:
    """True if a weight with this many rows could be the head for a vocabulary.

    A head may lack a few special tokens, or be padded to a round size.
    """
    return 0.9 * vocabulary <= size <= 1.1 * vocabulary + 128


def random_state(device: Any) -> list[Any]:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [torch.get_rng_state(), *on_gpu]


def first_tensor(output: Any) -> Any:
    """Return the logits or the hidden state in what a module returned, or None."""
    if isinstance(output, dict):
        output = output.get("logits", output.get("last_hidden_state"))
    elif isinstance(output, (tuple, list)):
        output = next(filter(is_activation, output), None)
    return output if is_activation(output) else None


def is_activation(value: Any) -> bool:
    return bool(torch.is_tensor(value) and value.is_floating_point() and value.ndim > 1)


def _sharder_of(modules: list[Any]) -> str:
    """Return `fsdp` or `zero` if the model's weights are whole only while they are in use."""
    if any(getattr(module, "_is_fsdp_managed_module", False) for module in modules):
        return "fsdp"
    weights = (weight for module in modules for weight in module._parameters.values())
    return "zero" if any(hasattr(weight, "ds_id") for weight in weights) else ""


@dataclass
class Hidden:
    """A tensor that may be the last hidden state. After `Forward.arm` it is [positions, width]."""

    value: Any
    head: tuple[Any, Any] | None = None
    """The weight and bias that were seen to turn the tensor into logits."""
    gradient: Any = None
    shape: list[int] = field(default_factory=list)


@dataclass
class Product:
    """A call of a layer that may be a head.

    `versions` are its output, and what enclosing modules made of that, as with a soft-cap.
    """

    layer: int
    number: int
    rows: Any
    """The fingerprints of its input, where they may be needed to place it."""
    versions: list[Logits] = field(default_factory=list)
    readings: list[dict[str, Any]] = field(default_factory=list)


class Forward:
    """Follows one forward pass, and keeps the candidates for its last hidden state and its logits.

    `start` is what the pass began with: its tokens' embeddings, or another stage's output.
    `enclosing` are the modules that were running then. The *trunk* is the one among them that runs
    the layers and returns the last hidden state.
    """

    def __init__(self, start: Any, enclosing: list[Any], embedding: Any, ids: Any) -> None:
        self.embedding = embedding
        self.enclosing = enclosing
        self.tokens: Any = None if ids is None else torch.atleast_2d(local(ids)).clone()
        self.start = start
        self.width: int = start.shape[-1]
        self.dtype = start.dtype
        self.device = start.device
        self.random_state = random_state(start.device)
        kind = start.device.type
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self.world = place()["world"]
        self.sharder = _sharder_of([*enclosing, embedding] if embedding else enclosing)
        self.cap: float | None = None
        self.facts: dict[str, Any] = {}
        """The entries of the pass's event, besides its tokens and its readings."""
        self.latest: Any = None
        """The latest output of any module that has the shape of a hidden state."""
        self.mixed = False
        """A layer has run, so the next enclosing module to return is the model's trunk."""
        self.trunk: Any = None
        self.products: list[Product] = []
        self.has_logits = False
        """Its labels have been read from its logits."""
        self.matrices: list[Any] = []
        """Whole matrices that the job used outside any module, and that may be its head."""
        self.ends: list[Hidden] = []
        self._headed: Hidden | None = None
        self._messages = messages_sent()

    @property
    def vocabulary(self) -> int | None:
        return None if self.embedding is None else rows_of(self.embedding)

    @property
    def communicated(self) -> bool:
        return messages_sent() > self._messages

    def has_positions(self, tensor: Any) -> bool:
        """True if a tensor has a vector for each of the pass's tokens."""
        if self.tokens is None:
            return False
        rows, columns = self.tokens.shape
        return tuple(local(tensor).shape[:-1]) in (
            (rows, columns),
            (rows * columns,),
            (columns, rows),
        )

    def is_reordered(self, given: Any) -> bool:
        """True if a flat tensor has positions of the latest hidden state, out of their order.

        A chunked loss may sort the labelled positions to the front.
        """
        if self.latest is None or given.ndim > 2 or given.shape[-1] != self.width:
            return False
        ours = fingerprints(self.latest)
        theirs = fingerprints(given)
        return not torch.equal(ours, theirs) and bool(torch.isin(theirs, ours).all())

    def hidden_in(self, output: Any) -> Any:
        """Return the hidden state in a module's output, or None if it has none.

        Among several ranks it may be a stretch of the sequence, so any number of positions will do.
        """
        output = output.get("last_hidden_state") if isinstance(output, dict) else output
        tensor = first_tensor(output)
        if tensor is None or tensor.shape[-1] != self.width:
            return None
        return tensor if self.world > 1 or self.has_positions(tensor) else None

    def note(self, module: Any, output: Any) -> None:
        """Record a module's call, which may be a layer's, or give a hidden state."""
        if not self.mixed:
            own = (*module._parameters.values(), vars(module).get("weight"))
            self.mixed = any(torch.is_tensor(p) and len(shape_of(p)) > 1 for p in own)
        if _MIXERS.search(type(module).__name__):
            self.facts["has_attention"] = True
        hidden = self.hidden_in(output)
        if hidden is not None and hidden.requires_grad:
            self.latest = hidden

    def note_head(self, given: Any, weight: Any, bias: Any) -> None:
        """Record a whole head, and the hidden state that it was called on.

        If the head was given a slice or a selection of positions, take the latest whole state.
        """
        is_whole = self.has_positions(given) and not self.is_reordered(given)
        hidden = given if is_whole and given.requires_grad else self.latest
        self._headed = None if hidden is None else Hidden(hidden, (weight, bias))

    def arm(self, on_gradient: Callable[[Forward], None]) -> None:
        """Hook the hidden states, so that `on_gradient` is called when a gradient reaches one.

        The references to the graph are dropped, because no backward pass may ever come.
        """
        self.ends = [self._headed] if self._headed else []
        if self.latest is not None and not (self._headed and self._headed.value is self.latest):
            self.ends.append(Hidden(self.latest))
        for end in self.ends:

            def hook(gradient: Any, end: Hidden = end) -> None:
                if gradient is not None:
                    flat = local(gradient).flatten(0, -2)
                    end.gradient = flat.clone() if end.gradient is None else end.gradient + flat
                    on_gradient(self)

            end.value.register_hook(torch.utils.hooks.unserializable_hook(hook))
            value = local(end.value)
            end.shape = list(value.shape[:-1])
            # A pipeline may free its stage's output once that is sent. No head follows it then.
            end.value = value.flatten(0, -2) if value.ndim > 1 else None
        self.ends = [end for end in self.ends if end.value is not None]
        self.latest = self._headed = self.start = None
