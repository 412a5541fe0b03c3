"""The device that this worker was launched for, and how a rank takes its GPU."""

import os
from collections.abc import Callable, Iterable
from typing import Any

VARIABLE = "SEQCHECK_DEVICE"
GPUS = "SEQCHECK_GPUS"
"""In a rehearsal, this takes the place of CUDA_VISIBLE_DEVICES."""
REHEARSAL = "rehearsal"
BACKENDS = {"cpu": "gloo", "cuda": "nccl", REHEARSAL: "gloo"}

is_on_gpu: Callable[[Any], bool] = lambda value: getattr(value, "is_cuda", False)  # noqa: E731
"""A rehearsal puts its own test here."""


def has_gpu_tensor(values: Iterable[Any]) -> bool:
    return any(map(is_on_gpu, values))


def current() -> str:
    """`cpu`, `cuda` or `rehearsal`."""
    return os.environ.get(VARIABLE, "cpu")


def rehearsing() -> bool:
    return current() == REHEARSAL


def on_cpu() -> bool:
    """Whether the CPU does the work, as in a rehearsal too. The libraries then need stand-ins."""
    return current() != "cuda"


def as_on_gpu() -> bool:
    """Whether seqcheck makes the choices that it makes for a GPU, as in a rehearsal too."""
    return current() != "cpu"


def for_tensors() -> str:
    return "cuda" if as_on_gpu() else "cpu"


def backend() -> str:
    return BACKENDS[current()]


def take_gpu(local_rank: int | None) -> None:
    """Call this before a target is imported. `local_rank` is None with no process group."""
    if not as_on_gpu():
        return
    import torch

    if local_rank is None:
        # A Trainer that sees several GPUs uses DataParallel, and multiplies its batch size.
        name = GPUS if rehearsing() else "CUDA_VISIBLE_DEVICES"
        os.environ[name] = os.environ.get(name, "0").partition(",")[0]
    else:
        torch.cuda.set_device(local_rank)


def can_initialise() -> bool:
    """False in a fork of a process that has initialised CUDA."""
    import torch

    try:
        torch.cuda.init()
    except RuntimeError:
        return False
    return True
