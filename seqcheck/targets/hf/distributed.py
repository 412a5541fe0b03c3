"""What a trainer needs to run on several ranks: DDP, or ZeRO-3 with Ulysses."""

import os
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
import torch.distributed as dist

from seqcheck.case import Layout
from seqcheck.errors import SetupFailed, Unsupported
from seqcheck.observation import Snapshot
from seqcheck.options import Spec
from seqcheck.targets import stand_ins
from seqcheck.targets.driver import at_least, versions
from seqcheck.targets.hf.watch import Forward, Window

ARGUMENTS = {"ddp_backend": "gloo", "average_tokens_across_devices": True}


def spec_for(spec: Spec, layout: Layout) -> Spec:
    spec = replace(spec, max_examples=30, longest=0, empty_rows=False, needs_ranks=True)
    if layout.sp == 1:
        return spec
    for library, release in (("accelerate", "1.12.0"), ("transformers", "5.0.0")):
        if not at_least(library, release):
            raise Unsupported(
                f"Ulysses needs {library} {release}, and this is {versions(library)[library]}."
            )
    with suppress(ImportError):
        # Each new engine would import this, and torch's compiler with it: seconds a case.
        import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    # Accelerate, DeepSpeed and the attention registry each keep the first trainer's groups.
    return replace(
        spec,
        groups=(*spec.groups, "ranks"),
        fresh_ranks=True,
        versions=spec.versions | versions("deepspeed"),
        stand_ins=spec.stand_ins + stand_ins.for_deepspeed(),
    )


def prepare(layout: Layout) -> None:
    """Set what `accelerate launch` would, for the documented ZeRO-3 and Ulysses set-up."""
    if layout.sp > 1:
        os.environ.update(
            ACCELERATE_USE_DEEPSPEED="true",
            ACCELERATE_DEEPSPEED_ZERO_STAGE="3",
            ACCELERATE_USE_PARALLELISM_CONFIG="true",
            PARALLELISM_CONFIG_DP_REPLICATE_SIZE="1",
            PARALLELISM_CONFIG_DP_SHARD_SIZE=str(layout.dp),
            PARALLELISM_CONFIG_SP_SIZE=str(layout.sp),
            PARALLELISM_CONFIG_SP_BACKEND="deepspeed",
            PARALLELISM_CONFIG_SP_SEQ_LENGTH_IS_VARIABLE="true",
            PARALLELISM_CONFIG_SP_ATTN_IMPLEMENTATION="sdpa",
        )
    else:
        os.environ["ACCELERATE_USE_CPU"] = "true"


def confirm(trainer: Any, layout: Layout) -> None:
    """Ranks that each train alone would pass every rule, so make sure that they do not."""
    accelerator = trainer.accelerator
    engine = str(accelerator.distributed_type)
    if accelerator.num_processes != layout.world_size or ("DEEPSPEED" in engine) != (layout.sp > 1):
        raise SetupFailed(
            f"The trainer came up as {engine} on {accelerator.num_processes} ranks, not on "
            f"{layout}."
        )


def gather(windows: list[Window], layout: Layout) -> list[Window]:
    """On rank 0, each step with the whole micro-batches of all ranks. Elsewhere, nothing."""
    if layout.world_size == 1:
        return windows
    everyone: list[Any] = [None] * layout.world_size
    dist.all_gather_object(everyone, [window.forwards for window in windows])
    if dist.get_rank():
        return []
    gathered = []
    for window, by_rank in zip(windows, zip(*everyone, strict=False), strict=False):
        groups = [
            by_rank[first : first + layout.sp] for first in range(0, layout.world_size, layout.sp)
        ]
        forwards = [_joined(shards) for group in groups for shards in zip(*group, strict=False)]
        gathered.append(replace(window, forwards=forwards))
    return gathered


def _joined(shards: tuple[Forward, ...]) -> Forward:
    if len(shards) == 1:
        return shards[0]
    first = shards[0].arguments.arrays
    arrays = {
        key: np.hstack([shard.arguments.arrays[key] for shard in shards])
        if array.shape == first["input_ids"].shape
        else array
        for key, array in first.items()
    }
    return Forward(Snapshot(arrays), np.concatenate([shard.hidden for shard in shards], axis=1))
