"""Hooks torch, and emits the events that `seqcheck.trace.events` reads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .forward import Forward
from .passes import Passes
from .patches import EnginePatch, Reporter, safely


class Observer:
    """Passes the calls of modules and of autograd on to `passes`.

    It reads forward passes alone. `after_backward` is called once a backward pass has been
    reported. Unlike the rest of the observer, it may raise into the user's code.
    """

    def __init__(
        self, emit: Reporter, passes: Passes, after_backward: Callable[[], None] = lambda: None
    ) -> None:
        self.emit = emit
        self._passes = passes
        self._then = after_backward
        self._module_hooks: list[Any] = []
        self._handles: list[Any] = []
        self._backward_depth = 0
        self._backward_count = 0

    def attach(self, hook_modules: Callable[[], list[Any]]) -> None:
        """Hook the modules that `hook_modules` chooses. A second call does no harm.

        `hook_modules` must register `before_module` and `after_module`, and return the handles.
        """
        self._module_hooks = self._module_hooks or hook_modules()
        self._handles = self._handles or [EnginePatch(self._backward)]

    def pause(self) -> None:
        """Stop following new forward passes, but still wait for the gradients of earlier ones."""
        self._close()
        while self._module_hooks:
            self._module_hooks.pop().remove()

    def detach(self) -> None:
        self.pause()
        while self._handles:
            self._handles.pop().remove()

    @safely
    def before_module(self, module: Any, args: tuple[Any, ...], *_: Any) -> Any:
        if not self._backward_depth:
            self._passes.enter(module, args)

    @safely
    def after_module(self, module: Any, args: tuple[Any, ...], *rest: Any) -> None:
        self._note_call(module, args, *rest)

    def _note_call(self, module: Any, args: tuple[Any, ...], *rest: Any) -> Forward | None:
        """Record a module's call, and return the open pass if the module was its trunk."""
        if self._backward_depth:  # Checkpointing runs layers again.
            return None
        # If the module raised, torch passes no keyword arguments.
        kwargs, output = rest if len(rest) == 2 else ({}, None)
        self._passes.leave(module)
        if output is None:
            return None
        if not torch.is_grad_enabled():
            self._passes.note_without_gradient(module)
            return None
        return self._passes.note(module, args, kwargs, output)

    @safely
    def _close(self) -> None:
        self._passes.close()

    def _backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Run autograd's engine, and report the passes that it reached."""
        given = dict(zip(("tensors", "grad_tensors"), args), **kwargs)
        if self._backward_depth or _is_traced(given["tensors"]):
            return original(*args, **kwargs)
        facts = self._before_backward(given["tensors"], given["grad_tensors"]) or {}
        self._backward_depth += 1
        try:
            result = self._run_backward(original, args, kwargs)
        finally:
            self._backward_depth -= 1
        self._after_backward(facts)
        self._then()
        return result

    def _run_backward(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return original(*args, **kwargs)

    @safely
    def _before_backward(self, roots: tuple[Any, ...], slopes: tuple[Any, ...]) -> dict[str, Any]:
        """Return the entries of the event that are known beforehand."""
        self._passes.close()
        self._passes.heads.is_repeating = not any(map(torch.is_tensor, roots))
        return {}

    @safely
    def _after_backward(self, facts: dict[str, Any]) -> None:
        self._emit_backward(facts)

    def _emit_backward(self, facts: dict[str, Any]) -> None:
        reached = self._passes.reached()
        if reached or facts.get("given"):
            forwards = sorted(filter(None, map(self._read, reached)), key=lambda f: f["number"])
            self._backward_count += 1
            event = {"event": "backward", "step": 1, "number": self._backward_count}
            self.emit({**event, "forwards": forwards, **facts})

    @safely
    def _read(self, forward: Forward) -> dict[str, Any]:
        return self._passes.read(forward)


def _is_traced(roots: tuple[Any, ...]) -> bool:
    """True for a backward pass on tensors with no values, as in tracing flex attention."""
    keys = torch._C._TorchDispatchModeKey
    has_mode = any(torch._C._get_dispatch_mode(key) for key in (keys.FAKE, keys.PROXY))
    return has_mode or any(type(root).__name__ == "FakeTensor" for root in roots)
