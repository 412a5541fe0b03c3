"""Hooks a job's model, so that no copy, saved file, trace or compiled graph holds the hooks."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.eval_frame import skip_code

Hook = Callable[..., None]
_TABLES = (
    "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs",
    "_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called",
)  # fmt: skip
"""The attributes in which a module keeps its forward hooks, by id."""
_hidden: set[int] = set()


class Hooks:
    """Makes hooks that run only on real, eager calls.

    `on_error` is given whatever a hook raises.
    """

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self.was_traced = False
        """Whether torch.compile has traced through one of the hooks."""
        self.before_compiled_code = False
        """Whether torch.compile will take the code that follows the latest hook."""

    def eager(self, function: Hook) -> Hook:
        """Return `function` as a hook that adds nothing to a graph, and breaks no graph."""

        def note_tracing() -> bool:
            self.was_traced = True
            return True

        def run(*args: Any) -> None:
            try:
                if not _is_recording():
                    function(*args)
            except Exception as error:
                self._on_error(error)

        # torch.compile calls the first as it traces, and leaves all that the second calls alone.
        while_tracing = torch.compiler.assume_constant_result(note_tracing)
        uncompiled = torch.compiler.disable(run)

        def hook(*args: Any) -> None:
            if torch.compiler.is_compiling():
                while_tracing()
            else:
                # torch 2.6 crashes after `get_eval_frame_callback`, so it is read by replacing it.
                compiler = set_eval_frame(None)
                set_eval_frame(compiler)
                self.before_compiled_code = compiler is not None
                uncompiled(*args)

        # The hooks of a module that is compiled as a whole then run before and after its graph.
        skip_code(hook.__code__)
        return hook

    def around(self, before: Hook, after: Hook, *, first: bool = False) -> Callable[[Any], Any]:
        """Return a function that hooks a module's calls, and returns a handle with `remove`.

        With `first`, the hooks run ahead of the module's other hooks.
        """
        return partial(_Hidden, self.eager(before), self.eager(after), first)


class _Hidden:
    """Two hooks on one module, which pickle, deepcopy and torch.jit.script do not find."""

    def __init__(self, before: Hook, after: Hook, first: bool, module: Any) -> None:
        self._handles = (
            module.register_forward_pre_hook(before, prepend=first, with_kwargs=True),
            module.register_forward_hook(after, prepend=first, with_kwargs=True, always_call=True),
        )
        _hidden.update(handle.id for handle in self._handles)
        # The tables are not replaced, since the handles of the job's own hooks point at them.
        self._tables = [getattr(module, name) for name in _TABLES]
        for table in self._tables:
            table.__reduce_ex__ = partial(_reduced, table)
            # torch.jit.script reads `values`, and a call of the module reads `items`.
            table.values = partial(_values, table)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
            _hidden.discard(handle.id)
        for table in self._tables:
            if _hidden.isdisjoint(table):
                vars(table).clear()


def _visible(table: Any) -> dict[int, Any]:
    return {key: value for key, value in table.items() if key not in _hidden}


def _values(table: Any) -> Any:
    return _visible(table).values()


def _reduced(table: Any, _protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, iter(_visible(table).items())


def _is_recording() -> bool:
    """True if a tracer or a transform would take the guard's operations for the model's."""
    return bool(
        torch.jit.is_tracing()
        or torch.fx._symbolic_trace._is_fx_tracing_flag
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )
