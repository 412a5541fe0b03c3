"""Makes the first step of a transformers `Trainer` short, and free of kernels that a CPU lacks.

None of these arguments changes which batches its loader makes.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from ...observer.imports import after_import
from ..gpu.patching import wrapping
from . import Note

_MICRO_BATCHES = 2
_TURNED_OFF = ("eval_on_start", "precompute_ref_log_probs", "use_liger_kernel")
_QUANTISED_OPTIMIZER = re.compile(r"\dbit|paged|bnb|apex")
_OF_THE_FULL_JOB = ("train_batch_size", "gradient_accumulation_steps")


def shorten_steps(note: Note, read_evaluation: Callable[[Any], None]) -> None:
    """`read_evaluation` is given each evaluation loader, before the training starts."""

    def scale_arguments(module: Any) -> None:
        @wrapping(module.TrainingArguments, "__post_init__")
        def check(real: Any, arguments: Any) -> None:
            _scale(arguments, note)
            real(arguments)

        # With no launcher, a Trainer would spread each batch over all GPUs, in threads.
        gpus = module.TrainingArguments.n_gpu.fget
        module.TrainingArguments.n_gpu = property(lambda arguments: min(gpus(arguments), 1))

    def free_batch_size(module: Any) -> None:
        @wrapping(module.HfTrainerDeepSpeedConfig, "trainer_config_process")
        def fill(real: Any, holder: Any, *args: Any, **kwargs: Any) -> None:
            for name in _OF_THE_FULL_JOB:
                if holder.config.get(name, "auto") != "auto":
                    note(f"DeepSpeed's {name} is auto")
                    holder.config[name] = "auto"
            real(holder, *args, **kwargs)

    def watch_trainer(module: Any) -> None:
        @wrapping(module.Trainer, "train")
        def train(real: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
            given = trainer.eval_dataset
            if given is not None:
                for name in given if isinstance(given, dict) else [None]:
                    read_evaluation(trainer.get_eval_dataloader(name))
            if kwargs.get("resume_from_checkpoint") or any(args[:1]):
                note("it starts at step 0, and reads no checkpoint")
            return real(trainer, *args[1:], **{**kwargs, "resume_from_checkpoint": None})

    after_import("transformers.training_args", scale_arguments)
    after_import("transformers.integrations.deepspeed", free_batch_size)
    after_import("transformers.trainer", watch_trainer)


def _scale(arguments: Any, note: Note) -> None:
    accumulation = arguments.gradient_accumulation_steps or 1
    # A trainer that samples sizes its groups by the accumulation.
    if accumulation > _MICRO_BATCHES and not hasattr(arguments, "num_generations"):
        note(f"{_MICRO_BATCHES} of {accumulation} micro-batches in a step")
        arguments.gradient_accumulation_steps = _MICRO_BATCHES
    for name in _TURNED_OFF:
        if getattr(arguments, name, False):
            note(f"{name} is off")
            setattr(arguments, name, False)
    optimizer = getattr(arguments.optim, "value", arguments.optim) or ""
    if _QUANTISED_OPTIMIZER.search(optimizer):
        note(f"adamw_torch in place of {optimizer}")
        arguments.optim = "adamw_torch"
