"""Lets one process run case after case, each as if it were the first and at little cost."""

import gc
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import import_module
from multiprocessing import get_start_method, set_start_method
from typing import Any
from unittest.mock import patch

_KEEP_GROUPS_IN_GLOBALS = (
    "deepspeed.utils.groups",
    "deepspeed.runtime.sequence_parallel.parallel_state_sp",
)
_MAKE_GROUPS = {
    "torch.distributed.distributed_c10d": "_new_group_with_tag",
    "torch.distributed.device_mesh": "split_group",
}
_groups: dict[tuple[str, int], Any] = {}
_ASKED_AGAIN = {
    # Accelerate reads a package's metadata each time it asks whether it is installed.
    "accelerate.utils.imports": "_is_package_available",
    # To hash a function for the cache of `datasets`, dill disassembles its code each time.
    "dill.detect": "nestedglobals",
}
"""Slow functions whose answers cannot change, and so are remembered from case to case."""
_frozen_modules: set[str] = set()
_remembering = cache(cache)


@contextmanager
def as_if_first() -> Iterator[None]:
    """Undo what Accelerate, DeepSpeed and transformers keep of a job in their globals."""
    with ExitStack() as undo:
        undo.enter_context(stopping_workers())
        if "deepspeed" in sys.modules:
            for name in _KEEP_GROUPS_IN_GLOBALS:
                with suppress(ImportError):  # Ulysses came with deepspeed 0.17.0.
                    undo.enter_context(_restoring(vars(import_module(name))))
        if modeling := sys.modules.get("transformers.modeling_utils"):
            # Ulysses registers its attention in place of the model's.
            registry = getattr(modeling, "ALL_ATTENTION_FUNCTIONS", {})
            undo.enter_context(_restoring(getattr(registry, "_local_mapping", registry)))
        if integration := sys.modules.get("transformers.integrations.deepspeed"):
            undo.callback(integration.unset_hf_deepspeed_config)
        if state := sys.modules.get("accelerate.state"):
            undo.callback(state.AcceleratorState._reset_state, reset_partial_state=True)
            undo.callback(state.GradientState._reset_state)
        for name, function in _ASKED_AGAIN.items():
            if real := getattr(sys.modules.get(name), function, None):
                undo.enter_context(patch(f"{name}.{function}", _remembering(real)))
        made: Counter[str] = Counter()
        for name, function in _MAKE_GROUPS.items():
            if real := getattr(sys.modules.get(name), function, None):
                undo.enter_context(patch(f"{name}.{function}", _reusing(real, made)))
        yield
    if not _frozen_modules.issuperset(sys.modules):
        # Accelerate collects garbage in each job. Freezing spares it a scan of the new modules.
        _frozen_modules.update(sys.modules)
        gc.freeze()


@contextmanager
def stopping_workers() -> Iterator[None]:
    """Stop the DataLoader workers that a case leaves running.

    Left to the garbage collector, they lose their queues first, and torch then waits 5 s for each.
    """
    from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter as Workers

    real: Any = Workers.__init__
    with ExitStack() as undo:
        # From Python 3.14 workers are not forked by default, and each would import torch anew.
        undo.callback(set_start_method, get_start_method(allow_none=True), force=True)
        set_start_method("fork" if sys.platform == "linux" else None, force=True)

        def start(self: Any, *args: Any) -> None:
            real(self, *args)
            undo.callback(self._shutdown_workers)

        undo.enter_context(patch.object(Workers, "__init__", start))
        yield


def _restoring(names: dict[str, Any]) -> Any:
    """Return a context that restores a namespace, and leaves the empty dicts in it empty."""
    empty = [name for name, value in names.items() if type(value) is dict and not value]
    return patch.dict(names, {name: {} for name in empty})


def _reusing(make_group: Callable[..., Any], made: Counter[str]) -> Callable[..., Any]:
    """Wrap a function that makes process groups, so that later cases get the first case's groups.

    New groups would pile up, with their sockets or GPU buffers, and torch's caches break if old
    ones are destroyed.
    """

    def group(*args: Any, **options: Any) -> Any:
        request = repr((args, {k: v for k, v in options.items() if "options" not in k}))
        made[request] += 1
        if (key := (request, made[request])) not in _groups:
            _groups[key] = make_group(*args, **options)
        return _groups[key]

    return group
