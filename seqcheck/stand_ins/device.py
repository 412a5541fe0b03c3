"""The device that this worker was launched for, and how a rank takes its GPU.

On `cpu`, the GPUs are pretended for a job whose libraries need them. In a `rehearsal` they are
pretended for every job, with a real GPU's limits and a check for misplaced tensors.
"""

import os
from collections.abc import Iterable
from typing import Any

from seqcheck.stand_ins.gpu.patching import PRETENCE, note_use

VARIABLE = "SEQCHECK_DEVICE"
REHEARSAL = "rehearsal"
PRETENDED_GPUS = "the GPUs are pretended, and the CPU and gloo do all the work"


def has_gpu_tensor(values: Iterable[Any]) -> bool:
    return any(getattr(value, "is_cuda", False) for value in values)


def current() -> str:
    """Return the name of this worker's device: `cpu`, `cuda` or `rehearsal`."""
    return os.environ.get(VARIABLE, "cpu")


def rehearsing() -> bool:
    return current() == REHEARSAL


def on_cpu() -> bool:
    """Return whether the CPU does the work. True in a rehearsal."""
    return current() != "cuda"


def has_gpu_limits() -> bool:
    """Return whether the search keeps to what a GPU's kernels take. True in a rehearsal."""
    return current() != "cpu"


def pretending() -> bool:
    return PRETENDED_GPUS in PRETENCE.used


def sees_gpu() -> bool:
    """Return whether libraries find a GPU here, real or pretended."""
    return current() == "cuda" or pretending()


def for_tensors() -> str:
    return "cuda" if sees_gpu() else "cpu"


def backend() -> str:
    return "nccl" if sees_gpu() else "gloo"


def pretend() -> None:
    """Pretend GPUs for the life of this process, unless it sees some already."""
    if sees_gpu():
        return
    from seqcheck.stand_ins.gpu.pretending import pretend_gpus
    from seqcheck.stand_ins.misplaced import follow_places

    pretend_gpus(has_limits=rehearsing())
    note_use(PRETENDED_GPUS)
    if rehearsing():
        follow_places()


def take_gpu(local_rank: int | None) -> None:
    """Select this rank's GPU. Call this before a target is imported.

    `local_rank` is None if there is no process group.
    """
    if not sees_gpu():
        return
    import torch

    if local_rank is None:
        # A Trainer that sees several GPUs uses DataParallel, and multiplies its batch size.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.partition(",")[0]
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
