"""The recipe of every trainer. It is plain, since `seqcheck script` pastes it."""

import copy
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

from seqcheck.exact.gathering import from_every_rank
from seqcheck.targets.recipe import Record
from seqcheck.targets.trainer.engines import launch_rank, split_over_tp
from seqcheck.targets.trainer.loader_passes import (
    EVAL_NAME,
    Spans,
    add_passes,
    evaluate,
    is_uneven,
    rerun,
    resume,
    skip_model,
    watch_epochs,
)
from seqcheck.targets.trainer.recording import (
    RecordedCollator,
    before_each,
    named_inputs,
    watch_steps,
)
from seqcheck.tiny.models import tiny_model, tiny_tokenizer
from seqcheck.tiny.vision import vision_model, vision_processor, with_pictures

Extent = Literal["train", "evaluate", "collate", "skip_model", "own_run"]
"""What is run: training, evaluation, only the data loader, the loop up to the training step, or
the function `own_run`."""


def with_tokenizer(model: Any, tokenizer: Any, config: Any) -> dict[str, Any]:
    """Return the constructor's arguments that most trainers need beside a model and data."""
    if hasattr(model, "score"):  # A reward model finds each row's last token by the pad id.
        model.config.pad_token_id = tokenizer.pad_token_id
    return {"processing_class": tokenizer}


def run_trainer(
    record: Record,
    more_arguments: Callable[[Any, Any, Any], dict[str, Any]] = with_tokenizer,
    own_run: Callable[[Any, Any, Any], None] | None = None,
    *,
    classes: tuple[str, str, str],
    rows: list[dict[str, Any]],
    arguments: dict[str, Any],
    model_options: dict[str, Any],
    tokenizer_options: dict[str, Any],
    environment: dict[str, str],
    epochs: int,
    storage: str,
    extent: Extent,
    subclass: Any = None,
    ref_model: bool | None = None,
    shards: int = 0,
    only_eval_streams: bool = False,
    eval_dataset: str = "given",
    least_rows: int = 1,
    spans: Spans = (),
    watches_model: bool = True,
    with_metrics: bool = False,
    reruns: bool = False,
    resumed_step: int = 0,
    claims_flash: str = "",
    launch: dict[str, str] | None = None,
    tp: int = 0,
    deepspeed: dict[str, Any] | None = None,
    images: str = "",
) -> None:
    """Build a trainer on a tiny model, and run it.

    `classes` names the library's module, its trainer and its config, and `arguments` go to the
    config. `more_arguments(model, tokenizer, config)` returns further arguments for the trainer.
    `own_run(trainer, model, dataset)` takes the place of the usual run. `ref_model` says whether
    the trainer gets a copy of the model or None, if it takes that argument. With `shards` the
    dataset is a stream, and with `images` the model is a vision model.
    """
    if launch:
        launch_rank(launch)
    module, trainer_name, config_name = classes
    library = import_module(module)
    trainer_class = subclass or getattr(library, trainer_name)
    new_model: Any = partial(vision_model, images) if images else tiny_model
    if images and "input_ids" not in rows[0]:
        rows = [*map(with_pictures, rows)]
    evaluates = extent == "evaluate"
    is_named = eval_dataset == "named"
    is_shared = resumed_step > 0 or storage == "files"
    with folders(is_shared) as (own, folder), patch.dict(os.environ, environment):
        sized = dataset_of(rows, storage, folder, writes=folder == own)
        dataset = sized.to_iterable_dataset(min(shards, len(rows))) if shards else sized
        data = {"train_dataset": sized if only_eval_streams else dataset}
        if evaluates:
            data["eval_dataset"] = {EVAL_NAME: dataset} if is_named else dataset
        if deepspeed:
            Path(own, "deepspeed.json").write_text(json.dumps(deepspeed))
            os.environ["ACCELERATE_DEEPSPEED_CONFIG_FILE"] = f"{own}/deepspeed.json"
        model = new_model(**model_options)
        tokenizer = tiny_tokenizer(**tokenizer_options)
        if images:
            tokenizer = vision_processor(images, tokenizer)
        if tp:
            model = split_over_tp(model, own, tp)

        def new_trainer(model: Any = None, **changes: Any) -> Any:
            model = new_model(**model_options) if model is None else model
            if claims_flash:  # On a CPU, a model refuses to be built with it.
                model.config._attn_implementation = claims_flash
            config = getattr(library, config_name)(**arguments | changes, output_dir=folder)
            more = more_arguments(model, tokenizer, config)
            if ref_model is not None:
                more["ref_model"] = copy.deepcopy(model) if ref_model else None
            made = trainer_class(model=model, args=config, **data, **more)
            silence(made)
            return made

        # Built first: once ZeRO-3 is configured, transformers shards every new model.
        record.reference_model = new_model(**model_options | {"attention": "eager"})
        record.reference_model.label_smoothing = arguments.get("label_smoothing_factor", 0.0)
        record.is_building = True
        with batches_outside_building(record):
            trainer = new_trainer(model)
        used = trainer.eval_dataset if evaluates else trainer.train_dataset
        get_loader = trainer.get_eval_dataloader if evaluates else trainer.get_train_dataloader
        if is_named:
            used = used[EVAL_NAME]
            get_loader = partial(get_loader, EVAL_NAME)
        # A trainer whose filter or `drop_last` leaves it no batch is right to stop.
        is_empty = has_fewer_rows(used, least_rows)
        if arguments.keys() & {"train_sampling_strategy", "group_by_length"} and not is_empty:
            get_loader()  # A sampler may refuse rows that it cannot measure.
        record.is_building = False
        record.trainer = trainer
        if own_run:
            record.precision = trainer.accelerator.mixed_precision
            own_run(trainer, model, dataset)
        if own_run or is_empty:
            return
        has_workers = bool(arguments.get("dataloader_num_workers"))
        if has_workers:  # Workers collate in other processes.
            method = "prediction_step" if evaluates else "training_step"
            before_each(trainer, method, record.add_collated)
        else:
            trainer.data_collator = RecordedCollator(trainer.data_collator, record)
        steps = watch_steps(record, trainer, model, evaluates) if watches_model else []
        if extent == "skip_model":
            skip_model(trainer)
            before_each(
                trainer, "training_step", lambda b: record.add_model_input(named_inputs((), b))
            )
        record.precision = trainer.accelerator.mixed_precision
        if extent == "collate":
            for batch in get_loader():
                if has_workers:
                    record.add_collated(batch)
        elif evaluates:
            evaluate(record, trainer, get_loader, eval_dataset, dataset, spans, steps, with_metrics)
        elif not (shards > 1 and launch and is_uneven(record, trainer, spans)):
            passes = watch_epochs(trainer, spans, epochs)
            trainer.train()
            if extent == "train":
                record.steps = steps
            if reruns:
                seed_field = "data_seed" if "data_seed" in arguments else "seed"
                rerun(record, new_trainer, spans, seed_field)
            elif spans:
                add_passes(record, passes)
            if spans and resumed_step:
                resume(record, new_trainer, spans, resumed_step)


def dataset_of(rows: list[dict[str, Any]], storage: str, folder: str, writes: bool) -> Any:
    """Return the rows as a dataset in `memory`, in Arrow `files`, or behind a `transform`.

    `writes` is true on one of the ranks that share the folder.
    """
    import datasets
    import torch.distributed as dist

    if storage == "transform":
        stored = [{key: backwards(cell) for key, cell in row.items()} for row in rows]
        return datasets.Dataset.from_list(stored).with_transform(partial(restored, [*rows[0]]))
    dataset = datasets.Dataset.from_list(rows)
    if storage == "memory":
        return dataset
    if writes:
        dataset.save_to_disk(f"{folder}/rows")
    if dist.is_initialized():
        dist.barrier()
    return datasets.load_from_disk(f"{folder}/rows")


def backwards(cell: Any) -> Any:
    """Reverse a text's words or a list's items, and leave any other cell as it is."""
    if isinstance(cell, str):
        return " ".join(cell.split(" ")[::-1])
    return cell[::-1] if isinstance(cell, list) else cell


def restored(columns: list[str], batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Undo `backwards` in the named columns. The result is the case's rows only if the trainer
    applies this transform exactly once."""
    return batch | {key: [*map(backwards, batch[key])] for key in columns if key in batch}


@contextmanager
def folders(is_shared: bool) -> Iterator[tuple[str, str]]:
    """Yield this rank's own temporary folder, and the folder for the job's files.

    With `is_shared`, the job's folder is the first of all the ranks' folders that this rank can
    see. So the ranks of a node share one, and nodes do only if they share their temporary folders.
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
    """Turn `record.is_building` off during each pass over a loader.

    A constructor makes such a pass to precompute log-probabilities. An error on one of its batches
    is then a crash, as it is in training, and no refusal of the options.
    """
    from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
    from torch.utils.data import DataLoader

    open_passes: list[Any] = []

    def watched(real: Callable[[Any], Any]) -> Callable[[Any], Iterator[Any]]:
        def iterate(loader: Any) -> Iterator[Any]:
            open_passes.append(loader)
            record.is_building = False
            yield from real(loader)
            open_passes.pop()
            # Passes nest, since Accelerate's loaders read a batch ahead in torch's.
            record.is_building = not open_passes

        return iterate

    with ExitStack() as undo:
        for kind in (DataLoader, DataLoaderShard, DataLoaderDispatcher):
            undo.enter_context(patch.object(kind, "__iter__", watched(kind.__iter__)))
        yield
    open_passes.append(None)  # A pass that outlives the constructor must not reopen the building.


def silence(trainer: Any) -> None:
    """Remove the callbacks that print."""
    import transformers

    for printer in (transformers.PrinterCallback, transformers.ProgressCallback):
        trainer.remove_callback(printer)


def has_fewer_rows(dataset: Any, least: int) -> bool:
    try:
        return len([*islice(dataset, least)]) < least
    except Exception:
        # A stream is prepared lazily. Training will meet the same fault, and report it.
        return False
