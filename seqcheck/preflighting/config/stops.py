"""Finds the settings that TRL would stop on, as it parses a config or once it has a model."""

import copy
import re
from collections.abc import Collection
from dataclasses import fields
from importlib import import_module
from inspect import getsource
from typing import Any

from seqcheck.preflighting.config.job_kinds import NAMES, trl_class
from seqcheck.preflighting.config.trl_config import TrlConfig

_PER_DEVICE = ("per_device_train_batch_size", "per_device_eval_batch_size")
_OF_THE_MACHINE = re.compile(
    "bf16|fp16|tf32|deepspeed|fsdp|ddp_|torch_compile|parallelism|accelerator|hub|liger|local_rank|"
    "vllm|report_to|trackio|debug|log_level|logging_dir"
)


def check(kind: str, config: TrlConfig, columns: Collection[str]) -> None:
    """Note each setting that would stop the job. `columns` are those that the trainer reads."""
    import trl

    stop = config.inspection.stop
    # TRL's config classes judge every key that does not depend on the machine.
    for cls, fixed in ((trl_class(kind, "Config"), on_cpu(config)), (trl.ModelConfig, {})):
        names = {f.name for f in fields(cls) if f.init and not _OF_THE_MACHINE.search(f.name)}
        try:
            cls(**copy.deepcopy({k: v for k, v in config.items() if k in names}) | fixed)
        except (ValueError, TypeError) as error:
            message = " ".join(str(error).split())[:600]
            stop("settings refused", f"{cls.__name__} refuses the config: {message}")
    if config.get("fp16") and config.get("bf16"):
        stop("two precisions", "fp16 and bf16 are both true, and transformers takes only one.")
    streams = config.get("streaming" if config.get("datasets") else "dataset_streaming")
    if streams and config.get("max_steps", -1) <= 0:
        stop("stream without max_steps", "A stream has no length, so the job needs max_steps.")
    if kind != "sft":
        source = getsource(trl_class(kind, "Trainer"))
        for loss in config.names("loss_type"):
            if f'"{loss}"' not in source:
                stop("unknown loss", f"{NAMES[kind]}Trainer has no loss_type {loss!r:.40}.")
    if config.get("assistant_only_loss") and "conversations" in columns:
        config["assistant_only_loss"] = False  # So that the rest can be checked.
        stop(
            "ShareGPT with assistant_only_loss",
            "TRL refuses assistant_only_loss on `conversations`. Convert them to `messages`, with "
            "a role of user or assistant, and a content.",
        )
    if config.foreign:
        return  # The user's own script may set PEFT up in its own way.
    due = "SEQ_CLS" if kind == "reward" else "CAUSAL_LM"
    if not config.get("use_peft"):
        if config.get("load_in_4bit") or config.get("load_in_8bit"):
            stop(
                "quantised without PEFT",
                "transformers trains a quantised model only with use_peft.",
            )
    elif config.get("lora_task_type", "CAUSAL_LM") != due:
        stop("LoRA task", f"A {NAMES[kind]} job needs lora_task_type: {due}.")


def on_cpu(config: TrlConfig) -> dict[str, Any]:
    """Return the arguments with which a trainer needs no GPU, and writes no file of the job's."""
    scratch = str(config.inspection.scratch)
    return {"output_dir": scratch, "use_cpu": True, "bf16": False, "report_to": []}


def sampling_on_one_rank(kind: str, config: TrlConfig, ranks: int) -> dict[str, int]:
    """Check a GRPO or RLOO job, and return the batch sizes with which one rank stands for all.

    It is the batch of all ranks together that must divide into whole groups.
    """
    if not config.foreign:
        _check_rewards(kind, config)
    sizes = {name: config.get(name) or 8 for name in _PER_DEVICE}
    group = config.get("num_generations") or (8 if kind == "grpo" else 2)
    steps = config.get("steps_per_generation") or config.get("gradient_accumulation_steps") or 1
    size = sizes["per_device_train_batch_size"] * steps
    if ranks == 1 and not config.get("generation_batch_size") and size % group:
        config.inspection.warn(
            "ranks unknown",
            f"On one rank a generation batch has {size} completions, which is no multiple of "
            f"num_generations={group}, and TRL would stop. Give the job's ranks with --accelerate.",
        )
        ranks = int(group)  # So that the rest can be checked.
    return {name: each * ranks for name, each in sizes.items()}


def _check_rewards(kind: str, config: TrlConfig) -> None:
    names = config.names("reward_funcs")
    script = getsource(import_module(f"trl.scripts.{kind}"))
    known = re.findall(r'"(\w+_reward|\w+_punishment)":', script)
    if unknown := [name for name in names if name not in known and "." not in name]:
        config.inspection.stop(
            "reward function",
            f"`trl {kind}` has no reward function {unknown[0]!r}. It has {', '.join(known)}, and "
            "takes your own as module.function.",
        )
    elif not (names or config.get("reward_model_name_or_path")):
        config.inspection.stop(
            "reward function", "The job has no reward_funcs and no reward model."
        )
