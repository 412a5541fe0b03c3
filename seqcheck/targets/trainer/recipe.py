"""The part of a recipe that every trainer shares. It is plain: `seqcheck script` pastes it."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

from seqcheck.exact.gathering import from_every_rank
from seqcheck.stand_ins.cpu_patches import claim_flash_attention
from seqcheck.targets.recipe import Record
from seqcheck.targets.trainer.data_sources import dataset_of
from seqcheck.targets.trainer.engines import launch_rank
from seqcheck.targets.trainer.evaluating import EVAL_NAME, evaluate, evaluation_arguments
from seqcheck.targets.trainer.ordering import Spans, is_uneven, watch_epochs
from seqcheck.targets.trainer.recording import (
    RecordedCollator,
    before_each,
    named_inputs,
    watch_steps,
)
from seqcheck.targets.trainer.resuming import rerun, resume
from seqcheck.targets.trainer.tensor_parallel import split_over_tp
from seqcheck.tiny.models import tiny_model, tiny_tokenizer
from seqcheck.tiny.vision import vision_model, vision_processor, with_pictures

Build = Callable[[Any, Any, dict[str, Any], dict[str, Any]], Any]
"""Makes a trainer from a model, a tokenizer, its datasets by name, and its config's arguments."""
Extent = Literal["train", "evaluate", "collate", "skip_model"]
"""What is run: training, evaluation, only the data loader, or the loop up to the training step."""


def run_trainer(
    record: Record,
    build: Build,
    *,
    rows: list[dict[str, Any]],
    arguments: dict[str, Any],
    model_options: dict[str, Any],
    tokenizer_options: dict[str, Any],
    epochs: int = 1,
    storage: str = "memory",
    shards: int = 0,
    only_eval_streams: bool = False,
    eval_dataset: str = "given",
    least_rows: int = 1,
    extent: Extent = "train",
    spans: Spans | None = None,
    watches_model: bool = True,
    with_metrics: bool = False,
    reruns: bool = False,
    resumed_step: int | None = None,
    claims_flash: str | None = None,
    environment: dict[str, str] | None = None,
    launch: dict[str, Any] | None = None,
    tp: dict[str, int] | None = None,
    deepspeed: dict[str, Any] | None = None,
    images: str | None = None,
) -> None:
    """Build a trainer on a tiny model and run it. With `shards`, its dataset is a stream.
    With `images`, the model is one of `vision.py`.

    Beside the batches and, given `spans`, the loader's passes, it records:

    - `reference_model`: an untrained, unsharded copy of the model, with eager attention.
    - `trainer`, once it is built, and `training`, with its mixed precision, as it starts.
    - `step`, after training, for each optimizer step of the last epoch. It has the weights
      `before` and `after`, the logged `loss`, and this rank's `forwards`: each one's `inputs` and
      last `hidden` states. The final one holds the forwards that no step followed, if any. A whole
      evaluation is one such step.
    """
    import torch

    if launch:
        launch_rank(**launch)
    new_model: Any = partial(vision_model, images) if images else tiny_model
    if images and "input_ids" not in rows[0]:
        rows = [*map(with_pictures, rows)]
    evaluates, is_named = extent == "evaluate", eval_dataset == "named"
    is_shared = bool(resumed_step) or storage == "files"
    with folders(is_shared) as (own, folder), patch.dict(os.environ, environment or {}):
        sized = dataset_of(rows, storage, folder, writes=folder == own)
        dataset = sized.to_iterable_dataset(min(shards, len(rows))) if shards else sized
        data = {"train_dataset": sized if only_eval_streams else dataset}
        if evaluates:
            data["eval_dataset"] = {EVAL_NAME: dataset} if is_named else dataset
        if deepspeed:
            Path(own, "deepspeed.json").write_text(json.dumps(deepspeed))
            os.environ["ACCELERATE_DEEPSPEED_CONFIG_FILE"] = f"{own}/deepspeed.json"
        model, tokenizer = new_model(**model_options), tiny_tokenizer(**tokenizer_options)
        tokenizer = vision_processor(images, tokenizer) if images else tokenizer
        shapes = {name: weight.shape for name, weight in model.named_parameters()}
        if tp:
            model = split_over_tp(model, own, **tp)

        def new_trainer(changes: dict[str, Any], model: Any = None) -> Any:
            model = new_model(**model_options) if model is None else model
            if claims_flash:
                claim_flash_attention(model, claims_flash)
            made = build(model, tokenizer, data, arguments | {"output_dir": folder} | changes)
            silence(made)
            return made

        # Built first: once ZeRO-3 is configured, transformers shards every new model.
        eager: dict[str, Any] = model_options | {"attention": "eager"}
        reference = new_model(**eager)
        reference.label_smoothing = arguments.get("label_smoothing_factor", 0.0)
        record("reference_model", reference)
        record("building", None)
        with batches_outside_building(record):
            trainer = new_trainer({}, model)
        used = trainer.eval_dataset if evaluates else trainer.train_dataset
        get_loader = trainer.get_eval_dataloader if evaluates else trainer.get_train_dataloader
        if is_named:
            used, get_loader = used[EVAL_NAME], partial(get_loader, EVAL_NAME)
        is_empty = has_fewer_rows(used, least_rows)
        if arguments.keys() & {"train_sampling_strategy", "group_by_length"} and not is_empty:
            get_loader()  # A sampler may refuse rows that it cannot measure.
        record("built", None)
        record("trainer", trainer)
        if is_empty:
            return
        has_workers = bool(arguments.get("dataloader_num_workers"))
        if has_workers:  # They collate in other processes.
            method = "prediction_step" if evaluates else "training_step"
            before_each(trainer, method, partial(record, "collated"))
        else:
            trainer.data_collator = RecordedCollator(trainer.data_collator, record)
        steps = watch_steps(record, trainer, model, shapes, evaluates) if watches_model else []

        def skip_model(_: Any, inputs: dict[str, Any], *__: Any, **___: Any) -> Any:
            record("model_input", named_inputs((), inputs))
            return torch.zeros((), device=trainer.args.device)

        if extent == "skip_model":
            trainer.training_step = skip_model
        record("training", trainer.accelerator.mixed_precision)
        if extent == "collate":
            for batch in trainer.get_train_dataloader():
                if has_workers:
                    record("collated", batch)
        elif evaluates:
            passed = evaluation_arguments(trainer, eval_dataset, dataset)
            evaluate(record, trainer, get_loader, passed, spans or [], steps, with_metrics)
        elif not (shards > 1 and launch and is_uneven(record, trainer, spans or [])):
            passes = watch_epochs(trainer, spans or [], epochs)
            trainer.train()
            for step in steps if extent == "train" else ():
                record("step", step)
            if spans is None:
                return
            if reruns:
                other_seed = {"data_seed" if "data_seed" in arguments else "seed": 1000}
                rerun(record, new_trainer, spans, other_seed)
            for each in () if reruns else passes:
                record("loader_pass", each)
            if resumed_step:
                resume(record, new_trainer, spans, resumed_step)


@contextmanager
def folders(is_shared: bool) -> Iterator[tuple[str, str]]:
    """Yield this rank's own temporary folder, and the folder for the job's files.

    If the second `is_shared`, it is the first of all the ranks' own that this rank can see. So the
    ranks of a node share one, and nodes do only if they share their temporary folders.
    """
    import torch.distributed as dist

    with tempfile.TemporaryDirectory() as own:
        if is_shared and dist.is_initialized():
            yield own, next(filter(os.path.isdir, from_every_rank(own)))
            dist.barrier()
        else:
            yield own, own


@contextmanager
def batches_outside_building(record: Record) -> Iterator[None]:
    """Record `built` as a pass over a loader starts, and `building` again as it ends.

    A constructor makes such a pass to precompute log-probabilities. An error on one of its batches
    is then a crash, as it is in training, and no refusal of the options.
    """
    from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
    from torch.utils.data import DataLoader

    open_passes: list[Any] = []

    def watched(real: Callable[[Any], Any]) -> Callable[[Any], Iterator[Any]]:
        def iterate(loader: Any) -> Iterator[Any]:
            open_passes.append(loader)
            record("built", None)
            yield from real(loader)
            open_passes.pop()
            if not open_passes:  # Accelerate's loaders read a batch ahead in torch's.
                record("building", None)

        return iterate

    with ExitStack() as undo:
        for kind in (DataLoader, DataLoaderShard, DataLoaderDispatcher):
            undo.enter_context(patch.object(kind, "__iter__", watched(kind.__iter__)))
        yield
    open_passes.append(None)  # A pass that outlives the constructor must not reopen the building.


def silence(trainer: Any) -> None:
    import transformers

    for printer in (transformers.PrinterCallback, transformers.ProgressCallback):
        trainer.remove_callback(printer)


def has_fewer_rows(dataset: Any, least: int) -> bool:
    """A trainer whose filter or `drop_last` leaves it no batch is right to stop."""
    try:
        return sum(1 for _ in islice(dataset, least)) < least
    except Exception:
        # A stream is prepared lazily. Training will meet the same fault, and report it.
        return False
