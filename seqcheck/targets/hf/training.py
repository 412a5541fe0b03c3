"""The part of a recipe that every trainer shares. It is plain: `seqcheck script` pastes it."""

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

from seqcheck.targets.hf.engines import launch_rank
from seqcheck.targets.hf.recording import RecordedCollator, named_inputs, watch_steps
from seqcheck.targets.hf.tensor_parallel import split_over_tp
from seqcheck.targets.hf.tiny import tiny_model, tiny_tokenizer
from seqcheck.targets.recipe import Record
from seqcheck.targets.stand_ins import claim_flash_attention

Build = Callable[[Any, Any, Any, dict[str, Any]], Any]
"""Makes a trainer from a model, a tokenizer, a dataset and the arguments of its config."""
Extent = Literal["train", "collate", "skip_model"]
"""How far a case is run: all the way, only through the data loader, or up to the training step."""


def run_trainer(
    record: Record,
    build: Build,
    *,
    rows: list[dict[str, Any]],
    arguments: dict[str, Any],
    model_options: dict[str, Any],
    tokenizer_options: dict[str, Any],
    epochs: int = 1,
    streaming: bool = False,
    extent: Extent = "train",
    claims_flash: str | None = None,
    environment: dict[str, str] | None = None,
    launch: dict[str, Any] | None = None,
    tp: dict[str, int] | None = None,
    deepspeed: dict[str, Any] | None = None,
) -> None:
    """Build a trainer on a tiny model and train it. Beside the batches, it records:

    - `reference_model`: an untrained, unsharded copy of the model, with eager attention.
    - `trainer`, once it is built, and `training`, with its mixed precision, as it starts.
    - `step`, after training, for each optimizer step of the last epoch. It has the weights
      `before` and `after`, the logged `loss`, and this rank's `forwards`: each one's `inputs` and
      last `hidden` states. The final one holds the forwards that no step followed, if any.
    """
    import datasets
    import torch

    if launch:
        launch_rank(**launch)
    dataset = datasets.Dataset.from_list(rows)
    dataset = dataset.to_iterable_dataset() if streaming else dataset
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, environment or {}):
        if deepspeed:
            Path(folder, "deepspeed.json").write_text(json.dumps(deepspeed))
            os.environ["ACCELERATE_DEEPSPEED_CONFIG_FILE"] = f"{folder}/deepspeed.json"
        model, tokenizer = tiny_model(**model_options), tiny_tokenizer(**tokenizer_options)
        shapes = {name: weight.shape for name, weight in model.named_parameters()}
        if tp:
            model = split_over_tp(model, folder, **tp)
        if claims_flash:
            claim_flash_attention(model, claims_flash)
        # Built first: once ZeRO-3 is configured, transformers shards every new model.
        eager: dict[str, Any] = model_options | {"attention": "eager"}
        record("reference_model", tiny_model(**eager))
        record("building", None)
        trainer = build(model, tokenizer, dataset, arguments | {"output_dir": folder})
        record("built", None)
        record("trainer", trainer)
        if has_no_rows(trainer.train_dataset):
            return
        silence(trainer)
        trainer.data_collator = RecordedCollator(trainer.data_collator, record)
        steps = watch_steps(record, trainer, model, shapes, epochs)

        def skip_model(_: Any, inputs: dict[str, Any], *__: Any, **___: Any) -> Any:
            record("model_input", named_inputs((), inputs))
            return torch.zeros((), device=trainer.args.device)

        if extent == "skip_model":
            trainer.training_step = skip_model
        record("training", trainer.accelerator.mixed_precision)
        if extent == "collate":
            for _ in trainer.get_train_dataloader():
                pass
        else:
            trainer.train()
    for step in steps if extent == "train" else ():
        record("step", step)


def silence(trainer: Any) -> None:
    import transformers

    for printer in (transformers.PrinterCallback, transformers.ProgressCallback):
        trainer.remove_callback(printer)


def has_no_rows(dataset: Any) -> bool:
    """A trainer that has filtered out every row has nothing to train on, and is right to stop."""
    try:
        return next(iter(dataset), None) is None
    except Exception:
        # A stream is prepared lazily. Training will meet the same fault, and report it.
        return False
