"""What every trainer's search varies, and what this release, layout and device allow."""

import os
import re
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import Field, dataclass, fields, replace
from importlib import import_module
from typing import Any, Literal

from seqcheck.core.case import Value
from seqcheck.core.errors import SetupFailed, Unsupported
from seqcheck.core.options import ONE_MICRO_BATCH, PAD_TOKEN_ID, Option, Options, like, option
from seqcheck.core.spec import Inputs, Observes, RunsIn, TargetSpec
from seqcheck.stand_ins import cpu_patches, device
from seqcheck.targets.config_fields import with_fields
from seqcheck.targets.driver import Job, at_least, versions
from seqcheck.targets.trainer import zero
from seqcheck.targets.trainer.attention import flash_attentions, is_flash
from seqcheck.targets.trainer.engines import Engine, cut_multiple, require
from seqcheck.targets.trainer.excluded import OF_TRAINERS
from seqcheck.targets.trainer.tensor_parallel import can_shard_beside_tp, reloaded
from seqcheck.tiny.architectures import tiny_architecture
from seqcheck.tiny.models import LARGEST_VOCABULARY, heads_for, tiny_model, tiny_tokenizer
from seqcheck.trace.vocabulary import EOS, FIRST_TRACED, word

Needs = dict[str, tuple[Value, ...]]
PRECISION = "ACCELERATE_MIXED_PRECISION"
PADDED_FOR_CUT = "seqcheck chooses a pad_to_multiple_of that CP or SP can divide"
TOKENS_AVERAGED = "seqcheck turns on average_tokens_across_devices, which this release leaves off"
STEP_SKIPPED = (
    "in a case too large for the tiny model, the training step is replaced by one that only "
    "records its inputs"
)
NOT_PRECOMPUTED = (
    f"a case that needs over {LARGEST_VOCABULARY:,} token ids is run without "
    "precompute_ref_log_probs, since no tiny model has so many"
)
_OFFLOADS = {
    "zero1": ("none", "optimizer"),
    "zero2": ("none", "optimizer"),
    "zero3": ("none", *zero.OFFLOADED),
}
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
ACCUMULATED = (2, 3, 4, 8, 16)
_PREPARES_ROWS = ("collator", "packing", "precompute_ref_log_probs", "implicit_prompt")


@dataclass(frozen=True, kw_only=True)
class LoopOptions(Options):
    """The options of the training loop. Each trainer's own come before these."""

    do_eval: bool = option(False, False, False, False, False, True)
    """The rows are evaluated in place of being trained on, in batches of the same size."""
    per_device_train_batch_size: int = option(2, 1, 3, 4, size=True)
    gradient_accumulation_steps: int = option(1, 2, 3, size=True, needs=TRAINS)
    one_micro_batch: bool = like(
        ONE_MICRO_BATCH, needs={"gradient_accumulation_steps": ACCUMULATED}
    )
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
    """Without it, the order is documented not to be reproducible."""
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
    offload: str = option(*zero.OFFLOADED)
    deepspeed_config: str | None = option(None, open=True, at_load=True)
    """A user's own DeepSpeed config."""
    images: Literal["fixed", "grid", "single", "unused"] | None = option(None)
    """`images_option` offers it."""
    engine: str = option("ddp")
    """`Engine.added_to` offers it, with the layout's default."""

    @property
    def image_style(self) -> Literal["", "fixed", "grid", "single"]:
        """With `unused`, a model that takes images is given rows that have none."""
        return "" if self.images is None or self.images == "unused" else self.images

    @property
    def packs(self) -> bool:
        """Whether a row of the trainer's dataset may hold several examples."""
        return False


def trainer_spec(
    job: Job,
    config: Mapping[str, Field[Any]],
    options: type[LoopOptions],
    changes: dict[str, Option | tuple[Any, ...] | bool],
    *,
    streams: bool = True,
    knows_loss: bool = True,
    max_examples: int = 50,
    inputs: Inputs = Inputs(),  # noqa: B008
    own_stand_ins: tuple[str, ...] = (),
) -> TargetSpec:
    """`config` is the fields of the trainer's config in this release. `changes` are the target's
    own, as `Options.offered` takes them."""
    from transformers.trainer_pt_utils import AcceleratorConfig

    prove_set_up()
    engine, layout = Engine.of(job), job.layout
    _prepare_models(job)
    one_rank = not engine.is_distributed
    architecture = tiny_architecture(
        str(job.settings.get("model_type", "llama")), heads_for(layout)
    )
    flash = flash_attentions(tiny_model(heads=heads_for(layout), architecture=architecture), layout)
    attentions = [*(flash or ["sdpa"]), "eager"] if layout.cp * layout.sp == 1 else flash
    if flash and is_flash(str(job.settings.get("attn_implementation", flash[0]))):
        own_stand_ins += cpu_patches.for_flash_attention()
    may_precompute = job.settings.get("precompute_ref_log_probs", True)
    if "precompute_ref_log_probs" in config and may_precompute:
        own_stand_ins += (NOT_PRECOMPUTED,)
    own = zero.users_config(job.settings)
    # Shards are matched with the batch that was collated, and other engines need more stand-ins.
    whole_batches = engine.sharding is None
    plain_model = whole_batches and engine.name == "ddp"
    loop: dict[str, Any] = {
        **{name: name in config for name in ("use_cache", "dataloader_in_order")},
        "train_sampling_strategy": (whole_batches and choices_of(config, "train_sampling_strategy"))
        or ("random",),
        "group_by_length": (whole_batches and "group_by_length" in config) or (False,),
        "average_tokens_across_devices": "average_tokens_across_devices" in config
        and whole_batches
        and not one_rank,
        "do_eval": plain_model or (False,),
        "resume_from_checkpoint": plain_model or (False,),
        "gradient_checkpointing": plain_model,
        "max_steps": whole_batches or (-1,),
        "dataloader_drop_last": whole_batches,
        "dataloader_num_workers": whole_batches or (0,),
        "split_batches": plain_model and not one_rank,
        "dispatch_batches": plain_model and not one_rank,
        "per_device_train_batch_size": True if one_rank else (1, 2, 3),
        "attn_implementation": ("sdpa", *attentions),
        "dataset_storage": whole_batches or ("memory",),
        "streaming": (streams and whole_batches) or (False,),
        "with_parallelism_config": one_rank and at_least("accelerate", "1.10.0"),
        "bf16": device.as_on_gpu() or (False,),
        "offload": own is None and _OFFLOADS.get(engine.name, False),
        "deepspeed_config": layout.tp * layout.cp == 1,
        "one_micro_batch": not knows_loss,
        "engine": False,
        "images": False,
    }
    order = Observes.FIRST_EPOCH | Observes.EPOCHS if whole_batches else Observes(0)
    order |= Observes.COLLECTIVES if layout.dp > 1 else Observes(0)
    if plain_model:
        order |= Observes.RERUNS | Observes.RESUMING
        order |= Observes.EVALUATION if knows_loss else Observes(0)
    inputs = replace(
        inputs, batch_options=("per_device_train_batch_size", "gradient_accumulation_steps")
    )
    spec = TargetSpec(
        options=options.offered(**loop | changes),
        observes=Observes.BATCHES | Observes.MODEL | order,
        inputs=inputs if one_rank else replace(inputs, longest_row=0, empty_rows=False),
        max_examples=max_examples if one_rank else 24,
        slow=True,
        process=RunsIn.WORKER,
        stand_ins=(
            *own_stand_ins,
            *_stand_ins(job, engine),
            *zero.stand_ins_for(own or {}),
        ),
        versions=versions("trl", "transformers", "accelerate", "datasets", "torch"),
    )
    names = [*config, *(field.name for field in fields(AcceleratorConfig))]
    spec = engine.added_to(spec, None if own is None else engine.name)
    return with_fields(spec, names, options, OF_TRAINERS)


def choices_of(config: Mapping[str, Field[Any]], name: str) -> tuple[Value, ...] | bool:
    """The values that a field lists or its help quotes, with its default first and likeliest."""
    about = config[name].metadata if name in config else {}
    choices = about.get("choices") or re.findall(r"`'(\w+)'`", about.get("help", ""))
    if not choices:
        return False
    default: Any = config[name].default
    others = [choice for choice in dict.fromkeys(choices) if choice != default]
    return (*[default] * max(len(others), 1), *others)


def for_other_losses(losses: tuple[Value, ...] | bool, known: tuple[str, ...]) -> Option | bool:
    """`one_micro_batch`, for the values of `loss_type` that seqcheck has no formula for."""
    others = (
        tuple(loss for loss in losses if loss not in known) if isinstance(losses, tuple) else ()
    )
    needs = {"gradient_accumulation_steps": ACCUMULATED, "loss_type": others}
    return bool(others) and replace(ONE_MICRO_BATCH, needs=needs)


def _stand_ins(job: Job, engine: Engine) -> list[str]:
    import transformers

    layout = job.layout
    averages = getattr(transformers.TrainingArguments, "average_tokens_across_devices", None)
    half = is_half(bool(job.settings.get("bf16")))
    in_force = {
        cpu_patches.NO_TRITON: needs_triton(),
        cpu_patches.BF16: device.rehearsing()
        or (engine.is_distributed and device.on_cpu() and half),
        PADDED_FOR_CUT: cut_multiple(layout) > 1 and "pad_to_multiple_of" not in job.settings,
        TOKENS_AVERAGED: layout.world_size > 1 and averages is False,
        STEP_SKIPPED: layout.sp > 1,
    }
    return [description for description, applies in in_force.items() if applies]


def _prepare_models(job: Job) -> None:
    """Refuse what the layout cannot run, and do now what every forked rank would do again."""
    layout, heads = job.layout, heads_for(job.layout)
    # Built now: once ZeRO-3 is configured, transformers would shard every new model.
    architecture = tiny_architecture(str(job.settings.get("model_type", "llama")), heads)
    for attention in ("sdpa", "eager"):
        tiny_model(attention=attention, heads=heads, architecture=architecture)
    if layout.sp > 1:
        require("Ulysses", "transformers", "5.0.0")
    if layout.cp > 1 or layout.tp > 1:
        require("CP or TP in a trainer", "transformers", "4.56.0")
    if layout.tp == 1:
        return
    if layout.cp > 1 and can_shard_beside_tp():
        raise Unsupported(
            f"transformers {versions('transformers')['transformers']} builds its own mesh for TP, "
            "which has no CP axis. Releases whose DistributedConfig has no fsdp_size take both."
        )
    with tempfile.TemporaryDirectory() as folder:
        reloaded(tiny_model(), folder)  # The first load compiles a thousand patterns.


def prove_set_up() -> None:
    """Map a dataset and run the tiny model, so that a broken installation is not a finding."""
    import datasets
    import torch

    import_module("seqcheck.exact.trainer_steps")  # Now, and not again in each forked rank.
    datasets.disable_progress_bars()
    torch.set_num_threads(1)
    if device.on_cpu():  # It imports DeepSpeed where that is installed, which may touch a GPU.
        import_module("accelerate.utils").extract_model_from_parallel(tiny_model())
    words = tiny_tokenizer()
    mapped = datasets.Dataset.from_list([{"text": f"{word(FIRST_TRACED)} {word(EOS)}"}]).map(
        lambda row: words(row["text"])
    )
    ids = torch.tensor(mapped[:]["input_ids"])
    if not tiny_model()(input_ids=ids, labels=ids).loss.isfinite():
        raise SetupFailed("The tiny model gives no finite loss with this transformers and torch.")


def needs_triton() -> bool:
    """trl 1.15.0 computes its losses only with Triton, and 1.16.0 has a fallback."""
    in_use = "trl" in sys.modules and device.on_cpu()
    return in_use and at_least("trl", "1.15.0") and not at_least("trl", "1.16.0")


def is_half(bf16: bool) -> bool:
    """fp16 is run as bf16. Its loss scaler skips the first steps, and a case has no others."""
    return bf16 or os.environ.get(PRECISION, "no") != "no"
