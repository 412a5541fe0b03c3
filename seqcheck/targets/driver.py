"""What the search needs of a target, and what a target is told."""

import errno
import random
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from typing import Protocol

import numpy as np
from packaging.version import Version

from seqcheck.core.case import Case, Value
from seqcheck.core.errors import CannotCheck, SetupFailed, Unsupported
from seqcheck.core.layout import Layout
from seqcheck.core.observation import Crash, Observation
from seqcheck.core.spec import Refusal, TargetSpec
from seqcheck.stand_ins import device
from seqcheck.stand_ins.gpu.patching import CannotPretend
from seqcheck.targets.stopwatch import counted

_LACKS_A_GPU = re.compile(
    "compiled with(out)? CUDA|attribute '_cuda_|'CUDA' backend|NVIDIA driver|No CUDA GPU|NCCL built"
)
"""What torch says where the pretended GPU has a gap."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """Which target to load, and for what."""

    target: str
    kind: str | None = None
    layout: Layout = Layout()
    settings: dict[str, Value] = field(default_factory=dict)
    pins: tuple[str, ...] = ()
    """The releases to load it on, in place of the installed ones."""
    launcher: str | None = None


class Driver(Protocol):
    """A loaded target. On a layout of several ranks, every rank calls `observe` with each case."""

    spec: TargetSpec

    def observe(self, case: Case, rank: int = 0) -> Observation: ...


@dataclass(frozen=True, kw_only=True)
class BuiltIn:
    """A built-in target's entry in the catalogue. Reading it imports none of the libraries."""

    name: str
    summary: str
    load: Callable[[Job], Driver]
    libraries: tuple[str, ...] = ()
    """The distributions that the target imports."""
    optional: tuple[str, ...] = ()
    """Distributions that add options if installed. A pinned environment always has them."""
    runs_deepspeed: bool = False
    """The target also imports DeepSpeed, under Ulysses or a ZeRO engine."""
    needs_gpus: bool = False
    """Its libraries start only where they find GPUs, in any layout. A CPU pretends them."""
    trains: bool = True
    """The target takes optimizer steps, so DeepSpeed's config and offloading apply to it."""
    extra: str = "hf"
    """The extra of seqcheck that installs the libraries."""
    layouts: tuple[Layout, ...] = (Layout(),)
    axes: tuple[str, ...] = ()
    """The axes of a layout that may be larger than 1."""
    code_settings: tuple[str, ...] = ()
    """Settings that name code to import in place of the libraries. No stored file may give them."""
    refusals: tuple[Refusal, ...] = ()
    """What some release is right to refuse. Any other refusal is reported as a warning."""

    def needs(self, layout: Layout, settings: Mapping[str, Value] | None = None) -> tuple[str, ...]:
        """Return the distributions that the target imports in this layout."""
        extra = self.runs_deepspeed and uses_deepspeed(layout, settings or {})
        return (*self.libraries, "deepspeed") if extra else self.libraries


def uses_deepspeed(layout: Layout, settings: Mapping[str, Value]) -> bool:
    asked = settings.get("deepspeed_config") or str(settings.get("engine")).startswith("zero")
    return layout.sp > 1 or bool(asked)


def engine_needs_gpus(job: Job) -> bool:
    """Return whether a trainer's job needs GPUs. Accelerate gives CPU ranks only DDP in fp32."""
    layout = job.layout
    settings = job.settings
    is_plain = settings.get("engine", "ddp") == "ddp" and not settings.get("deepspeed_config")
    may_be_half = settings.get("bf16") or job.launcher == "accelerate"
    return not is_plain or layout.world_size > (1 if may_be_half else layout.dp)


def versions(*distributions: str) -> dict[str, str]:
    """Return the version that this process would import, for each installed distribution."""
    found = {}
    for name in distributions:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def at_least(distribution: str, release: str) -> bool:
    """Return whether this release or a later one is installed.

    A development build counts as the release that it leads to.
    """
    return _release(distribution, *sys.path) >= Version(release)


@cache
def _release(distribution: str, *_: str) -> Version:
    """Return the installed release. Reading it takes milliseconds, so it is cached by the path."""
    return Version(Version(metadata.version(distribution)).base_version)


@dataclass(frozen=True)
class Trait:
    """Something that a range of a library's releases does. Each library has a table of them, such
    as `trl/trl_releases.py`."""

    library: str
    since: str
    until: str | None = None
    """The first release that no longer has the trait."""

    @property
    def holds(self) -> bool:
        """True if the installed release has the trait."""
        has_ended = self.until and at_least(self.library, self.until)
        return at_least(self.library, self.since) and not has_ended

    def require(self, what: str) -> None:
        """Raise Unsupported, naming `what` needs the trait, if the installed release lacks it."""
        if not self.holds:
            found = metadata.version(self.library)
            raise Unsupported(f"{what} needs {self.library} {self.since}, and this is {found}.")


@contextmanager
def keeping_recursion_limit() -> Iterator[None]:
    """Restore the recursion limit if a target lowers it, so seqcheck's own code can still run."""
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
        if device.pretending():
            torch.cuda.manual_seed(seed)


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
        lacks_gpu = isinstance(error, CannotPretend) or _LACKS_A_GPU.search(str(error))
        if device.pretending() and lacks_gpu:
            traceback.print_exc()
            places = [frame for frame in crash.frames if "cuda" not in frame]
            raise SetupFailed(
                f"The target needs more of a GPU than can be pretended: {crash.error} "
                f"under {places[-1] if places else 'torch'}. Check it on a real one."
            ) from None
        observation.crash = crash
