"""What the search needs of a target, and what a target is told."""

import errno
import random
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from typing import Protocol

import numpy as np
from packaging.version import Version

from seqcheck.core.case import Case, Value
from seqcheck.core.errors import CannotCheck, SetupFailed
from seqcheck.core.layout import Layout
from seqcheck.core.observation import Crash, Observation
from seqcheck.core.spec import Refusal, TargetSpec
from seqcheck.stand_ins import device
from seqcheck.targets.stopwatch import counted

_ABOUT_A_GPU = re.compile("cuda|nccl|nvidia|cublas|cudnn|accelerator device|triton", re.I)


@dataclass(frozen=True, kw_only=True)
class Job:
    """Which target to load, and for what."""

    target: str
    kind: str | None = None
    layout: Layout = Layout()
    settings: dict[str, Value] = field(default_factory=dict)


class Driver(Protocol):
    """A loaded target. On a layout of several ranks, every rank calls `observe` with each case."""

    spec: TargetSpec

    def observe(self, case: Case, rank: int = 0) -> Observation: ...


@dataclass(frozen=True, kw_only=True)
class BuiltIn:
    name: str
    summary: str
    load: Callable[[Job], Driver]
    libraries: tuple[str, ...] = ()
    """The distributions that it imports."""
    optional: tuple[str, ...] = ()
    """Those that give it more options if they are installed. Beside a pin, they always are."""
    runs_deepspeed: bool = False
    """It imports DeepSpeed as well, under Ulysses or a ZeRO engine."""
    trains: bool = True
    """It takes optimizer steps, so DeepSpeed's config and offloading concern it."""
    extra: str = "hf"
    """The extra of seqcheck that installs them."""
    layouts: tuple[Layout, ...] = (Layout(),)
    axes: tuple[str, ...] = ()
    """The axes of a layout that may be larger than 1."""
    code_settings: tuple[str, ...] = ()
    """Settings that name code to import in place of the libraries. No stored file may give them."""
    refusals: tuple[Refusal, ...] = ()
    """What some release is right to refuse. Any other refusal is reported as a warning."""

    def needs(self, layout: Layout, settings: Mapping[str, Value] | None = None) -> tuple[str, ...]:
        extra = self.runs_deepspeed and uses_deepspeed(layout, settings or {})
        return (*self.libraries, "deepspeed") if extra else self.libraries


def uses_deepspeed(layout: Layout, settings: Mapping[str, Value]) -> bool:
    asked = settings.get("deepspeed_config") or str(settings.get("engine")).startswith("zero")
    return layout.sp > 1 or bool(asked)


def versions(*distributions: str) -> dict[str, str]:
    """The versions that this process would import, of those that are installed."""
    found = {}
    for name in distributions:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def at_least(distribution: str, release: str) -> bool:
    """A development build counts as the release that it leads to."""
    return _release(distribution, *sys.path) >= Version(release)


@cache
def _release(distribution: str, *_: str) -> Version:
    """It takes milliseconds to read, and changes only with the path."""
    return Version(Version(metadata.version(distribution)).base_version)


@contextmanager
def keeping_recursion_limit() -> Iterator[None]:
    """seqcheck's own code must not run under a limit that a target has lowered."""
    limit = sys.getrecursionlimit()
    try:
        yield
    finally:
        sys.setrecursionlimit(max(limit, sys.getrecursionlimit()))


def seed_globally(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


@contextmanager
def catching_crash(
    observation: Observation, *, building: bool | Callable[[], bool] = False
) -> Iterator[None]:
    """Time the code under test, and record whatever it raises as its crash."""
    try:
        with counted(), keeping_recursion_limit():
            yield
    except (CannotCheck, KeyboardInterrupt):
        raise
    except BaseException as error:
        if isinstance(error, RuntimeError) and "CUDA in forked subprocess" in str(error):
            raise SetupFailed(
                "The target uses CUDA, which this process had initialised before it was forked. "
                "Check it from the command line, or pass isolate=False."
            ) from None
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise SetupFailed(f"The disk is full, so nothing can be judged: {error}.") from None
        crash = Crash.of(error, building=building() if callable(building) else building)
        if device.rehearsing() and _ABOUT_A_GPU.search(str(error)):
            traceback.print_exc()
            places = [frame for frame in crash.frames if not _ABOUT_A_GPU.search(frame)]
            raise SetupFailed(
                f"The target needs more of a GPU than the rehearsal can pretend: {crash.error} "
                f"under {places[-1] if places else 'torch'}. Check it on a real one."
            ) from None
        observation.crash = crash
