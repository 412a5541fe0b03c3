"""Keeps a preflight from changing the user's process: its logs, random states and environment."""

import gc
import logging
import os
import random
import traceback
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
from accelerate.logging import MultiProcessAdapter

from seqcheck.preflighting.inspection import Inspection
from seqcheck.processes.launchers import variables_outside_any_job

MOST_WARNINGS = 12


@contextmanager
def no_side_effects(inspection: Inspection) -> Iterator[None]:
    """Silence logs, keep cache files away from the user's data, and restore every random state.

    The warnings that TRL gives inside the block go to the inspection.
    """
    said = inspection.said_by_trl
    handle = logging.Logger.handle

    def hold(text: str) -> None:
        if len(said) < MOST_WARNINGS:
            said[" ".join(text.split())[:600]] = None

    def log(logger: logging.Logger, record: logging.LogRecord) -> None:
        if record.levelno > logging.WARNING:
            handle(logger, record)
        elif record.levelno == logging.WARNING and logger.name.partition(".")[0] == "trl":
            hold(record.getMessage().removeprefix("[RANK 0] "))

    def warn(message: object, *_: object, **__: object) -> None:
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        caller = next(
            name for name in callers if name not in ("warnings", "_py_warnings", __name__)
        )
        if caller.startswith("trl."):
            hold(str(message))

    class Bar(datasets.utils.tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})
            self.doing = (options.get("desc") or "preparing").lower()

        def update(self, count: int = 1) -> None:
            self.n += count
            inspection.progress(self.doing, self.n, self.total or 0)

    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with (
        warnings.catch_warnings(action="always"),
        patch.object(logging.Logger, "handle", log),
        patch.object(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True),
        # `load_dataset("json")` reports each call over the network, even for a local file.
        patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
        # With no cache, each map writes its records to a folder that lasts as long as the process.
        patch.object(
            datasets.arrow_dataset,
            "get_temporary_cache_files_directory",
            lambda: str(inspection.scratch),
        ),
        patch.object(datasets.arrow_dataset, "hf_tqdm", Bar, create=True),
        torch.random.fork_rng(devices=gpus),
        ExitStack() as undo,
    ):
        warnings.showwarning = warn
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.INFO)
        # TRL gives some warnings once in a process. Clear its memory of them before and after, so
        # that both the preflight and the job get them.
        forget = getattr(MultiProcessAdapter.warning_once, "cache_clear", lambda: None)
        forget()
        undo.callback(forget)
        # With the default threshold, the collector scans every record again and again.
        undo.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(50_000)
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        if datasets.is_caching_enabled():
            undo.callback(datasets.enable_caching)
            datasets.disable_caching()
        if not datasets.are_progress_bars_disabled():
            undo.callback(datasets.enable_progress_bars)
            datasets.disable_progress_bars()
        yield


@contextmanager
def single_process() -> Iterator[None]:
    """Make a trainer that is built in the block run on one CPU, even in a rank of a larger job."""
    with patch.dict(os.environ, variables_outside_any_job(), clear=True), ExitStack() as undo:
        for shared in (state.PartialState, state.AcceleratorState, state.GradientState):
            undo.enter_context(patch.dict(shared._shared_state, clear=True))
        yield
