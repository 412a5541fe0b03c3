"""Notices optimizer steps, whether torch, DeepSpeed or the user's own code takes them."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook as after_each_step
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_each_step
from torch.utils.weak import WeakIdKeyDictionary

from .direction import Direction
from .experiments import Experiment
from .optimized import Finder, Optimized
from .parameters import TrainableParameters
from .patches import Patch, Reporter, safely
from .ranks import local, packed

_CLIPPERS = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")
Gradients = dict[Optimized, Any]


class Steps:
    """Emits an event for each call of an optimizer, with samples of the gradients it was given.

    The calls that follow the same backward passes make one step, and share its number.
    """

    def __init__(self, emit: Reporter) -> None:
        self.emit = emit
        self.experiment = Experiment()
        self.parameters = TrainableParameters(emit)
        self._finder = Finder(self.parameters.followed)
        self._direction = Direction()
        self.taken = 0
        self._handles: list[Any] = []
        self._engines = WeakIdKeyDictionary()
        self._depth = 0
        """How many calls of optimizers are under way, one inside another."""
        self._is_clipping = False
        self._has_backward = False
        """A backward pass has begun since the last step."""
        self._stepped: set[Optimized] = set()
        self._gradients: Gradients = {}
        self._facts: dict[str, Any] = {}
        self._held_back: list[dict[str, Any]] | None = None
        """The events of steps that are taken inside a backward pass."""
        self._by_hand: tuple[dict[str, int], Gradients] | None = None
        """Until an optimizer is seen: the weights and gradients after the last backward pass."""
        self._has_optimizer = False
        self._largest_moved = 0.0
        """In half precision, the size of a weight from which steps are rounded away."""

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
            self.parameters,
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def note_engine(self, model: Any) -> None:
        """Watch a DeepSpeed engine, which scales and clips gradients by its own means."""
        if hasattr(model, "_take_model_step") and model not in self._engines:
            self._engines[model] = True

            def clip(original: Any) -> Any:
                return self._clip(lambda _: original(), model.module.parameters())

            def step(original: Any, *args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                self._after_deepspeed(model)
                return result

            self._handles += [
                Patch(model, "clip_fp32_gradients", clip),
                Patch(model, "_take_model_step", step),
            ]

    @safely
    def _after_deepspeed(self, engine: Any) -> None:
        norm = engine.get_global_grad_norm()
        most = engine.gradient_clipping()
        if engine.fp16_enabled() and not engine.was_step_applied():
            self._note_skipped()
        elif norm is not None:
            factor = max((float(norm) + 1e-6) / most, 1.0) if most else 1.0
            self.emit({"event": "unclipped", "step": self.taken, "factor": factor})

    def before_backward(self) -> int:
        """Return the number of the step that a backward pass which begins now belongs to."""
        self._has_backward = True
        self._held_back = []
        self._depth = 0
        for each in self._finder.known:
            each.unclipping = 1.0
        return self.taken + 1

    def after_backward(self) -> None:
        events = self._held_back or []
        self._held_back = None
        for event in events:
            self._emit_step(event)
        if not self._has_optimizer:
            own = self._finder.of(each.parameter for each in self.parameters.followed.values())
            self._by_hand = (self.parameters.checksums(), self._read(own))
            self._direction.before_step(own)

    def _read(self, tensors: list[Optimized]) -> Gradients:
        whole = self.experiment.wants_gradients
        found = {each: each.gradient(whole=whole) for each in tensors}
        return {each: gradient for each, gradient in found.items() if gradient is not None}

    def _clip(self, original: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        """Run one of torch's clipping functions, and record by how much it changed gradients."""
        if self._is_clipping:
            return original(parameters, *args, **kwargs)
        tensors = [parameters] if torch.is_tensor(parameters) else list(parameters)
        before = self._before_clip(tensors)
        self._is_clipping = True
        try:
            result = original(tensors, *args, **kwargs)
        finally:
            self._is_clipping = False
        self._after_clip(before or {})
        return result

    @safely
    def _before_clip(self, tensors: list[Any]) -> Gradients:
        self._refresh()
        return self._read(self._finder.of(tensors)) if self._has_backward else {}

    def _refresh(self) -> None:
        if not self.taken:
            self.parameters.refresh()
            if news := self.parameters.take_news():
                self.emit({"event": "parameters", "since": 1, "parameters": news})

    @safely
    def _after_clip(self, before: Gradients) -> None:
        for each, after in self._read(list(before)).items():
            each.unclipping = each.unclipping * (before[each] / after).nan_to_num(1, 1, 1)

    @safely
    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depth += 1
        if not _has_closure(args, kwargs):
            self._note_optimizer(optimizer)

    @safely
    def _after_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depth = max(self._depth - 1, 0)
        if _has_closure(args, kwargs):  # The backward pass came inside the step.
            self._note_optimizer(optimizer)
        if self._facts:
            self._facts.update(self._direction.after_step(self.taken))
        if self._facts and any(optimizer.state.values()):
            self._facts["leaves_state"] = True
        if self._gradients:
            self.experiment.after_optimizer(self.taken, list(self._gradients))
        if self._facts and not self._depth:
            self._end_call()

    def _note_optimizer(self, optimizer: Any) -> None:
        """Read what an optimizer is given. Of nested calls the innermost counts."""
        if not self._has_backward and not self.taken:
            return
        self._refresh()
        self._has_optimizer = True
        self._by_hand = None
        held = [
            (each, float(group.get("lr", 1.0) or 0.0))
            for group in optimizer.param_groups
            for each in self._finder.of(group["params"])
        ]
        rates = dict(held)
        if not self._facts:
            self._facts = {"exact": True, "rates": {}, "norms": {}}
            if self._has_backward or not self._stepped.isdisjoint(rates):
                self._begin_step()
                self._facts["checksums"] = self.parameters.checksums()
        self._stepped.update(rates)
        self._note_rounding(optimizer)
        uses = Counter(each for each, _ in held if each.tensor.grad is not None)
        if twice := [each for each in uses if uses[each] > 1]:
            self._facts["held_twice"] = [name for each in twice for name, *_ in each.stretches()]
        self._facts["has_state"] = self._facts.get("has_state") or any(optimizer.state.values())
        self._gradients.update(self._read(list(rates)))
        self._direction.before_step(rates)
        # A fused optimizer takes fp16's loss scale out by itself.
        scale = getattr(optimizer, "grad_scale", None)
        self._facts["scale"] = 1.0 if scale is None else float(scale)
        for each, rate in rates.items():
            if each.pieces or each.tensor.grad is not None:
                names = [piece.parameter.name for piece in each.pieces]
                # The empty name stands for parameters that may lie unfound in this tensor.
                names += [] if each.is_a_parameter else [""]
                self._facts["rates"].update(dict.fromkeys(names, rate))
            if each.tensor.grad is not None and not torch.is_tensor(each.unclipping):
                self._facts["norms"][each.number] = float(_norm(each.tensor.grad))

    def _note_rounding(self, optimizer: Any) -> None:
        """Emit the peak rate at which torch's own optimizer steps weights in half precision.

        Another library's may keep master weights in its state, or round at random.
        """
        if not type(optimizer).__module__.startswith("torch.optim"):
            return
        for group in optimizer.param_groups:
            rate = float(max(group.get("initial_lr", 0.0), group.get("lr") or 0.0))
            dtypes = {each.dtype for each in group["params"] if each.grad is not None}
            for dtype in dtypes & {torch.bfloat16, torch.float16}:
                # A step of about the rate is then under half the gap between two numbers.
                largest = 4 * rate / torch.finfo(dtype).eps
                if largest > self._largest_moved:
                    self._largest_moved = largest
                    facts = {"dtype": str(dtype)[6:], "rate": rate, "largest": largest}
                    self.emit({"event": "rounding", **facts})

    def _begin_step(self) -> None:
        self.taken += 1
        self._has_backward = False
        self._stepped = set()
        self.parameters.has_moved = True

    def _end_call(self) -> None:
        """Emit a call, with its gradients both as found and without clipping or loss scale."""
        facts = self._facts
        gradients = self._gradients
        self._facts = {}
        self._gradients = {}
        scale = facts.pop("scale", 1.0)
        whole = self.experiment.wants_gradients
        unclipped = {each: g * each.unclipping / scale for each, g in gradients.items()}
        event = {"event": "step", "step": self.taken, **facts}
        for name, source in (("applied", unclipped), ("left", gradients)):
            samples: dict[str, Any] = {}
            for each, gradient in source.items():
                each.add_samples(samples, gradient, whole=whole)
            event[name] = {key: packed(sample) for key, sample in samples.items()}
        event.update(self.experiment.note_gradients(self.taken, unclipped))
        if self._held_back is None:
            self._emit_step(event)
        else:
            self._held_back.append(event)

    def _emit_step(self, event: dict[str, Any]) -> None:
        self.emit(event)
        self.experiment.after_event(event)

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
        if self._has_backward:
            self.taken += 1
            self._has_backward = False
        self._by_hand = None
        self.emit({"event": "skipped", "step": self.taken})

    def note_step_by_hand(self) -> None:
        """Emit a step if weights have changed, though no torch optimizer stepped.

        Its gradients are then those that the last backward pass left.
        """
        if not self._by_hand:
            return
        checksums, gradients = self._by_hand
        now = self.parameters.checksums()
        changed = [now.get(name, value) != value for name, value in checksums.items()]
        if 3 * sum(changed) > len(changed):
            self._by_hand = None
            self._begin_step()
            self._facts = {"exact": False, "checksums": checksums, "rates": {}, "norms": {}}
            self._facts.update(self._direction.after_step(self.taken))
            self._gradients = gradients
            self.experiment.after_optimizer(self.taken, list(gradients))
            self._end_call()

    def note_end(self) -> None:
        """Emit the weights' last checksums, which show what the last step did."""
        self.note_step_by_hand()
        checksums = self.parameters.checksums()
        self.emit({"event": "weights", "step": self.taken + 1, "checksums": checksums})


def _norm(gradient: Any) -> Any:
    return torch.linalg.vector_norm(local(gradient), dtype=torch.float32)


def _has_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(map(callable, (*args[1:], *kwargs.values())))
