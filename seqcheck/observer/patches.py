"""Runs the observer's code inside the user's: from hooks, and around functions of torch."""

from __future__ import annotations

import functools
import os
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .imports import is_importing

Emit = Callable[["dict[str, Any]"], None]
Method = TypeVar("Method", bound=Callable[..., Any])
_FOLDER = os.path.dirname(__file__)


class Reporter:
    """Emits events, and reports each distinct error of the observer only once."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._troubles: set[str] = set()

    def __call__(self, event: dict[str, Any]) -> None:
        self._emit(event)

    def trouble(self, message: str) -> None:
        if message not in self._troubles:
            self._troubles.add(message)
            self._emit({"event": "trouble", "message": message})


def safely(method: Method) -> Method:
    """Make a method report its errors in place of raising them, so that the user's run goes on.

    The method's object must have a `Reporter` as `self.emit`.
    """

    @functools.wraps(method)
    def call(self: Any, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        try:
            # Neither a default device nor any other mode of the job's applies to the observer.
            with torch._C.DisableTorchFunction():
                if not torch._C._len_torch_dispatch_stack():
                    return method(self, *args)
                # Selective checkpointing counts operations, and must not count the observer's.
                with _disable_current_modes():
                    return method(self, *args)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame for frame in frames if frame.filename.startswith(_FOLDER)][-1]
            place = f"{os.path.basename(own.filename)}:{own.lineno}"
            self.emit.trouble(f"{type(error).__name__} at {place}: {error}"[:300])
            return None

    return cast(Method, call)


class Patch:
    """Routes `owner.name(...)` through `around(original, ...)`, until it is removed."""

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._removed:
                return original(*args, **kwargs)
            return around(original, *args, **kwargs)

        self._removed = False
        self._place = (owner, name)
        self._wrapper = wrapper
        setattr(owner, name, wrapper)

    def remove(self) -> None:
        self._removed = True
        if getattr(*self._place) is self._wrapper:  # Otherwise someone has wrapped it in turn.
            setattr(*self._place, self._wrapper.__wrapped__)


class EnginePatch:
    """Routes every backward pass through `around`, also one that calls torch's engine directly."""

    def __init__(self, around: Callable[..., Any]) -> None:
        self._engine = torch.autograd.Variable._execution_engine
        self._around: Callable[..., Any] | None = around
        torch.autograd.Variable._execution_engine = self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        if self._around is None:
            return self._engine.run_backward(*args, **kwargs)
        return self._around(self._engine.run_backward, *args, **kwargs)

    def remove(self) -> None:
        self._around = None
        if torch.autograd.Variable._execution_engine is self:
            torch.autograd.Variable._execution_engine = self._engine


def run_eagerly(emit: Emit) -> None:
    """Make `torch.compile` run code as it is written, since no hook sees inside a graph."""

    def compile(original: Any, *args: Any, **kwargs: Any) -> Any:
        code = getattr(args[0], "__code__", None) if args else None
        # Libraries compile helpers of their own as they are imported, and may never call them.
        is_helper = code and "site-packages" in code.co_filename and is_importing()
        if not is_helper:
            emit({"event": "eager"})
        if not torch.compiler.is_compiling():
            torch.compiler.set_stance("force_eager")
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
        return original(*args, **kwargs)

    Patch(torch, "compile", compile)


def watch_loaders(emit: Emit) -> None:
    """Emit an event whenever a DataLoader is read to its end.

    That tells a lost record from a run that stopped early.
    """

    def next_batch(original: Any, iterator: Any) -> Any:
        try:
            return original(iterator)
        except StopIteration:
            with suppress(Exception):  # A stream has no length.
                emit({"event": "epoch", "records": len(iterator._dataset)})
            raise

    Patch(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", next_batch)
