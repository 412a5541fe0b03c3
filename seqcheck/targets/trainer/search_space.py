"""Decides which of a trainer's options this release, layout and device allow, and gives a spec."""

import re
import tempfile
from dataclasses import fields, replace
from importlib import import_module
from typing import Any

from seqcheck.core.case import Value
from seqcheck.core.errors import SetupFailed, Unsupported
from seqcheck.core.options import Option
from seqcheck.core.spec import Inputs, Observes, RunsIn, TargetSpec
from seqcheck.stand_ins import cpu_patches, device
from seqcheck.targets.config_fields import with_fields
from seqcheck.targets.driver import Job, versions
from seqcheck.targets.trainer import releases, zero
from seqcheck.targets.trainer.attention import flash_attentions, is_flash
from seqcheck.targets.trainer.engines import (
    Engine,
    can_shard_beside_tp,
    cut_multiple,
    pad_multiple_for,
    reloaded,
)
from seqcheck.targets.trainer.excluded import OF_TRAINERS
from seqcheck.targets.trainer.options import Changes, LoopOptions, Needs, is_half
from seqcheck.tiny.architectures import tiny_architecture
from seqcheck.tiny.models import heads_for, tiny_model, tiny_tokenizer
from seqcheck.trace.vocabulary import EOS, FIRST_TRACED, word

PADDED_FOR_CUT = "seqcheck chooses a pad_to_multiple_of that CP or SP can divide"
TOKENS_AVERAGED = "seqcheck turns on average_tokens_across_devices, which this release leaves off"
STEP_SKIPPED = (
    "in a case too large for the tiny model, the training step is replaced by one that only "
    "records its inputs"
)
TRAINER_VERSIONS = ("trl", "transformers", "accelerate", "datasets", "torch")
_SHAPES_A_BATCH = (
    "max_length", "pad_to_multiple_of", "assistant_only_loss", "gradient_accumulation_steps",
)  # fmt: skip
_IMAGES_NEED: Needs = {
    "streaming": (False,),
    "dataset_storage": ("memory",),
    "do_eval": (False,),
    "resume_from_checkpoint": (False,),
    "train_sampling_strategy": ("random", "sequential"),
    "group_by_length": (False,),
    "dataloader_num_workers": (0,),
    "attn_implementation": ("sdpa", "eager"),
}
_OFFLOADS = {
    "zero1": ("none", "optimizer"),
    "zero2": ("none", "optimizer"),
    "zero3": ("none", *zero.OFFLOADED),
}


class TrainerSearchSpace:
    """The half of a trainer's driver that runs once, as the target is loaded."""

    def __init__(
        self, job: Job, module: str, trainer: str, config: str, subclass: Any = None
    ) -> None:
        """Import the named trainer and config. `subclass` is None, or a user's own trainer to build
        in place of the library's."""
        library = import_module(module)
        self.job = job
        self.config = {field.name: field for field in fields(getattr(library, config))}
        self.stock_trainer = getattr(library, trainer)
        self.classes = (module, trainer, config)
        self.subclass = subclass
        self.engine = Engine.of(job)
        if job.layout.tp > 1:
            # The other ranks shard the model: by transformers where it can, or else by FSDP2.
            by_fsdp = job.layout.world_size > job.layout.tp and not can_shard_beside_tp()
            self.engine = replace(self.engine, name="fsdp2" if by_fsdp else "ddp")

    def where_present(self, *names: str) -> dict[str, bool]:
        """Return changes that offer each of these options only if the config has its field."""
        return {name: name in self.config for name in names}

    def pad_multiple(self) -> Option | bool:
        """Return the `pad_to_multiple_of` to offer, or False if this release has none."""
        return "pad_to_multiple_of" in self.config and pad_multiple_for(self.job.layout)

    def choices_of(self, name: str) -> tuple[Value, ...]:
        """Return the values that a config field lists or its help quotes, if any. The default
        comes first, and is the likeliest."""
        about = self.config[name].metadata if name in self.config else {}
        choices = about.get("choices") or re.findall(r"`'(\w+)'`", about.get("help", ""))
        if not choices:
            return ()
        default: Any = self.config[name].default
        others = [choice for choice in dict.fromkeys(choices) if choice != default]
        return (*[default] * max(len(others), 1), *others)

    def images_option(self, *styles: str, **needs: tuple[Value, ...]) -> Option | bool:
        """Return the `images` option with these styles, or False if it cannot be offered. Images
        are searched on one rank, in a plain loop."""
        is_plain = (
            self.job.layout.world_size == 1
            and self.job.settings.get("engine", "ddp") == "ddp"
            and self.job.settings.get("model_type", "llama") == "llama"
        )
        has_libraries = versions("pillow") and releases.IMAGE_TOKEN_TYPES.holds
        if not (is_plain and has_libraries):
            return False
        choices = (None, None, None, *styles)
        needs |= _IMAGES_NEED
        return Option("images", choices, needs=needs, alike=True, crossed_with=_SHAPES_A_BATCH)

    def deepspeed_options(self) -> Changes:
        """Return the changes that offer DeepSpeed's options where the job's engine has them."""
        return {
            "offload": self.engine.users_config is None and _OFFLOADS.get(self.engine.name, False),
            "deepspeed_config": self.job.layout.tp * self.job.layout.cp == 1,
        }

    def trainer_spec(
        self,
        options: type[LoopOptions],
        changes: Changes,
        inputs: Inputs,
        stand_ins: tuple[str, ...],
        *,
        streams: bool = True,
        knows_loss: bool = True,
        max_examples: int = 50,
    ) -> TargetSpec:
        """Return the spec of a trainer that learns from a dataset's own labels.

        `changes` and `stand_ins` are the target's own, and are added to those of the loop.
        """
        from transformers.trainer_pt_utils import AcceleratorConfig

        layout = self.job.layout
        on_ranks = self.engine.is_distributed
        flash = flash_attentions(prove_set_up(self.job), layout)
        attentions = [*(flash or ["sdpa"]), "eager"] if cut_multiple(layout) == 1 else flash
        if flash and is_flash(str(self.job.settings.get("attn_implementation", flash[0]))):
            stand_ins += cpu_patches.for_flash_attention()
        # Shards are matched with the collated batch, and other engines need more stand-ins.
        whole_batches = self.engine.sharding is None
        plain_model = whole_batches and self.engine.name == "ddp"
        loop: dict[str, Any] = {
            **self.where_present("use_cache", "dataloader_in_order"),
            "train_sampling_strategy": (
                whole_batches and self.choices_of("train_sampling_strategy")
            )
            or True,
            "group_by_length": (whole_batches and "group_by_length" in self.config) or (False,),
            "average_tokens_across_devices": "average_tokens_across_devices" in self.config
            and whole_batches
            and on_ranks,
            "do_eval": plain_model or (False,),
            "resume_from_checkpoint": plain_model or (False,),
            "gradient_checkpointing": plain_model,
            "max_steps": whole_batches or (-1,),
            "dataloader_drop_last": whole_batches,
            "dataloader_num_workers": whole_batches or (0,),
            "split_batches": plain_model and on_ranks,
            "dispatch_batches": plain_model and on_ranks,
            "per_device_train_batch_size": (1, 2, 3) if on_ranks else True,
            "attn_implementation": ("sdpa", *attentions),
            "dataset_storage": whole_batches or ("memory",),
            "streaming": (streams and whole_batches) or (False,),
            "with_parallelism_config": not on_ranks and releases.HAS_PARALLELISM_CONFIG.holds,
            "bf16": device.as_on_gpu() or (False,),
            "one_micro_batch": not knows_loss,
            "images": False,
        }
        observes = Observes.BATCHES | Observes.MODEL
        if whole_batches:
            observes |= Observes.FIRST_EPOCH | Observes.EPOCHS
        if layout.dp > 1:
            observes |= Observes.COLLECTIVES
        if plain_model:
            observes |= Observes.RERUNS | Observes.RESUMING
        if plain_model and knows_loss:
            observes |= Observes.EVALUATION
        if on_ranks:
            inputs = replace(inputs, longest_row=0, empty_rows=False)
        batch_options = ("per_device_train_batch_size", "gradient_accumulation_steps")
        spec = TargetSpec(
            options=options.offered(**loop | self.deepspeed_options() | changes),
            observes=observes,
            inputs=replace(inputs, batch_options=batch_options),
            max_examples=24 if on_ranks else max_examples,
            slow=True,
            process=RunsIn.WORKER,
            stand_ins=stand_ins + self._loop_stand_ins(),
            versions=versions(*TRAINER_VERSIONS),
        )
        names = [*self.config, *(field.name for field in fields(AcceleratorConfig))]
        return with_fields(self.engine.added_to(spec), names, options, OF_TRAINERS)

    def _loop_stand_ins(self) -> tuple[str, ...]:
        import transformers

        layout = self.job.layout
        settings = self.job.settings
        averages = getattr(transformers.TrainingArguments, "average_tokens_across_devices", None)
        in_force = {
            cpu_patches.BF16: device.rehearsing() or self.must_claim_bf16(settings.get("bf16")),
            PADDED_FOR_CUT: cut_multiple(layout) > 1 and "pad_to_multiple_of" not in settings,
            TOKENS_AVERAGED: layout.world_size > 1 and averages is False,
            STEP_SKIPPED: layout.sp > 1,
        }
        return tuple(description for description, applies in in_force.items() if applies)

    def must_claim_bf16(self, bf16: Value) -> bool:
        """Return whether CPU ranks are asked for mixed precision, which they would refuse."""
        return self.engine.is_distributed and device.on_cpu() and is_half(bool(bf16))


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
        releases.TRAINS_WITH_ULYSSES.require("Ulysses")
    if layout.cp > 1 or layout.tp > 1:
        releases.TRAINS_WITH_CP_AND_TP.require("CP or TP in a trainer")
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
