"""Prints the time of a bare Megatron step on forked ranks. The recipe comes pickled on stdin."""

import pickle
import sys
import time
from functools import partial

from seqcheck.scripts.running import run_on_ranks, stay_on_this_cpu

recipe, world_size, steps = pickle.load(sys.stdin.buffer)
stay_on_this_cpu()
for call in recipe.setup:
    call()

import torch  # noqa: E402

from seqcheck.targets.megatron import training  # noqa: E402


def bare_steps(record, data, arguments, **_):
    args = training.job_arguments(arguments, False)
    training.start_groups(args, for_model=True)
    models, times = training.model_for(args).wrapped, []
    batches = training.micro_batches(training.sft_samples(args, **data), args.micro_batch_size)
    for _ in range(steps):
        torch.distributed.barrier()
        began = time.perf_counter()
        for model in models:
            model.zero_grad_buffer()
        training.get_forward_backward_func()(
            forward_step_func=partial(training.forward_step, args),
            data_iterator=None if training.place_of(args)[2] else map(dict, batches),
            model=models,
            num_microbatches=len(batches),
            seq_length=args.seq_length,
            micro_batch_size=args.micro_batch_size,
            forward_only=False,
        )
        torch.distributed.barrier()
        times.append(time.perf_counter() - began)
    record("step", min(times))


print(run_on_ranks(world_size, 120, bare_steps, **recipe.arguments)[0]["step"][0])
