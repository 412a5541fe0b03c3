"""The GPU's own random generator, so that dropout and initialisation do not move a shuffle."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from .patching import put, sees_gpus, standing_for, wrap, wrapping
from .placement import AS_IT_IS, GPU, HOST, is_on_gpu, place_of_new, real_device

_GENERATOR = torch._C.Generator
GPU_GENERATOR = _GENERATOR()
_SWAPPING = threading.Lock()
_DROPOUTS = ("dropout", "dropout_", "feature_dropout", "alpha_dropout", "native_dropout")


def drawn_on_gpu(draw: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function that draws from the default generator, with the GPU's in that one's place."""
    if not _SWAPPING.acquire(blocking=False):  # The generators have changed places already.
        return draw(*args, **kwargs)
    default = torch.default_generator
    hosts = default.get_state()
    default.set_state(GPU_GENERATOR.get_state())
    try:
        return draw(*args, **kwargs)
    finally:
        GPU_GENERATOR.set_state(default.get_state())
        default.set_state(hosts)
        _SWAPPING.release()


def _is_split(tensor: Any) -> bool:
    return hasattr(type(tensor), "full_tensor") and not tensor.is_meta


def _cut_like(whole: Any, split: Any) -> Any:
    """Return this rank's part of a tensor that every rank holds, as a DTensor."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh = split.device_mesh
    replicated = DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim, run_check=False)
    cuts = [Replicate() if each.is_partial() else each for each in split.placements]
    return replicated.redistribute(mesh, cuts)


def _whole_then_cut(real: Any, split: Any, *args: Any, **kwargs: Any) -> Any:
    """Fill a DTensor. On a CPU mesh every rank would draw the same shard."""
    whole = torch.empty(split.shape, dtype=split.dtype, device="cuda")
    drawn_on_gpu(real, whole, *args, **kwargs)
    split._local_tensor.detach().copy_(_cut_like(whole, split).to_local())
    return split


def _draw(real: Any, *args: Any, **kwargs: Any) -> Any:
    first = args[0] if args else None
    device = kwargs.get("device")
    if _is_split(first) and real.__name__.endswith("_"):
        return _whole_then_cut(real, *args, **kwargs)
    if device is None and isinstance(first, torch.Tensor):
        on_gpu = is_on_gpu(first)
    else:
        place = place_of_new(device, args, sees_gpus())
        on_gpu = place == GPU
        if str(device) == "cpu" and place != HOST:  # torch's own code means the GPU by that.
            kwargs["device"] = "cuda" if on_gpu else AS_IT_IS
    if on_gpu and kwargs.get("generator") is None:
        return drawn_on_gpu(real, *args, **kwargs)
    return real(*args, **kwargs)


def _dropout(real: Any, input: Any, p: float, train: bool) -> Any:
    if not (p and train and is_on_gpu(input)):
        return real(input, p, train)
    if _is_split(input) and real.__name__ == "dropout":
        ones = torch.ones(input.shape, dtype=input.dtype, device="cuda")
        return input * _cut_like(drawn_on_gpu(real, ones, p, train), input)
    return drawn_on_gpu(real, input, p, train)


def pretend_generator(random_operators: set[str]) -> None:
    for name in random_operators:
        wrap(torch, name, _draw)
        wrap(torch.Tensor, name, _draw)
    for name in _DROPOUTS:
        wrap(torch, name, _dropout)
        wrap(torch._VF, name, _dropout)
    generator = GPU_GENERATOR
    answers = {
        "manual_seed": lambda seed: generator.manual_seed(int(seed)),
        "manual_seed_all": lambda seed: generator.manual_seed(int(seed)),
        "seed": lambda: generator.seed(),
        "seed_all": lambda: generator.seed(),
        "initial_seed": lambda: generator.initial_seed(),
        "get_rng_state": lambda *_, **__: generator.get_state(),
        "set_rng_state": lambda state, *_, **__: generator.set_state(state),
        "get_rng_state_all": lambda: [generator.get_state()] * torch.cuda.device_count(),
        "set_rng_state_all": lambda states: generator.set_state(
            states[torch.cuda.current_device()]
        ),
        "default_generators": (generator,) * 1024,
    }
    for home in (torch.cuda, torch.cuda.random):
        for name, answer in answers.items():
            put(home, name, answer)
    torch.Generator = standing_for(_GENERATOR, lambda device="cpu": _GENERATOR(real_device(device)))

    # torch's checkpointing takes the tensors for the CPU's, and saves only the CPU's state.
    @wrapping(torch, "get_rng_state")
    def get_both(real: Any) -> Any:
        state = real()
        if not sees_gpus():
            state.of_gpu = generator.get_state()
        return state

    @wrapping(torch, "set_rng_state")
    def set_both(real: Any, new_state: Any) -> None:
        real(new_state)
        if hasattr(new_state, "of_gpu"):
            generator.set_state(new_state.of_gpu)
