"""Hooks torch, and emits the events that `seqcheck.trace.events` reads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules import module as modules

from .distributed import place
from .forward import Forward
from .heads import Reader
from .passes import Passes
from .patches import Emit, Patch, Reporter, safely
from .steps import Steps
from .updates import plain


class Observer:
    """Passes the calls of modules and of autograd on to `passes` and `steps`.

    Without `steps`, only forward passes are read. `after_backward` is called once a backward pass
    has been reported. Unlike the rest of the observer, it may raise into the user's code.
    """

    def __init__(
        self,
        emit: Reporter,
        passes: Passes,
        steps: Steps | None = None,
        after_backward: Callable[[], None] = lambda: None,
    ) -> None:
        self.emit = emit
        self._passes = passes
        self._steps = steps
        self._then = after_backward
        self._module_hooks: list[Any] = []
        self._handles: list[Any] = []
        self._backward_depth = 0

    def attach(self, hook_modules: Callable[[], list[Any]] | None = None) -> None:
        """Hook all modules, or only those that `hook_modules` chooses. A second call does no harm.

        `hook_modules` must register `before_module` and `after_module`, and return the handles.
        """
        self._module_hooks = self._module_hooks or (hook_modules or self._hook_all_modules)()
        if not self._handles:
            self._handles = [Patch(torch.autograd, n, self._backward) for n in ("backward", "grad")]
            if self._steps:
                self._steps.attach()
                self._handles.append(self._steps)

    def _hook_all_modules(self) -> list[Any]:
        return [
            modules.register_module_forward_pre_hook(self.before_module),
            modules.register_module_forward_hook(
                self.after_module, with_kwargs=True, always_call=True
            ),
        ]

    def pause(self) -> None:
        """Stop following new forward passes, but still wait for the gradients of earlier ones."""
        self._close()
        while self._module_hooks:
            self._module_hooks.pop().remove()
        # torch leaves these keys behind, and torch.compile takes them for hooks that still exist.
        marks = modules._global_forward_hooks_with_kwargs
        for key in marks.keys() - modules._global_forward_hooks.keys():
            del marks[key]

    def detach(self) -> None:
        self.pause()
        while self._handles:
            self._handles.pop().remove()

    @safely
    def finish(self) -> None:
        if self._passes.count and self._steps:
            self._steps.note_step_by_hand()
            self.emit({"event": "finished"})

    @safely
    def before_module(self, module: Any, *_: Any) -> None:
        passes = self._passes
        if passes.replay:
            return
        if self._steps and not passes.running and not self._backward_depth:
            self._steps.before_model(module)
        passes.running.append(module)

    @safely
    def after_module(self, module: Any, args: tuple[Any, ...], *rest: Any) -> Any:
        # If the module raised, torch passes no keyword arguments.
        kwargs, output = rest if len(rest) == 2 else ({}, None)
        passes = self._passes
        if passes.replay:
            return passes.replay.note(module, output)
        passes.leave(module)
        if output is not None and torch.is_grad_enabled():
            if self._steps and not self._backward_depth:
                self._steps.gradients.note_use(module)
            ended = passes.note(module, args, kwargs, output)
            if ended and not self._backward_depth:
                passes.probe(ended, args, kwargs)
        return None

    @safely
    def _close(self) -> None:
        self._passes.close()

    def _backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Run `torch.autograd.backward` or `grad`, and report the passes that it reached."""
        self._close()
        self._enter_backward(1)
        try:
            result = original(*args, **kwargs)
        finally:
            self._enter_backward(-1)
        if not self._backward_depth:
            self._after_backward()
            self._then()
        return result

    def _enter_backward(self, levels: int) -> None:
        self._backward_depth += levels
        if self._steps:
            self._steps.counts = bool(self._passes.count) and not self._backward_depth

    @safely
    def _after_backward(self) -> None:
        reached = self._passes.reached()
        steps = self._steps
        given, weights = (steps.gradients.take(), steps.gradients.weights) if steps else ({}, {})
        if not given and not reached and self._passes.count:
            return  # A fused loss took a gradient of its own.
        forwards = sorted(filter(None, map(self._read, reached)), key=lambda each: each["number"])
        forwards = [{**each, "parameters": plain(weights)} for each in forwards]
        self.emit({"event": "backward", **place(), "forwards": forwards, "given": plain(given)})
        if steps:
            steps.after_backward()

    @safely
    def _read(self, forward: Forward) -> dict[str, Any]:
        return self._passes.read(forward)


@contextmanager
def observing(emit: Emit) -> Iterator[None]:
    """Emit the passes and steps that this process takes inside the `with` block."""
    report = Reporter(emit)
    observer = Observer(report, Passes(report, Reader()), Steps(report))
    observer.attach()
    try:
        yield
    finally:
        observer.detach()
