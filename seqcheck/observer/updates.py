"""Follows samples of some parameters' gradients, from each backward pass to the optimizer.

A sample that reaches the optimizer is a sum of those that the backward passes of all ranks gave.
The factors in that sum show how they were combined, whatever code did it.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .distributed import shape_of, whole

_PER_MODEL = 24
_IN_ALL = 48
_ELEMENTS = 96
_WRAPPERS = re.compile(r"\b(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
Samples = dict[str, Any]


@dataclass
class _Followed:
    name: str
    parameter: Any
    attribute: str
    size: int = 0
    """The number of elements in the whole gradient. Under FSDP1, the parameter keeps fewer."""


def _sample(tensor: Any) -> Any:
    flat = (tensor.to_dense() if tensor.is_sparse else tensor).detach().reshape(-1)
    # An odd stride keeps the sample from falling in one column.
    return flat[:: len(flat) // _ELEMENTS | 1].to(torch.float32, copy=True)


def plain(samples: Samples) -> dict[str, list[float]]:
    return {name: sample.tolist() for name, sample in samples.items()}


class Gradients:
    """Keeps samples of the values and gradients of a few dozen parameters."""

    def __init__(self) -> None:
        self._followed: dict[int, _Followed] = {}
        self._by_owner: dict[int, list[_Followed]] = {}
        self._models = WeakIdKeyDictionary()
        self._hooks = WeakIdKeyDictionary()
        self._given: Samples = {}
        self.weights: Samples = {}
        """The parameters' values, as the latest forward pass used them."""
        self.unclipping: Samples = {}
        """The factors that undo the clipping since the last backward pass."""

    def follow(self, model: Any) -> None:
        """Hook some of a model's trainable parameters, spread evenly over its layers."""
        if model in self._models:
            return
        self._models[model] = True
        found = [
            (owner, _Followed(_WRAPPERS.sub("", f"{path}.{name}".lstrip(".")), parameter, name))
            for path, owner in model.named_modules()
            for name, parameter in owner._parameters.items()
            if parameter is not None and parameter.requires_grad
        ]
        # An odd stride takes both A and B matrices of LoRA, which alternate.
        for owner, each in found[:: len(found) // _PER_MODEL | 1]:
            if id(each.parameter) not in self._followed and len(self._followed) < _IN_ALL:
                while any(each.name == other.name for other in self._followed.values()):
                    each.name += "'"
                self._followed[id(each.parameter)] = each
                self._by_owner.setdefault(id(owner), []).append(each)
                self._hook(each, each.parameter)

    def note_use(self, module: Any) -> None:
        """Sample and hook the followed parameters of a module that has just run.

        Only while its module runs is a sharded parameter whole, and then it may be another tensor.
        """
        for each in self._by_owner.get(id(module), ()):
            tensor = getattr(module, each.attribute, None)
            if tensor is not None and tensor.requires_grad and not hasattr(tensor, "full_tensor"):
                self._hook(each, tensor)
                self.weights[each.name] = _sample(tensor)

    def _hook(self, each: _Followed, tensor: Any) -> None:
        def add(gradient: Any) -> None:
            if gradient is not None and not hasattr(gradient, "full_tensor"):
                each.size = gradient.numel()
                self._given[each.name] = self._given.get(each.name, 0) + _sample(gradient)

        if tensor not in self._hooks:
            self._hooks[tensor] = tensor.register_hook(torch.utils.hooks.unserializable_hook(add))

    def take(self) -> Samples:
        """Return the gradients that backward passes have given since the last call."""
        given = self._given
        self._given = {}
        return given

    def remove(self) -> None:
        for handle in self._hooks.values():
            handle.remove()

    def held(self, among: Any = None, *, gathering: bool = True) -> Samples:
        """Return the accumulated gradients of the followed parameters, or of those `among` some."""
        ids = self._followed if among is None else {id(parameter) for parameter in among}
        found = {}
        for key, each in self._followed.items():
            if key in ids and each.size == math.prod(shape_of(each.parameter)):
                gradient = each.parameter.grad
                if gradient is None:
                    found[each.name] = _sample(torch.zeros(()).expand(each.size))
                elif gathering or not hasattr(gradient, "full_tensor"):
                    found[each.name] = _sample(whole(gradient))
        return found

    def held_by_deepspeed(self) -> Samples:
        from deepspeed.utils import safe_get_full_grad

        gradients = {e.name: safe_get_full_grad(e.parameter) for e in self._followed.values()}
        return {name: _sample(each) for name, each in gradients.items() if each is not None}

    def note_clipping(self, before: Samples) -> None:
        """Record the factors that undo a clipping, given the gradients from before it."""
        for name, after in self.held().items():
            factor = (before[name] / after).nan_to_num(1, 1, 1)
            self.unclipping[name] = self.unclipping.get(name, 1) * factor

    def current_weights(self) -> Samples:
        return {
            each.name: _sample(each.parameter)
            for each in self._followed.values()
            if each.name in self.weights and type(each.parameter) is torch.nn.Parameter
            if each.parameter.numel() == each.size
        }


def total_norm(parameters: list[Any]) -> float | None:
    """Return the total gradient norm. A round value, such as 1.0, suggests manual clipping."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    if not gradients or any(type(g) is not torch.Tensor or g.is_sparse for g in gradients):
        return None
    return float(torch.stack([g.norm().float().cpu() for g in gradients]).norm())
