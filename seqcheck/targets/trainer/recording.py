"""Watches a real trainer: what its collator returns, what its model is given, and each step.

Everything here is plain, since `seqcheck script` pastes it.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from itertools import chain
from typing import Any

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


def watch_steps(
    record: Record, trainer: Any, model: Any, shapes: dict[str, Any], evaluates: bool
) -> list[dict[str, Any]]:
    """Return a list that holds the current epoch's steps. An evaluation counts as one step."""
    import torch
    from transformers import TrainerCallback

    from seqcheck.observer.model_calls import ModelCalls

    steps: list[dict[str, Any]] = []
    evaluated: list[Any] = []

    def before_model(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = named_inputs(args, kwargs)
        # Skip a second pass for metrics. In an evaluation, only its tensor gives it away.
        if evaluates and any(inputs.get("input_ids") is ids for ids in evaluated):
            return
        evaluated[:] = [inputs.get("input_ids")]
        record.add_model_input(inputs)
        # CP puts the whole tensors back in place after the step.
        kept = {k: v.clone() if torch.is_tensor(v) else v for k, v in inputs.items()}
        steps[-1]["forwards"].append({"inputs": kept, "hidden": None})

    def after_backbone(_: Any, __: Any, output: Any) -> None:
        if evaluates or torch.is_grad_enabled():
            steps[-1]["forwards"][-1]["hidden"] = unsharded(output[0])

    def next_step() -> dict[str, Any]:
        weights = whole_weights(trainer, model, shapes)
        return {"before": weights, "forwards": [], "after": None, "loss": None}

    class StepWatcher(TrainerCallback):  # type: ignore[misc]
        def on_epoch_begin(self, *_: Any, **__: Any) -> None:
            record.new_epoch()
            steps[:] = [next_step()]

        def on_step_end(self, *_: Any, **__: Any) -> None:
            steps.append(next_step())
            steps[-2]["after"] = steps[-1]["before"]

        def on_log(self, *_: Any, logs: dict[str, float] | None = None, **__: Any) -> None:
            if logs and "loss" in logs and len(steps) > 1:
                steps[-2]["loss"] = float(logs["loss"])

    ModelCalls([model, backbone_of(model)], before_model, always=evaluates)
    backbone_of(model).register_forward_hook(after_backbone)
    trainer.add_callback(StepWatcher())
    if evaluates:
        steps.append(next_step())
    return steps


def named_inputs(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the data among a forward call's arguments."""
    import torch

    given = dict(zip(("input_ids", "attention_mask"), args, strict=False), **kwargs)
    return {k: v for k, v in given.items() if isinstance(v, torch.Tensor | int | list | dict)}


def whole_weights(trainer: Any, model: Any, shapes: dict[str, Any]) -> dict[str, Any]:
    """Return each weight whole, however it is sharded. Every rank must call this. `shapes` are
    those of the model before it was sharded."""
    # FSDP1 shards flat buffers, so only it can give the weights their shapes back.
    summon = getattr(type(trainer.model_wrapped), "summon_full_params", nullcontext)
    full = fp32_copies(getattr(trainer.model_wrapped, "optimizer", None))
    with summon(trainer.model_wrapped):
        weights = {
            name.replace("_fsdp_wrapped_module.", ""): unsharded(full.get(weight, weight))
            for name, weight in model.named_parameters()
        }
    return {name: joined_over_tp(w, shapes.get(name, w.shape)) for name, w in weights.items()}


def fp32_copies(optimizer: Any) -> dict[Any, Any]:
    """Map each bf16 weight to the fp32 copy that ZeRO-0 steps. Rounding to bf16 would lose most of
    a step."""
    rounded, exact = (getattr(optimizer, f"fp{bits}_groups", ()) for bits in (16, 32))
    return dict(zip(chain(*rounded), chain(*exact), strict=False))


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
            shards: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(shards, weight)
            size = whole // own
            first = dist.get_rank() // size * size
            return torch.cat(shards[first : first + size], dim)
    return weight
