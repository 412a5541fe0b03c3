"""Chooses the `forward_step` to train with: seqcheck's, a checkout's, Bridge's or a user's."""

import sys
from collections.abc import Iterator, Mapping
from functools import partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import MagicMock

import torch
from megatron.core import utils

from seqcheck.core.errors import CannotCheck
from seqcheck.targets.driver import Job, versions
from seqcheck.targets.megatron import checkout
from seqcheck.targets.megatron.entry import Batch, GetBatch, Loader
from seqcheck.targets.megatron.jobs import ONE_PACKED_ROW, script_of
from seqcheck.targets.megatron.train_recipe import ForwardStep, forward_step
from seqcheck.targets.target import Target, setup_once
from seqcheck.targets.user.loading import import_target
from seqcheck.targets.user.parameters import Parameters

GLUE = "forward_step, get_batch and the loss function are seqcheck's glue around Megatron-Core"
GLUE_AROUND_GET_BATCH = "forward_step and the loss function are seqcheck's glue"
BRIDGE_FAKED = (
    "Megatron-Bridge's config, timers, LoRA and distillation are faked, so its validation of a "
    "job does not run; its batches are Megatron's, with the boundaries under Bridge's keys"
)
BRIDGE_MOCKED = (
    "megatron.bridge.training.config",
    "megatron.bridge.training.state",
    "megatron.bridge.training.post_training.distillation",
    "megatron.bridge.peft.lora",
    "megatron.bridge.data.packing.algorithms",
    "modelopt",
    "modelopt.torch",
    "modelopt.torch.distill",
)


class StepSource(NamedTuple):
    """Where the `forward_step` comes from. seqcheck's own is called the glue."""

    given: dict[str, Any]
    """The arguments of `train_step` that replace the glue."""
    stand_ins: tuple[str, ...]
    changes: dict[str, Any]
    """The changes to the offered options, which leave out what this step cannot take."""


def source_of(job: Job) -> StepSource:
    """Return the `forward_step` that the job's settings choose."""
    chosen = [name for name in ("forward_step", "get_batch", "bridge") if job.settings.get(name)]
    if len(chosen) > 1:
        raise CannotCheck(f"Set only one of {' and '.join(chosen)}: each takes the glue's place.")
    if chosen == ["bridge"]:
        if not versions("megatron-bridge"):
            raise CannotCheck(
                "bridge=true needs megatron-bridge. Pin it: --with megatron-bridge==VERSION."
            )
        import_bridge()
        given = {"forward_step": bridge_step, "loads_on_every_rank": True}
        # Bridge's collator, which is not run, packs a batch into one row.
        return StepSource(given, (BRIDGE_FAKED,), {"micro_batch_size": ONE_PACKED_ROW})
    if chosen:
        return _of_user(chosen[0], job)
    if script := script_of(job):
        step = _under_arguments(checkout.function_of(script, "forward_step"))
        return StepSource({"forward_step": step}, (), {"model": checkout.models_of(script)})
    return StepSource({}, (GLUE,), {})


def _of_user(name: str, job: Job) -> StepSource:
    address = str(job.settings[name])
    if ":" not in address:
        raise CannotCheck(f"Give {name} as file.py:name or module:name, and not as {address!r}.")
    code = import_target(address)
    target = code if isinstance(code, Target) else Target(code)
    if not callable(target.function):
        raise CannotCheck(f"{address} is {code!r:.60}, and not a function.")
    given: dict[str, Any] = {"setup": setup_once(target, job.layout)}
    if name == "forward_step":
        return StepSource(given | {name: _under_arguments(target.function)}, (), {})
    parameters = Parameters(target.function, given=1)
    given["forward_step"] = partial(forward_step, get_batch=_by_name(target, parameters, job))
    # An option is searched only if the function has a parameter through which to learn of it.
    changes: dict[str, Any] = {} if "vp_stage" in parameters else {"virtual_stages": (1,)}
    if "layout" in parameters:
        changes |= {"mtp": (None,), "mode": "packed" in parameters or ("pretraining",)}
    return StepSource(given, (GLUE_AROUND_GET_BATCH,), changes)


def _under_arguments(function: Any) -> ForwardStep:
    """Wrap a script's `forward_step`, so that Megatron's `get_args()` gives it the job."""
    parameters = Parameters(function, given=2)
    if parameters.required() or len(parameters.positional) < 2:
        raise CannotCheck("A forward_step takes (data_iterator, model), and needs nothing else.")
    checkout.parser_defaults()

    def step(args: Any, loader: Loader, model: Any) -> Any:
        checkout.set_arguments(args)
        return function(loader, model)

    return step


def _by_name(target: Target, parameters: Parameters, job: Job) -> GetBatch:
    """Wrap a user's `get_batch`, which takes the loader and then arguments filled by name."""
    filled = ("layout", "vp_stage", "seq_length", "micro_batch_size", "packed")
    parameters.require(filled, f"After the loader, it may take {', '.join(filled)}.")
    checkout.parser_defaults()

    def get_batch(loader: Loader, args: Any, vp_stage: int | None) -> Batch:
        checkout.set_arguments(args)
        values = (job.layout, vp_stage, args.seq_length, args.micro_batch_size, args.sft)
        known = dict(zip(filled, values, strict=True))
        batch = target.function(loader, **parameters.pick(known))
        if not isinstance(batch, Mapping | None):
            raise CannotCheck(
                f"{parameters.name} returned a {type(batch).__name__}, and not a dict of tensors. "
                "Give the forward_step that reads it: --set forward_step=file.py:name."
            )
        return {"tokens": batch.get("input_ids"), **batch} if batch else {}

    return get_batch


def import_bridge() -> Any:
    """Return Bridge's `gpt_step` module, with mocks for the modules that it does not need.

    The package's own `__init__` is not run, since it imports every model that Bridge has.
    """
    if "megatron.bridge" not in sys.modules:
        spec: Any = find_spec("megatron.bridge")
        sys.modules["megatron.bridge"] = module_from_spec(spec)
        for name in BRIDGE_MOCKED:
            sys.modules[name] = MagicMock(GPTDatasetConfig=type("GPTDatasetConfig", (), {}))
    step: Any = import_module("megatron.bridge.training.gpt_step")
    # Before 0.6.0 Bridge imports the THD index itself, so give it the stand-in that Megatron has.
    if hasattr(step, "is_te_min_version") and isinstance(utils.tex, SimpleNamespace):
        index: Any = utils.tex
        sys.modules["transformer_engine_torch"] = index
        step.is_te_min_version = lambda _: True
    return step


def bridge_step(args: Any, loader: Iterator[Batch], model: Any) -> Any:
    """Run Megatron-Bridge's own `forward_step`, with its `get_batch` and loss, from its wheel."""
    packing = SimpleNamespace(packed_sequence_size=args.seq_length) if args.sft else None
    dataset = SimpleNamespace(
        enable_offline_packing=args.sft,
        offline_packing_specs=packing,
        packed_sequence_specs=packing,
    )
    checks = SimpleNamespace(check_for_nan_in_loss=False, check_for_spiky_loss=False)
    config = SimpleNamespace(model=model.config, dataset=dataset, rerun_state_machine=checks)
    state = SimpleNamespace(cfg=config, timers=MagicMock(), straggler_timer=MagicMock())
    return import_bridge().forward_step(state, map(under_bridge_keys, loader), model)


def under_bridge_keys(batch: Batch) -> Batch:
    """Return the batch with its boundaries as Bridge's packed dataset gives them.

    They end with -1, and `cu_seqlens_argmin` holds the index of that.
    """
    if "cu_seqlens" not in batch:
        return batch
    offsets = batch["cu_seqlens"].unique_consecutive()
    return batch | {
        "cu_seqlens": torch.nn.functional.pad(offsets, (0, 1), value=-1)[None],
        "cu_seqlens_argmin": torch.tensor([[len(offsets)]]),
        "max_seqlen": batch["max_seqlen"][None],
    }
