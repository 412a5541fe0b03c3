"""The operators that DeepSpeed would compile, in plain torch."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch

from ...observer.imports import after_import
from .patching import always, do_nothing, note_use, put, refuse

PLAIN_ADAM = "DeepSpeed's fused and CPU Adam are plain torch"


def adam_step(tensors: Any, step: int, decouples: bool, corrects: bool, *rates: float) -> None:
    """Update a weight and its two moments in place, computing in fp32.

    `rates` are the learning rate, the two betas, epsilon and the weight decay.
    """
    note_use(PLAIN_ADAM)
    rate, beta1, beta2, epsilon, decay = rates
    gradient, weight, mean, square = (tensor.detach().float() for tensor in tensors)
    if not decouples:
        gradient = gradient + decay * weight
    mean = torch.lerp(gradient, mean, beta1)
    square = torch.lerp(gradient * gradient, square, beta2)
    first, second = (1 - beta**step if corrects else 1 for beta in (beta1, beta2))
    update = mean / first / ((square / second).sqrt() + epsilon)
    if decouples:
        update += decay * weight
    for tensor, new in zip(tensors[1:], (weight - rate * update, mean, square)):
        tensor.data.copy_(new)


def multi_tensor_adam(chunk: int, overflow: Any, lists: Any, *options: Any) -> None:
    rate, beta1, beta2, epsilon, step, decouples, corrects, decay = options
    for tensors in zip(*lists):
        adam_step(tensors, step, decouples, corrects, rate, beta1, beta2, epsilon, decay)


class CpuAdam:
    destroy_adam = do_nothing

    def __init__(self) -> None:
        self._decouples: dict[int, bool] = {}

    def create_adam(self, optimizer: int, *options: Any) -> None:
        self._decouples[optimizer] = options[5]

    def adam_update(self, optimizer: int, step: int, *options: Any) -> None:
        *rates, corrects, weight, gradient, mean, square = options
        tensors = (gradient, weight, mean, square)
        adam_step(tensors, step, self._decouples[optimizer], corrects, *rates)


def _load(builder: Any, *_: Any, **__: Any) -> Any:
    if builder.name == "fused_adam":
        return SimpleNamespace(multi_tensor_adam=multi_tensor_adam)
    if builder.name != "cpu_adam":
        refuse(f"DeepSpeed's {builder.name} operator", "Turn off the option that uses it.")
    return CpuAdam()


def _replace_builder(module: Any) -> None:
    put(module.OpBuilder, "load", _load)
    put(module, "installed_cuda_version", always(tuple(map(int, torch.version.cuda.split(".")))))
    # It would try to compile against each library that an operator can use.
    put(module.OpBuilder, "has_function", always(False))


def pretend_deepspeed_ops() -> None:
    after_import("deepspeed.ops.op_builder.builder", _replace_builder)
