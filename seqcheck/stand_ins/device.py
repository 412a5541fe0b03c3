"""The device that this worker was launched for, and how a rank takes its GPU."""

import os
from collections.abc import Callable, Iterable
from typing import Any

VARIABLE = "SEQCHECK_DEVICE"
GPUS = "SEQCHECK_GPUS"
"""The variable that lists the pretended GPUs in a rehearsal, as CUDA_VISIBLE_DEVICES would."""
REHEARSAL = "rehearsal"
PRETENDED_GPUS = "this is a rehearsal: the GPUs are pretended, and the CPU and gloo do all the work"
BACKENDS = {"cpu": "gloo", "cuda": "nccl", REHEARSAL: "gloo"}

is_on_gpu: Callable[[Any], bool] = lambda value: getattr(value, "is_cuda", False)  # noqa: E731
"""Return whether a value is a tensor on a GPU. A rehearsal replaces this function."""


def has_gpu_tensor(values: Iterable[Any]) -> bool:
    return any(map(is_on_gpu, values))


def current() -> str:
    """Return the name of this worker's device: `cpu`, `cuda` or `rehearsal`."""
    return os.environ.get(VARIABLE, "cpu")


def rehearsing() -> bool:
    return current() == REHEARSAL


def on_cpu() -> bool:
    """Return whether the CPU does the work, so that stand-ins are needed. True in a rehearsal."""
    return current() != "cuda"


def as_on_gpu() -> bool:
    """Return whether seqcheck takes its code paths for a GPU. True in a rehearsal."""
    return current() != "cpu"


def for_tensors() -> str:
    return "cuda" if as_on_gpu() else "cpu"


def backend() -> str:
    return BACKENDS[current()]


def take_gpu(local_rank: int | None) -> None:
    """Select this rank's GPU. Call this before a target is imported.

    `local_rank` is None if there is no process group.
    """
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
    """Return whether CUDA can start here. It cannot in a fork of a process that has used it."""
    import torch

    try:
        torch.cuda.init()
    except RuntimeError:
        return False
    return True
