"""Prints the time of a bare Megatron step on forked ranks. The recipe comes pickled on stdin."""

import pickle
import sys
import time

from seqcheck.scripts.running import run_on_ranks, stay_on_this_cpu

recipe, world_size, steps = pickle.load(sys.stdin.buffer)
stay_on_this_cpu()
for call in recipe.setup:
    call()

import torch  # noqa: E402

from seqcheck.targets.megatron import train_recipe  # noqa: E402


def bare_steps(record, data, arguments, **_):
    args = train_recipe.start_job(arguments, for_model=True)
    models, times = train_recipe.model_for(args).wrapped, []
    batches = train_recipe.micro_batches(args, data)
    loaded = None if train_recipe.indices_of_rank()[2] else batches
    for _ in range(steps):
        torch.distributed.barrier()
        began = time.perf_counter()
        train_recipe.forward_backward(args, models, loaded, train_recipe.forward_step)
        torch.distributed.barrier()
        times.append(time.perf_counter() - began)
    record.steps.append({"seconds": min(times)})


print(run_on_ranks(world_size, 120, bare_steps, **recipe.arguments)[0].steps[0]["seconds"])
