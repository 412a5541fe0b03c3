"""Watches a real trainer: what its collator returns, what its model is given, and each step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import TrainerCallback

from seqcheck.core.fields import BY_KEY
from seqcheck.core.observation import Array, Snapshot

Weights = dict[str, Any]


@dataclass
class Forward:
    arguments: Snapshot
    hidden: Array | None = None
    """The last hidden states. Some trainers never compute logits in one piece."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Forward":
        return cls(Snapshot.of({key: value for key, value in given.items() if key in BY_KEY}))


@dataclass
class Window:
    """The micro-batches of one optimizer step, and the weights on either side of it."""

    before: Weights
    forwards: list[Forward] = field(default_factory=list)
    after: Weights | None = None
    loss: float | None = None


class _Recorded:
    """A collator that keeps a copy of what it returns, and is otherwise the one it wraps."""

    def __init__(self, collator: Any, record: Callable[[Any], None]) -> None:
        self.__dict__.update(_collator=collator, _record=record)

    def __call__(self, rows: Any) -> Any:
        batch = self._collator(rows)
        self._record(batch)
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_collator"], name)


class Recorder(TrainerCallback):  # type: ignore[misc]
    """Keeps the records of the last of `epochs` epochs, and then stops the training."""

    def __init__(
        self, trainer: Any, model: Any, epochs: int, snapshot: Callable[[Any], Snapshot]
    ) -> None:
        self.model, self.epochs_left = model, epochs
        self.collated: list[Snapshot] = []
        self.windows: list[Window] = []
        self._outer: dict[str, Any] | None = None
        trainer.data_collator = _Recorded(
            trainer.data_collator, lambda batch: self.collated.append(snapshot(batch))
        )
        trainer.add_callback(self)

    def hook(self) -> None:
        self.model.register_forward_pre_hook(self._called, with_kwargs=True)
        backbone(self.model).register_forward_pre_hook(self._entered, with_kwargs=True)
        backbone(self.model).register_forward_hook(self._left)

    def bypass_model(self, trainer: Any) -> None:
        """Record what each training step is given, for a case that is too large for the model."""

        def training_step(_: Any, inputs: dict[str, Any], *__: Any, **___: Any) -> Any:
            self._record(inputs)
            return torch.zeros((), device=trainer.args.device)

        trainer.training_step = training_step

    @property
    def forwards(self) -> list[Forward]:
        return [forward for window in self.windows for forward in window.forwards]

    def _called(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._outer = dict(zip(("input_ids", "attention_mask"), args, strict=False)) | kwargs

    def _entered(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # A trainer with a fused loss may call the backbone directly. Passes without gradients,
        # for a reference policy or a metric, train nothing.
        outer, self._outer = self._outer, None
        if torch.is_grad_enabled():
            self._record(
                outer or dict(zip(("input_ids", "attention_mask"), args, strict=False)) | kwargs
            )

    def _record(self, given: dict[str, Any]) -> None:
        self.windows[-1].forwards.append(Forward.of(given))

    def _left(self, _: Any, __: Any, output: Any) -> None:
        if torch.is_grad_enabled():
            self.windows[-1].forwards[-1].hidden = _whole(output[0]).float().numpy().copy()

    def _weights(self) -> Weights:
        return {
            name: _whole(parameter).float().clone()
            for name, parameter in self.model.named_parameters()
        }

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.collated.clear()
        self.windows = [Window(self._weights())]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.windows[-1].after = weights = self._weights()
        self.windows.append(Window(weights))

    def on_log(self, *_: Any, logs: dict[str, float] | None = None, **__: Any) -> None:
        if logs and "loss" in logs and len(self.windows) > 1:
            self.windows[-2].loss = float(logs["loss"])

    def on_epoch_end(self, _: Any, __: Any, control: Any, **___: Any) -> None:
        self.epochs_left -= 1
        control.should_training_stop |= not self.epochs_left


def backbone(model: Any) -> Any:
    """The module whose output the head reads."""
    return getattr(model.base_model, "decoder", model.base_model)


def _whole(tensor: Any) -> Any:
    """A tensor's value, gathered if ZeRO-3 or a device mesh has sharded it."""
    if hasattr(tensor, "ds_id"):
        from deepspeed.utils import safe_get_full_fp32_param

        tensor = safe_get_full_fp32_param(tensor)
    elif hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    return tensor.detach().cpu()
