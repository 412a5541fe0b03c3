"""Finds the head that a loss used, and reads a pass's labels and weights through it.

A head is any layer whose output has the gradient of a cross-entropy. Where no such output is seen,
the head's matrix and the last hidden state tell the same.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .decoding import NO_LABEL, UNKNOWN
from .forward import Forward, Product, first_tensor, fits_vocabulary, is_activation, matrix_of
from .hidden_states import NOT_FINITE, HiddenReader, Layer, not_a_cross_entropy, plain
from .logits import Logits
from .patches import Reporter, safely
from .ranks import fingerprints, local, packed, shape_of

_PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "addmm", "einsum")
_MOST_HEADS = 4
_CHEAP_COPY = 1 << 22
_MOST_SENT = 1 << 20
"""The most elements of a head's slice that go into an event, for the controller to join."""


class Heads:
    """`model_of` gives the whole model that a module is part of. `sparing` is as for the reader
    of hidden states."""

    def __init__(
        self, emit: Reporter, model_of: Callable[[Any], Any], *, sparing: bool = False
    ) -> None:
        self.emit = emit
        self._model_of = model_of
        self._hidden = HiddenReader(sparing=sparing)
        self.on_gradient: Callable[[Forward], None] = lambda _: None
        self.in_detail = False
        """Whether readings have what is needed to compare them with a rerun's."""
        self.is_repeating = False
        """A zero-bubble schedule is going through the graph again, for the weights' gradients."""
        self.is_a_module = False
        """Logits have been read from a module's output."""
        self._rejected: set[int] = set()
        self._copies_sharded = False

    def note(
        self, forward: Forward, module: Any, args: Any, kwargs: dict[str, Any], output: Any
    ) -> bool:
        """Record a module's call, and return whether it surely was the head's."""
        made = first_tensor(output)
        if made is None or not made.requires_grad or not made.numel():
            return False
        weight = matrix_of(module, kwargs)
        given = args[0] if args else None
        if weight is not None and is_activation(given):
            bias = getattr(module, "bias", None)
            return self._note_product(forward, id(module), given, (weight, bias), made)
        if forward.products and module._modules:
            last = forward.products[-1]
            if isinstance(output, list):  # These are the head's chunks, in the order of its calls.
                made = first_tensor(output[::-1])
            logits = last.versions[-1]
            is_alike = list(local(made).shape) == [*logits.shape, logits.size]
            if is_alike and logits.size != forward.width and not logits.is_like(made):
                self._watch(forward, last, made)
        return False

    def note_function(self, forward: Forward, name: str, args: Any, result: Any) -> None:
        """Record a call of a function of torch, outside any module that has a matrix."""
        vocabulary = forward.vocabulary
        matrices = [a for a in args if torch.is_tensor(a) and a.ndim == 2 and a.is_floating_point()]
        if name in _PRODUCTS and matrices and result.requires_grad and result.ndim > 1:
            given = next(filter(is_activation, args))
            weight = matrices[-1] if name == "linear" else matrices[-1].T
            bias = args[2] if name == "linear" and len(args) > 2 else None
            if result.shape[-1] == len(weight) and given.shape[-1] == forward.width:
                self._note_product(forward, -len(weight), given, (weight, bias), result)
        for matrix in matrices:
            if matrix.shape[1] != forward.width or hasattr(matrix, "_local_tensor"):
                continue
            is_weight = isinstance(matrix, torch.nn.Parameter) or not torch.is_grad_enabled()
            # The first of a shape is the weight, and later ones are its gradient. But with a row
            # for each position, the first may be the hidden state.
            alike = [kept for kept in forward.matrices if kept.shape == matrix.shape]
            may_be_hidden = forward.has_positions(matrix) and len(alike) < _MOST_HEADS
            is_new = not alike or (may_be_hidden and not any(map(matrix.equal, alike)))
            fits = fits_vocabulary(len(matrix), vocabulary or len(matrix))
            if is_weight and is_new and fits and forward.mixed:
                forward.matrices.append(_lasting(forward, matrix))

    def _note_product(
        self, forward: Forward, layer: int, given: Any, head: Layer, made: Any
    ) -> bool:
        weight, bias = head
        size: int = local(made).shape[-1]
        if layer in self._rejected or not _may_be_head(forward, size, given.shape[-1]):
            return False
        vocabulary = forward.vocabulary
        is_whole = vocabulary is not None and fits_vocabulary(size, vocabulary)
        is_held = not forward.sharder or self._copies_sharded or weight.numel() <= _CHEAP_COPY
        is_in_order = forward.has_positions(made) and not forward.is_reordered(given)
        if is_whole and is_held and tuple(local(weight).shape) == (size, given.shape[-1]):
            bias = _lasting(forward, bias) if torch.is_tensor(bias) else None
            forward.note_head(given, _lasting(forward, weight), bias)
            is_partial = not is_in_order and not forward.communicated
            if is_partial and not any(each.layer == layer for each in forward.products):
                return size != forward.width  # The hidden state places each position for sure.
        rows = None if forward.world == 1 and is_in_order else fingerprints(given)
        if rows is not None and forward.latest is not None and "rows" not in forward.facts:
            hidden = forward.latest
            forward.facts["rows"] = fingerprints(hidden).view(local(hidden).shape[:-1]).tolist()
        product = Product(layer, len(forward.products), rows)
        forward.products.append(product)
        self._watch(forward, product, made)
        return is_whole and size != forward.width

    def _watch(self, forward: Forward, product: Product, made: Any) -> None:
        logits = Logits(made, in_detail=self.in_detail)
        product.versions.append(logits)

        def hook(gradient: Any) -> None:
            self._note_gradient(forward, product, logits, gradient)

        made.register_hook(torch.utils.hooks.unserializable_hook(hook))

    @safely
    def _note_gradient(
        self, forward: Forward, product: Product, logits: Logits, gradient: Any
    ) -> None:
        if gradient is not None and not self.is_repeating:
            with torch.autocast(forward.device.type, enabled=False):
                product.readings.append(logits.read(gradient))
            self.on_gradient(forward)

    def read(self, forward: Forward) -> list[dict[str, Any]]:
        """Return a reading for each call of a head that the latest backward pass went through."""
        readings, failed = self._of_logits(forward)
        is_sure = bool(readings) and all(each["is_plain"] for each in readings)
        has_hidden = any(end.gradient is not None for end in forward.ends)
        if has_hidden and not is_sure and not forward.has_logits and not self.is_repeating:
            self._copies_sharded = self._copies_sharded or bool(readings or failed)
            unseen = self._unseen(forward)
            hidden = self._hidden.read(forward, unseen, in_detail=self.in_detail)
            if hidden["doubt"] and forward.facts.get("communicates") and not readings + failed:
                hidden |= _for_the_controller(forward, unseen)
            # A rerun may be read in the other way, and must be comparable.
            for other in (each for each in readings + failed if each["shape"] == hidden["shape"]):
                hidden.update(
                    {name: other[name] for name in other.keys() & {"states", "smoothing"}}
                )
            is_last_resort = not readings and (not failed or any(end.head for end in forward.ends))
            if not hidden["doubt"] or is_last_resort:
                return [plain(hidden)]
        forward.has_logits = forward.has_logits or bool(readings)
        return list(map(plain, readings or failed))

    def _of_logits(self, forward: Forward) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """Return the readings that fit a cross-entropy, and else that of the last layer."""
        fitting: list[dict[str, Any]] = []
        failed: list[dict[str, Any]] = []
        last = forward.products[-1].layer if forward.products else None
        for product in (each for each in forward.products if each.readings):
            best = min(product.readings, key=lambda reading: reading["misfit"])
            product.readings = []
            best.update(head=product.number, rows=product.rows, doubt="")
            is_live = bool(best["shares"].any())
            if best["is_finite"] and best["fits"] and (is_live or product.layer == last):
                # A wrapper's output and that of the layer inside it get one gradient. Two chunks
                # of one layer only look alike, on a slice of the vocabulary that has no label.
                fitting = [
                    each
                    for each in fitting
                    if forward.products[each["head"]].layer == product.layer
                    or not _is_same(each, best)
                ] + [best]
                del best["sizes"]
                self.is_a_module = self.is_a_module or product.layer > 0
            elif product.layer == last:
                doubt = not_a_cross_entropy(best["misfit"]) if best["is_finite"] else NOT_FINITE
                live = (best["shares"] != 0) | (best["labels"] != NO_LABEL)
                best["labels"] = torch.where(live, UNKNOWN, NO_LABEL)
                best["weights"] = torch.where(live, torch.nan, 0.0)
                failed.append({**best, "doubt": doubt})
            elif best["is_finite"] and is_live:
                self._rejected.add(product.layer)
        return fitting, failed

    def _unseen(self, forward: Forward) -> list[Layer]:
        """Return the layers that could be the head, when none was seen to run.

        A fused or functional loss takes the head's weight and never calls the head.
        """
        known = forward.embedding or (forward.enclosing or [None])[0]
        found = []
        for module in [] if known is None else self._model_of(known).modules():
            for weight in module._parameters.values():
                if weight is not None and shape_of(weight)[1:] == (forward.width,):
                    bias = getattr(module, "bias", None)
                    found.append((weight, bias if torch.is_tensor(bias) else None))
        # Heads come last in a model, and a tied one has the embedding's weight.
        found = [e for e in reversed(found) if _may_be_head(forward, shape_of(e[0])[0], None)]
        layers = [(local(w), None if bias is None else local(bias)) for w, bias in found]
        layers = [layer for layer in layers if layer[0].shape[1:] == (forward.width,)]
        for matrix in forward.matrices:
            if all(matrix.data_ptr() != weight.data_ptr() for weight, _ in layers):
                biases = (b for _, b in layers if b is not None and len(b) == len(matrix))
                layers.insert(0, (matrix, next(biases, None)))
        return layers[:_MOST_HEADS]


def _may_be_head(forward: Forward, size: int, width: int | None) -> bool:
    """True if a layer with this many outputs could give the logits, or a slice of them."""
    vocabulary = forward.vocabulary
    if width is not None and width < forward.width / 2:
        return False
    if vocabulary is None:
        return size > 2
    splits = (n for n in range(1, forward.world + 1) if forward.world % n == 0)
    return any(
        fits_vocabulary(size * n, vocabulary) or fits_vocabulary(size, vocabulary * n)
        for n in splits
    )


def _lasting(forward: Forward, tensor: Any) -> Any:
    """Return a weight's values in a form that will still be there in the backward pass."""
    return local(tensor).clone() if forward.sharder == "fsdp" else local(tensor)


def _is_same(one: dict[str, Any], other: dict[str, Any]) -> bool:
    names = ("labels", "weights")
    return one["shape"] == other["shape"] and all(
        torch.allclose(one[name], other[name], rtol=0.01, atol=0) for name in names
    )


def _for_the_controller(forward: Forward, unseen: list[Layer]) -> dict[str, Any]:
    """Return what it takes to decode a fused loss whose head is split over ranks."""
    end = next(end for end in forward.ends if end.gradient is not None)
    if not unseen or unseen[0][0].numel() > _MOST_SENT:
        return {}
    tensors = {"hidden": end.value, "gradient": end.gradient, "slice": unseen[0][0]}
    return {"width": forward.width, **{name: packed(each) for name, each in tensors.items()}}
