"""Watches torch's functions during a forward pass, for what no module's hook can see.

That is a head which is applied as a function, or which a fused loss gathers for itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack


class Functions(TorchFunctionMode):  # type: ignore[misc]
    """Calls `on_call` with the name, arguments and result of each of torch's functions."""

    def __init__(self, on_call: Callable[[str, tuple[Any, ...], Any], None]) -> None:
        super().__init__()
        self._on_call = on_call

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if torch.is_tensor(result):
            self._on_call(getattr(function, "__name__", ""), args, result)
        return result

    def switch(self, on: bool) -> None:
        """Enter or leave the mode, unless that would upset a `with` block of the job's own."""
        stack = _get_current_function_mode_stack()
        default_device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        if on and all(mode is default_device for mode in stack):
            torch._C._push_on_torch_function_stack(self)
        elif not on and stack and stack[-1] is self:
            torch._C._pop_torch_function_stack()
