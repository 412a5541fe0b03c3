"""Describes the job to check, from its config files or from an existing trainer."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import transformers

from seqcheck.checking.session import Progress
from seqcheck.core.case import Value
from seqcheck.core.errors import CannotCheck
from seqcheck.core.files import PathLike
from seqcheck.core.layout import Layout
from seqcheck.core.result import Result
from seqcheck.guarding import trainer as trainers
from seqcheck.preflighting import config as configs
from seqcheck.preflighting import launch, pretrained, trl_loading
from seqcheck.preflighting.data import MOST_STREAMED, Data, Loader
from seqcheck.preflighting.preparation import Build
from seqcheck.preflighting.record_formats import Form
from seqcheck.targets.hf.tiny import tiny_model

# Of transformers' own arguments, only these affect batches. The others are left out, so that a
# preflight saves nothing, pushes nothing and reports to no tracker.
_LOADER_ARGUMENTS = (
    "per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs", "max_steps",
    "seed", "data_seed", "dataloader_drop_last", "group_by_length", "train_sampling_strategy",
    "length_column_name", "remove_unused_columns",
)  # fmt: skip
_NEED_THE_MODEL = (
    "model_init_kwargs", "trust_remote_code", "activation_offloading", "precompute_ref_log_probs",
    "router_aux_loss_coef", "sync_ref_model",
)  # fmt: skip
_NOT_RUN = (
    "bf16", "fp16", "use_peft", "load_in_4bit", "load_in_8bit", "use_liger_kernel", "torch_compile",
    "activation_offloading", "precompute_ref_log_probs", "label_smoothing_factor",
    "neftune_noise_alpha", "env",
)  # fmt: skip
_STREAMED = f"the stream past its first {MOST_STREAMED:,} records"


@dataclass(kw_only=True)
class Plan:
    target: str
    layout: Layout
    engine: str
    attention: str
    model_config: Any
    """The text config of the user's model, or None if it could not be loaded."""
    data: Data | None = None
    build: Build | None = None
    trainer: Any = None
    """The user's own trainer. Without `data`, its `train_dataset` is checked."""
    streaming: bool = False
    runs: bool = True
    """Tiny models are run, and not only the data."""
    conflicts: list[str] = field(default_factory=list)
    """Settings in two files that will stop the trainer by contradicting each other."""
    warnings: list[Result] = field(default_factory=list)
    """About files that TRL would stop on or misread."""
    unchecked: list[str] = field(default_factory=list)


def of_files(
    path: PathLike,
    *,
    accelerate: PathLike | None,
    data: Any,
    tokenizer: Any,
    trust_remote_code: bool,
    scratch: Path,
    progress: Progress,
) -> Plan:
    import trl

    config = configs.read(path)
    entries = config.entries
    unchecked: list[str] = []
    layout, engine, conflicts = launch.read(config, accelerate, unchecked)
    loader = Loader(config.kind, entries.get("dataset_text_field", "text"), scratch, progress)
    split = entries.get("dataset_train_split") or "train"
    loaded = loader.configured(config) if data is None else loader.given(data, split)
    if {"image", "images"} & set(loaded.dataset.column_names):
        raise CannotCheck(f"{loaded.name} has images, and a preflight from files takes only text.")
    progress("loading the tokenizer", 0, 0)
    tokenizer = pretrained.tokenizer(config, tokenizer, trust_remote_code)
    model_config = pretrained.model_config(config, unchecked)
    template = pretrained.template(config, tokenizer, loaded.form.chat)
    config_class, trainer_class = (
        getattr(trl, loaded.form.kind.upper() + part) for part in ("Config", "Trainer")
    )
    own = {f.name for f in fields(config_class)}
    taken = own - {f.name for f in fields(transformers.TrainingArguments)} - {*_NEED_THE_MODEL}
    taken |= own.intersection(_LOADER_ARGUMENTS)
    arguments = {key: value for key, value in (entries | template).items() if key in taken}
    arguments |= {"output_dir": str(scratch), "use_cpu": True, "bf16": False, "report_to": []}

    def build(dataset: Any, changes: Mapping[str, Value]) -> Any:
        # The model is never run. TRL asks it only whether it has layers that need flat batches.
        model = tiny_model()
        if kinds := getattr(model_config, "layer_types", None):
            model.config.layer_types = kinds
        return trainer_class(
            model=model,
            args=config_class(**{**copy.deepcopy(arguments), **changes}),
            train_dataset=dataset,
            processing_class=tokenizer,
            **({"ref_model": tiny_model()} if loaded.form.kind == "dpo" else {}),
        )

    options = entries.get("model_init_kwargs")
    attention = options.get("attn_implementation") if isinstance(options, dict) else None
    if config.foreign:
        unchecked.append(f"keys that TRL does not have: {', '.join(config.foreign)}")
    if loaded.streamed:
        unchecked.append(_STREAMED)
    unchecked += _not_run(entries)
    return Plan(
        target=f"trl.{loaded.form.kind}",
        layout=layout,
        engine=engine,
        attention=attention or entries.get("attn_implementation") or "sdpa",
        model_config=model_config,
        data=loaded,
        build=build,
        streaming=bool(entries.get("dataset_streaming") or entries.get("streaming")),
        conflicts=conflicts,
        warnings=trl_loading.config_warnings(config.path) + loader.warnings,
        unchecked=unchecked,
    )


def of_trainer(
    trainer: Any, *, accelerate: PathLike | None, data: Any, scratch: Path, progress: Progress
) -> Plan:
    classes = {cls.__name__: cls for cls in type(trainer).__mro__}
    if "Trainer" not in classes:
        raise CannotCheck(
            f"preflight takes a TRL config's path or a Trainer, not a {type(trainer).__name__}."
        )
    if trainer.train_dataset is None:
        raise CannotCheck("The trainer has no train_dataset.")
    stock = next(name for name in ("SFTTrainer", "DPOTrainer", "Trainer") if name in classes)
    if stock == "Trainer" and any(cls.__module__.startswith("trl.") for cls in classes.values()):
        raise CannotCheck(
            f"Of TRL's trainers, preflight takes SFT and DPO, not {type(trainer).__name__}."
        )
    kind, unchecked = stock.removesuffix("Trainer").lower(), _not_run(vars(trainer.args))
    if type(trainer) is not classes[stock]:
        unchecked.append(f"the training step of {type(trainer).__name__}: {stock} ran in its place")
    if trainers.collator_library(trainer) not in ("trl", "transformers"):
        unchecked.append("your collator on ranks: its batches were checked, and the stock one ran")
    layout, engine = launch.of_trainer(trainer, accelerate)
    model_config = trainer.model.config.get_text_config()
    plan = Plan(
        target=f"trl.{kind}" if kind else "transformers.trainer",
        layout=layout,
        engine=engine,
        attention=model_config._attn_implementation,
        model_config=model_config,
        trainer=trainer,
        streaming=not hasattr(trainer.train_dataset, "__len__"),
        unchecked=unchecked,
    )
    if data is not None:
        if not kind:
            raise CannotCheck("data is for TRL's trainers. A Trainer keeps all of its records.")
        text_field = getattr(trainer.args, "dataset_text_field", "text")
        loader = Loader(kind, text_field, scratch, progress)
        if getattr(trainer, "_formatting_func", None) is not None:
            loader.form = Form("sft", {})  # The function decides which columns are needed.
        plan.data = loader.given(data)
        plan.build = lambda dataset, changes: _prepared_copy(trainer, dataset, changes)
        unchecked += [_STREAMED] if plan.data.streamed else []
        return plan
    if kind:
        unchecked.append(
            "what the trainer cut or dropped as it was built. Records here are the rows of its "
            "train_dataset; pass your dataset as data= to have its own records named"
        )
    if plan.streaming:
        plan.trainer = copy.copy(trainer)
        rows = list(islice(trainer.train_dataset, MOST_STREAMED))
        plan.trainer.train_dataset = datasets.Dataset.from_list(rows)
        unchecked += [_STREAMED] if len(rows) == MOST_STREAMED else []
    return plan


def _prepared_copy(trainer: Any, dataset: Any, changes: Mapping[str, Value]) -> Any:
    """A shallow copy that prepares the dataset again. A new trainer would reset Accelerate."""
    clone = copy.copy(trainer)
    clone.args, clone.data_collator = copy.copy(trainer.args), copy.copy(trainer.data_collator)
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


def _not_run(entries: Mapping[str, Any]) -> list[str]:
    names = [name for name in _NOT_RUN if entries.get(name)]
    if entries.get("loss_type") not in (None, "nll", "chunked_nll", "sigmoid", ["sigmoid"]):
        names.append("loss_type")
    lines = [f"the effect of {', '.join(names)}: the tiny model trains without"] if names else []
    strategy = entries.get("eval_strategy") or "no"
    if getattr(strategy, "value", strategy) != "no":
        lines.append("the evaluation data")
    return lines
