"""Watches a real trainer: what its collator returns, what its model is given, and each step.

Everything here is plain, since `seqcheck script` pastes it.
"""

import copy
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from itertools import chain
from typing import Any

from seqcheck.exact.gathering import RecordedStep, from_every_rank
from seqcheck.targets.recipe import Record
from seqcheck.tiny.models import backbone_of


class RecordedCollator:
    """Records each batch, and is otherwise the collator that it wraps."""

    def __init__(self, collator: Any, record: Record) -> None:
        self.__dict__.update(_collator=collator, _record=record)

    def __call__(self, rows: Any) -> Any:
        batch = self._collator(rows)
        self._record.add_collated(batch)
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_collator"], name)


def before_each(trainer: Any, method: str, note: Callable[[Any], None]) -> None:
    """Call `note` with each batch that the trainer's step of this name is given."""
    real = getattr(trainer, method)

    def step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        note(inputs)
        return real(model, inputs, *args, **kwargs)

    setattr(trainer, method, step)


def listen(trainer: Any, **reactions: Callable[[dict[str, Any]], None]) -> None:
    """Call each function at the `TrainerCallback` event that its keyword names, with the event's
    keyword arguments."""
    from transformers import TrainerCallback

    # Each listener has a class of its own, since a trainer warns of two callbacks of one class.
    methods = {name: lambda *_, to=react, **event: to(event) for name, react in reactions.items()}
    trainer.add_callback(type("Listener", (TrainerCallback,), methods))


def watch_steps(record: Record, trainer: Any, model: Any, evaluates: bool) -> list[RecordedStep]:
    """Return a list that holds the current epoch's steps. An evaluation counts as one step."""
    import torch

    from seqcheck.observer.model_calls import ModelCalls

    steps: list[RecordedStep] = []
    last_ids: Any = object()

    def before_model(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal last_ids
        inputs = named_inputs(args, kwargs)
        # Skip a second pass for metrics. In an evaluation it is known only by reusing the tensor.
        if evaluates and inputs.get("input_ids") is last_ids:
            return
        last_ids = inputs.get("input_ids")
        record.add_model_input(inputs)
        # CP puts the whole tensors back in place after the step.
        steps[-1]["forwards"].append({"inputs": copy.deepcopy(inputs), "hidden": None})

    def after_backbone(_: Any, __: Any, output: Any) -> None:
        if evaluates or torch.is_grad_enabled():
            steps[-1]["forwards"][-1]["hidden"] = unsharded(output[0])

    def begin_step() -> None:
        weights = whole_weights(trainer.model_wrapped, model, record.reference_model)
        steps.append({"before": weights, "forwards": [], "after": None, "loss": None})

    def begin_epoch(_: Any) -> None:
        record.new_epoch()
        steps.clear()
        begin_step()

    def end_step(_: Any) -> None:
        begin_step()
        steps[-2]["after"] = steps[-1]["before"]

    def note_loss(event: dict[str, Any]) -> None:
        if "loss" in event["logs"] and len(steps) > 1:
            steps[-2]["loss"] = float(event["logs"]["loss"])

    ModelCalls([model, backbone_of(model)], before_model, always=evaluates)
    backbone_of(model).register_forward_hook(after_backbone)
    listen(trainer, on_epoch_begin=begin_epoch, on_step_end=end_step, on_log=note_loss)
    if evaluates:
        begin_step()
    return steps


def named_inputs(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the data among a forward call's arguments."""
    import torch

    given = dict(zip(("input_ids", "attention_mask"), args, strict=False), **kwargs)
    return {k: v for k, v in given.items() if isinstance(v, torch.Tensor | int | list | dict)}


def whole_weights(wrapped: Any, model: Any, reference: Any) -> dict[str, Any]:
    """Return each of the model's weights whole, however it is sharded. Every rank must call this.

    `wrapped` is the model inside its engine, and `reference` is an unsharded copy.
    """
    # ZeRO-0 steps an fp32 copy of each bf16 weight. Rounding to bf16 would lose most of a step.
    optimizer = getattr(wrapped, "optimizer", None)
    rounded, exact = (chain(*getattr(optimizer, f"fp{bits}_groups", ())) for bits in (16, 32))
    copies = dict(zip(rounded, exact, strict=False))
    # FSDP1 shards flat buffers, so only it can give the weights their shapes back.
    with getattr(type(wrapped), "summon_full_params", nullcontext)(wrapped):
        weights = {
            name.replace("_fsdp_wrapped_module.", ""): unsharded(copies.get(weight, weight))
            for name, weight in model.named_parameters()
        }
    whole = reference.state_dict()
    return {name: joined_over_tp(w, whole.get(name, w).shape) for name, w in weights.items()}


def unsharded(tensor: Any) -> Any:
    """Return an fp32 copy on the CPU, gathered if ZeRO or a device mesh has sharded the tensor."""
    if hasattr(tensor, "ds_id") or (hasattr(tensor, "_hp_mapping") and tensor.element_size() < 4):
        from deepspeed.utils import safe_get_full_fp32_param

        tensor = safe_get_full_fp32_param(tensor)
    elif hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    return tensor.detach().cpu().float().clone()


def joined_over_tp(weight: Any, shape: Any) -> Any:
    """Join a weight that is smaller than `shape` with its TP peers, which are neighbouring ranks.
    Early releases of transformers 5 keep a TP shard as a plain tensor."""
    import torch
    import torch.distributed as dist

    for dim, (own, whole) in enumerate(zip(weight.shape, shape, strict=True)):
        if own != whole:
            size = whole // own
            first = dist.get_rank() // size * size
            return torch.cat(from_every_rank(weight)[first : first + size], dim)
    return weight
