"""Notices optimizer steps, whether torch, DeepSpeed or the user's own code takes them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook as after_each_step
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_each_step

from .distributed import place
from .patches import Patch, Reporter, safely
from .updates import Gradients, Samples, plain, total_norm

_CLIPPERS = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")


class Steps:
    """Emits an event for each optimizer step, with samples of the gradients that it applied.

    `limit` is a number of steps, and a function that stops the run once they have been taken.
    """

    def __init__(self, emit: Reporter, limit: tuple[int, Callable[[], None]] | None = None) -> None:
        self.emit = emit
        self._limit = limit
        self.gradients = Gradients()
        self.counts = False
        """Whether a step now would be a training step: a model has run, and no backward pass is
        under way."""
        self._handles: list[Any] = []
        self._taken = 0
        self._pending: Samples | None = None
        """The accumulated gradients, if a backward pass has come since the last step."""
        self._used_weights: Samples = {}
        self._engine: Any = None

    def attach(self) -> None:
        self._handles = [
            before_each_step(self._before_step),
            after_each_step(self._after_step),
            Patch(torch.amp.GradScaler, "step", self._scaler_step),
            *(
                Patch(home, name, self._clip)
                for home in (torch.nn.utils, torch.nn.utils.clip_grad)
                for name in _CLIPPERS
                if hasattr(home, name)
            ),
            self.gradients,
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def before_model(self, model: Any) -> None:
        """Prepare for a call of `model`, which is any module called from outside all others."""
        self.note_step_by_hand()
        if self._limit and self._taken >= self._limit[0]:
            self._limit[1]()
        if torch.is_grad_enabled():
            self.gradients.follow(model)
        if hasattr(model, "_take_model_step") and model is not self._engine:
            self._engine = model
            self._handles.append(Patch(model, "_take_model_step", self._deepspeed_step))

    def after_backward(self) -> None:
        gradients = self.gradients
        gradients.unclipping = {}
        self._pending = gradients.held(gathering=False)
        self._used_weights = dict(gradients.weights)

    def _clip(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Run one of torch's clipping functions, and record by how much it changed gradients."""
        before = self._held()
        result = original(*args, **kwargs)
        self._after_clip(before)
        return result

    @safely
    def _held(self) -> Samples:
        return self.gradients.held()

    @safely
    def _after_clip(self, before: Samples) -> None:
        self.gradients.note_clipping(before)

    @safely
    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not _has_closure(args, kwargs):
            self._note_optimizer(optimizer)

    @safely
    def _after_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if _has_closure(args, kwargs):  # The backward pass came inside the step.
            self._note_optimizer(optimizer)

    def _note_optimizer(self, optimizer: Any) -> None:
        if self._engine is not None or not self.counts:
            return
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        applied = self.gradients.held(parameters)
        # A fused optimizer takes fp16's loss scale out by itself.
        scale = getattr(optimizer, "grad_scale", None)
        self._note_step(
            applied or self._pending or {},
            1.0 if scale is None else float(scale),
            exact=bool(applied),
            optimizer=id(optimizer),
            norm=None if self.gradients.unclipping else total_norm(parameters),
        )

    def _scaler_step(
        self, original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result = original(scaler, optimizer, *args, **kwargs)
        self._note_scaler(scaler, optimizer)
        return result

    @safely
    def _note_scaler(self, scaler: Any, optimizer: Any) -> None:
        """Report the step as skipped if the loss scaler found an overflow.

        Hooks on the optimizer cannot tell: a fused one is then called and does nothing, and any
        other is not called.
        """
        if scaler.is_enabled() and any(scaler._found_inf_per_device(optimizer).values()):
            self._note_skipped()

    def _note_skipped(self) -> None:
        """Emit a skipped step. It counts as taken, as it does in a trainer's own count."""
        self._taken += self._pending is not None
        self._pending = None
        self.emit({"event": "skipped", **place()})

    def _deepspeed_step(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._note_deepspeed()
        result = original(*args, **kwargs)
        self._note_deepspeeds_scaler()
        return result

    @safely
    def _note_deepspeeds_scaler(self) -> None:
        if self._engine.fp16_enabled() and not self._engine.was_step_applied():
            self._note_skipped()

    @safely
    def _note_deepspeed(self) -> None:
        """Emit DeepSpeed's step, with gradients read from its engine.

        ZeRO's inner optimizer is of no use here: it sees only flat shards, and after clipping.
        """
        applied: Samples = {}
        try:
            applied = self.gradients.held_by_deepspeed()
        finally:
            scale = getattr(self._engine.optimizer, "loss_scale", 1.0)
            self._note_step(applied, float(scale), exact=bool(applied))

    def note_step_by_hand(self) -> None:
        """Emit a step if most sampled weights have changed, though no torch optimizer stepped."""
        if self._pending is not None and self._engine is None:
            used = self._used_weights
            now = self.gradients.current_weights()
            changed = [not torch.equal(used[name], now[name]) for name in used.keys() & now.keys()]
            if 2 * sum(changed) > len(changed):
                self._note_step(self._pending, 1.0, exact=False)

    def _note_step(self, applied: Samples, scale: float, *, exact: bool, **facts: Any) -> None:
        """Emit a step, with its gradients both as found and without clipping or loss scale.

        Without `exact`, `applied` is what the last backward pass left, not what the optimizer got.
        """
        self._taken += self._pending is not None
        self._pending = None
        factors = self.gradients.unclipping if exact else {}
        unclipped = {name: each * factors.get(name, 1) / scale for name, each in applied.items()}
        samples = {"applied": plain(unclipped), "left": plain(applied)}
        self.emit({"event": "step", **place(), **samples, "exact": exact, **facts})


def _has_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(map(callable, (*args[1:], *kwargs.values())))
