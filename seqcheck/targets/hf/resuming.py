"""Checkpoints a real trainer, resumes it, and records which examples each run trains on.

Everything here is plain, since `seqcheck script` pastes it.
"""

import tempfile
from itertools import pairwise
from typing import Any

from seqcheck.targets.hf.tiny import tiny_model, tiny_tokenizer
from seqcheck.targets.hf.training import Build, silence
from seqcheck.targets.recipe import Record

RESUMED_EPOCHS = 2


def resume_from_checkpoints(
    record: Record,
    build: Build,
    rows: list[dict[str, Any]],
    arguments: dict[str, Any],
    model_options: dict[str, Any],
) -> None:
    """Record the epochs of an uninterrupted run, then of a run from each of its checkpoints."""
    import datasets

    dataset, tokenizer = datasets.Dataset.from_list(rows), tiny_tokenizer()
    row_of = {token: index for index, row in enumerate(rows) for token in row["input_ids"]}
    with tempfile.TemporaryDirectory() as folder:
        arguments = arguments | {"output_dir": folder, "num_train_epochs": RESUMED_EPOCHS}

        def new_trainer() -> Any:
            return build(tiny_model(**model_options), tokenizer, dataset, arguments)

        whole, starts, saved = training_order(new_trainer(), row_of)
        spans = list(pairwise([*starts, len(whole)]))
        for epoch, (start, stop) in enumerate(spans):
            record("loader_pass", {"batches": whole[start:stop], "epoch": epoch})
        for step, done in saved.items():
            if done == len(whole):
                continue
            rest, *_ = training_order(new_trainer(), row_of, f"{folder}/checkpoint-{step}")
            # Split where the whole run's epochs end. A resumed run's own count does not matter.
            for epoch, (start, stop) in enumerate(spans):
                if done < stop:
                    end = None if epoch == len(spans) - 1 else stop - done
                    batches, skipped = rest[max(start - done, 0) : end], max(done - start, 0)
                    record("loader_pass", {"batches": batches, "epoch": epoch, "skipped": skipped})


def training_order(
    trainer: Any, row_of: dict[int, int], checkpoint: str | None = None
) -> tuple[list[list[int]], list[int], dict[int, int]]:
    """Train. Returns the rows of each batch, the number of batches before each epoch, and by
    step the number before each checkpoint. A fresh run saves after each epoch's first step, and
    between epochs."""
    from transformers import TrainerCallback

    batches: list[list[int]] = []
    starts: list[int] = []
    saved: dict[int, int] = {}

    def training_step(model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        tokens = inputs["input_ids"].flatten().tolist()
        batches.append(list(dict.fromkeys(row_of[t] for t in tokens if t in row_of)))
        return real_step(model, inputs, *args, **kwargs)

    class Saver(TrainerCallback):  # type: ignore[misc]
        def on_epoch_begin(self, *_: Any, **__: Any) -> None:
            starts.append(len(batches))

        def on_step_end(self, _: Any, state: Any, control: Any, **__: Any) -> None:
            if all(done <= starts[-1] for done in saved.values()):
                saved[state.global_step], control.should_save = len(batches), True

        def on_epoch_end(self, _: Any, state: Any, control: Any, **__: Any) -> None:
            if len(starts) < RESUMED_EPOCHS and state.global_step not in saved:
                saved[state.global_step], control.should_save = len(batches), True

    silence(trainer)
    if checkpoint is None:
        trainer.add_callback(Saver())
    real_step, trainer.training_step = trainer.training_step, training_step
    trainer.train(resume_from_checkpoint=checkpoint)
    return batches, starts, saved
