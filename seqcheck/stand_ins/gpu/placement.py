"""Where tensors claim to be.

A storage that was made on the CPU, or moved there, is marked so. Once the process has used a GPU,
every other tensor claims to be on it: to follow each result would cost a fifth of a step. A move
copies, as it would between real devices.
"""

from __future__ import annotations

import os
import sys
from typing import Any

import torch
from torch.utils import _device as device_context

from .patching import (
    PRETENCE,
    claim,
    do_nothing,
    sees_gpus,
    standing_for,
    wrap,
    wrapping,
)

HOST = "CPU"
GPU = "GPU"
DEVICE = torch._C.device
AS_IT_IS = DEVICE("cpu")
"""What torch is given in place of any device. It asks for no further move."""
TRUE_HOST = DEVICE("cpu", 0)
"""The CPU that is not a GPU, for torch's own Python, which calls both `cpu`."""
_GPU_BY_DEFAULT = DEVICE("cpu")
_CPU = DEVICE("cpu")
_BASE = torch._C.TensorBase
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_KEEP_THEIR_PLACE = ("clone", "contiguous", "float", "half", "bfloat16")
"""The methods by which an offloaded tensor is usually copied."""


def storage_of(tensor: Any) -> Any:
    """Return the storage that carries a tensor's mark, or None if it has none.

    Views share a storage, and `parameter.data = ...` replaces it, so the mark follows both.
    """
    try:
        with torch._C.DisableTorchFunction():
            return _BASE.untyped_storage(tensor) if type(tensor) in _PLAIN else None
    except RuntimeError:  # A sparse tensor has none, nor has one inside `vmap`.
        return None


def place_of(tensor: Any) -> str | None:
    return getattr(storage_of(tensor), "would_be_on", None)


def mark(tensor: Any, place: str | None) -> Any:
    """Mark a tensor that has no mark yet, and return it."""
    if place == HOST or (place and PRETENCE.marks_results):
        storage = storage_of(tensor)
        if storage is not None:
            vars(storage).setdefault("would_be_on", place)
    return tensor


def is_on_gpu(tensor: Any) -> bool:
    return PRETENCE.used_by == os.getpid() and tensor.is_cpu and place_of(tensor) != HOST


def use_gpu() -> int:
    """Return the current GPU. As CUDA does, raise in a fork of a process that has used a GPU."""
    if PRETENCE.has_limits and PRETENCE.used_by not in (None, os.getpid()):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    PRETENCE.used_by = os.getpid()
    return int(PRETENCE.current)


def names_gpu(device: Any) -> bool:
    if isinstance(device, str):
        return device.startswith("cuda")
    return type(device) is int or (isinstance(device, DEVICE) and device.type == "cuda")


def real_device(device: Any) -> Any:
    """Return the CPU for a GPU, and anything else as it is."""
    if not names_gpu(device):
        return device
    use_gpu()
    return AS_IT_IS


def place_named(device: Any, is_told: bool) -> str | None:
    """Return the place that a device stands for, or None if it says nothing of that."""
    if device is AS_IT_IS:
        return None
    if device is _GPU_BY_DEFAULT or names_gpu(device):
        return GPU
    if not (isinstance(device, (str, DEVICE)) and str(device).startswith("cpu")):
        return None
    if is_told or device == TRUE_HOST:
        return HOST
    return GPU if PRETENCE.marks_results else None


def moved(tensor: Any, place: str | None, result: Any) -> Any:
    """Return `result`, a conversion of `tensor`, as a tensor in that place."""
    origin = place_of(tensor)
    if place is None:
        return mark(result, origin)
    # Code may rely on getting the same tensor back, so one that may be there already is not copied.
    is_there = origin == place or (origin is None and place == GPU)
    is_there = is_there or (origin is None and PRETENCE.used_by != os.getpid())
    if result is tensor and (is_there or storage_of(tensor) is None):
        return tensor
    if result is tensor or storage_of(result) is storage_of(tensor) is not None:
        result = _BASE.clone(result)
    return put_in(result, place)


def put_in(new: Any, place: str | None) -> Any:
    """Mark a new tensor, whatever mark it took from the tensors that it was made of."""
    storage = storage_of(new) if PRETENCE.marks_results else None
    if storage is not None:
        vars(storage).pop("would_be_on", None)
    return mark(new, place)


def _to(real: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    given = kwargs.get("device", args[0] if args else None)
    if isinstance(given, torch.Tensor):
        place = place_of(given) or (GPU if is_on_gpu(given) else None)
    else:
        place = place_named(given, sees_gpus())
        if place and "device" in kwargs:
            kwargs["device"] = _in_place_of(given)
        elif place:
            args = (_in_place_of(given), *args[1:])
    result = real(tensor, *args, **kwargs)
    return result if place is None and result is tensor else moved(tensor, place, result)


def _in_place_of(device: Any) -> Any:
    real_device(device)
    return AS_IT_IS


def place_of_new(device: Any, args: tuple[Any, ...], is_told: bool) -> str | None:
    """Return the place of what a factory makes, from its `device` and its other arguments."""
    if device is not None:
        return place_named(device, is_told)
    if args and isinstance(args[0], torch.Tensor):
        return place_of(args[0])
    return GPU if _default_is_gpu() else HOST


def _default_is_gpu() -> bool:
    """Return whether `set_default_device` or the innermost `with torch.device` names a GPU."""
    for depth in reversed(range(torch._C._len_torch_function_stack())):
        mode = torch._C._get_function_stack_at(depth)
        if isinstance(mode, device_context.DeviceContext):
            return mode.device is _GPU_BY_DEFAULT
    return False


def _factory(real: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("pin_memory", None)
    device = kwargs.get("device")
    place = place_of_new(device, args, device is not None and sees_gpus())
    if place and device is not None:
        kwargs["device"] = _in_place_of(device)
    result = real(*args, **kwargs)
    if args and result is args[0]:  # `as_tensor` was given a tensor.
        return moved(result, place, result)
    if place == GPU and real.__name__ in (
        "as_tensor",
        "asarray",
    ):  # It may share an array's memory.
        result = _BASE.clone(result)
    return result if "out" in kwargs else put_in(result, place)


def operators_that_take(argument: str) -> set[str]:
    """Return the names of aten's public operators that have this argument."""
    schemas = (s for s in torch._C._jit_get_all_schemas() if s.name.startswith("aten::"))
    names = {s.name[6:] for s in schemas if any(a.name == argument for a in s.arguments)}
    return {name for name in names if not name.startswith("_")}


def pretend_placement() -> None:
    """Make torch take `cuda` wherever it takes a device, and make tensors claim it."""
    # `with torch.device(...)` knows the factories by identity, from this first call on.
    device_context._device_constructors()
    factories = operators_that_take("device") | {"tensor", "as_tensor", "asarray", "new_tensor"}
    for name in (factories | {"new"}) - {"to", "device", "Generator", "pin_memory", "is_pinned"}:
        wrap(torch, name, _factory)
        wrap(torch.Tensor, name, _factory)
    for name in ("from_numpy", "frombuffer"):
        wrap(torch, name, lambda real, *args, **kwargs: mark(real(*args, **kwargs), HOST))
    _pretend_moves()
    _pretend_claims()
    _pretend_devices()


def _pretend_moves() -> None:
    tensor_class = torch.Tensor
    wrap(tensor_class, "to", _to)
    wrap(tensor_class, "cpu", lambda real, t, *a, **k: moved(t, HOST, real(t, *a, **k)))
    wrap(tensor_class, "pin_memory", lambda _, t, *a, **k: put_in(_BASE.clone(t), HOST))
    wrap(tensor_class, "type_as", lambda real, t, other: _to(_BASE.to, t, other))
    tensor_class.is_pinned = lambda tensor, *_, **__: place_of(tensor) == HOST
    tensor_class.record_stream = do_nothing

    @wrapping(tensor_class, "cuda")
    def cuda(_: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return moved(tensor, GPU, _BASE.to(tensor, real_device("cuda")))

    @wrapping(tensor_class, *_KEEP_THEIR_PLACE)
    def copied(real: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        result = real(tensor, *args, **kwargs)
        return result if result is tensor else mark(result, place_of(tensor))

    @wrapping(torch._C._nn, "_parse_to")
    def parse_to(real: Any, *args: Any, **kwargs: Any) -> Any:
        """Read the arguments of `Module.to`, which passes the device on from torch's own code."""
        given = kwargs.pop("device", args[0] if args else None)
        rest = args[1:] if args and given is args[0] else args
        place = place_named(given, sees_gpus(4))
        device, *others = real(real_device(given), *rest, **kwargs)
        return {GPU: DEVICE("cuda"), HOST: TRUE_HOST, None: device}[place], *others


def _pretend_claims() -> None:
    def device(tensor: Any) -> Any:
        if not tensor.is_cpu:
            return _BASE.device.__get__(tensor)
        if sees_gpus(2):
            return DEVICE("cuda", PRETENCE.current) if is_on_gpu(tensor) else _CPU
        return TRUE_HOST if PRETENCE.marks_results and place_of(tensor) == HOST else _CPU

    torch.Tensor.device = property(device)
    torch.Tensor.is_cuda = property(lambda tensor: sees_gpus(2) and is_on_gpu(tensor))
    claim(torch.Tensor, "get_device", lambda t: PRETENCE.current if is_on_gpu(t) else -1)

    @wrapping(torch.Tensor, "type")
    def type_name(real: Any, tensor: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is not None:
            plain = dtype.replace(".cuda", "") if isinstance(dtype, str) else dtype
            return real(tensor, plain, *args, **kwargs)
        is_claimed = sees_gpus() and is_on_gpu(tensor)
        return real(tensor).replace("torch.", "torch.cuda.") if is_claimed else real(tensor)

    for kind in ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Byte", "Bool"):
        setattr(torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor"))


def _pretend_devices() -> None:
    def device(*args: Any, **kwargs: Any) -> Any:
        is_index = len(args) == 1 and type(args[0]) is int
        return DEVICE("cuda", args[0]) if is_index else DEVICE(*args, **kwargs)

    torch.device = standing_for(DEVICE, device)

    @wrapping(device_context.DeviceContext, "__init__")
    def default_device(real: Any, context: Any, device: Any) -> None:
        real(context, real_device(device))
        if names_gpu(device):
            context.device = _GPU_BY_DEFAULT

    @wrapping(torch, "get_default_device")
    def get_default_device(real: Any) -> Any:
        return DEVICE("cuda", PRETENCE.current) if _default_is_gpu() and sees_gpus() else real()

    # TorchScript knows only the functions that were replaced here.
    sys.modules["torch.jit._state"].disable()
