"""The driver of every trainer: it chooses the arguments of `run_trainer`, and reads its record.

A target subclasses `TrainerDriver`. Its constructor says what to search, and its `plan` turns a
case into rows, a config and a policy, which it hands to `planned`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, fields, replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from seqcheck.core.case import Case
from seqcheck.core.errors import SetupFailed
from seqcheck.core.fields import BY_KEY, IMAGE_KEYS
from seqcheck.core.observation import Observation, Recipe, Snapshot
from seqcheck.core.options import EXTRA_KEY, ONE_MICRO_BATCH, Option
from seqcheck.core.policy import Policy
from seqcheck.core.step import FULL_PRECISION, HALF_PRECISION
from seqcheck.stand_ins import cpu_patches, device
from seqcheck.stand_ins.reuse import as_if_first
from seqcheck.targets.config_fields import unknown_settings
from seqcheck.targets.driver import Job
from seqcheck.targets.recipe import RecipeDriver, Record
from seqcheck.targets.trainer import passes, zero
from seqcheck.targets.trainer.attention import FLASH, is_flash
from seqcheck.targets.trainer.engines import ULYSSES_ATTENTION, Engine, pad_multiple_for
from seqcheck.targets.trainer.image_cases import cuts_an_image, with_images
from seqcheck.targets.trainer.options import PRECISION, LoopOptions, is_half
from seqcheck.targets.trainer.recipe import Extent, run_trainer
from seqcheck.targets.trainer.tensor_parallel import can_shard_beside_tp
from seqcheck.tiny.architectures import tiny_architecture
from seqcheck.tiny.models import CAUSAL, LARGEST_VOCABULARY, VOCABULARY, heads_for
from seqcheck.trace.rows import Row
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import FIRST_TRACED

if TYPE_CHECKING:
    from seqcheck.exact.documents_alone import Objective


class TrainerDriver(RecipeDriver):
    around_each_case = staticmethod(as_if_first)

    def __init__(self, module: str, trainer: str, config: str, trainer_class: Any = None) -> None:
        """Import the named trainer and config. `trainer_class` is a user's own trainer, to build
        in place of the library's."""
        library = import_module(module)
        self.config = {field.name: field for field in fields(getattr(library, config))}
        self.stock_trainer = getattr(library, trainer)
        self.classes = (module, trainer, config)
        self.trainer_class = trainer_class

    def has(self, name: str) -> bool:
        """Return whether the trainer's config has this field in this release."""
        return name in self.config

    def where_present(self, *names: str) -> dict[str, bool]:
        """Return changes that offer each of these options only if the config has its field."""
        return {name: self.has(name) for name in names}

    def pad_multiple(self, job: Job) -> Option | bool:
        """Return the `pad_to_multiple_of` to offer, or False if this release has none."""
        return self.has("pad_to_multiple_of") and pad_multiple_for(job.layout)

    def objective(self, case: Case, seen: Observation, reference_model: Any) -> "Objective | None":
        """Return the loss that the trainer's steps should have, if seqcheck knows it."""
        from seqcheck.exact.documents_alone import cross_entropy_terms

        terms = partial(cross_entropy_terms, loss=seen.policy.loss, ranks=case.layout.dp)
        return terms if case.kind == "sft" and seen.policy.loss != "any" else None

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
        engine = _engine(case, options)
        seen.policy = _loop_policy(seen.policy.declaring(case.declared), options, engine)
        seen.encoding = replace(seen.encoding, pad_ids=(options.pad_id,))
        source = Source(case, seen.encoding, seen.policy)
        own |= _engine_arguments(engine, options)
        if cpu_patches.BF16 in self.spec.stand_ins or (
            engine.is_distributed and device.on_cpu() and is_half(options.bf16)
        ):
            cpu_patches.claim_bf16()

        if cpu_patches.NO_TRITON in self.spec.stand_ins:
            extent = "collate"
        elif extent == "train":
            extent = _extent(source, options)
        if extent == "evaluate":
            own["eval_dataset"] = options.eval_dataset
            own["only_eval_streams"] = options.only_eval_streams
        if extent in ("train", "evaluate") and not engine.sharding:
            own["spans"], seen.loading = passes.planned(source, options)
        is_cut_short = options.max_steps > 0 and extent != "collate"
        if seen.judges == "crashes":
            seen.loading = None
        seen.is_excerpt = is_cut_short or seen.judges == "crashes"

        flash = is_flash(options.attn_implementation)
        environment = _environment(case, options)
        optional = {
            "extent": extent != "train" and extent,
            "images": seen.encoding.images or (options.images and "grid"),
            "shards": options.streaming and options.shards,
            "storage": options.dataset_storage != "memory" and options.dataset_storage,
            "least_rows": options.dataloader_drop_last
            and passes.largest_dropped(options, case.layout) + 1,
            "reruns": options.resume_from_checkpoint and seen.loading and seen.loading.shuffles,
            "resumed_step": options.resume_from_checkpoint and options.save_steps,
            "claims_flash": options.attn_implementation if flash else claims_flash and FLASH,
            "environment": environment,
            "trainer_class": self.trainer_class,
        }
        # A field that this target does not search keeps the library's default.
        given = {k: v for k, v in asdict(options).items() if k not in self.spec.excluded}
        given |= _loop_arguments(options, engine, environment) | config
        given |= unknown_settings(self.spec, case.options)
        heads = heads_for(case.layout)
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
        made = with_images(rows(source), source) if seen.encoding.images else rows(source)
        if case.options.get(EXTRA_KEY.name):
            made = [row | {"example_id": index} for index, row in enumerate(made)]
        call = Recipe.of(
            recipe,
            classes=self.classes,
            rows=made,
            arguments={
                name: value
                for name, value in given.items()
                if self.has(name) and value != self.config[name].default
            },
            model_options=model_options,
            tokenizer_options={
                "pad_token_id": options.pad_id,
                "bos": seen.encoding.bos,
                # Rows that come as ids need no word for each id.
                "size": _vocabulary_size(case) if seen.encoding.adds_eos else 0,
            },
            # Each epoch makes an update. A trainer that makes none would go round for ever.
            epochs=options.max_steps if is_cut_short else options.num_train_epochs,
            **{name: value for name, value in optional.items() if value},
            **own,
        )
        needed = [s for s in self.spec.stand_ins if flash or s != cpu_patches.FLASH_KERNELS]
        return seen, call.after(*cpu_patches.setup(needed))

    def watching(self, case: Case, seen: Observation) -> AbstractContextManager[None]:
        """Run the observer on a case whose updates are to be compared with another split's."""
        from seqcheck.observer.observer import observing

        if ONE_MICRO_BATCH.name in self.spec.in_force(case.options) and seen.judges != "crashes":
            return observing(seen.events.append)
        return nullcontext()

    def finish(self, case: Case, seen: Observation, record: Record) -> None:
        from seqcheck.exact.trainer_steps import measure

        options = LoopOptions.of(self.spec.values(case))
        engine = _engine(case, options)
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
        if seen.loading and not (record.steps or options.do_eval):
            # The recipe stopped at a stream's uneven pass, which is all that there is to judge.
            seen.loading = replace(seen.loading, max_steps=None)
            seen.is_excerpt = True
        seen.metric_labels = record.metric_labels
        # On one rank, a crash while resuming may have reset the accelerator's state.
        if engine.is_distributed or not seen.crash:
            engine.confirm(record.trainer.accelerator)
        # A rehearsal cannot tell this from the tensors, as libraries call its GPU `cpu`.
        seen.on_gpu &= not record.trainer.args.use_cpu
        seen.model_input = [_known_fields(batch) for batch in seen.model_input]
        if seen.model_input or record.steps:
            seen.sharding = engine.sharding
        if record.steps and seen.judges == "everything":
            source = Source(case, seen.encoding, seen.policy)
            model = record.reference_model
            tolerance = FULL_PRECISION if record.precision == "no" else HALF_PRECISION
            objective = self.objective(case, seen, model)
            seen.steps = list(measure(record.steps, source, model, objective, tolerance))


def fits_model(case: Case, options: LoopOptions, vocabulary: int = VOCABULARY) -> bool:
    """Return whether a model with this vocabulary has every id of the case."""
    return max(_vocabulary_size(case), options.pad_id) < vocabulary


def _vocabulary_size(case: Case) -> int:
    return FIRST_TRACED + case.size + 1


def _extent(source: Source, options: LoopOptions) -> Extent:
    """Return how much of the trainer can be run on this case."""
    if source.encoding.images and cuts_an_image(source):
        return "collate"
    if not fits_model(source.case, options):
        # Ulysses cuts a batch only inside the training loop.
        return "skip_model" if source.case.layout.sp > 1 else "collate"
    return "evaluate" if options.do_eval else "train"


def _loop_policy(policy: Policy, options: LoopOptions, engine: Engine) -> Policy:
    """Return the policy with what the loop's options say of the last batch and of the loss."""
    # batch_rebalance is documented to fill its last step with repeats, on one rank too.
    repeats = engine.is_distributed or options.train_sampling_strategy == "batch_rebalance"
    if options.dataloader_drop_last:
        policy = replace(policy, dp_tail="either" if repeats else "drop")
    elif repeats:
        policy = replace(policy, dp_tail="repeat")
    by_rank = policy.loss == "token_mean" and not options.average_tokens_across_devices
    return replace(policy, loss="rank_mean") if by_rank else policy


def _engine(case: Case, options: LoopOptions) -> Engine:
    layout = case.layout
    if layout.tp == 1:
        return Engine(options.engine, layout)
    # Beside TP, the other ranks shard the model: by transformers where it can, or else by FSDP2.
    by_fsdp = layout.world_size > layout.tp and not can_shard_beside_tp()
    return Engine("fsdp2" if by_fsdp else "ddp", layout)


def _engine_arguments(engine: Engine, options: LoopOptions) -> dict[str, Any]:
    """Return the arguments of `run_trainer` that set the engine up."""
    layout = engine.layout
    arguments = {}
    if engine.is_distributed:
        arguments["launch"] = engine.launch()
    if layout.tp > 1:
        arguments["tp"] = {"tp_size": layout.tp}
        if can_shard_beside_tp():
            arguments["tp"]["fsdp_size"] = layout.dp
    if options.deepspeed_config or options.offload != "none":
        given = zero.users_config(vars(options))
        arguments["deepspeed"] = zero.for_tiny_model(given, int(engine.name[-1]), options.offload)
    return arguments


def _known_fields(batch: Snapshot) -> Snapshot:
    """Drop the model's arguments that are no part of the batch, such as `use_cache`."""

    def known(by_key: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in by_key.items() if key in (*BY_KEY, *IMAGE_KEYS)}

    return Snapshot(known(batch.arrays), known(batch.storage), known(batch.unreadable))


def _environment(case: Case, options: LoopOptions) -> dict[str, str]:
    """Return the variables for the options that users give through `accelerate launch`.

    TrainingArguments would refuse a parallelism config beside an old Accelerate.
    """
    variables = {ULYSSES_ATTENTION: options.attn_implementation} if case.layout.sp > 1 else {}
    if options.with_parallelism_config:
        variables["ACCELERATE_USE_PARALLELISM_CONFIG"] = "true"
    # The real flash kernels take no fp32. On the CPU, fp32 keeps the tolerances tight.
    if is_half(options.bf16) or (is_flash(options.attn_implementation) and device.as_on_gpu()):
        variables[PRECISION] = "bf16" if options.runs_in_half else "no"
    return variables


def _loop_arguments(
    options: LoopOptions, engine: Engine, environment: dict[str, str]
) -> dict[str, Any]:
    """Return the config's fields for the batch sizes, the device, and quiet steps of plain SGD."""
    from seqcheck.exact.documents_alone import LEARNING_RATE

    rows = options.per_device_train_batch_size
    accumulation = options.gradient_accumulation_steps
    if options.one_micro_batch:
        rows *= accumulation
        accumulation = 1
    if options.split_batches:  # The batch is then what all ranks take together.
        rows *= engine.layout.dp
    accelerator = {
        "split_batches": options.split_batches or None,
        "dispatch_batches": options.dispatch_batches,
        "use_seedable_sampler": None if options.use_seedable_sampler else False,
    }
    return {
        "per_device_train_batch_size": rows,
        "per_device_eval_batch_size": rows if options.do_eval else 8,
        "gradient_accumulation_steps": accumulation,
        "accelerator_config": {k: v for k, v in accelerator.items() if v is not None} or None,
        "num_train_epochs": options.num_train_epochs,
        # A stream has no length. `watch_epochs` ends the training when the last epoch does.
        "max_steps": 1000 if options.streaming and options.max_steps < 0 else options.max_steps,
        # These options only share their names with fields of the config.
        "do_eval": False,
        "resume_from_checkpoint": None,
        "save_steps": 500,
        "split_batches": None,
        "dispatch_batches": None,
        "optim": "sgd",
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "bf16": environment.get(PRECISION) == "bf16",
        # With use_cpu, each of several ranks would silently train alone.
        **(
            {"ddp_backend": device.backend()}
            if engine.is_distributed
            else {"use_cpu": not device.as_on_gpu()}
        ),
    }
