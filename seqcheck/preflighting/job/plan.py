"""Describes the job to check, from its config files or from an existing trainer."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from seqcheck.core.errors import CannotCheck
from seqcheck.core.files import PathLike
from seqcheck.core.layout import Layout
from seqcheck.core.result import Result
from seqcheck.guarding.trainer import has_stock_collator
from seqcheck.preflighting.config import launch, pretrained, stops, trl_config
from seqcheck.preflighting.config.job_kinds import (
    NAMES,
    SAMPLING,
    named_in,
    other_trainer,
    run_command,
)
from seqcheck.preflighting.config.trl_config import TrlConfig
from seqcheck.preflighting.data.data_loading import Data, DataReader, load, start_of
from seqcheck.preflighting.data.preparation import Build, builder, prepared_copy
from seqcheck.preflighting.data.record_formats import Form, Formats
from seqcheck.preflighting.inspection import Inspection, WouldStop
from seqcheck.targets.driver import at_least, versions
from seqcheck.targets.transformers.templates import stop_settings
from seqcheck.targets.trl.grpo import DIVISORS
from seqcheck.targets.trl.trl_releases import TRL_LIBRARIES
from seqcheck.trace.chats import stop_ids

_NOT_RUN = (
    "bf16", "fp16", "use_peft", "load_in_4bit", "load_in_8bit", "use_liger_kernel", "torch_compile",
    "activation_offloading", "precompute_ref_log_probs", "label_smoothing_factor",
    "neftune_noise_alpha", "env", "use_vllm", "reward_funcs", "reward_model_name_or_path",
)  # fmt: skip


@dataclass(kw_only=True)
class Plan:
    inspection: Inspection
    kind: str
    """The TRL trainer, such as `sft`, or "" for transformers' own."""
    layout: Layout
    engine: str
    attention: str
    model_config: Any
    """The text config of the user's model, or None if it could not be loaded."""
    data: Data | None = None
    build: Build
    """Makes a trainer that has prepared some of `data`."""
    trainer: Any = None
    """The user's own trainer. Without `data`, its `train_dataset` is checked."""
    streaming: bool = False
    evaluation: Data | None = None
    splits_at_random: bool = False
    """The job draws its evaluation data from `data`."""
    stops: frozenset[int] = frozenset()
    """The ids that the model's generation stops at."""
    learnable: frozenset[int] | None = None
    """If the embedding and the head are frozen, the ids that the model already ends with."""
    vocabulary: int = 0
    """The tokenizer's size, before TRL added any of a template's tokens."""

    @property
    def blank(self) -> Result:
        """A passed result, with the fields that all results about the data share."""
        libraries = versions(*TRL_LIBRARIES)
        return Result(
            target="data", rule="no-crash", status="passed", layout=self.layout, versions=libraries
        )


def of_files(
    path: PathLike,
    inspection: Inspection,
    accelerate: PathLike | None,
    data: Any,
    tokenizer: Any,
    trainer: str | None,
    trust_remote_code: bool,
) -> Plan | None:
    """Plan the job of a TRL config. Return None if TRL would stop before it has any data."""
    try:
        config = trl_config.read(path, inspection, trainer)
    except WouldStop as error:
        inspection.stop(error.cause, str(error))
        return None
    layout = Layout()
    engine = "ddp"
    with inspection.noted():
        layout, engine = launch.read(config, accelerate)
    loaded, evaluation, splits_at_random = load(config, data)
    kind = config.kinds[0]
    inspection.announce("loading the tokenizer")
    whole_config = pretrained.whole_config(config)
    if loaded:
        if {"image", "images"} & set(loaded.dataset.column_names):
            command = run_command(f"trl {loaded.form.kind} --config {{}}", config.path)
            raise CannotCheck(
                f"{loaded.name} has images, and a preflight from files takes only text. Give it "
                f"the job's command:\n  {command}"
            )
        kind = _kind(config, loaded, whole_config)
    # Before 1.0.0, TRL cut pairs only in the training step, which the data pass skips.
    if not at_least("trl", "0.22.0" if kind == "sft" else "1.0.0"):
        command = run_command(f"trl {kind} --config {{}}", config.path)
        raise CannotCheck(
            "--config needs trl 1.0 or later, or 0.22 for SFT. Give preflight the job's command, "
            f"with any --with before the --:\n  {command}"
        )
    if kind in SAMPLING:
        config |= stops.sampling_on_one_rank(kind, config, layout.dp)
    stops.check(kind, config, loaded.form.columns if loaded else ())
    pretrained.check_lora(config, whole_config)
    with inspection.noted():
        is_chat = bool(loaded and loaded.form.chat)
        tokenizer = pretrained.tokenizer(config, tokenizer, trust_remote_code, is_chat)
    inspection.raise_for_bad_input()

    if config.foreign:
        command = run_command("python YOUR_SCRIPT.py --config {}", config.path)
        inspection.notes.append(
            f"These keys are not TRL's, and are taken for your own script's: "
            f"{', '.join(config.foreign)}. `trl {kind}` would stop on them. To check what the "
            f"script itself does: {command}"
        )
        inspection.not_checked(f"keys that TRL does not have: {', '.join(config.foreign)}")
    if not loaded:
        return None
    _note_what_is_not_run(config, inspection)
    model_config = whole_config and whole_config.get_text_config()
    stop_tokens = pretrained.stops(config, tokenizer)
    options = config.get("model_init_kwargs")
    attention = options.get("attn_implementation") if isinstance(options, dict) else None
    adapted = config.names("lora_modules_to_save") + config.names("lora_target_modules")
    is_frozen = config.get("use_peft") and not pretrained.trains_token_rows(adapted)
    return Plan(
        inspection=inspection,
        kind=kind,
        layout=layout,
        engine=engine,
        attention=attention or config.get("attn_implementation") or "sdpa",
        model_config=model_config,
        data=loaded,
        build=builder(kind, config, tokenizer, model_config),
        streaming=bool(config.get("dataset_streaming") or config.get("streaming")),
        evaluation=evaluation,
        splits_at_random=splits_at_random,
        stops=stop_tokens,
        learnable=stop_tokens if is_frozen else None,
        vocabulary=len(tokenizer),
    )


def _kind(config: TrlConfig, loaded: Data, whole_config: Any) -> str:
    """Choose the trainer, where the data and the keys suit several, as preference pairs may."""
    fitting = [kind for kind in config.kinds if kind != "sft"]
    is_shared = "chosen" in loaded.form.columns or loaded.form.kind in SAMPLING
    if not is_shared or len(config.kinds) == 1:
        return loaded.form.kind
    if "reward" in fitting and "Classification" in str(getattr(whole_config, "architectures", "")):
        return "reward"
    named = named_in(config.path, config)
    if named and named not in NAMES and "chosen" in loaded.form.columns:
        raise other_trainer(config.path, named.upper(), "it is named so")
    kind = named if named in fitting else fitting[0]
    if kind != named and (others := [NAMES[each] for each in fitting if each != kind]):
        config.inspection.notes.append(
            f"This was taken for a {NAMES[kind]} job. Its keys and data would also suit "
            f"{' or '.join(others)}: --trainer says which it is."
        )
    return kind


def of_trainer(
    trainer: Any, inspection: Inspection, accelerate: PathLike | None, data: Any
) -> Plan:
    """Plan the job of a trainer that is built."""
    classes = {cls.__name__: cls for cls in type(trainer).__mro__}
    if "Trainer" not in classes:
        raise CannotCheck(
            f"preflight takes a TRL config's path or a Trainer, not a {type(trainer).__name__}."
        )
    if trainer.train_dataset is None:
        raise CannotCheck("The trainer has no train_dataset.")
    names = {k: name for k, name in NAMES.items() if k not in SAMPLING}
    kinds = {f"{name}Trainer": kind for kind, name in names.items()} | {"Trainer": ""}
    # TRL derives other kinds of trainer from these, as GKD from SFT.
    stock = next(n for n, c in classes.items() if c.__module__.startswith("trl.") or n == "Trainer")
    if stock not in kinds:
        raise CannotCheck(
            f"Of trainers that are built, preflight takes {', '.join(names.values())} and "
            f"transformers' own, not {stock}. Give it the job's config, or use `seqcheck run`."
        )
    kind = kinds[stock]
    _note_what_is_not_run(vars(trainer.args), inspection)
    not_checked = inspection.not_checked
    if type(trainer) is not classes[stock]:
        not_checked(f"the training step of {type(trainer).__name__}: {stock} ran in its place")
    if not has_stock_collator(trainer):
        not_checked("your collator on ranks: its batches were checked, and the stock one ran")
    layout, engine = launch.of_trainer(trainer, accelerate)
    model_config = trainer.model.config.get_text_config()
    trained = (name for name, weight in trainer.model.named_parameters() if weight.requires_grad)
    # TRL has added the template's end token to the model's own generation config by now.
    name = trainer.model.config.name_or_path
    saved = stop_settings(name) if name and not pretrained.trains_token_rows(trained) else ()
    plan = Plan(
        inspection=inspection,
        kind=kind,
        layout=layout,
        engine=engine,
        attention=model_config._attn_implementation,
        model_config=model_config,
        trainer=trainer,
        build=partial(prepared_copy, trainer),
        streaming=not hasattr(trainer.train_dataset, "__len__"),
        stops=stop_ids(model_config, getattr(trainer.model, "generation_config", None)),
        learnable=stop_ids(*saved) or None,
    )
    if data is not None:
        if not kind:
            raise CannotCheck("data is for TRL's trainers. A Trainer keeps all of its records.")
        text_field = getattr(trainer.args, "dataset_text_field", "text")
        loader = DataReader(Formats([kind], text_field), inspection)
        if getattr(trainer, "_formatting_func", None) is not None:
            loader.form = Form("sft")  # The function decides which columns are needed.
        plan.data = loader.given(data)
        return plan
    if kind:
        not_checked(
            "what the trainer cut or dropped as it was built. Records here are the rows of its "
            "train_dataset; pass your dataset as data= to have its own records named"
        )
    if plan.streaming:
        plan.trainer = copy.copy(trainer)
        plan.trainer.train_dataset = start_of(trainer.train_dataset, inspection)
    return plan


def _note_what_is_not_run(entries: Mapping[str, Any], inspection: Inspection) -> None:
    """Note the settings that the tiny model trains without."""
    names = [name for name in _NOT_RUN if entries.get(name)]
    usual = (None, "nll", "chunked_nll", "sigmoid", ["sigmoid"], "kto", *DIVISORS)
    if entries.get("loss_type") not in usual:
        names.append("loss_type")
    if names:
        inspection.not_checked(f"the effect of {', '.join(names)}: the tiny model trains without")
