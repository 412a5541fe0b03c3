"""Finds tensors that would be in the wrong place on a GPU node, on top of the pretended GPU.

That marks only what is made in a place, or moved to one. Here every result is marked with the place
of its inputs. A tensor whose place is not known has no mark, and causes no error.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from seqcheck.stand_ins.gpu.collectives import backend_of
from seqcheck.stand_ins.gpu.patching import PRETENCE, is_told_of_gpus, wrapping
from seqcheck.stand_ins.gpu.placement import GPU, HOST, mark, place_of

_PASSING_ON = ("torch.overrides", "torch._tensor", "torch.nn.functional", "seqcheck.stand_ins.")
_ONE_PLACE = {
    "add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "cat", "stack",
    "where", "gather", "masked_fill", "matmul", "bmm", "einsum", "linear", "embedding",
    "layer_norm", "scaled_dot_product_attention", "cross_entropy", "nll_loss",
}  # fmt: skip
"""Operations whose tensors must be in one place, unless they are scalars."""


def follow_places() -> None:
    """Start to follow and check places. It lasts as long as the process, and forks inherit it."""
    PRETENCE.marks_results = True

    @wrapping(torch.autograd, "_engine_run_backward")
    def backward(real: Any, *args: Any, **kwargs: Any) -> Any:
        # torch turns a mode off inside the call that it handles. Turn it on again, since hooks move
        # tensors during the backward pass.
        with _Marking():
            return real(*args, **kwargs)

    _Marking().__enter__()


def check_collective(group: Any, operation: str, arguments: Iterable[Any]) -> None:
    """Raise if a collective that would run on NCCL is given a CPU tensor."""
    if "gloo" not in backend_of(group) and HOST in map(place_of, _tensors(arguments)):
        raise RuntimeError(
            f"{operation} was given a CPU tensor. Between GPUs, a collective takes only tensors "
            "that were moved to the GPU."
        )


class _Marking(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name in ("__get__", "to"):
            return func(*args, **kwargs)
        inputs = [*_tensors((*args, *kwargs.values()))]
        places = {place_of(tensor) for tensor in inputs}
        if GPU in places:
            _check(name.strip("_"), inputs)
        result = func(*args, **kwargs)
        place = GPU if GPU in places else HOST if places == {HOST} else None
        for tensor in _tensors([result]):
            mark(tensor, place)
        return result


def _check(operation: str, inputs: list[Any]) -> None:
    """Raise as torch would, given that one of the inputs is on the GPU."""
    if operation in ("numpy", "array"):
        problem = "A tensor on the GPU cannot become a NumPy array. Call .cpu() first."
    elif operation in _ONE_PLACE and any(place_of(t) == HOST and t.dim() for t in inputs):
        problem = f"{operation} was given a tensor on the CPU, and one on the GPU."
    else:
        return
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_PASSING_ON):
        frame = frame.f_back
    caller = str(frame.f_globals.get("__name__"))
    # The rest of torch takes every tensor for the CPU's, and may mix them.
    if is_told_of_gpus(caller) or caller.startswith("torch.nn.modules."):
        raise RuntimeError(problem)


def _tensors(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
