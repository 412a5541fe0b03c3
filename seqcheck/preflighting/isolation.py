"""Keeps a preflight from changing the user's process: its logs, random states and environment."""

import logging
import os
import random
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import datasets
import huggingface_hub
import numpy as np
import torch
from accelerate import state

from seqcheck.checking.session import Progress

_LAUNCHER_VARIABLE = re.compile(
    r"(ACCELERATE|PARALLELISM_CONFIG|FSDP|PMI|OMPI|MV2)_|(LOCAL_)?(RANK|WORLD_SIZE)$|MASTER_"
)


@contextmanager
def no_side_effects(progress: Progress) -> Iterator[None]:
    """No log lines, no cache files beside the user's data, and every random state as it was."""

    class Bar(datasets.utils.tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})
            self.doing = (options.get("desc") or "preparing").lower()

        def update(self, count: int = 1) -> None:
            self.n += count
            progress(self.doing, self.n, self.total or 0)

    with ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        undo.enter_context(torch.random.fork_rng(devices=list(gpus)))
        undo.enter_context(patch.object(datasets.arrow_dataset, "hf_tqdm", Bar, create=True))
        undo.enter_context(
            patch.object(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        )
        # `load_dataset("json")` reports each call over the network, even for a local file.
        undo.enter_context(patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False))
        if datasets.is_caching_enabled():
            undo.callback(datasets.enable_caching)
            datasets.disable_caching()
        if not datasets.are_progress_bars_disabled():
            undo.callback(datasets.enable_progress_bars)
            datasets.disable_progress_bars()
        yield


@contextmanager
def single_process() -> Iterator[None]:
    """A trainer built in here runs on one CPU, even if this process is a rank of a larger job."""
    with ExitStack() as undo:
        kept = {
            name: value for name, value in os.environ.items() if not _LAUNCHER_VARIABLE.match(name)
        }
        undo.enter_context(patch.dict(os.environ, kept, clear=True))
        for shared in (state.PartialState, state.AcceleratorState, state.GradientState):
            undo.enter_context(patch.dict(shared._shared_state, clear=True))
        yield
