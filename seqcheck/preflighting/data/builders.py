"""Makes the trainer that prepares the data, from a config or from the user's own trainer.

It saves and pushes nothing.
"""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import transformers

from seqcheck.core.case import Value
from seqcheck.preflighting.config.job_kinds import SAMPLING, trl_class
from seqcheck.preflighting.config.stops import on_cpu
from seqcheck.preflighting.data.preparation import Build
from seqcheck.tiny.models import CAUSAL, CLASSIFIER, tiny_model
from seqcheck.trace.vocabulary import IGNORE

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
_NEED_THE_MODEL = (
    "model_init_kwargs", "trust_remote_code", "activation_offloading", "precompute_ref_log_probs",
    "router_aux_loss_coef", "sync_ref_model",
)  # fmt: skip


def builder(
    kind: str, entries: Mapping[str, Any], tokenizer: Any, model_config: Any, scratch: Path
) -> Build:
    """Return a function that builds the job's trainer on the CPU, around a tiny model."""
    config_class = trl_class(kind, "Config")
    own = {f.name for f in fields(config_class)}
    taken = own - {f.name for f in fields(transformers.TrainingArguments)} - {*_NEED_THE_MODEL}
    taken |= own.intersection(_LOADER_ARGUMENTS)
    if kind in SAMPLING:
        taken = own.intersection(_LOADER_ARGUMENTS + _OF_SAMPLING)
    arguments = {key: value for key, value in entries.items() if key in taken} | on_cpu(scratch)

    def build(dataset: Any, changes: Mapping[str, Value]) -> Any:
        # The model is never run. TRL asks it only whether it has layers that need flat batches.
        model = tiny_model(CLASSIFIER if kind == "reward" else CAUSAL)
        if layers := getattr(model_config, "layer_types", None):
            model.config.layer_types = layers
        given = {**copy.deepcopy(arguments), **{k: v for k, v in changes.items() if k in own}}
        more = {"ref_model": tiny_model()} if kind in ("dpo", "kto") else {}
        # With a KL term, GRPO and RLOO would load a reference model.
        args = config_class(**given | ({"beta": 0.0} if kind in SAMPLING else {}))
        if kind in SAMPLING:
            dataset = _tokenised(dataset, tokenizer, args, changes.get("dataset_num_proc"))
            # The trainer cannot be built without a reward function. Nothing calls it.
            more = {"reward_funcs": lambda **_: []}
        return trl_class(kind, "Trainer")(
            model=model, args=args, train_dataset=dataset, processing_class=tokenizer, **more
        )

    return build


def prepared_copy(trainer: Any, dataset: Any, changes: Mapping[str, Value]) -> Any:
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
    known = {
        "processing_class": clone.processing_class,
        "args": clone.args,
        "packing": getattr(clone.args, "packing", False),
        "formatting_func": getattr(clone, "_formatting_func", None),
        "dataset_name": "train",
    }
    wanted = inspect.signature(clone._prepare_dataset).parameters
    clone.train_dataset = dataset
    if not getattr(clone, "_skip_prepare_dataset", False):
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
