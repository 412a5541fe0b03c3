"""Pretends that this process has GPUs, so that the code paths of `--device cuda` run on the CPU.

Every tensor stays on the CPU, and is marked with its *place*: where it would be on a GPU node. A
tensor made with no device would be on the CPU, a tensor that is given a device would be on the GPU,
and a result is where its inputs are. A tensor whose place is not known has no mark, and causes no
error.

The user's code sees the device `cuda`. Installed libraries would then load kernels that are not
there, so they see the GPU as `cpu`, and the real CPU as `cpu:0`.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from seqcheck.stand_ins import device

_CPU = "CPU"
_GPU = "GPU"
_REAL_CPU = torch.device("cpu", 0)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_DEVICE = torch.Tensor.device.__get__
_IS_CUDA = torch.Tensor.is_cuda.__get__
_LIBRARIES = ("torch", "transformers", "accelerate", "deepspeed", "trl", "megatron", "seqcheck")
_PASSING_ON = ("torch.overrides", "torch._tensor", "torch.nn.functional")
_MODELS = ("torch.nn.modules.", "transformers.models.", "seqcheck.")
"""The modules that, like the user's, may not mix places. In others `cpu` may mean the real CPU."""
_ONE_PLACE = {
    "add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "cat", "stack",
    "where", "gather", "masked_fill", "matmul", "bmm", "einsum", "linear", "embedding",
    "layer_norm", "scaled_dot_product_attention", "cross_entropy", "nll_loss",
}  # fmt: skip
"""Operations whose tensors must be in one place, unless they are scalars."""
_gloo_groups: set[str] = set()
"""The groups that were created with gloo by name. They take CPU tensors even on a GPU node."""
_state = {"gpu": 0, "initialised_in": 0}


def begin() -> None:
    """Start the rehearsal. It lasts as long as the process, and forks inherit it."""
    cuda = torch.cuda
    c10d = dist.distributed_c10d
    cuda.device_count = lambda: len(os.environ[device.GPUS].split(","))
    cuda.init = cuda.current_device = _initialise
    cuda.set_device = _set_device
    cuda.synchronize = lambda *_, **__: None
    # A CUDA build of torch would answer from the pretended count.
    cuda.is_available = _for_the_user(lambda: False, lambda: True)
    dist.get_backend = _for_the_user(dist.get_backend, backend_of)
    barrier = dist.barrier
    from_numpy = torch.from_numpy
    new_group = c10d._new_group_with_tag

    def group(
        ranks: Any = None, timeout: Any = None, backend: Any = None, *a: Any, **k: Any
    ) -> Any:
        made = new_group(ranks, timeout, backend and "gloo", *a, **k)
        if "gloo" in str(backend) and isinstance(made, dist.ProcessGroup):
            _gloo_groups.add(made.group_name)
        return made

    run_backward = torch.autograd._engine_run_backward

    def marking_backward(*args: Any, **kwargs: Any) -> Any:
        # torch turns a mode off inside the call that it handles. Turn it on again, since hooks move
        # tensors during the backward pass.
        with _Marking():
            return run_backward(*args, **kwargs)

    torch.autograd._engine_run_backward = marking_backward
    c10d._new_group_with_tag = group
    dist.barrier = lambda *args, device_ids=None, **kwargs: barrier(*args, **kwargs)
    torch.from_numpy = lambda array: _marked(from_numpy(array), _CPU)
    device.is_on_gpu = lambda value: _place(value) == _GPU
    _Marking().__enter__()


def tell_deepspeed() -> None:
    """Make DeepSpeed's accelerator answer from the marks whether it holds a tensor.

    Its CPU accelerator claims every tensor, so DeepSpeed would never fetch what it has offloaded.
    """
    from deepspeed.accelerator import get_accelerator

    get_accelerator().on_accelerator = lambda tensor: _place(tensor) != _CPU


def backend_of(group: Any = None) -> str:
    """Return the backend that the group would have on a GPU node."""
    return "gloo" if group is not None and group.group_name in _gloo_groups else "nccl"


def check_collective(group: Any, operation: str, arguments: Iterable[Any]) -> None:
    """Raise if a collective that would run on NCCL is given a CPU tensor."""
    if group.group_name not in _gloo_groups and _CPU in map(_place, _tensors(arguments)):
        raise RuntimeError(
            f"{operation} was given a CPU tensor. Between GPUs, a collective takes only tensors "
            "that were moved to the GPU."
        )


class _Marking(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = dict(kwargs or {})
        if name == "__get__":
            return _attribute(func, args[0])
        if name == "pin_memory":
            return args[0]
        if name in ("cpu", "cuda"):
            return _moved(args[0], _CPU if name == "cpu" else _meaning("cuda")[1])
        kwargs.pop("pin_memory", None)
        inputs = [*_tensors((*args, *kwargs.values()))]
        places = {_place(tensor) for tensor in inputs}
        if _GPU in places:
            _check(name.strip("_"), inputs)
        if kwargs.get("device") is not None:
            kwargs["device"], place = _meaning(kwargs["device"])
        elif name == "to" and len(args) > 1 and isinstance(args[1], str | int | torch.device):
            real, place = _meaning(args[1])
            args = (args[0], real, *args[2:])
        elif name in ("to", "type_as") and len(inputs) == 2:
            place = _place(inputs[1])
        else:
            place = _GPU if _GPU in places else None if None in places else _CPU
            return _marked(func(*args, **kwargs), place)
        result = func(*args, **kwargs)
        shared = inputs and _storage(result) is _storage(inputs[0])
        return _moved(result, place) if shared else _marked(result, place)


def _attribute(getter: Any, tensor: Any) -> Any:
    if getter in (_DEVICE, _IS_CUDA) and tensor.is_cpu:
        place = _place(tensor)
        users = _is_the_users(_caller())
        if place == _GPU and users:
            return getter == _IS_CUDA or torch.device("cuda", _state["gpu"])
        if place == _CPU and not users and getter == _DEVICE:
            return _REAL_CPU
    return getter(tensor)


def _check(operation: str, inputs: list[Any]) -> None:
    """Raise as torch would, given that one of the inputs is on the GPU."""
    if operation in ("numpy", "array"):
        problem = "A tensor on the GPU cannot become a NumPy array. Call .cpu() first."
    elif operation in _ONE_PLACE and any(_place(t) == _CPU and t.dim() for t in inputs):
        problem = f"{operation} was given a tensor on the CPU, and one on the GPU."
    else:
        return
    caller = _caller()
    if _is_the_users(caller) or _module(caller).startswith(_MODELS):
        raise RuntimeError(problem)


def _meaning(named: Any) -> tuple[Any, str | None]:
    """Return the real device to use for a named one, and the place that the name stands for."""
    if isinstance(named, int) or str(named).startswith("cuda"):
        _initialise()
        return "cpu", _GPU
    if str(named) != "cpu":
        return ("cpu", _CPU) if named == _REAL_CPU else (named, None)
    caller = _caller()
    users = _is_the_users(caller)
    if isinstance(named, str) and (users or _module(caller).startswith("seqcheck.")):
        return named, _CPU
    # In the user's code the place is unknown: the user may have written `torch.device("cpu")`, or
    # have got it from a library that means the GPU, as with `trainer.args.device`.
    return named, None if users else _GPU


def _tensors(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _storage(tensor: Any) -> Any:
    """Return the tensor's storage, which carries the mark, or None if it has none.

    Views share a storage, and `parameter.data = ...` replaces it, so the mark follows both.
    """
    try:
        return tensor.untyped_storage() if type(tensor) in _PLAIN else None
    except RuntimeError:  # A sparse tensor has none, nor has one inside `vmap`.
        return None


def _place(tensor: Any) -> str | None:
    return getattr(_storage(tensor), "would_be_on", None)


def _marked(result: Any, place: str | None) -> Any:
    for tensor in _tensors([result]):
        if place and (storage := _storage(tensor)) is not None:
            vars(storage).setdefault("would_be_on", place)
    return result


def _moved(tensor: Any, place: str | None) -> Any:
    """Return a copy marked with the place, or the tensor itself if it may be there already.

    Code may rely on `.to()` returning the same tensor when nothing moves.
    """
    return tensor if _place(tensor) in (place, None) else _marked(tensor.clone(), place)


def _initialise() -> int:
    """Return the current GPU. As CUDA does, raise in a fork of a process that has used a GPU."""
    if _state["initialised_in"] not in (0, os.getpid()):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    _state["initialised_in"] = os.getpid()
    return _state["gpu"]


def _set_device(gpu: Any) -> None:
    _initialise()
    _state["gpu"] = gpu if isinstance(gpu, int) else torch.device(gpu).index or 0


def _for_the_user(real: Callable[..., Any], pretended: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that runs `pretended` for the user's code, and `real` for libraries."""

    def either(*args: Any, **kwargs: Any) -> Any:
        return (pretended if _is_the_users(_caller()) else real)(*args, **kwargs)

    return either


def _caller() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and _module(frame) in (__name__, *_PASSING_ON):
        frame = frame.f_back
    return frame


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_the_users(frame: FrameType) -> bool:
    package = _module(frame).partition(".")[0]
    return package not in _LIBRARIES and "-packages/" not in frame.f_code.co_filename
