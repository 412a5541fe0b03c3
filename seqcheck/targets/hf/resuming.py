"""Checkpoints a real trainer, resumes it, and records which examples each run is dealt."""

import tempfile
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import datasets
import torch
from transformers import TrainerCallback

from seqcheck.core.case import Case
from seqcheck.core.observation import Encoding, LoaderPass, LoaderRun, Observation
from seqcheck.core.policy import Policy
from seqcheck.targets.driver import catching_crash
from seqcheck.targets.hf import tiny
from seqcheck.targets.hf.engines import Engine
from seqcheck.targets.hf.training import Parts, Values, loop_arguments, new_model, silence
from seqcheck.trace.rows import token_rows
from seqcheck.trace.source import Source

EPOCHS = 2


class _Order(TrainerCallback):  # type: ignore[misc]
    """Takes the place of the training step, since the order does not depend on the model."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.batches: list[tuple[int, ...]] = []
        self.starts: list[int] = []
        """The number of batches before each epoch."""

    def training_step(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> Any:
        origins = self.source.origin(inputs["input_ids"].cpu().numpy().ravel())
        examples = self.source.sequence_of[origins[origins >= 0]].tolist()
        self.batches.append(tuple(dict.fromkeys(examples)))
        return torch.zeros((), device=model.device)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.starts.append(len(self.batches))


class _Saving(_Order):
    """Saves after the first step of each epoch, and between epochs."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.saved: dict[int, int] = {}
        """By step, the number of batches that its checkpoint has trained on."""

    def on_step_end(self, _: Any, state: Any, control: Any, **__: Any) -> None:
        if all(done <= self.starts[-1] for done in self.saved.values()):
            self._save(state.global_step, control)

    def on_epoch_end(self, _: Any, state: Any, control: Any, **__: Any) -> None:
        if len(self.starts) < EPOCHS and state.global_step not in self.saved:
            self._save(state.global_step, control)

    def _save(self, step: int, control: Any) -> None:
        self.saved[step], control.should_save = len(self.batches), True


def observe(seen: Observation, case: Case, values: Values, build: Callable[[Parts], Any]) -> None:
    """Adds an uninterrupted run to what was seen, and a run from each of its checkpoints."""
    # With no end token, even a row of one token says which example it is.
    source = Source(case, Encoding(), Policy())
    dataset = datasets.Dataset.from_list(token_rows(source))

    def run(order: _Order, folder: str, checkpoint: str | None = None) -> None:
        engine = Engine(values["engine"], case.layout)
        arguments = loop_arguments(values | {"num_train_epochs": EPOCHS}, folder, engine)
        trainer = build(Parts(new_model(case, values), tiny.tokenizer(), dataset, arguments))
        silence(trainer)
        trainer.add_callback(order)
        trainer.training_step = order.training_step
        trainer.train(resume_from_checkpoint=checkpoint)

    with tempfile.TemporaryDirectory() as folder, catching_crash(seen):
        run(whole := _Saving(source), folder)
        spans = list(pairwise([*whole.starts, len(whole.batches)]))
        passes = [
            LoaderPass(batches=tuple(whole.batches[start:stop]), epoch=epoch)
            for epoch, (start, stop) in enumerate(spans)
        ]
        for step, done in whole.saved.items():
            if done < len(whole.batches):
                run(resumed := _Order(source), folder, f"{folder}/checkpoint-{step}")
                passes += _by_epoch(resumed.batches, done, spans)
        seen.loading = LoaderRun(passes=passes, step_size=values["per_device_train_batch_size"])


def _by_epoch(
    batches: list[tuple[int, ...]], done: int, spans: list[tuple[int, int]]
) -> Iterator[LoaderPass]:
    """A resumed run, cut where the whole run's epochs end. Its own count of them is harmless."""
    for epoch, (start, stop) in enumerate(spans):
        if done < stop:
            end = None if epoch == len(spans) - 1 else stop - done
            rest = batches[max(start - done, 0) : end]
            yield LoaderPass(batches=tuple(rest), epoch=epoch, skipped=max(done - start, 0))
