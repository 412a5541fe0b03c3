"""Turns the pretended GPU on."""

from __future__ import annotations

import os

from .attention import pretend_attention
from .collectives import pretend_nccl
from .cuda_module import pretend_cuda_module
from .deepspeed_ops import pretend_deepspeed_ops
from .packages import pretend_packages
from .patching import PRETENCE
from .placement import operators_that_take, pretend_placement
from .randomness import pretend_generator
from .torch_features import pretend_features


def pretend_gpus(has_limits: bool) -> None:
    """Pretend for the life of this process and of its forks. Call it before a library's import."""
    PRETENCE.has_limits = has_limits
    # These kept the process off the real GPUs, as the pretence now does.
    os.environ.pop("DS_ACCELERATOR", None)
    if not os.environ.get("CUDA_VISIBLE_DEVICES"):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    pretend_packages()
    pretend_torch()


def pretend_torch() -> None:
    pretend_placement()
    pretend_generator(operators_that_take("generator") - {"Generator"})
    pretend_cuda_module()
    pretend_nccl()
    pretend_features()
    pretend_attention()
    pretend_deepspeed_ops()
