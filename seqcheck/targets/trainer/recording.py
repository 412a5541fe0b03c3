"""Watches a real trainer: what its collator returns, what its model is given, and each step.

Everything here is plain, since `seqcheck script` pastes it.
"""

from collections.abc import Callable, Mapping
from typing import Any

from seqcheck.targets.recipe import Record
from seqcheck.targets.trainer.weights import unsharded, whole_weights
from seqcheck.tiny.models import backbone_of


class RecordedCollator:
    """Records each batch, and is otherwise the collator that it wraps."""

    def __init__(self, collator: Any, record: Record) -> None:
        self.__dict__.update(_collator=collator, _record=record)

    def __call__(self, rows: Any) -> Any:
        batch = self._collator(rows)
        self._record("collated", batch)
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
    """Returns a list that holds the current epoch's steps. An evaluation counts as one step."""
    import torch
    from transformers import TrainerCallback

    from seqcheck.observer.model_calls import ModelCalls

    steps: list[dict[str, Any]] = []
    evaluated: list[Any] = []

    def before_model(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = named_inputs(args, kwargs)
        # With no gradient to tell them apart, a second pass for metrics has the same tensor.
        if evaluates and any(inputs.get("input_ids") is ids for ids in evaluated):
            return
        evaluated[:] = [inputs.get("input_ids")]
        record("model_input", inputs)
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
            record("new_epoch", None)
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
    steps += [next_step()] if evaluates else []
    return steps


def named_inputs(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The data among a forward call's arguments."""
    import torch

    given = dict(zip(("input_ids", "attention_mask"), args, strict=False), **kwargs)
    return {k: v for k, v in given.items() if isinstance(v, torch.Tensor | int | list | dict)}
