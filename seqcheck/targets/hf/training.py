"""Runs one case through a real trainer, for an epoch or two, and records all three stages."""

import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any
from unittest.mock import patch

import datasets
import transformers

from seqcheck.core.case import Case
from seqcheck.core.observation import FULL_PRECISION, HALF_PRECISION, Observation, Snapshot
from seqcheck.targets import device, stand_ins
from seqcheck.targets.calls import pad_id
from seqcheck.targets.driver import catching_crash
from seqcheck.targets.hf import per_document, tiny
from seqcheck.targets.hf.architectures import tiny_architecture
from seqcheck.targets.hf.engines import Engine, name_attention
from seqcheck.targets.hf.gathering import gather
from seqcheck.targets.hf.recording import Recorder
from seqcheck.targets.hf.tensor_parallel import split_over_tp
from seqcheck.targets.hf.trainer_options import FLASH, PRECISION, is_half, needs_triton
from seqcheck.trace.rows import Row
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS, FIRST_TRACED

Values = dict[str, Any]
LARGEST_RECIPE = 5_000
"""Tokens. The rows of a larger case are not worth sending back."""


@dataclass(frozen=True)
class Parts:
    """What every trainer is built from. `arguments` are for its `TrainingArguments`."""

    model: Any
    tokenizer: Any
    dataset: Any
    arguments: dict[str, Any]
    recipe: dict[str, Any] = field(default_factory=dict)


def configured(config: Any, parts: Parts, **own: Any) -> Any:
    """The config, with those of the arguments that this release of it has."""
    defaults = {field.name: field.default for field in fields(config)}
    given = {k: v for k, v in (parts.arguments | own).items() if k in defaults}
    experimental = ".experimental." in config.__module__
    parts.recipe.update(
        module=".".join(config.__module__.split(".")[: 3 if experimental else 1]),
        config=config.__name__,
        arguments={name: value for name, value in given.items() if value != defaults[name]},
    )
    return config(**given)


def new_model(case: Case, values: Values, head: str = tiny.CAUSAL, attention: str = "") -> Any:
    """The case's tiny model, whole and on the CPU."""
    attention = attention or values["attn_implementation"]
    built = "sdpa" if attention == FLASH else attention  # Flash refuses to be built on the CPU.
    heads = tiny.heads_for(case.layout)
    model = tiny.model(head, built, heads, tiny_architecture(values["model_type"], heads))
    if attention == FLASH:
        stand_ins.claim_flash_attention(model)
    return model


def train(
    seen: Observation,
    case: Case,
    values: Values,
    rows: Callable[[Source], list[Row]],
    build: Callable[[Parts], Any],
    *,
    objective: per_document.Objective | None = None,
    head: str = tiny.CAUSAL,
    collate_only: bool = False,
    snapshot: Callable[[Any], Snapshot] = Snapshot.of,
) -> Observation:
    layout, pad = case.layout, pad_id(values, EOS)
    # Beside TP, transformers shards the model over the DP ranks itself.
    engine = Engine("ddp" if layout.tp > 1 else values["engine"], layout)
    seen.encoding = replace(seen.encoding, pad_ids=(pad,))
    if engine.is_distributed:
        seen.policy = replace(seen.policy, dp_tail="repeat")
        engine.prepare()
        if device.on_cpu() and is_half(values):
            stand_ins.claim_bf16()
        name_attention(layout, values["attn_implementation"])
    source = Source(case, seen.encoding, seen.policy)
    size = FIRST_TRACED + case.size + 1
    fits = max(size, pad) < tiny.VOCABULARY
    records = rows(source)
    dataset = datasets.Dataset.from_list(records)
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, _launched(values)):
        model = new_model(case, values, head)
        if layout.tp > 1:
            model = split_over_tp(model, engine, scratch)
        parts = Parts(
            model,
            # Rows that come as ids need no word for each.
            tiny.tokenizer(
                pad_token_id=pad, bos=seen.encoding.bos, size=size * seen.encoding.adds_eos
            ),
            dataset.to_iterable_dataset() if values["streaming"] else dataset,
            loop_arguments(values, scratch, engine),
        )
        with catching_crash(seen, building=True):
            trainer = build(parts)
        if parts.recipe and case.size < LARGEST_RECIPE:
            seen.recipe = parts.recipe | {"rows": records, "launched": _launched(values)}
        if seen.crash or _is_empty(trainer.train_dataset):
            return seen
        silence(trainer)
        engine.confirm(trainer.accelerator)
        half = trainer.accelerator.mixed_precision != "no"
        recorder = Recorder(trainer, parts.model, values["num_train_epochs"], snapshot)
        with catching_crash(seen):
            if collate_only or needs_triton() or not (fits or layout.sp > 1):
                for _ in trainer.get_train_dataloader():
                    pass
            else:
                recorder.hook() if fits else recorder.bypass_model(trainer)
                trainer.train()
    seen.collated = recorder.collated
    seen.model_input = [forward.arguments for forward in recorder.forwards]
    if recorder.windows:
        seen.sharding = engine.sharding
    if not seen.crash and recorder.windows and fits:
        windows, pristine = gather(recorder.windows, layout), new_model(case, values, head, "eager")
        tolerance = HALF_PRECISION if half else FULL_PRECISION
        seen.steps = list(per_document.measure(windows, source, pristine, objective, tolerance))
    return seen


def silence(trainer: Any) -> None:
    for printer in (transformers.PrinterCallback, transformers.ProgressCallback):
        trainer.remove_callback(printer)


def _launched(values: Values) -> dict[str, str]:
    """The options that users give through `accelerate launch`. TrainingArguments would refuse
    a parallelism config beside an old Accelerate."""
    variables = {}
    if values.get("with_parallelism_config"):
        variables["ACCELERATE_USE_PARALLELISM_CONFIG"] = "true"
    if is_half(values) or values["attn_implementation"] == FLASH:
        variables[PRECISION] = "bf16"
    return variables


def _is_empty(dataset: Any) -> bool:
    """A trainer that has filtered out every row has nothing to train on, and is right to stop."""
    try:
        return next(iter(dataset), None) is None
    except Exception:
        # A stream is prepared lazily. Training will meet the same fault, and report it.
        return False


def loop_arguments(values: Mapping[str, Any], scratch: str, engine: Engine) -> dict[str, Any]:
    loop = ("per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs")
    return {
        **{name: values[name] for name in loop},
        # A stream has no length. The watcher ends the training when the last epoch does.
        "max_steps": 1000 if values["streaming"] else -1,
        "output_dir": scratch,
        "optim": "sgd",
        "learning_rate": per_document.LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "gradient_checkpointing": False,
        "dataloader_pin_memory": False,
        "bf16": os.environ.get(PRECISION) == "bf16",
        # With use_cpu, each of several ranks would silently train alone.
        **(
            {"ddp_backend": device.backend(), "average_tokens_across_devices": True}
            if engine.is_distributed
            else {"use_cpu": device.on_cpu()}
        ),
    }
