"""What every trainer's driver shares: the arguments of `run_trainer`, and reading its records."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, fields, replace
from functools import partial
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
from seqcheck.targets.recipe import RecipeDriver
from seqcheck.targets.trainer import passes, zero
from seqcheck.targets.trainer.attention import FLASH, is_flash
from seqcheck.targets.trainer.engines import ULYSSES_ATTENTION, Engine, pad_multiple_for
from seqcheck.targets.trainer.image_cases import cuts_an_image, with_images
from seqcheck.targets.trainer.options import PRECISION, LoopOptions, is_half, needs_triton
from seqcheck.targets.trainer.tensor_parallel import can_shard_beside_tp
from seqcheck.tiny.architectures import tiny_architecture
from seqcheck.tiny.models import CAUSAL, LARGEST_VOCABULARY, VOCABULARY, heads_for
from seqcheck.trace.rows import Row
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS, FIRST_TRACED

if TYPE_CHECKING:
    from seqcheck.exact.documents_alone import Objective

_OF_EVALUATION = ("eval_dataset", "only_eval_streams")


class TrainerDriver(RecipeDriver):
    around_each_case = staticmethod(as_if_first)

    def __init__(self, config_class: Any, trainer_class: Any = None) -> None:
        """`trainer_class` is a user's own trainer, to build in place of the library's."""
        self.config = {field.name: field for field in fields(config_class)}
        self.trainer_class = trainer_class

    def has(self, name: str) -> bool:
        """Whether the trainer's config has this field in this release."""
        return name in self.config

    def objective(self, case: Case, seen: Observation, reference_model: Any) -> "Objective | None":
        """The loss that the trainer's steps are held to, if seqcheck knows it."""
        from seqcheck.exact.documents_alone import cross_entropy_terms

        terms = partial(cross_entropy_terms, loss=seen.policy.loss, ranks=case.layout.dp)
        return terms if case.kind == "sft" and seen.policy.loss != "any" else None

    def _compares_splits(self, case: Case) -> bool:
        """Whether the case's loss is one that can only be compared with itself."""
        return ONE_MICRO_BATCH.name in self.spec.in_force(case.options)

    def pad_multiple(self, job: Job) -> Option | bool:
        """The `pad_to_multiple_of` to offer, if this release has one."""
        return self.has("pad_to_multiple_of") and pad_multiple_for(job.layout)

    def planned(
        self,
        recipe: Callable[..., None],
        case: Case,
        seen: Observation,
        options: LoopOptions,
        rows: Callable[[Source], list[Row]],
        config: dict[str, Any],
        *,
        head: str = CAUSAL,
        collate_only: bool = False,
        claims_flash: bool = False,
        **own: Any,
    ) -> tuple[Observation, Recipe]:
        """What `plan` returns. `config` is for the trainer's config, beside the options of the
        same names, and `own` is for the recipe, beside the arguments of `run_trainer`."""
        layout, engine = case.layout, _engine(case, options)
        seen.policy = seen.policy.declaring(case.declared)
        seen.encoding = replace(seen.encoding, pad_ids=(_pad_id(options),))
        seen.policy = _loop_policy(seen.policy, options, engine)
        if engine.is_distributed:
            own["launch"] = engine.launch()
        if cpu_patches.BF16 in self.spec.stand_ins or (
            engine.is_distributed and device.on_cpu() and is_half(options.bf16)
        ):
            cpu_patches.claim_bf16()
        if layout.tp > 1:
            own["tp"] = {"tp_size": layout.tp}
            own["tp"] |= {"fsdp_size": layout.dp} if can_shard_beside_tp() else {}
        if options.deepspeed_config or options.offload != "none":
            given = zero.users_config({"deepspeed_config": options.deepspeed_config})
            stage = int(engine.name[-1])
            own["deepspeed"] = zero.for_tiny_model(given, stage, options.offload)
        source, environment = Source(case, seen.encoding, seen.policy), _environment(case, options)
        if seen.encoding.images:
            own["images"] = seen.encoding.images
            collate_only |= cuts_an_image(source)
        elif options.images:
            own["images"] = "grid"
        fits, flash = fits_model(case, options), is_flash(options.attn_implementation)
        if collate_only or needs_triton() or not (fits or layout.sp > 1):
            own["extent"] = "collate"
        elif not fits:
            own["extent"] = "skip_model"  # Ulysses cuts a batch only inside the training loop.
        elif options.do_eval:
            # KTO's second forward pass is told from its first only by having no gradient.
            own |= {"extent": "evaluate", "watches_model": case.kind != "unpaired"}
            own |= {name: case.options[name] for name in _OF_EVALUATION if name in case.options}
        if own.get("extent", "evaluate") == "evaluate" and not engine.sharding:
            own["spans"], seen.loading = passes.planned(source, options)
        is_cut_short = options.max_steps > 0 and own.get("extent") != "collate"
        seen.is_excerpt = is_cut_short
        if seen.judges == "crashes":
            seen.loading, seen.is_excerpt = None, True
        optional = {
            "shards": options.streaming and options.shards,
            "storage": options.dataset_storage != "memory" and options.dataset_storage,
            "least_rows": options.dataloader_drop_last
            and passes.largest_dropped(options, layout) + 1,
            "reruns": options.resume_from_checkpoint and seen.loading and seen.loading.shuffles,
            "resumed_step": options.resume_from_checkpoint and options.save_steps,
            "claims_flash": options.attn_implementation if flash else claims_flash and FLASH,
            "environment": environment,
            "trainer_class": self.trainer_class,
        }
        given = asdict(options) | _loop_arguments(options, engine, environment) | config
        given |= unknown_settings(self.spec, case.options)
        model_options = {
            "head": head,
            "attention": "sdpa" if flash else options.attn_implementation,
            "heads": heads_for(layout),
            "architecture": tiny_architecture(options.model_type, heads_for(layout)),
        }
        # A trainer may run its model as it is built, even on a case that is only to be collated.
        if not can_precompute(case, options):
            given["precompute_ref_log_probs"] = False
        elif not fits and "images" not in own:
            model_options["vocabulary"] = LARGEST_VOCABULARY
        made = with_images(rows(source), source) if seen.encoding.images else rows(source)
        if case.options.get(EXTRA_KEY.name):
            made = [row | {"example_id": index} for index, row in enumerate(made)]
        call = Recipe.of(
            recipe,
            rows=made,
            arguments={
                name: value
                for name, value in given.items()
                if self.has(name) and value != self.config[name].default
            },
            model_options=model_options,
            tokenizer_options={
                "pad_token_id": _pad_id(options),
                "bos": seen.encoding.bos,
                # Rows that come as ids need no word for each.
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
        """The observer reads the updates of the cases that may be compared with another split."""
        from seqcheck.observer.observer import observing

        if self._compares_splits(case) and seen.judges != "crashes":
            return observing(seen.events.append)
        return nullcontext()

    def finish(self, case: Case, seen: Observation, others: dict[str, list[Any]]) -> None:
        from seqcheck.exact.trainer_steps import measure

        options = LoopOptions.of(self.spec.values(case))
        engine = _engine(case, options)
        # The trainer's own code runs only while it is built and while it trains.
        building = others["reference_model"] and not others["trainer"]
        if seen.crash and not (building or others["training"]):
            heading = f"seqcheck could not set the trainer up. {seen.crash.message}"
            raise SetupFailed("\n  ".join((heading, *seen.crash.frames)))
        if not others["training"] or seen.crash:
            seen.loading = None  # Only whole runs can be compared.
        if not others["training"]:
            return
        if seen.loading and not (others["step"] or options.do_eval):
            # It stopped at a stream's uneven pass, which is all that there is to judge.
            seen.loading, seen.is_excerpt = replace(seen.loading, max_steps=None), True
        if others["metric_labels"]:
            seen.metric_labels = [label for labels in others["metric_labels"] for label in labels]
        # On one rank, a crash while resuming may have reset the state that this reads.
        if engine.is_distributed or not seen.crash:
            engine.confirm(others["trainer"][0].accelerator)
        # A rehearsal cannot tell this from the tensors, as libraries call its GPU `cpu`.
        seen.on_gpu &= not others["trainer"][0].args.use_cpu
        seen.model_input = [_known_fields(batch) for batch in seen.model_input]
        if seen.model_input or others["step"]:
            seen.sharding = engine.sharding
        if others["step"] and seen.judges == "everything":
            source, (model,) = Source(case, seen.encoding, seen.policy), others["reference_model"]
            tolerance = FULL_PRECISION if others["training"] == ["no"] else HALF_PRECISION
            objective = self.objective(case, seen, model)
            seen.steps = list(measure(others["step"], source, model, objective, tolerance))


def fits_model(case: Case, options: LoopOptions, vocabulary: int = VOCABULARY) -> bool:
    """Return whether a model with this vocabulary has every id of the case."""
    return max(_vocabulary_size(case), _pad_id(options)) < vocabulary


def can_precompute(case: Case, options: LoopOptions) -> bool:
    """Return whether any tiny model can give the case's reference log-probabilities."""
    return fits_model(case, options, LARGEST_VOCABULARY)


def _vocabulary_size(case: Case) -> int:
    return FIRST_TRACED + case.size + 1


def _pad_id(options: LoopOptions) -> int:
    return options.pad_token_id if isinstance(options.pad_token_id, int) else EOS


def _loop_policy(policy: Policy, options: LoopOptions, engine: Engine) -> Policy:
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


def _known_fields(batch: Snapshot) -> Snapshot:
    """A model is also given arguments that are no part of the batch, such as `use_cache`."""

    def known(by_key: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in by_key.items() if key in (*BY_KEY, *IMAGE_KEYS)}

    return Snapshot(known(batch.arrays), known(batch.storage), known(batch.unreadable))


def _environment(case: Case, options: LoopOptions) -> dict[str, str]:
    """The options that users give through `accelerate launch`. TrainingArguments would refuse
    a parallelism config beside an old Accelerate."""
    variables = {ULYSSES_ATTENTION: options.attn_implementation} if case.layout.sp > 1 else {}
    if options.with_parallelism_config:
        variables["ACCELERATE_USE_PARALLELISM_CONFIG"] = "true"
    # The real flash kernels take no fp32. On the CPU, fp32 keeps the tolerances tight.
    if is_half(options.bf16) or (is_flash(options.attn_implementation) and device.as_on_gpu()):
        variables[PRECISION] = "bf16"
    return variables


def _loop_arguments(
    options: LoopOptions, engine: Engine, environment: dict[str, str]
) -> dict[str, Any]:
    from seqcheck.exact.documents_alone import LEARNING_RATE

    rows, accumulation = options.per_device_train_batch_size, options.gradient_accumulation_steps
    if options.one_micro_batch:
        rows, accumulation = rows * accumulation, 1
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
        "bf16": PRECISION in environment,
        # With use_cpu, each of several ranks would silently train alone.
        **(
            {"ddp_backend": device.backend()}
            if engine.is_distributed
            else {"use_cpu": not device.as_on_gpu()}
        ),
    }
