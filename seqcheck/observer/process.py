"""The observer in one process of a command: where it writes, when it stops, and how it is rerun."""

from __future__ import annotations

import atexit
import json
import os
import time
from collections.abc import Callable
from typing import Any

import torch

from .experiments import Experiment, RecordedRun, Rerun
from .files import PLANS, append, name_of
from .job import JobObserver, ObserverOptions
from .patches import run_eagerly, watch_loaders
from .ranks import place
from .snapshots import Snapshots, keep_modules
from .text import Tokenizers


class Process:
    """Appends events to the process's own file in `folder`, each as it happens.

    `reruns` is None for a job that is run again if its model is small. With `forks`, a snapshot of
    the process is kept for that. `inputs` are the folders of the generated model and records.
    After `steps` steps the process waits to be ended.
    """

    def __init__(
        self,
        *,
        folder: str,
        steps: int | None,
        seed: int,
        reruns: bool | None,
        forks: bool,
        end_ids: list[int],
        inputs: list[str],
        wants_text: bool,
        on_rerun: Callable[[], None],
    ) -> None:
        self._folder = folder
        self._steps = steps
        self._seed = seed
        self._reruns = reruns
        self._on_rerun = on_rerun
        self._snapshots = Snapshots(self._prefix, inputs, self._resume) if forks else None
        text_of = Tokenizers(self.emit).text_of if wants_text else None
        options = ObserverOptions(self._choose_experiment, end_ids, text_of, self._before_step)
        self._observer = JobObserver(self.emit, options)
        self._is_done = False

    @property
    def _prefix(self) -> str:
        return os.path.join(self._folder, name_of(os.getpid()))

    def emit(self, event: dict[str, Any]) -> None:
        append(self._folder, "jsonl", json.dumps(event) + "\n")
        if self._snapshots and (event.get("call") == 1 or event["event"] == "finished"):
            self._snapshots.note_modules()

    def start(self) -> None:
        self.emit({"event": "started", "seed": self._seed})
        torch.default_generator.manual_seed(self._seed)
        self._observer.start()
        run_eagerly(self.emit)
        watch_loaders(self.emit)
        atexit.register(self._finish)
        if self._snapshots:
            self._snapshots.watch()

    def _finish(self) -> None:
        self._observer.finish()
        self.emit({"event": "finished"})

    def _choose_experiment(self, is_small: bool) -> Experiment:
        append(self._folder, "trains", "")
        is_repeated = is_small if self._reruns is None else self._reruns
        if snapshots := self._snapshots:
            snapshots.take() if is_repeated else snapshots.drop()
            snapshots.close()
        plans = os.path.join(self._folder, PLANS)
        if os.path.exists(plans):
            with open(plans) as file:
                return Rerun(json.load(file)[str(place()["rank"])], self._note_done)
        if not is_repeated:
            return Experiment()
        self.emit({"event": "recording", "prefix": self._prefix})
        return RecordedRun(self._prefix)

    def _resume(self, request: dict[str, Any]) -> None:
        """Go on as a rerun. The launcher has gone, so rank 0 now keeps the ranks' store."""
        self._folder = request["folder"]
        self._snapshots = None
        os.environ.update(request["variables"], TORCHELASTIC_USE_AGENT_STORE="False")
        atexit.register(keep_modules)
        self._on_rerun()

    def _before_step(self, step: int) -> None:
        if self._steps and step > self._steps:
            self._observer.finish()
            self._note_done()
            # Exiting could break a collective that a slower rank is still in. seqcheck ends them.
            while True:
                time.sleep(60)

    def _note_done(self) -> None:
        if not self._is_done:
            self._is_done = True
            append(self._folder, "stopped", str(place()["world"]))
