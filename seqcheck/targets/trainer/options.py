"""What every trainer's search varies, and what this release, layout and device allow."""

import os
import re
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
from seqcheck.targets.driver import Job, versions
from seqcheck.targets.trainer import accelerate_releases, transformers_releases, zero
from seqcheck.targets.trainer.attention import flash_attentions, is_flash
from seqcheck.targets.trainer.engines import Engine, cut_multiple
from seqcheck.targets.trainer.excluded import OF_TRAINERS
from seqcheck.targets.trainer.tensor_parallel import can_shard_beside_tp, reloaded
from seqcheck.tiny.architectures import tiny_architecture
from seqcheck.tiny.models import heads_for, tiny_model, tiny_tokenizer
from seqcheck.trace.vocabulary import EOS, FIRST_TRACED, word

Needs = dict[str, tuple[Value, ...]]
Changes = dict[str, Option | tuple[Any, ...] | bool]
"""By option, what this release, layout or device offers, as `Options.offered` takes it."""
PRECISION = "ACCELERATE_MIXED_PRECISION"
PADDED_FOR_CUT = "seqcheck chooses a pad_to_multiple_of that CP or SP can divide"
TOKENS_AVERAGED = "seqcheck turns on average_tokens_across_devices, which this release leaves off"
STEP_SKIPPED = (
    "in a case too large for the tiny model, the training step is replaced by one that only "
    "records its inputs"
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
    offload: str = option(*zero.OFFLOADED)
    deepspeed_config: str | None = option(None, open=True, at_load=True)
    """A user's own DeepSpeed config."""
    images: Literal["fixed", "grid", "single", "unused"] | None = option(None)
    """Offered by `images_option`."""
    engine: str = option("ddp")
    """Offered by `Engine.added_to`, with the layout's default."""

    runs_in_half = True
    """False for a trainer that is run in fp32 even if its launch asks for mixed precision."""

    @property
    def pad_id(self) -> int:
        return self.pad_token_id if isinstance(self.pad_token_id, int) else EOS

    @property
    def shuffles(self) -> bool:
        """Whether each epoch should take the rows in a new order."""
        return not self.streaming and self.train_sampling_strategy != "sequential"

    @property
    def image_style(self) -> Literal["", "fixed", "grid", "single"]:
        """The style of the rows' images. With `unused`, a vision model gets rows that have none."""
        return "" if self.images is None or self.images == "unused" else self.images

    @property
    def packs(self) -> bool:
        """Whether a row of the trainer's dataset may hold several examples."""
        return False


def trainer_spec(
    job: Job,
    config: Mapping[str, Field[Any]],
    options: type[LoopOptions],
    changes: Changes,
    *,
    streams: bool = True,
    knows_loss: bool = True,
    max_examples: int = 50,
    inputs: Inputs = Inputs(),  # noqa: B008
    own_stand_ins: tuple[str, ...] = (),
) -> TargetSpec:
    """Return the spec of a trainer that learns from a dataset's own labels.

    `config` is the fields of the trainer's config in this release, and `changes` are the target's.
    """
    from transformers.trainer_pt_utils import AcceleratorConfig

    engine = Engine.of(job)
    layout = job.layout
    one_rank = not engine.is_distributed
    flash = flash_attentions(prove_set_up(job), layout)
    attentions = [*(flash or ["sdpa"]), "eager"] if layout.cp * layout.sp == 1 else flash
    if flash and is_flash(str(job.settings.get("attn_implementation", flash[0]))):
        own_stand_ins += cpu_patches.for_flash_attention()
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
        "with_parallelism_config": one_rank and accelerate_releases.HAS_PARALLELISM_CONFIG.holds,
        "bf16": device.as_on_gpu() or (False,),
        "one_micro_batch": not knows_loss,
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
        options=options.offered(**loop | engine_options(job) | changes),
        observes=Observes.BATCHES | Observes.MODEL | order,
        inputs=inputs if one_rank else replace(inputs, longest_row=0, empty_rows=False),
        max_examples=max_examples if one_rank else 24,
        slow=True,
        process=RunsIn.WORKER,
        stand_ins=(*own_stand_ins, *_stand_ins(job, engine)),
        versions=versions("trl", "transformers", "accelerate", "datasets", "torch"),
    )
    names = [*config, *(field.name for field in fields(AcceleratorConfig))]
    return with_fields(with_engine(job, spec), names, options, OF_TRAINERS)


def engine_options(job: Job) -> Changes:
    """Return the changes that offer DeepSpeed's options where the job's engine has them."""
    has_own_config = job.settings.get("deepspeed_config") is not None
    return {
        "offload": not has_own_config and _OFFLOADS.get(Engine.of(job).name, False),
        "deepspeed_config": job.layout.tp * job.layout.cp == 1,
        "engine": False,
    }


def with_engine(job: Job, spec: TargetSpec) -> TargetSpec:
    """Return the spec with the job's engine, and with a user's own DeepSpeed config."""
    engine = Engine.of(job)
    if (own := zero.users_config(job.settings)) is None:
        return engine.added_to(spec)
    spec = replace(spec, stand_ins=spec.stand_ins + zero.stand_ins_for(own))
    return engine.added_to(spec, engine.name)


def choices_of(config: Mapping[str, Field[Any]], name: str) -> tuple[Value, ...] | bool:
    """Return the values that a field lists or its help quotes, or False if there are none. The
    default comes first, and is the likeliest."""
    about = config[name].metadata if name in config else {}
    choices = about.get("choices") or re.findall(r"`'(\w+)'`", about.get("help", ""))
    if not choices:
        return False
    default: Any = config[name].default
    others = [choice for choice in dict.fromkeys(choices) if choice != default]
    return (*[default] * max(len(others), 1), *others)


def for_other_losses(losses: tuple[Value, ...] | bool, known: tuple[str, ...]) -> Option | bool:
    """Return `one_micro_batch` for the values of `loss_type` that seqcheck has no formula for, or
    False if there are none."""
    others = (
        tuple(loss for loss in losses if loss not in known) if isinstance(losses, tuple) else ()
    )
    needs = ACCUMULATES | {"loss_type": others}
    return bool(others) and replace(ONE_MICRO_BATCH, needs=needs)


def _stand_ins(job: Job, engine: Engine) -> list[str]:
    import transformers

    layout = job.layout
    averages = getattr(transformers.TrainingArguments, "average_tokens_across_devices", None)
    half = is_half(bool(job.settings.get("bf16")))
    in_force = {
        cpu_patches.BF16: device.rehearsing()
        or (engine.is_distributed and device.on_cpu() and half),
        PADDED_FOR_CUT: cut_multiple(layout) > 1 and "pad_to_multiple_of" not in job.settings,
        TOKENS_AVERAGED: layout.world_size > 1 and averages is False,
        STEP_SKIPPED: layout.sp > 1,
    }
    return [description for description, applies in in_force.items() if applies]


def prove_set_up(job: Job) -> Any:
    """Map a dataset and run the tiny model, so that a broken installation is not a finding.

    Also refuse a layout that these releases cannot run, and do once what every forked rank would
    do again. Return the job's tiny model.
    """
    import datasets
    import torch

    import_module("seqcheck.exact.trainer_steps")
    datasets.disable_progress_bars()
    torch.set_num_threads(1)
    if device.on_cpu():  # This call imports DeepSpeed if it is installed, which may touch a GPU.
        import_module("accelerate.utils").extract_model_from_parallel(tiny_model())
    words = tiny_tokenizer()
    mapped = datasets.Dataset.from_list([{"text": f"{word(FIRST_TRACED)} {word(EOS)}"}]).map(
        lambda row: words(row["text"])
    )
    ids = torch.tensor(mapped[:]["input_ids"])
    if not tiny_model()(input_ids=ids, labels=ids).loss.isfinite():
        raise SetupFailed("The tiny model gives no finite loss with this transformers and torch.")

    layout = job.layout
    heads = heads_for(layout)
    # Built now: once ZeRO-3 is configured, transformers would shard every new model.
    architecture = tiny_architecture(str(job.settings.get("model_type", "llama")), heads)
    for attention in ("eager", "sdpa"):
        model = tiny_model(attention=attention, heads=heads, architecture=architecture)
    if layout.sp > 1:
        transformers_releases.TRAINS_WITH_ULYSSES.require("Ulysses")
    if layout.cp > 1 or layout.tp > 1:
        transformers_releases.TRAINS_WITH_CP_AND_TP.require("CP or TP in a trainer")
    if layout.tp > 1:
        if layout.cp > 1 and can_shard_beside_tp():
            raise Unsupported(
                f"transformers {versions('transformers')['transformers']} builds its own mesh for "
                "TP, which has no CP axis. Releases whose DistributedConfig has no fsdp_size take "
                "both."
            )
        with tempfile.TemporaryDirectory() as folder:
            reloaded(tiny_model(), folder)  # The first load compiles a thousand patterns.
    return model


def is_half(bf16: bool) -> bool:
    """Return whether the option or the launch asks for mixed precision. fp16 is run as bf16, since
    its loss scaler skips the first steps, and a case has no others."""
    return bf16 or os.environ.get(PRECISION, "no") != "no"
