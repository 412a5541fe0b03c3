"""Finds a target by name, and loads its driver."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from seqcheck.core.case import Value
from seqcheck.core.errors import CannotCheck, unknown
from seqcheck.core.layout import Layout
from seqcheck.targets.driver import BuiltIn, Driver, Job, versions
from seqcheck.targets.user.distributed import GetBatchDriver, SharderDriver
from seqcheck.targets.user.libraries import definition_of, imported_versions
from seqcheck.targets.user.loader import LoaderDriver
from seqcheck.targets.user.loading import as_target, import_target
from seqcheck.targets.user.probes import Probe, ProbedCollator
from seqcheck.targets.user.rollout_collator import RolloutCollator

_MODULES = (
    "reference", "accelerate.loader", "accelerate.parallel", "deepspeed.ulysses", "megatron.batch",
    "megatron.dataset", "megatron.train", "transformers.collators", "transformers.models",
    "transformers.templates", "transformers.trainer", "trl.dpo", "trl.gkd", "trl.grpo", "trl.kto",
    "trl.pack", "trl.reward", "trl.rloo", "trl.sft",
)  # fmt: skip
"""The built-in targets, whose names are also their modules'. Each module defines `TARGET`, and
imports its library only inside functions."""
_TRL_TRAINERS = {
    "GKDTrainer": "trl.gkd",  # It comes first, since it derives from SFTTrainer.
    "SFTTrainer": "trl.sft",
    "DPOTrainer": "trl.dpo",
    "GRPOTrainer": "trl.grpo",
    "RLOOTrainer": "trl.rloo",
}
"""The built-in target whose driver also takes a user's subclass of each trainer."""
_ON_RANKS: dict[str, Any] = {
    "sharder": SharderDriver,
    "get_batch": GetBatchDriver,
    "loader": LoaderDriver,
}
"""The driver of each kind of function that can run on several ranks."""


@cache
def built_ins() -> dict[str, BuiltIn]:
    targets = [importlib.import_module(f"seqcheck.targets.{name}").TARGET for name in _MODULES]
    return {target.name: target for target in targets}


def built_in(name: str) -> BuiltIn | None:
    """Return the built-in target of that name, or None for `file.py:name` or `module:name`."""
    if ":" in name:
        return None
    if name.endswith(".py"):
        raise CannotCheck(f"Name what to check in {name}, as in {name}:collate.")
    if name not in built_ins():
        error = unknown("target", name, built_ins())
        raise CannotCheck(f"{error} Name your own code as file.py:name or module:name.")
    return built_ins()[name]


def missing_libraries(
    target: BuiltIn, layout: Layout, settings: Mapping[str, Value] | None = None
) -> list[str]:
    return [name for name in target.needs(layout, settings) if not versions(name)]


def require_libraries(target: BuiltIn, layout: Layout, settings: Mapping[str, Value]) -> None:
    if missing := missing_libraries(target, layout, settings):
        extra = "deepspeed" if missing == ["deepspeed"] else target.extra
        raise CannotCheck(
            f"{target.name} needs {', '.join(missing)}, which is not installed. Install seqcheck "
            f"with its [{extra}] extra, or pin a release: --with {missing[0]}==VERSION."
        )


def check_layout(target: BuiltIn, layout: Layout) -> None:
    """Raise if the layout has more than one rank along an axis that the target lacks."""
    for axis, size in vars(layout).items():
        if size > 1 and axis not in target.axes:
            axes = f"only {', '.join(target.axes)}" if target.axes else "none, and runs on one rank"
            raise CannotCheck(
                f"{target.name} has no {axis} axis: it has {axes}. Change the layout."
            )


def load(job: Job) -> Driver:
    """Import the job's target, built in or the user's, and return its driver."""
    target = built_in(job.target)
    if target is None:
        return user_driver(import_target(job.target), job)
    driver = target.load(job)
    driver.spec = replace(driver.spec, refusals=target.refusals)
    return driver


def user_driver(code: Any, job: Job, probe: Probe | None = None) -> Driver:
    """Return the driver for a user's code, chosen by its kind."""
    target = as_target(code, job.kind)
    if target.kind == "trainer":
        return _trainer_driver(target.function, job)
    if target.kind in _ON_RANKS:
        driver: Driver = _ON_RANKS[target.kind](target, job)
    elif job.layout.world_size > 1:
        raise CannotCheck(
            f"A collator or a packer runs on one rank, not on {job.layout}. "
            "Give it no layout, or say that its kind is sharder or loader."
        )
    elif target.kind == "rollout":
        driver = RolloutCollator(target, job)
    else:
        driver = ProbedCollator(target, job, probe)
    # The versions are read last, since probing the function may import more libraries.
    driver.spec = replace(
        driver.spec,
        versions=imported_versions(target.function),
        definition=definition_of(target.function),
    )
    return driver


def _trainer_driver(trainer: Any, job: Job) -> Driver:
    """Return the driver of the built-in target whose trainer the user's class derives from."""
    if job.layout.pp > 1:
        raise CannotCheck("A trainer has no pp axis: it has dp, tp, cp and sp. Change the layout.")
    classes = getattr(trainer, "__mro__", ())
    bases = {base.__name__ for base in classes if base.__module__.startswith("trl.")}
    name = next((_TRL_TRAINERS[base] for base in _TRL_TRAINERS if base in bases), None)
    if bases and not name:
        raise CannotCheck(
            f"{job.target} derives from {', '.join(sorted(bases))}. Of TRL's trainers, seqcheck "
            f"drives the subclasses of {', '.join(_TRL_TRAINERS)}."
        )
    driver_class: Callable[..., Driver] = built_ins()[name or "transformers.trainer"].load
    return driver_class(job, trainer)
