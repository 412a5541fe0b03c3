"""The driver of every trainer: it chooses the arguments of `run_trainer`, and reads its record.

A target subclasses `TrainerDriver`. Its constructor gives `trainer_spec` the options that this
release, layout and device allow. Its `plan` turns a case into rows, a config and a policy, which it
hands to `planned`.
"""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, fields, replace
from importlib import import_module
from typing import Any

from seqcheck.core.case import Case, Value
from seqcheck.core.errors import SetupFailed
from seqcheck.core.fields import BY_KEY, IMAGE_KEYS
from seqcheck.core.layout import width_multiple
from seqcheck.core.observation import Observation, Recipe
from seqcheck.core.options import Option
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs, Observes, RunsIn, TargetSpec
from seqcheck.core.step import FULL_PRECISION, HALF_PRECISION
from seqcheck.stand_ins import device
from seqcheck.stand_ins.reuse import as_if_first
from seqcheck.stand_ins.transformers_flash import use_plain_flash_kernels
from seqcheck.targets.collator_calls import with_extra_key
from seqcheck.targets.config_fields import unknown_settings, with_fields
from seqcheck.targets.driver import Job, versions
from seqcheck.targets.recipe import RecipeDriver, Record
from seqcheck.targets.trainer import releases, zero
from seqcheck.targets.trainer.attention import FLASH, flash_attentions, is_flash
from seqcheck.targets.trainer.engines import (
    Engine,
    can_shard_beside_tp,
    pad_multiple_for,
)
from seqcheck.targets.trainer.excluded import OF_TRAINERS
from seqcheck.targets.trainer.loop_config import (
    expected_passes,
    launch_variables,
    loop_arguments,
    loop_policy,
    step_rows,
)
from seqcheck.targets.trainer.options import Changes, LoopOptions, Needs
from seqcheck.targets.trainer.recipe import Extent, run_trainer
from seqcheck.targets.trainer.set_up import prove_set_up
from seqcheck.tiny.architectures import tiny_architecture
from seqcheck.tiny.models import (
    CAUSAL,
    LARGEST_VOCABULARY,
    VOCABULARY,
    heads_for,
)
from seqcheck.tiny.vision import image_mark
from seqcheck.trace.rows import Row
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import FIRST_TRACED, IMAGE

PADDED_FOR_CUT = "seqcheck chooses a pad_to_multiple_of that CP or SP can divide"
TOKENS_AVERAGED = "seqcheck turns on average_tokens_across_devices, which this release leaves off"
STEP_SKIPPED = (
    "in a case too large for the tiny model, the training step is replaced by one that only "
    "records its inputs"
)
NO_TRITON = "trl 1.15 trains only with Triton, so its batches are collated and no model is run"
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


class TrainerDriver(RecipeDriver):
    around_each_case = staticmethod(as_if_first)

    def __init__(
        self, job: Job, module: str, trainer: str, config: str, subclass: Any = None
    ) -> None:
        """Import the named trainer and config. `subclass` is None, or a user's own trainer to build
        in place of the library's."""
        library = import_module(module)
        self.job = job
        self.layout = layout = job.layout
        self.config = {field.name: field for field in fields(getattr(library, config))}
        self.stock_trainer = getattr(library, trainer)
        self.classes = (module, trainer, config)
        self.subclass = subclass
        self.engine = Engine.of(job)
        if layout.tp > 1:
            # The other ranks shard the model: by transformers where it can, or else by FSDP2.
            by_fsdp = layout.world_size > layout.tp and not can_shard_beside_tp()
            self.engine = replace(self.engine, name="fsdp2" if by_fsdp else "ddp")

    def where_present(self, *names: str) -> dict[str, bool]:
        """Return changes that offer each of these options only if the config has its field."""
        return {name: name in self.config for name in names}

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
            self.layout.world_size == 1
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
            "deepspeed_config": self.layout.tp * self.layout.cp == 1,
        }

    def spec_with(self, **own: Any) -> TargetSpec:
        """Return a spec with these fields, and with those of every trainer and of the engine."""
        libraries = versions("trl", "transformers", "accelerate", "datasets", "torch")
        spec = TargetSpec(slow=True, process=RunsIn.WORKER, versions=libraries, **own)
        return self.engine.added_to(spec)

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
        from transformers import TrainingArguments
        from transformers.trainer_pt_utils import AcceleratorConfig

        layout = self.layout
        settings = self.job.settings
        is_cut = width_multiple(layout) > 1
        on_ranks = self.engine.is_distributed
        flash = flash_attentions(prove_set_up(self.job), layout)
        attentions = flash if is_cut else [*(flash or ["sdpa"]), "eager"]
        if flash and not device.sees_gpu():
            use_plain_flash_kernels()
        # Shards are matched with the collated batch, and other engines need more stand-ins.
        whole_batches = self.engine.sharding is None
        plain_model = whole_batches and self.engine.name == "ddp"
        loop: dict[str, Any] = {
            **self.where_present("use_cache", "dataloader_in_order"),
            "pad_to_multiple_of": "pad_to_multiple_of" in self.config and pad_multiple_for(layout),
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
            "bf16": device.has_gpu_limits() or (False,),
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
        averages = getattr(TrainingArguments, "average_tokens_across_devices", None)
        stand_ins += those_in_force(
            {
                PADDED_FOR_CUT: is_cut and "pad_to_multiple_of" not in settings,
                TOKENS_AVERAGED: layout.world_size > 1 and averages is False,
                STEP_SKIPPED: layout.sp > 1,
            }
        )
        spec = self.spec_with(
            options=options.offered(**loop | self.deepspeed_options() | changes),
            observes=observes,
            inputs=replace(inputs, batch_options=batch_options),
            max_examples=24 if on_ranks else max_examples,
            stand_ins=stand_ins,
        )
        names = self.config | {field.name: field for field in fields(AcceleratorConfig)}
        return with_fields(spec, names, options, OF_TRAINERS)

    def knows_loss(self, case: Case, policy: Policy) -> bool:
        """Return whether the exact comparison has a formula for this case's loss."""
        return case.kind == "sft" and policy.loss != "any"

    def planned(
        self,
        case: Case,
        seen: Observation,
        options: LoopOptions,
        rows: Callable[[Source], list[Row]],
        config: dict[str, Any],
        *,
        recipe: Callable[..., None] = run_trainer,
        head: str = CAUSAL,
        extent: Extent = "train",
        claims_flash: bool = False,
        **own: Any,
    ) -> tuple[Observation, Recipe]:
        """Complete a target's plan, and return what `plan` returns.

        `config` goes to the trainer's config, over the options of the same names. `own` goes to
        the recipe. An `extent` of `train` is narrowed to what this case allows.
        """
        engine = self.engine
        layout = self.layout
        seen.policy = loop_policy(seen.policy.declaring(case.declared), options, engine)
        seen.encoding = replace(seen.encoding, pad_ids=(options.pad_id,))
        source = Source(case, seen.encoding, seen.policy)
        if NO_TRITON in self.spec.stand_ins:
            extent = "collate"
        elif extent == "train":
            extent = _extent(source, options)
        if extent in ("train", "evaluate") and not engine.sharding:
            own["spans"], seen.loading = expected_passes(source, options)
        is_cut_short = options.max_steps > 0 and extent != "collate"
        if seen.judges == "crashes":
            seen.loading = None
        seen.is_excerpt = is_cut_short or seen.judges == "crashes"

        if engine.users_config is not None or options.offload != "none":
            stage = int(engine.name[-1])
            own["deepspeed"] = zero.for_tiny_model(
                engine.users_config or {}, stage, options.offload
            )
        flash = is_flash(options.attn_implementation)
        # The recipe is given only those of these that apply, which keeps its script short.
        optional = {
            "launch": engine.is_distributed and engine.launch(),
            "tp": layout.tp > 1 and layout.tp,
            "images": seen.encoding.images or (options.images and "grid"),
            "shards": options.streaming and options.shards,
            "eval_dataset": extent == "evaluate" and options.eval_dataset,
            "only_eval_streams": extent == "evaluate" and options.only_eval_streams,
            "least_rows": options.dataloader_drop_last and step_rows(options, layout.dp),
            "reruns": options.resume_from_checkpoint and seen.loading and seen.loading.shuffles,
            "resumed_step": options.resume_from_checkpoint and options.save_steps,
            "claims_flash": options.attn_implementation if flash else claims_flash and FLASH,
            "subclass": self.subclass,
        }
        environment = launch_variables(case, options)
        # A field that this target does not search keeps the library's default.
        given = {k: v for k, v in asdict(options).items() if k not in self.spec.excluded}
        given |= loop_arguments(options, engine, environment) | config
        given |= unknown_settings(self.spec, case.options)
        heads = heads_for(layout)
        model_options = {
            "head": head,
            "attention": "sdpa" if flash else options.attn_implementation,
            "heads": heads,
            "architecture": tiny_architecture(options.model_type, heads),
        }
        # A trainer may run its model as it is built, even on a case that is only to be collated.
        is_large = not fits_model(case, options) and fits_model(case, options, LARGEST_VOCABULARY)
        if is_large and not optional["images"]:
            model_options["vocabulary"] = LARGEST_VOCABULARY
        markup = seen.encoding.markup
        made = rows(source)
        if seen.encoding.images:
            _add_images(made, source)
        call = Recipe.of(
            recipe,
            classes=self.classes,
            rows=with_extra_key(case, made),
            arguments={
                name: value
                for name, value in given.items()
                if name in self.config and value != self.config[name].default
            },
            model_options=model_options,
            tokenizer_options={
                "pad_token_id": options.pad_id,
                "bos": seen.encoding.bos,
                # Rows that come as ids need no word for each id.
                "size": _vocabulary_size(case) if seen.encoding.adds_eos else 0,
                **({"template": markup.template, "words": markup.words} if markup else {}),
            },
            environment=environment,
            # Each epoch makes an update. A trainer that makes none would go round for ever.
            epochs=options.max_steps if is_cut_short else options.num_train_epochs,
            storage=options.dataset_storage,
            extent=extent,
            **{name: value for name, value in optional.items() if value},
            **own,
        )
        if flash and not device.sees_gpu():
            call = call.after(Recipe.of(use_plain_flash_kernels))
        return seen, call

    def watching(self, case: Case, seen: Observation) -> AbstractContextManager[None]:
        """Run the observer on a case whose updates are to be compared with another split's.

        Two splits of rollouts need no observer, since their tokens' weights are compared.
        """
        from seqcheck.observer.job import observing

        is_compared = "one_micro_batch" in self.spec.in_force(case.options)
        if is_compared and seen.judges != "crashes" and case.kind != "rollout":
            return observing(seen.events.append)
        return nullcontext()

    def finish(self, case: Case, seen: Observation, record: Record) -> None:
        from seqcheck.exact.trainer_steps import measure

        # The trainer's own code runs only while it is built and while it trains.
        was_building = record.reference_model is not None and record.trainer is None
        has_started = record.precision is not None
        if seen.crash and not (was_building or has_started):
            heading = f"seqcheck could not set the trainer up. {seen.crash.message}"
            raise SetupFailed("\n  ".join((heading, *seen.crash.frames)))
        if seen.crash or not has_started:
            seen.loading = None  # Only whole runs can be compared.
        if not has_started:
            return
        if seen.loading and not (record.steps or case.options.get("do_eval")):
            # The recipe stopped at a stream's uneven pass, which is all that there is to judge.
            seen.loading = replace(seen.loading, max_steps=None)
            seen.is_excerpt = True
        seen.metric_labels = record.metric_labels
        # On one rank, a crash while resuming may have reset the accelerator's state.
        if self.engine.is_distributed or not seen.crash:
            self.engine.confirm(record.trainer.accelerator)
        # Any result claims to be on a pretended GPU, so tensors do not show whether it was used.
        seen.on_gpu &= not record.trainer.args.use_cpu
        # Drop the model's arguments that are no part of the batch, such as `use_cache`.
        for batch in seen.model_input:
            for by_key in (batch.arrays, batch.storage, batch.unreadable):
                for key in by_key.keys() - {*BY_KEY, *IMAGE_KEYS}:
                    del by_key[key]
        if seen.model_input or record.steps:
            seen.sharding = self.engine.sharding
        if record.steps and seen.judges == "everything":
            tolerance = FULL_PRECISION if record.precision == "no" else HALF_PRECISION
            knows_loss = self.knows_loss(case, seen.policy)
            seen.steps = measure(
                record.steps, record.reference_model, case, seen, knows_loss, tolerance
            )


def those_in_force(stand_ins: dict[str, Any]) -> tuple[str, ...]:
    """Return the descriptions whose conditions are true."""
    return tuple(filter(stand_ins.get, stand_ins))


def fits_model(case: Case, options: LoopOptions, vocabulary: int = VOCABULARY) -> bool:
    """Return whether a model with this vocabulary has every id of the case."""
    return max(_vocabulary_size(case), options.pad_id) < vocabulary


def _vocabulary_size(case: Case) -> int:
    return FIRST_TRACED + case.size + 1


def _extent(source: Source, options: LoopOptions) -> Extent:
    """Return how much of the trainer can be run on this case."""
    # If truncation cuts an image, the model would stop, and so hide what is wrong with the batch.
    if source.encoding.images and IMAGE in source.tokens[~source.kept]:
        return "collate"
    if not fits_model(source.case, options):
        # Ulysses cuts a batch only inside the training loop.
        return "skip_model" if source.case.layout.sp > 1 else "collate"
    return "evaluate" if options.do_eval else "train"


def _add_images(rows: list[Row], source: Source) -> None:
    """Add each row's images. A text gets a mark for each image, and a chat needs none, since the
    trainer puts the images before its first question."""
    mark = image_mark(source.encoding.images)
    for example, row in enumerate(rows):
        row["images"] = [list(image) for image in source.images_of(example)]
        if not source.encoding.chat:
            for key in row.keys() & {"prompt", "text"}:
                row[key] = mark * len(row["images"]) + row[key]
        if source.encoding.images == "single":
            (row["image"],) = row.pop("images")
