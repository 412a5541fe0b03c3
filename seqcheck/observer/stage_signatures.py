"""Notes what a pipeline stage takes and gives, so that the controller can join stages by value."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .forward import is_activation
from .ranks import fingerprints

_MOST_NODES = 24


def inlet_of(args: Any) -> Any:
    """Return the received activation that a module's input comes from, or None.

    That is a leaf of the autograd graph that is no parameter, a few operations back at most.
    """
    leaves = [leaf for given in activations(args) for leaf in _leaves(given)]
    return next((x for x in activations(leaves) if not isinstance(x, torch.nn.Parameter)), None)


def _leaves(tensor: Any) -> list[Any]:
    """Return the leaves behind a tensor, or none if a long computation lies between."""
    if tensor.grad_fn is None:
        return [tensor]
    nodes = [tensor.grad_fn]
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each is not None]
        if len(nodes) > _MOST_NODES:
            return []
    return [node.variable for node in nodes if hasattr(node, "variable")]


def activations(values: Any) -> list[Any]:
    found = (each for each in tree_leaves(values) if is_activation(each))
    return list({id(each): each for each in found if each.requires_grad and each.numel()}.values())


def signatures(values: Any) -> list[int]:
    """Return a number for each activation among some values, whatever the order of its rows."""
    return [int(fingerprints(each).sum()) for each in activations(values)]
