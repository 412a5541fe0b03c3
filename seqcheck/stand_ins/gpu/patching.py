"""The tools with which every part of the pretended GPU replaces something, and the shared state."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

PRETENCE = SimpleNamespace(
    gpus=None,  # How many there are, or None for as many as the launcher started ranks.
    current=0,
    used_by=None,  # The id of the process that first used a GPU.
    marks_results=False,  # Whether `misplaced` follows the place of every result.
    has_limits=True,  # Whether forks and ring attention fail where they would on a real GPU.
    used={},  # The descriptions of the stand-ins that were called, as keys.
    report=None,  # It is given each of those descriptions, once.
)
COMPILED = (
    "apex", "amp_C", "bitsandbytes", "causal_conv1d", "deep_ep", "flash_attn", "flashinfer",
    "grouped_gemm", "mamba_ssm", "torchaudio", "torchcodec", "torchvision", "transformer_engine",
    "triton", "vllm", "xformers",
)  # fmt: skip
"""Packages that are built for a GPU, or for one build of torch."""
_TOLD_THE_TRUTH = (
    *(f"{package}." for package in ("torch", *COMPILED)),
    "seqcheck.observer.",
    "seqcheck_parts.observer.",
    "seqcheck.stand_ins.misplaced.",
)
"""Code that chooses kernels, and so takes those that the CPU has, and code that only watches."""


class CannotPretend(RuntimeError):
    """The code needs something of a real GPU that has no stand-in."""


def refuse(what: str, remedy: str) -> NoReturn:
    raise CannotPretend(f"{what} cannot be pretended. {remedy}")


def note_use(description: str) -> None:
    """Record that a stand-in was called."""
    if description not in PRETENCE.used:
        PRETENCE.used[description] = None
        if PRETENCE.report:
            PRETENCE.report(description)


def report_uses(report: Callable[[str], None]) -> None:
    """Give `report` the description of each stand-in that has been called, or will be."""
    PRETENCE.report = report
    for description in PRETENCE.used:
        report(description)


def sees_gpus(depth: int = 3) -> bool:
    """Return whether a caller is told of GPUs. The default is the caller of a `wrapping`."""
    return is_told_of_gpus(sys._getframe(depth).f_globals.get("__name__"))


@functools.cache
def is_told_of_gpus(module: str | None) -> bool:
    if module is None or module == "torch.distributed.run":  # torchrun counts the GPUs.
        return True
    return not f"{module}.".startswith(_TOLD_THE_TRUTH)


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Route `owner.name(...)` through `around(real, ...)`, if torch has such a function."""
    real = getattr(owner, name, None)
    if not callable(real):
        return

    @functools.wraps(real, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(real, *args, **kwargs)

    if isinstance(owner, ModuleType):  # pickle finds a function by these.
        wrapper.__module__ = owner.__name__
        wrapper.__qualname__ = name
    setattr(owner, name, wrapper)


def wrapping(owner: Any, *names: str) -> Callable[[Callable[..., Any]], None]:
    """Return a decorator that gives its function to `wrap`, for each name."""

    def install(around: Callable[..., Any]) -> None:
        for name in names:
            wrap(owner, name, around)

    return install


def put(owner: Any, name: str, value: Any) -> None:
    """Replace an attribute. A function gets a wrapper, since dynamo refuses one with two names."""
    if inspect.isroutine(value):
        wrap(owner, name, lambda _, *args, **kwargs: value(*args, **kwargs))
    else:
        setattr(owner, name, value)


def claim(owner: Any, name: str, pretended: Callable[..., Any]) -> None:
    """Replace a function for every caller but those that are told the truth."""
    wrap(owner, name, lambda real, *a, **k: (pretended if sees_gpus() else real)(*a, **k))


def translate(owner: Any, name: str, **changes: Callable[[Any], Any]) -> None:
    """Pass each named argument of a Python function through its change, given or not."""
    if not hasattr(owner, name):
        return
    signature = inspect.signature(getattr(owner, name))

    def translated(real: Any, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        for parameter in changes.keys() & signature.parameters.keys():
            given = call.arguments.get(parameter, signature.parameters[parameter].default)
            call.arguments[parameter] = changes[parameter](given)
        return real(*call.args, **call.kwargs)

    wrap(owner, name, translated)


def do_nothing(*_: Any, **__: Any) -> None:
    return None


def always(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def standing_for(real: Any, make: Callable[..., Any]) -> Any:
    """Return a class that passes for a class written in C++, and whose calls go to `make`."""

    class StandsFor(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

        def __getattr__(cls, name: str) -> Any:
            return getattr(real, name)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is real

        def __hash__(cls) -> int:
            return hash(real)

    return StandsFor(real.__name__, (), {"__module__": "torch"})
