"""How a script runs its recipe. These functions are pasted, so they follow a recipe's rules."""

import copy
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from typing import Any

Recorded = dict[str, list[Any]]
KINDS = """
    collated collated_later side_effect model_input loader_pass reference_model step
    metric_labels probe
"""
"""The kinds of record that a measure reads. Others, such as a trainer, cannot be copied."""


def stay_on_this_cpu() -> None:
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")


def run(recipe: Callable[..., None], /, **arguments: Any) -> Recorded:
    """Run the recipe, and return copies of what it records, by kind."""
    recorded: Recorded = defaultdict(list)

    def record(kind: str, value: Any) -> None:
        if kind == "new_epoch":
            recorded.update(collated=[], model_input=[])
        elif kind in KINDS.split():
            recorded[kind].append(copy.deepcopy(value))

    recipe(record, **arguments)
    return recorded


def run_on_ranks(
    size: int, timeout: int, recipe: Callable[..., None], /, **arguments: Any
) -> list[Recorded]:
    """Run the recipe on `size` forked CPU ranks, over loopback, and return what each records."""
    import torch

    def main(rank: int, folder: str) -> None:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        os.environ.update(LOCAL_WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        store = f"file://{folder}/store"
        patience = timedelta(seconds=timeout)
        torch.distributed.init_process_group("gloo", store, patience, size, rank)
        torch.manual_seed(rank)
        torch.save(run(recipe, **arguments), f"{folder}/{rank}")
        torch.distributed.barrier()

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(main, [folder], size, start_method="fork")
        return [torch.load(f"{folder}/{rank}", weights_only=False) for rank in range(size)]
