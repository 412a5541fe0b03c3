"""Lets a real trainer prepare a dataset, and tracks what becomes of each record.

The trainer is built from a config, or is a copy of the user's own. It saves and pushes nothing.
"""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any
from unittest.mock import patch
from uuid import uuid4

import numpy as np
from datasets import Dataset
from transformers import TrainingArguments

from seqcheck.core.case import Value
from seqcheck.preflighting.config.job_kinds import SAMPLING, trl_class
from seqcheck.preflighting.config.stops import on_cpu
from seqcheck.preflighting.config.trl_config import TrlConfig
from seqcheck.preflighting.documents import RECORD
from seqcheck.processes.hardware import cores
from seqcheck.tiny.models import CAUSAL, CLASSIFIER, tiny_model
from seqcheck.trace.vocabulary import IGNORE

RECORDS_FOR_A_PROCESS = 10_000
"""Each of the trainer's maps starts its processes anew, and sends each of them the tokenizer."""

# Of transformers' own arguments, only these affect batches.
_LOADER_ARGUMENTS = (
    "per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs", "max_steps",
    "seed", "data_seed", "dataloader_drop_last", "group_by_length", "train_sampling_strategy",
    "length_column_name", "remove_unused_columns", "per_device_eval_batch_size",
)  # fmt: skip
_OF_SAMPLING = (
    "num_generations", "steps_per_generation", "generation_batch_size", "num_iterations",
    "max_completion_length", "chat_template_kwargs", "mask_truncated_completions", "loss_type",
    "scale_rewards", "importance_sampling_level", "normalize_advantages",
)  # fmt: skip
_NEED_THE_MODEL = {
    "model_init_kwargs", "trust_remote_code", "activation_offloading", "precompute_ref_log_probs",
    "router_aux_loss_coef", "sync_ref_model",
}  # fmt: skip

Changes = Mapping[str, Value]
"""New values for some keys of the config."""
Build = Callable[[Any, Changes], Any]
"""Takes a dataset, and returns a trainer that has prepared it."""


@dataclass(frozen=True)
class Prepared:
    trainer: Any
    records: int
    uncut: Any
    """The records as tokens, before the trainer cut, dropped or packed any. None if not known."""
    numbers: Any
    """The record behind each row of the trainer's dataset. None if rows hold several."""


def prepare(build: Build, dataset: Any, changes: Changes) -> Prepared:
    """Let the trainer prepare the dataset, and keep the records as tokens from before any cut."""
    stages = [_numbered(dataset)]
    real_map = Dataset.map

    def noted(self: Any, *args: Any, **options: Any) -> Any:
        # Nothing is cached, and hashing a tokenizer for the cache's sake takes seconds.
        options["new_fingerprint"] = options.get("new_fingerprint") or uuid4().hex
        stages.append(real_map(self, *args, **options))
        return stages[-1]

    with patch.object(Dataset, "map", noted):
        trainer = build(stages[0], changes)
    tokenised = [s for s in stages if RECORD in s.column_names and _has_tokens(s)]
    # Newer releases turn masks into labels in a step of its own, before they cut.
    labelled = [stage for stage in tokenised if "labels" in stage.column_names]
    final = trainer.train_dataset
    numbers = None
    if RECORD in final.column_names:
        # After a filter each row is fetched as a table of its own: 600 MB for a million at once.
        tables = final.select_columns(RECORD).with_format("arrow").iter(1000)
        pieces = [table.column(RECORD).to_numpy() for table in tables]
        numbers = np.concatenate([np.empty(0, np.int32), *pieces])
    return Prepared(trainer, len(dataset), next(iter(labelled + tokenised), None), numbers)


def processes(records: int, most: int | None = None) -> int | None:
    """Return the number of processes that prepare so many records, or None for this one alone."""
    count = min(records // RECORDS_FOR_A_PROCESS, cores(), most or records)
    return count if count > 1 else None


def as_prepared(trainer: Any) -> Prepared:
    """Describe a trainer whose original records are gone. Its dataset's rows stand for them."""
    dataset = trainer.train_dataset
    readable = (
        isinstance(dataset, Dataset) and dataset.format["type"] != "custom" and _has_tokens(dataset)
    )
    uncut = _numbered(dataset.with_format(None)) if readable else None
    return Prepared(trainer, len(dataset), uncut, np.arange(len(dataset), dtype=np.int32))


def _numbered(dataset: Any) -> Any:
    numbers = np.arange(len(dataset), dtype=np.int32)
    return dataset.add_column(RECORD, numbers, new_fingerprint=uuid4().hex)


def _has_tokens(dataset: Any) -> bool:
    return not {"input_ids", "prompt_ids", "chosen_ids"}.isdisjoint(dataset.column_names)


def builder(kind: str, config: TrlConfig, tokenizer: Any, model_config: Any) -> Build:
    """Return a function that builds the job's trainer on the CPU, around a tiny model."""
    config_class = trl_class(kind, "Config")
    own = {f.name for f in fields(config_class)}
    arguments = on_cpu(config)
    if kind in SAMPLING:
        taken = set(_OF_SAMPLING)
        arguments["beta"] = 0.0  # With a KL term, GRPO and RLOO would load a reference model.
    else:
        taken = own - {f.name for f in fields(TrainingArguments)} - _NEED_THE_MODEL
    taken.update(_LOADER_ARGUMENTS)
    arguments |= {key: value for key, value in config.items() if key in taken}

    def build(dataset: Any, changes: Changes) -> Any:
        # The model is never run. TRL asks it only whether it has layers that need flat batches.
        model = tiny_model(CLASSIFIER if kind == "reward" else CAUSAL)
        if layers := getattr(model_config, "layer_types", None):
            model.config.layer_types = layers
        given = {**copy.deepcopy(arguments), **changes}
        args = config_class(**{key: value for key, value in given.items() if key in own})
        more = {"ref_model": tiny_model()} if kind in ("dpo", "kto") else {}
        if kind in SAMPLING:
            dataset = _tokenised(dataset, tokenizer, args, changes.get("dataset_num_proc"))
            # The trainer cannot be built without a reward function. Nothing calls it.
            more = {"reward_funcs": lambda **_: []}
        return trl_class(kind, "Trainer")(
            model=model, args=args, train_dataset=dataset, processing_class=tokenizer, **more
        )

    return build


def prepared_copy(trainer: Any, dataset: Any, changes: Changes) -> Any:
    """Return a shallow copy of the trainer that has prepared `dataset`.

    Building a new trainer would reset Accelerate's state.
    """
    clone = copy.copy(trainer)
    clone.args = copy.copy(trainer.args)
    clone.data_collator = copy.copy(trainer.data_collator)
    for name, value in changes.items():
        for holder in (clone, clone.args, clone.data_collator):
            if hasattr(holder, name):
                setattr(holder, name, value)
    clone.train_dataset = dataset
    if not getattr(clone, "_skip_prepare_dataset", False):
        known = {
            "processing_class": clone.processing_class,
            "args": clone.args,
            "packing": getattr(clone.args, "packing", False),
            "formatting_func": getattr(clone, "_formatting_func", None),
            "dataset_name": "train",
        }
        wanted = inspect.signature(clone._prepare_dataset).parameters
        options = {name: value for name, value in known.items() if name in wanted}
        clone.train_dataset = clone._prepare_dataset(dataset, **options)
    return clone


def _tokenised(dataset: Any, tokenizer: Any, args: Any, processes: Any) -> Any:
    """Tokenise each prompt as GRPO and RLOO do when they generate."""
    options = (getattr(args, "chat_template_kwargs", None) or {}) | {"add_generation_prompt": True}

    def tokenise(row: dict[str, Any]) -> dict[str, Any]:
        if isinstance(row["prompt"], str):
            encoded = tokenizer(row["prompt"])
        else:
            encoded = tokenizer.apply_chat_template(row["prompt"], return_dict=True, **options)
        ids = encoded["input_ids"]
        return {"input_ids": ids, "labels": [IGNORE] * len(ids), "chat_template_kwargs": options}

    return dataset.map(tokenise, num_proc=processes)
