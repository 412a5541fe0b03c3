"""Chooses the `forward_step` to train with: seqcheck's, a checkout's, Bridge's or a user's."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from seqcheck.core.errors import CannotCheck
from seqcheck.targets.driver import Job
from seqcheck.targets.megatron import bridge, checkout
from seqcheck.targets.megatron.entry import Batch, GetBatch
from seqcheck.targets.megatron.loading import script_of
from seqcheck.targets.megatron.train_recipe import ForwardStep, forward_step
from seqcheck.targets.target import Target, setup_once
from seqcheck.targets.user.loading import import_target
from seqcheck.targets.user.parameters import Parameters

GLUE = "forward_step, get_batch and the loss function are seqcheck's glue around Megatron-Core"
GLUE_AROUND_GET_BATCH = "forward_step and the loss function are seqcheck's glue"
_FROM_ARGUMENTS = {
    "seq_length": "seq_length",
    "micro_batch_size": "micro_batch_size",
    "packed": "sft",
}


@dataclass(frozen=True)
class StepSource:
    """Where the `forward_step` comes from. seqcheck's own is called the glue."""

    given: dict[str, Any] = field(default_factory=dict)
    """The arguments of `train_step` that replace the glue."""
    stand_ins: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)
    changes: dict[str, Any] = field(default_factory=dict)
    """The changes to the offered options, which leave out what this step cannot take."""

    @property
    def is_glue(self) -> bool:
        return not self.given


def source_of(job: Job) -> StepSource:
    chosen = [name for name in ("forward_step", "get_batch", "bridge") if job.settings.get(name)]
    if len(chosen) > 1:
        raise CannotCheck(f"Set only one of {' and '.join(chosen)}: each takes the glue's place.")
    if chosen == ["bridge"]:
        given = {"forward_step": bridge.bridge_step, "loads_on_every_rank": True}
        return StepSource(given, (bridge.FAKED,), bridge.load(), bridge.CHANGES)
    if chosen:
        return _of_user(chosen[0], job)
    if script := script_of(job):
        step = _under_arguments(checkout.function_of(script, "forward_step"))
        return StepSource({"forward_step": step}, changes={"model": checkout.models_of(script)})
    return StepSource(stand_ins=(GLUE,))


def _of_user(name: str, job: Job) -> StepSource:
    address = str(job.settings[name])
    if ":" not in address:
        raise CannotCheck(f"Give {name} as file.py:name or module:name, and not as {address!r}.")
    code = import_target(address)
    if not (isinstance(code, Target) or callable(code)):
        raise CannotCheck(f"{address} is {code!r:.60}, and not a function.")
    target = code if isinstance(code, Target) else Target(code)
    given: dict[str, Any] = {"setup": setup_once(target, job.layout)}
    if name == "forward_step":
        return StepSource(given | {name: _under_arguments(target.function)})
    parameters = Parameters(target.function, given=1)
    given["forward_step"] = partial(forward_step, get_batch=_by_name(target, parameters, job))
    # An option is searched only if the function has a parameter through which to learn of it.
    changes: dict[str, Any] = {} if "vp_stage" in parameters else {"virtual_stages": (1,)}
    if "layout" in parameters:
        changes |= {"mtp": (None,), "mode": "packed" in parameters or ("pretraining",)}
    return StepSource(given, (GLUE_AROUND_GET_BATCH,), changes=changes)


def _under_arguments(function: Any) -> ForwardStep:
    """Wrap a script's `forward_step`, so that Megatron's `get_args()` gives it the job."""
    if Parameters(function, given=2).required() or len(Parameters(function).positional) < 2:
        raise CannotCheck("A forward_step takes (data_iterator, model), and needs nothing else.")
    checkout.parser_defaults()

    def step(args: Any, loader: Iterator[Batch] | None, model: Any) -> Any:
        checkout.set_arguments(args)
        return function(loader, model)

    return step


def _by_name(target: Target, parameters: Parameters, job: Job) -> GetBatch:
    """Wrap a user's `get_batch`, which takes the loader and then arguments filled by name."""
    filled = ("layout", "vp_stage", *_FROM_ARGUMENTS)
    parameters.require(filled, f"After the loader, it may take {', '.join(filled)}.")
    checkout.parser_defaults()

    def get_batch(loader: Iterator[Batch] | None, args: Any, vp_stage: int | None) -> Batch:
        checkout.set_arguments(args)
        known = {name: getattr(args, theirs) for name, theirs in _FROM_ARGUMENTS.items()}
        known |= {"layout": job.layout, "vp_stage": vp_stage}
        batch = target.function(loader, **parameters.pick(known))
        if not isinstance(batch, Mapping | None):
            raise CannotCheck(
                f"{parameters.name} returned a {type(batch).__name__}, and not a dict of tensors. "
                "Give the forward_step that reads it: --set forward_step=file.py:name."
            )
        return {"tokens": (batch or {}).get("input_ids"), **(batch or {})}

    return get_batch
