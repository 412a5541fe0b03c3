"""Watches the calls of one known model. It is plain Python, since `seqcheck script` pastes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

OnCall = Callable[[Any, "tuple[Any, ...]", "dict[str, Any]"], None]


class ModelCalls:
    """Calls `on_call` with the module and arguments of each call that computes gradients.

    A fused loss may call a model's trunk and never the model, so several `modules` are watched,
    and only the outermost call is reported. Evaluation, generation and a reference policy train
    nothing, and are left out unless `always`. `hook` registers two functions, to run before and
    after a module's calls, and returns their handles.
    """

    def __init__(
        self,
        modules: Sequence[Any],
        on_call: OnCall,
        always: bool = False,
        hook: Callable[[Any, Any, Any], list[Any]] | None = None,
    ) -> None:
        self._on_call = on_call
        self._always = always
        self._outermost = -1  # An index, since torch.compile cannot follow a stored module.
        self.hooks: list[Any] = []
        for index, module in enumerate(modules):
            enter = partial(self._enter, index)
            leave = partial(self._leave, index)
            self.hooks += (hook or self._hook)(module, enter, leave)

    def _hook(self, module: Any, enter: Any, leave: Any) -> list[Any]:
        return [
            module.register_forward_pre_hook(enter, with_kwargs=True),
            module.register_forward_hook(leave, always_call=True),
        ]

    def _enter(self, index: int, *call: Any) -> None:
        if self._outermost < 0:
            self._outermost = index
            if (self._always or torch.is_grad_enabled()) and self.hooks:
                self._on_call(*call)

    def _leave(self, index: int, *_: Any) -> None:
        if index == self._outermost:
            self._outermost = -1

    def __reduce__(self) -> tuple[Any, ...]:
        """Give a copy of the model an empty watcher, so that its calls are not reported."""
        return ModelCalls, ((), None)
