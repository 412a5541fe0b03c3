"""Turns the options of a trainer's loop into its config, its policy and what its loader is due."""

from dataclasses import replace
from math import factorial, prod
from typing import Any

import numpy as np

from seqcheck.core.case import Case
from seqcheck.core.observation import LoaderRun
from seqcheck.core.policy import Policy
from seqcheck.exact.gradients import LEARNING_RATE
from seqcheck.stand_ins import device
from seqcheck.targets.trainer.attention import is_flash
from seqcheck.targets.trainer.engines import (
    ULYSSES_ATTENTION,
    Engine,
)
from seqcheck.targets.trainer.loader_passes import Spans
from seqcheck.targets.trainer.options import PRECISION, LoopOptions, is_half
from seqcheck.trace.source import Source

ENOUGH_ORDERS = 500
"""The fewest ways to deal the examples into steps at which shuffling is judged. With fewer, two
shuffles may agree by chance."""


def loop_policy(policy: Policy, options: LoopOptions, engine: Engine) -> Policy:
    """Return the policy with what the loop's options say of the last batch and of the loss."""
    # batch_rebalance is documented to fill its last step with repeats, on one rank too.
    repeats = engine.is_distributed or options.train_sampling_strategy == "batch_rebalance"
    if options.dataloader_drop_last:
        policy = replace(policy, dp_tail="either" if repeats else "drop")
    elif repeats:
        policy = replace(policy, dp_tail="repeat")
    by_rank = policy.loss == "token_mean" and not options.average_tokens_across_devices
    return replace(policy, loss="rank_mean") if by_rank else policy


def step_rows(options: LoopOptions, replicas: int) -> int:
    """Return the rows of a full batch on all ranks. Fewer may be dropped, or be repeated."""
    rows = options.per_device_train_batch_size * replicas
    if options.train_sampling_strategy == "batch_rebalance" or options.one_micro_batch:
        rows *= options.gradient_accumulation_steps
    if options.streaming and options.dataloader_num_workers:
        rows *= min(options.dataloader_num_workers, options.shards)  # Each has a last batch.
    return rows


def expected_passes(source: Source, options: LoopOptions) -> tuple[Spans, LoaderRun]:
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
        step_size=step_rows(options, replicas) * (size if options.packs else 1),
        shuffles=options.shuffles and not options.packs and orders >= ENOUGH_ORDERS,
        unmarked=tuple(sorted(unmarked)),
        accumulation=1 if options.one_micro_batch else options.gradient_accumulation_steps,
        max_steps=options.max_steps if options.max_steps > 0 else None,
    )


def launch_variables(case: Case, options: LoopOptions) -> dict[str, str]:
    """Return the variables for the options that users give through `accelerate launch`.

    TrainingArguments would refuse a parallelism config beside an old Accelerate.
    """
    variables = {ULYSSES_ATTENTION: options.attn_implementation} if case.layout.sp > 1 else {}
    if options.with_parallelism_config:
        variables["ACCELERATE_USE_PARALLELISM_CONFIG"] = "true"
    # The real flash kernels take no fp32. On the CPU, fp32 keeps the tolerances tight.
    if is_half(options.bf16) or (is_flash(options.attn_implementation) and device.has_gpu_limits()):
        variables[PRECISION] = "bf16" if options.runs_in_half else "no"
    return variables


def loop_arguments(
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
            else {"use_cpu": not device.sees_gpu()}
        ),
    }
