"""The options of the training loop, which every trainer's search varies."""

import os
from dataclasses import dataclass, replace
from typing import Any, Literal

from seqcheck.core.case import Value
from seqcheck.core.options import ONE_MICRO_BATCH, PAD_TOKEN_ID, Option, Options, like, option
from seqcheck.targets.trainer.zero import OFFLOADED
from seqcheck.trace.vocabulary import EOS

Needs = dict[str, tuple[Value, ...]]
Changes = dict[str, Option | tuple[Any, ...] | bool]
"""By option, what this release, layout or device offers, as `Options.offered` takes it."""
PRECISION = "ACCELERATE_MIXED_PRECISION"
TRAINS: Needs = {"do_eval": (False,)}
EVALUATES: Needs = {"do_eval": (True,)}
SIZED: Needs = {"streaming": (False,)}
ONE_RUN: Needs = {"resume_from_checkpoint": (False,)}
WORKERS: Needs = {"dataloader_num_workers": tuple(range(1, 65))}
RESUMES = Option("", (False, True), slow=True, needs=TRAINS | {"max_steps": (-1,)})
FIXED_BATCHES: Needs = {"train_sampling_strategy": ("random", "sequential", "group_by_length")}
PLAIN_LOADER: Needs = {
    **SIZED,
    "train_sampling_strategy": ("random", "sequential"),
    "group_by_length": (False,),
    "dataloader_num_workers": (0,),
}
ACCUMULATES: Needs = {"gradient_accumulation_steps": (2, 3, 4, 8, 16)}
_PREPARES_ROWS = ("collator", "packing", "precompute_ref_log_probs", "implicit_prompt")


@dataclass(frozen=True, kw_only=True)
class LoopOptions(Options):
    """The options of the training loop. Each trainer's own come before these."""

    do_eval: bool = option(False, False, False, False, False, True)
    """The rows are evaluated in place of being trained on, in batches of the same size."""
    per_device_train_batch_size: int = option(2, 1, 3, 4, size=True)
    gradient_accumulation_steps: int = option(1, 2, 3, size=True, needs=TRAINS)
    one_micro_batch: bool = like(ONE_MICRO_BATCH, needs=ACCUMULATES)
    """Offered where seqcheck does not know the loss, and so has no gradient to expect."""
    num_train_epochs: int = option(1, 1, 1, 2, size=True, needs=TRAINS)
    max_steps: int = option(-1, -1, -1, -1, 3, size=True, needs=TRAINS | {"num_train_epochs": (1,)})
    resume_from_checkpoint: bool = like(RESUMES, needs={**RESUMES.needs, **PLAIN_LOADER})
    """The loop that resumes is Trainer's, so only `transformers.trainer` resumes every loader."""
    save_steps: int = option(2, 3, 5, size=True, needs={"resume_from_checkpoint": (True,)})
    """One more step to resume from, beside each epoch's first and the end of the first epoch."""
    gradient_checkpointing: bool = option(False, False, True, needs=TRAINS)
    average_tokens_across_devices: bool = option(True, True, False)
    use_cache: bool = option(False, True)
    remove_unused_columns: bool = option(True, True, False)
    train_sampling_strategy: str = option("random", needs=SIZED)
    group_by_length: bool = option(False, False, True, needs=SIZED)
    """Before transformers 5.2.0, in place of `train_sampling_strategy`."""
    data_seed: int | None = option(None, None, 7, size=True, needs=SIZED)
    use_seedable_sampler: bool = option(True, True, False, needs=SIZED | ONE_RUN | TRAINS)
    """If this is off, the order is documented not to be reproducible."""
    dataloader_drop_last: bool = option(False, False, False, True)
    dataloader_num_workers: int = option(0, 2, size=True, slow=True)
    dataloader_prefetch_factor: int | None = option(None, 1, size=True, needs=WORKERS)
    dataloader_persistent_workers: bool = option(False, True, needs=WORKERS | TRAINS)
    dataloader_in_order: bool = option(True, False, needs=WORKERS | ONE_RUN | TRAINS)
    split_batches: bool = option(False, False, False, True, needs=FIXED_BATCHES)
    dispatch_batches: bool | None = option(None, False, needs={"streaming": (True,)})
    """For a stream, None means True unless the trainer says otherwise."""
    shards: int = option(1, 1, 1, 1, 3, size=True, needs={"streaming": (True,)})
    attn_implementation: str = option("sdpa")
    streaming: bool = option(False, False, False, True)
    dataset_storage: str = option(
        *["memory"] * 8, "files", "transform", needs=SIZED, crossed_with=_PREPARES_ROWS
    )
    eval_dataset: str = option(
        *["given"] * 4,
        "named",
        "passed",
        "passed_named",
        needs=EVALUATES,
        crossed_with=_PREPARES_ROWS,
    )
    """Given to the trainer or passed to `evaluate`, alone or under a name in a dict."""
    only_eval_streams: bool = option(
        False, True, needs=EVALUATES | {"streaming": (True,)}, crossed_with=_PREPARES_ROWS
    )
    pad_token_id: int | str = like(PAD_TOKEN_ID)
    with_parallelism_config: bool = option(False, True)
    bf16: bool = option(False, True, open=True)
    model_type: str = option("llama", open=True, at_load=True)
    offload: str = option(*OFFLOADED)
    deepspeed_config: str | None = option(None, open=True, at_load=True)
    """A user's own DeepSpeed config."""
    images: Literal["fixed", "grid", "single", "unused"] | None = option(None)
    """Offered by `TrainerDriver.images_option`."""

    runs_in_half = True
    """False for a trainer that is run in fp32 even if its launch asks for mixed precision."""

    @property
    def pad_id(self) -> int:
        return self.pad_token_id if isinstance(self.pad_token_id, int) else EOS

    @property
    def shuffles(self) -> bool:
        """True if each epoch should take the rows in a new order."""
        return not self.streaming and self.train_sampling_strategy != "sequential"

    @property
    def image_style(self) -> Literal["", "fixed", "grid", "single"]:
        """The style of the rows' images. With `unused`, a vision model gets rows that have none."""
        return "" if self.images is None or self.images == "unused" else self.images

    @property
    def packs(self) -> bool:
        """True if a row of the trainer's dataset may hold several examples."""
        return False


def split_for_losses(*losses: Value) -> Option | bool:
    """Return `one_micro_batch` for these values of `loss_type`, or False if there are none.

    seqcheck has no formula for such a loss, so two splits of a step are compared with each other.
    """
    return bool(losses) and replace(ONE_MICRO_BATCH, needs=ACCUMULATES | {"loss_type": losses})


def is_half(bf16: bool) -> bool:
    """Return whether the option or the launch asks for mixed precision. fp16 is run as bf16, since
    its loss scaler skips the first steps, and a case has no others."""
    return bf16 or os.environ.get(PRECISION, "no") != "no"
