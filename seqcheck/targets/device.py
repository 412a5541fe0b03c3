"""The device that this worker was launched for."""

import os

VARIABLE = "SEQCHECK_DEVICE"
BACKENDS = {"cpu": "gloo", "cuda": "nccl"}


def current() -> str:
    """`cpu` or `cuda`. On `cuda`, each rank has already made its own GPU the current one."""
    return os.environ.get(VARIABLE, "cpu")


def on_cpu() -> bool:
    return current() == "cpu"


def backend() -> str:
    return BACKENDS[current()]
