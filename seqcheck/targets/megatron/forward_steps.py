"""Whose `forward_step` trains: seqcheck's, a checkout's, Megatron-Bridge's or a user's."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from seqcheck.core.errors import CannotCheck
from seqcheck.targets.driver import Job
from seqcheck.targets.megatron import bridge, checkout
from seqcheck.targets.megatron.entry import Batch, GetBatch
from seqcheck.targets.megatron.loading import checkout_of
from seqcheck.targets.megatron.training import ForwardStep, forward_step
from seqcheck.targets.target import Target
from seqcheck.targets.user.loading import import_target
from seqcheck.targets.user.parameters import Parameters

GLUE = "forward_step, get_batch and the loss function are seqcheck's glue around Megatron-Core"
GLUE_AROUND_GET_BATCH = "forward_step and the loss function are seqcheck's glue"
BRIDGE = "bridge"


@dataclass(frozen=True)
class StepSource:
    given: dict[str, Any] = field(default_factory=dict)
    """The recipe's arguments that put it in the place of the glue."""
    stand_ins: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)
    changes: dict[str, Any] = field(default_factory=dict)
    """To the options, for those that it does not accept."""

    @property
    def is_glue(self) -> bool:
        return not self.given


def source_of(job: Job) -> StepSource:
    step, get_batch = (job.settings.get(name) for name in ("forward_step", "get_batch"))
    if step and get_batch:
        raise CannotCheck("Set forward_step or get_batch, and not both: one calls the other.")
    if step == BRIDGE:
        given = {"forward_step": bridge.bridge_step, "loads_on_every_rank": True}
        return StepSource(given, (bridge.FAKED,), bridge.load(), bridge.CHANGES)
    if step:
        return StepSource(
            {"forward_step": _under_arguments(_function(step, "forward_step").function)}
        )
    if get_batch:
        own = _users_get_batch(_function(get_batch, "get_batch"), job)
        step_with = partial(forward_step, get_batch=own)
        return StepSource({"forward_step": step_with}, (GLUE_AROUND_GET_BATCH,))
    if folder := checkout_of(job):
        script = folder / str(job.settings.get("script", "pretrain_gpt.py"))
        step_of_script = _under_arguments(checkout.function_of(script, "forward_step"))
        return StepSource(
            {"forward_step": step_of_script}, changes={"model": checkout.models_of(script)}
        )
    return StepSource(stand_ins=(GLUE,))


def _function(address: object, name: str) -> Target:
    if ":" not in str(address):
        also = f", or as {BRIDGE} for Megatron-Bridge's" if name == "forward_step" else ""
        raise CannotCheck(f"Give {name} as file.py:name or module:name{also}, not {address!r}.")
    code = import_target(str(address))
    if not (isinstance(code, Target) or callable(code)):
        raise CannotCheck(f"{address} is {code!r:.60}, and not a function.")
    return code if isinstance(code, Target) else Target(code)


def _under_arguments(function: Any) -> ForwardStep:
    """A script reads the job from Megatron's `get_args()`."""
    if len(Parameters(function, given=2).required()) or len(Parameters(function).positional) < 2:
        raise CannotCheck("A forward_step takes (data_iterator, model), and needs nothing else.")
    checkout.parser_defaults()

    def step(args: Any, loader: Iterator[Batch] | None, model: Any) -> Any:
        checkout.set_arguments(args)
        return function(loader, model)

    return step


def _users_get_batch(target: Target, job: Job) -> GetBatch:
    """It takes the loader first, as for `kind="get_batch"`. The rest is filled by name."""
    parameters = Parameters(target.function, given=1)
    parameters.require(("layout", "vp_stage", "seq_length", "micro_batch_size", "packed"))
    checkout.parser_defaults()
    setups = [target.setup] if target.setup else []

    def get_batch(loader: Iterator[Batch] | None, args: Any, vp_stage: int | None) -> Batch:
        while setups:
            setups.pop()(job.layout)
        checkout.set_arguments(args)
        known = vars(args) | {"layout": job.layout, "vp_stage": vp_stage, "packed": args.sft}
        batch = target.function(loader, **parameters.pick(known))
        if not isinstance(batch, dict | None):
            raise CannotCheck(
                f"{parameters.name} returned a {type(batch).__name__}, and not a dict of tensors."
            )
        return {"tokens": (batch or {}).get("input_ids"), **(batch or {})}

    return get_batch
