"""The hooks, and the events that they give. `seqcheck.trace.events` reads them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

import torch
from torch.nn.modules import module as modules
from torch.optim.optimizer import register_optimizer_step_post_hook as after_each_step
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_each_step

from .forward import Forward, counts_up, looks_up, random_state
from .heads import Reader
from .patches import Emit, Patch
from .probing import Replay, cells_to_disturb
from .process import place, setting
from .sharding import shape_of
from .text import text_of
from .updates import Gradients, Samples, plain, total_norm

_SMALL_MODEL = 5_000_000
"""Up to this many parameters a replay costs next to nothing, so the first passes are all probed."""
_PROBED_IF_SMALL, _PROBED_EVERY = 32, 16
_CLIPPERS = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")
Method = TypeVar("Method", bound=Callable[..., Any])


def _safely(method: Method) -> Method:
    """Whatever goes wrong in the observer, the run goes on."""

    @functools.wraps(method)
    def call(self: Observer, *args: Any) -> Any:
        try:
            return method(self, *args)
        except Exception as error:
            message = f"{type(error).__name__} in {method.__name__}: {error}"[:300]
            if message not in self._troubles:
                self._troubles.add(message)
                self._emit({"event": "trouble", "message": message})
            return None

    return cast(Method, call)


class Observer:
    """`limit` is a number of optimizer steps, and what to call instead of going on after them."""

    def __init__(
        self,
        emit: Emit,
        *,
        end_ids: Sequence[int] = (),
        wants_text: bool = False,
        limit: tuple[int, Callable[[], None]] | None = None,
    ) -> None:
        self._emit, self._end_ids, self._limit = emit, list(end_ids), limit
        self._wants_text = wants_text
        self._reader, self._gradients = Reader(), Gradients()
        self._handles: list[Any] = []
        self._troubles: set[str] = set()
        self._stack: list[Any] = []
        self._open: Forward | None = None
        self._early_positions: Any = None
        self._embedding: Any = None
        self._replay: Replay | None = None
        self._reached: dict[int, Forward] = {}
        self._forwards = self._steps = self._backward_depth = 0
        self._pending: Samples | None = None
        """The accumulated gradients, if a backward pass has come since the last step."""
        self._used_weights: Samples = {}
        self._engine: Any = None

    def attach(self) -> None:
        self._handles = [
            modules.register_module_forward_pre_hook(self._before_module),
            modules.register_module_forward_hook(
                self._after_module, with_kwargs=True, always_call=True
            ),
            before_each_step(self._before_step),
            after_each_step(self._after_step),
            *(Patch(torch.autograd, name, self._backward) for name in ("backward", "grad")),
            *(
                Patch(home, name, self._clip)
                for home in (torch.nn.utils, torch.nn.utils.clip_grad)
                for name in _CLIPPERS
                if hasattr(home, name)
            ),
            self._gradients,
        ]

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()

    @_safely
    def finish(self) -> None:
        if self._forwards:
            self._note_step_by_hand()
            self._emit({"event": "finished"})

    # Forward passes

    @_safely
    def _before_module(self, module: Any, _: Any) -> None:
        if self._replay:
            return
        if not self._stack and not self._backward_depth:
            self._note_step_by_hand()
            if self._limit and self._steps >= self._limit[0]:
                self._limit[1]()
            if torch.is_grad_enabled():
                self._gradients.follow(module)
            if hasattr(module, "_take_model_step") and module is not self._engine:
                self._engine = module
                self._handles.append(Patch(module, "_take_model_step", self._deepspeed_step))
        self._stack.append(module)

    @_safely
    def _after_module(self, module: Any, args: tuple[Any, ...], *rest: Any) -> Any:
        # If the module raised, torch passes no keyword arguments.
        kwargs, output = rest if len(rest) == 2 else ({}, None)
        if self._replay:
            return self._replay.note(module, output)
        while self._stack and self._stack.pop() is not module:
            pass
        if output is None or not torch.is_grad_enabled():
            return None
        if not self._backward_depth:
            self._gradients.note_use(module)
        if looks_up(module, args, output):
            self._note_lookup(module, args[0], output)
        elif forward := self._open:
            forward.note(module, args, output)
            self._note_parallelism(forward, module)
            encloses = module in forward.enclosing or kwargs.get("inputs_embeds") is not None
            if encloses and forward.mixed and forward.trunk is None:
                self._note_trunk(forward, module, args, kwargs)
        return None

    def _note_lookup(self, module: Any, ids: Any, output: Any) -> None:
        forward = self._open
        same = forward is not None and module is forward.embedding
        if forward and not same and not forward.mixed:
            self._note_positions(forward, module, ids)
        elif not same and module is not self._embedding and counts_up(ids):
            self._early_positions = (module, ids)
        elif same or not (forward and set(forward.enclosing) & set(self._stack[-1:])):
            self._close()
            if not self._forwards:
                self._emit({"event": "setting", **setting(ids.device)})
            self._forwards += 1
            self._embedding = module
            self._open = Forward(module, ids, output, list(self._stack))
            self._open.facts["number"] = self._forwards
            if self._early_positions:
                self._note_positions(self._open, *self._early_positions)
            self._early_positions = None

    def _note_positions(self, forward: Forward, module: Any, ids: Any) -> None:
        """A table of learned positions is given them even where the model is not."""
        if type(module) is torch.nn.Embedding and counts_up(ids) and ids.min() == 0 < ids.max() - 1:
            self._note_field(forward, "positions", ids)

    def _note_field(self, forward: Forward, name: str, value: Any) -> None:
        rows, columns = forward.tokens.shape
        if torch.is_tensor(value) and value.shape in ((rows, columns), (1, columns), (columns,)):
            forward.facts[name] = value.expand(rows, columns).long().tolist()

    def _note_parallelism(self, forward: Forward, module: Any) -> None:
        """FSDP makes a weight whole while its module runs, and tensor parallelism does not."""
        weight = module._parameters.get("weight")
        if hasattr(weight, "full_tensor") or getattr(weight, "tensor_model_parallel", False):
            forward.facts["tensor_parallel"] = place()["world"] > 1

    def _note_trunk(
        self, forward: Forward, trunk: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        forward.trunk = trunk
        self._note_field(forward, "positions", kwargs.get("position_ids"))
        self._note_field(forward, "mask", kwargs.get("attention_mask"))
        config = getattr(trunk, "config", None)
        forward.cap = getattr(config, "final_logit_softcapping", None)
        now = random_state(forward.tokens.device)
        forward.facts.update(
            random=not all(map(torch.equal, now, forward.random_state)),
            model=str(getattr(config, "_name_or_path", "")),
        )
        small = sum(math.prod(shape_of(p)) for p in trunk.parameters()) <= _SMALL_MODEL
        due = self._forwards % _PROBED_EVERY == 1 or (small and self._forwards <= _PROBED_IF_SMALL)
        replay = Replay(forward, args, kwargs)
        if due and replay.is_possible and forward.latest is not None and not self._backward_depth:
            control, *probes = cells_to_disturb(forward, self._end_ids, thorough=small)
            # A replay may issue collectives, so ranks make equally many.
            probes = [cells for cells in probes if cells.any() or place()["world"] > 1]
            self._replay = replay
            try:
                forward.facts["probes"] = replay.run([control, *probes])
            finally:
                self._replay = None

    @_safely
    def _close(self) -> None:
        forward, self._open = self._open, None
        if forward:
            forward.facts["parameters"] = plain(self._gradients.weights)
            forward.arm(lambda reached: self._reached.update({id(reached): reached}))

    # Backward passes

    def _backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._close()
        self._backward_depth += 1
        try:
            result = original(*args, **kwargs)
        finally:
            self._backward_depth -= 1
        if not self._backward_depth:
            self._after_backward()
        return result

    @_safely
    def _after_backward(self) -> None:
        gradients, reached = self._gradients, self._reached
        given, gradients.given, self._reached, self._open = gradients.given, {}, {}, None
        if not given and not reached and self._forwards:
            return  # A fused loss took a gradient of its own.
        forwards = [self._read(forward) for forward in reached.values()]
        forwards = sorted(filter(None, forwards), key=lambda forward: forward["number"])
        self._emit({"event": "backward", **place(), "forwards": forwards, "given": plain(given)})
        gradients.unclipping = {}
        self._pending, self._used_weights = gradients.held(gathering=False), dict(gradients.weights)

    @_safely
    def _read(self, forward: Forward) -> dict[str, Any]:
        dtype = forward.autocast or forward.ends[0].value.dtype
        with torch.no_grad(), torch.autocast(forward.tokens.device.type, enabled=False):
            decoded = self._reader.read(forward)
        for end in forward.ends:
            end.gradient = None
        if self._wants_text:
            self._wants_text = False
            with suppress(Exception):  # The text is only for show.
                forward.facts["text"] = text_of(forward)
        return {
            "tokens": forward.tokens.tolist(),
            "dtype": str(dtype).rpartition(".")[2],
            **forward.facts,
            **decoded,
        }

    # Optimizer steps

    def _clip(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        before = self._held()
        result = original(*args, **kwargs)
        self._after_clip(before)
        return result

    @_safely
    def _held(self) -> Samples:
        return self._gradients.held()

    @_safely
    def _after_clip(self, before: Samples) -> None:
        self._gradients.note_clipping(before)

    @_safely
    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not _has_closure(args, kwargs):
            self._note_optimizer(optimizer)

    @_safely
    def _after_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if _has_closure(args, kwargs):  # The backward pass came inside the step.
            self._note_optimizer(optimizer)

    def _note_optimizer(self, optimizer: Any) -> None:
        if self._engine is not None or not self._forwards or self._backward_depth:
            return
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        applied = self._gradients.held(parameters)
        # A fused optimizer takes fp16's loss scale out by itself.
        scale = getattr(optimizer, "grad_scale", None)
        self._note_step(
            applied or self._pending or {},
            1.0 if scale is None else float(scale),
            exact=bool(applied),
            optimizer=id(optimizer),
            norm=None if self._gradients.unclipping else total_norm(parameters),
        )

    def _deepspeed_step(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._note_deepspeed()
        return original(*args, **kwargs)

    @_safely
    def _note_deepspeed(self) -> None:
        """ZeRO's inner optimizer sees only flat shards, and after clipping."""
        applied: Samples = {}
        try:
            applied = self._gradients.held_by_deepspeed()
        finally:
            scale = getattr(self._engine.optimizer, "loss_scale", 1.0)
            self._note_step(applied, float(scale), exact=bool(applied))

    def _note_step_by_hand(self) -> None:
        """Weights that have changed show a step that no torch optimizer took."""
        if self._pending is not None and self._engine is None:
            used, now = self._used_weights, self._gradients.current_weights()
            changed = [not torch.equal(used[name], now[name]) for name in used.keys() & now.keys()]
            if 2 * sum(changed) > len(changed):
                self._note_step(self._pending, 1.0, exact=False)

    def _note_step(self, applied: Samples, scale: float, *, exact: bool, **facts: Any) -> None:
        """Without `exact`, the gradients are as the last backward pass left them."""
        self._steps += self._pending is not None
        self._pending, factors = None, self._gradients.unclipping if exact else {}
        unclipped = {name: each * factors.get(name, 1) / scale for name, each in applied.items()}
        samples = {"applied": plain(unclipped), "left": plain(applied)}
        self._emit({"event": "step", **place(), **samples, "exact": exact, **facts})


def _has_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(map(callable, (*args[1:], *kwargs.values())))
