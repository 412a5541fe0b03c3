"""The driver of every trainer: it chooses the arguments of `run_trainer`, and reads its record.

A target subclasses `TrainerDriver`. Its constructor says what to search, and its `plan` turns a
case into rows, a config and a policy, which it hands to `planned`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from math import factorial, prod
from typing import Any

import numpy as np

from seqcheck.core.case import Case
from seqcheck.core.errors import SetupFailed
from seqcheck.core.fields import BY_KEY, IMAGE_KEYS
from seqcheck.core.observation import LoaderRun, Observation, Recipe
from seqcheck.core.policy import Policy
from seqcheck.core.step import FULL_PRECISION, HALF_PRECISION
from seqcheck.exact.gradients import LEARNING_RATE
from seqcheck.stand_ins import cpu_patches, device
from seqcheck.stand_ins.reuse import as_if_first
from seqcheck.targets.config_fields import unknown_settings
from seqcheck.targets.recipe import RecipeDriver, Record
from seqcheck.targets.trainer import zero
from seqcheck.targets.trainer.attention import FLASH, is_flash
from seqcheck.targets.trainer.engines import ULYSSES_ATTENTION, Engine, can_shard_beside_tp
from seqcheck.targets.trainer.loader_passes import Spans
from seqcheck.targets.trainer.options import PRECISION, LoopOptions, is_half
from seqcheck.targets.trainer.recipe import Extent, run_trainer
from seqcheck.targets.trainer.search_space import TrainerSearchSpace
from seqcheck.tiny.architectures import tiny_architecture
from seqcheck.tiny.models import CAUSAL, LARGEST_VOCABULARY, VOCABULARY, heads_for
from seqcheck.tiny.vision import image_mark
from seqcheck.trace.rows import Row
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import FIRST_TRACED, IMAGE

ENOUGH_ORDERS = 500
"""With so many ways to deal the examples into steps, two shuffles seldom agree twice over."""


class TrainerDriver(TrainerSearchSpace, RecipeDriver):
    around_each_case = staticmethod(as_if_first)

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
        layout = case.layout
        seen.policy = _loop_policy(seen.policy.declaring(case.declared), options, engine)
        seen.encoding = replace(seen.encoding, pad_ids=(options.pad_id,))
        source = Source(case, seen.encoding, seen.policy)
        if cpu_patches.BF16 in self.spec.stand_ins or self.must_claim_bf16(options.bf16):
            cpu_patches.claim_bf16()

        if cpu_patches.NO_TRITON in self.spec.stand_ins:
            extent = "collate"
        elif extent == "train":
            extent = _extent(source, options)
        if extent in ("train", "evaluate") and not engine.sharding:
            own["spans"], seen.loading = _expected_passes(source, options)
        is_cut_short = options.max_steps > 0 and extent != "collate"
        if seen.judges == "crashes":
            seen.loading = None
        seen.is_excerpt = is_cut_short or seen.judges == "crashes"

        if layout.tp > 1:
            own["tp"] = {"tp_size": layout.tp}
            if can_shard_beside_tp():
                own["tp"]["fsdp_size"] = layout.dp
        if engine.users_config is not None or options.offload != "none":
            stage = int(engine.name[-1])
            own["deepspeed"] = zero.for_tiny_model(
                engine.users_config or {}, stage, options.offload
            )
        flash = is_flash(options.attn_implementation)
        # The recipe is given only those of these that apply, which keeps its script short.
        optional = {
            "launch": engine.is_distributed and engine.launch(),
            "images": seen.encoding.images or (options.images and "grid"),
            "shards": options.streaming and options.shards,
            "eval_dataset": extent == "evaluate" and options.eval_dataset,
            "only_eval_streams": extent == "evaluate" and options.only_eval_streams,
            "least_rows": options.dataloader_drop_last and _step_rows(options, layout.dp),
            "reruns": options.resume_from_checkpoint and seen.loading and seen.loading.shuffles,
            "resumed_step": options.resume_from_checkpoint and options.save_steps,
            "claims_flash": options.attn_implementation if flash else claims_flash and FLASH,
            "subclass": self.subclass,
        }
        environment = _environment(case, options)
        # A field that this target does not search keeps the library's default.
        given = {k: v for k, v in asdict(options).items() if k not in self.spec.excluded}
        given |= _loop_arguments(options, engine, environment) | config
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
        made = rows(source)
        if seen.encoding.images:
            _add_images(made, source)
        if case.options.get("extra_key"):
            made = [row | {"example_id": index} for index, row in enumerate(made)]
        call = Recipe.of(
            recipe,
            classes=self.classes,
            rows=made,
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
            },
            environment=environment,
            # Each epoch makes an update. A trainer that makes none would go round for ever.
            epochs=options.max_steps if is_cut_short else options.num_train_epochs,
            storage=options.dataset_storage,
            extent=extent,
            **{name: value for name, value in optional.items() if value},
            **own,
        )
        needed = [s for s in self.spec.stand_ins if flash or s != cpu_patches.FLASH_KERNELS]
        return seen, call.after(*cpu_patches.setup(needed))

    def watching(self, case: Case, seen: Observation) -> AbstractContextManager[None]:
        """Run the observer on a case whose updates are to be compared with another split's.

        Two splits of rollouts need no observer, since their tokens' weights are compared.
        """
        from seqcheck.observer.observer import observing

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
        # A rehearsal cannot tell this from the tensors, as libraries call its GPU `cpu`.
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


def _step_rows(options: LoopOptions, replicas: int) -> int:
    """Return the rows of a full batch on all ranks. Fewer may be dropped, or be repeated."""
    rows = options.per_device_train_batch_size * replicas
    if options.train_sampling_strategy == "batch_rebalance" or options.one_micro_batch:
        rows *= options.gradient_accumulation_steps
    if options.streaming and options.dataloader_num_workers:
        rows *= min(options.dataloader_num_workers, options.shards)  # Each has a last batch.
    return rows


def _expected_passes(source: Source, options: LoopOptions) -> tuple[Spans, LoaderRun]:
    """Return the range of ids that marks each example, and a run to record the passes in."""
    policy = source.policy
    size = len(source.rows)
    replicas = source.case.layout.dp
    spans: list[tuple[int, int] | None] = [None] * size
    unmarked = set(range(size))
    for sequence in source.sequences[::-1]:  # A pair is known by its chosen side.
        kept = np.array(sequence.kept, np.int64)
        ids = source.tokens[kept[~source.special[kept]]].tolist()
        if ids and sequence.side != "rejected":
            spans[sequence.example] = (ids[0], ids[0] if policy.splits else ids[-1])
            if not sequence.droppable and policy.truncation_mode != "any":
                unmarked.discard(sequence.example)
    window = options.per_device_train_batch_size * options.gradient_accumulation_steps * replicas
    marked = size - len(unmarked)
    steps, rest = divmod(marked, window)
    orders = factorial(marked) // prod(map(factorial, [*[window] * steps, rest]))
    return spans, LoaderRun(
        passes=[],
        # A packed row holds any number of examples, and a short dataset may go round many times.
        step_size=_step_rows(options, replicas) * (size if options.packs else 1),
        shuffles=options.shuffles and not options.packs and orders >= ENOUGH_ORDERS,
        unmarked=tuple(sorted(unmarked)),
        accumulation=1 if options.one_micro_batch else options.gradient_accumulation_steps,
        max_steps=options.max_steps if options.max_steps > 0 else None,
    )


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
